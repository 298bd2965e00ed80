"""The examples of release 1 run unchanged. `backend.py` runs with the fleet's formats."""

import subprocess
import sys
import time
import wave
from pathlib import Path

import pytest

from tests import needs
from tests.interop import fixtures
from tests.test_examples import run, server

EXAMPLES = Path(__file__).with_name("release1") / "examples"
WAIT_FOR_PORT = "import socket; socket.create_connection(('127.0.0.1', 8081))"


def test_the_clients_hear_the_server():
    with server(EXAMPLES / "echo_server.py", "0") as url:
        assert run(EXAMPLES / "echo_client.py", url) == "hello\nping\n"
        assert run(EXAMPLES / "blocking_socket.py", url) == "hello\nping\n"


def test_the_sweep_draws_its_plot(tmp_path):
    assert "25%" in run(EXAMPLES / "timer_sweep.py", tmp_path / "sweep.svg", "--runs", "2")
    assert "polyline" in (tmp_path / "sweep.svg").read_text()


@pytest.mark.slow
def test_the_voice_client_records_an_echo(tmp_path):
    needs.module("av")
    with wave.open(str(tmp_path / "in.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((b"\x00\x20" * 16 + b"\x00\xe0" * 16) * 250)
    with server("-m", "warp.cli", "serve", "--http-port", "0") as url:
        run(EXAMPLES / "voice_client.py", url, tmp_path / "in.wav", tmp_path / "out.wav")
    with wave.open(str(tmp_path / "out.wav")) as file:
        assert max(memoryview(file.readframes(file.getnframes())).cast("h")) > 4000


@pytest.mark.slow
@pytest.mark.parametrize("name", ["aiortc_server.py", "aiortc_tickets.py"])
def test_the_aiortc_client_hears_each_aiortc_server(name, tmp_path):
    needs.module("aiortc")
    with fixtures.network(rtt=0.02) as network:
        host = network.client
        process = host.popen([sys.executable, EXAMPLES / name, "8081"], stdout=subprocess.DEVNULL)
        try:
            while host.popen(
                [sys.executable, "-c", WAIT_FOR_PORT], stderr=subprocess.DEVNULL
            ).wait():
                assert process.poll() is None
                time.sleep(0.3)
            command = [sys.executable, EXAMPLES / "aiortc_client.py", "http://127.0.0.1:8081"]
            client = host.popen(
                [*command, tmp_path / "echo.mkv"], stdout=subprocess.PIPE, text=True
            )
            assert client.communicate()[0].startswith("hello ping\nFeatures(sped=True, snap=True")
            assert client.returncode == 0
        finally:
            host.stop(process)
