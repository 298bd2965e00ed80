"""`warp connect --play --record`, and the example with barge-in."""

import asyncio
import json
import subprocess
import sys
import wave

import pytest

from tests.audio.helpers import loud_seconds, pitch, tone
from tests.interop import fixtures
from tests.test_examples import EXAMPLES, server


def save(path, pcm, rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(pcm)
    return path


def connect(*arguments, status=0, prelude="pass"):
    code = f"import sys; {prelude}; from warp.cli import main; main()"
    command = [sys.executable, "-c", code, "connect", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stderr
    return result.stderr if status else json.loads(result.stdout)


@pytest.mark.slow
def test_a_sound_is_played_and_its_echo_recorded(tmp_path):
    sound, echo = save(tmp_path / "in.wav", tone(1, 22050), 22050), tmp_path / "out.wav"
    with server("-m", "warp.cli", "serve", "--http-port", "0") as url:
        report = connect(url, "--instant", "--play", sound, "--record", echo, "--json")
    with wave.open(str(echo)) as file:
        heard = file.readframes(file.getnframes())
    assert (report["played_s"], report["recorded_s"]) == (1, round(len(heard) / 96000, 3))
    assert pitch(heard, 48000) == pytest.approx(440, abs=10)
    assert loud_seconds(heard, 48000) > 0.9


@pytest.mark.parametrize(
    ("option", "name", "prelude", "cause"),
    [
        ("--play", "absent.wav", "pass", "cannot read"),
        ("--record", "a/b.wav", "pass", "no such folder"),
        ("--play", "absent.wav", "sys.modules['av'] = None", "the audio extra"),
    ],
)
@pytest.mark.slow
def test_what_cannot_work_gets_one_line_before_any_call(tmp_path, option, name, prelude, cause):
    error = connect("127.0.0.1:9", option, tmp_path / name, status=2, prelude=prelude)
    assert cause in error and error.count("\n") == 1


CALL = """
const context = new AudioContext(), microphone = context.createMediaStreamDestination();
const pc = new RTCPeerConnection(), channel = pc.createDataChannel("", {negotiated: true, id: 0});
pc.addTrack(microphone.stream.getAudioTracks()[0]);
const ear = context.createAnalyser(), wave = new Float32Array(ear.fftSize);
pc.ontrack = ({track}) => {
  const stream = new MediaStream([track]);
  window.element = Object.assign(new Audio(), {srcObject: stream, autoplay: true});
  context.createMediaStreamSource(stream).connect(ear);
};
await pc.setLocalDescription();
const headers = {"Content-Type": "application/sdp"};
const body = pc.localDescription.sdp;
const response = await fetch("/calls?dcid=0", {method: "POST", headers, body});
await pc.setRemoteDescription({type: "answer", sdp: await response.text()});
const until = async (loud, times) => {
  for (let count = 0; count < times; ) {
    await new Promise((resolve) => setTimeout(resolve, 20));
    ear.getFloatTimeDomainData(wave);
    count = Math.max(...wave) > 0.1 == loud ? count + 1 : 0;
  }
};
await until(true, 25);
const bins = new Float32Array(ear.frequencyBinCount);
ear.getFloatFrequencyData(bins);
const hertz = (bins.indexOf(Math.max(...bins)) * context.sampleRate) / ear.fftSize;
const said = new Promise((resolve) => (channel.onmessage = (event) => resolve(event.data)));
const voice = context.createOscillator();
voice.connect(microphone);
voice.start();
const message = await said;
await until(false, 25);
return [hertz, message];
"""


@pytest.mark.slow
async def test_chromium_hears_the_example_and_interrupts_it(tmp_path):
    speech = save(tmp_path / "speech.wav", tone(1) * 300, 16000)
    with fixtures.network() as net:
        command = [sys.executable, EXAMPLES / "barge_in.py", speech, "8080"]
        child = net.client.popen(command, stdout=subprocess.PIPE, text=True)
        try:
            url = (await asyncio.to_thread(child.stdout.readline)).strip()
            async with fixtures.chromium(net.client) as browser:
                await browser.open(f"{url}/healthz")
                hertz, message = await browser.evaluate(CALL, timeout=100)
        finally:
            net.client.stop(child)
            child.stdout.close()
    assert hertz == pytest.approx(440, abs=25)
    assert message.startswith("interrupted after") and 0.5 < float(message.split()[2]) < 100
