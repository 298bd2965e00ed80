"""The examples, run as a reader would run them. Others test backend.py and the aiortc ones."""

import array
import cmath
import math
import re
import subprocess
import sys
import wave
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest

from tests import needs

EXAMPLES = needs.ROOT / "examples"


def run(name, *arguments, status=0):
    command = [sys.executable, EXAMPLES / name, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    return result.stderr if status else result.stdout


@contextmanager
def server(*arguments):
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as child:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+", child.stdout.readline())[0]
        finally:
            child.kill()


@pytest.fixture(scope="module")
def warp_serve():
    with server("-m", "warp.cli", "serve", "--http-port", "0") as url:
        yield url


@pytest.fixture(scope="module")
def echo_server():
    with server(EXAMPLES / "echo_server.py", "0") as url:
        yield url


@pytest.mark.parametrize("client", ["echo_client.py", "blocking_socket.py"])
@pytest.mark.parametrize("peer", ["echo_server", "warp_serve"])
def test_each_client_hears_each_server(client, peer, request):
    assert run(client, request.getfixturevalue(peer)) == "hello\nping\n"


def strength(samples, rate, pitch):
    """The amplitude of one pitch, in the 20 ms where it is loudest."""
    size = rate // 50
    turns = [cmath.exp(2j * math.pi * pitch * n / rate) for n in range(size)]
    blocks = (samples[start : start + size] for start in range(0, len(samples) - size, size))
    return max(abs(sum(map(complex.__mul__, turns, block))) for block in blocks) * 2 / size


@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (44100, 2)])
def test_the_voice_client_records_the_echo_of_its_tone(warp_serve, tmp_path, rate, channels):
    needs.module("av")
    tone = (round(8000 * math.sin(2 * math.pi * 500 * n / rate)) for n in range(rate // 2))
    with wave.open(str(tmp_path / "in.wav"), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(array.array("h", (value for value in tone for _ in range(channels))))
    run("voice_client.py", warp_serve, tmp_path / "in.wav", tmp_path / "out.wav")
    with wave.open(str(tmp_path / "out.wav")) as file:
        assert (file.getframerate(), file.getnchannels()) == (48000, 1)
        heard = array.array("h", file.readframes(file.getnframes()))
    assert 6000 < strength(heard, 48000, 500) < 12000
    assert strength(heard, 48000, 1500) < 1000


def test_the_voice_client_names_a_file_that_is_no_sound(warp_serve, tmp_path):
    needs.module("av")
    (tmp_path / "in.wav").write_text("not sound")
    assert "in.wav" in run(
        "voice_client.py", warp_serve, tmp_path / "in.wav", tmp_path / "out.wav", status=1
    )
    assert not (tmp_path / "out.wav").exists()


def test_the_sweep_shows_that_faster_checks_trade_bytes_for_time(tmp_path):
    lines = run("timer_sweep.py", tmp_path / "sweep.svg", "--runs", "6").splitlines()[1:]
    rows = {(loss, int(ms)): (int(p95), int(size)) for loss, ms, p95, size in map(str.split, lines)}
    assert rows["25%", 10][0] < rows["25%", 240][0]
    assert rows["0%", 10][1] > rows["0%", 240][1]
    assert len(ElementTree.parse(tmp_path / "sweep.svg").findall(".//{*}polyline")) == 3


def test_the_readme_lists_every_example():
    readme = (EXAMPLES / "README.md").read_text()
    assert [path.name for path in EXAMPLES.glob("*.py") if path.name not in readme] == []
