"""Media with Chromium and FFmpeg."""

import asyncio
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from aiohttp import web

import warp
from instant_connect import Server
from interop.net import Link
from tests import needs
from tests.interop import fixtures
from warp import aio
from warp.dtls import Certificate

pytestmark = pytest.mark.slow

RUNS = 20
START = """
const stream = await navigator.mediaDevices.getUserMedia(
  {audio: true, video: {width: 320, height: 240, frameRate: 15}});
window.pc = new RTCPeerConnection();
for (const track of stream.getTracks()) pc.addTrack(track, stream);
pc.ontrack = ({track}) => {
  const element = document.body.appendChild(document.createElement(track.kind));
  Object.assign(element, {srcObject: new MediaStream([track]), autoplay: true});
};
await pc.setLocalDescription();
return pc.localDescription.sdp"""
ONE_CODEC = """
const context = new AudioContext(), voice = new OscillatorNode(context, {frequency: 660});
const microphone = voice.connect(context.createMediaStreamDestination());
voice.start();
window.pc = new RTCPeerConnection();
const {codecs} = RTCRtpReceiver.getCapabilities("audio");
pc.addTransceiver(microphone.stream.getTracks()[0])
  .setCodecPreferences(codecs.filter((codec) => codec.mimeType == `audio/${args[0]}`));
await pc.setLocalDescription();
return pc.localDescription.sdp"""
HEAR = """
await pc.setRemoteDescription({type: "answer", sdp: args[0]});
const srcObject = new MediaStream([pc.getReceivers()[0].track]);
window.element = Object.assign(new Audio(), {srcObject, autoplay: true});
const loud = (s) => s.type == "inbound-rtp" && s.audioLevel > 0.2;
while (![...(await pc.getStats()).values()].some(loud)) await new Promise((r) => setTimeout(r, 50));
"""
VIDEO_STATS = """
const all = [...(await pc.getStats()).values()];
const find = (type) => all.find((s) => s.type == type && s.kind == "video") ?? {};
const pair = all.find((s) => s.type == "candidate-pair" && s.nominated) ?? {};
return [find("inbound-rtp"), find("outbound-rtp"), pair]"""


async def echo(track, levels):
    track.on_key_frame_request = track.request_key_frame
    async for packet in track:
        levels.add(packet.audio_level)
        track.send_packet(packet)


async def test_chromiums_video_is_echoed_through_loss(tmp_path):
    with fixtures.network(rtt=0.04) as net:
        async with fixtures.chromium(net.client) as browser:
            (tmp_path / "page.html").write_text("<body>")
            await browser.open((tmp_path / "page.html").as_uri())
            with net.server.entered():
                port = await aio.Port.open([net.server.ip])
            async with port, asyncio.timeout(120), asyncio.TaskGroup() as tasks:
                call, levels = aio.Call(port, warp.Session(warp.Config.server())), set()
                answer = call.accept_offer(await browser.evaluate(START))
                for track in call.tracks:
                    tasks.create_task(echo(track, levels))
                await browser.evaluate(
                    "await pc.setRemoteDescription({type: 'answer', sdp: args[0]})", answer
                )
                await call.connected()
                net.reset(Link(rtt=0.04, loss=0.05))
                video, got = call.tracks[1], {}
                assert video.codecs[0].name == "VP8"
                while got.get("framesDecoded", 0) < 150:
                    await asyncio.sleep(0.5)
                    got, sent, pair = await browser.evaluate(VIDEO_STATS)
                ours = video.stats
                call.abort()
    assert got["framesDecoded"] > 0.85 * sent["framesSent"]
    assert sent["nackCount"] and ours.packets_repaired >= 0.8 * ours.packets_lost > 0
    assert got["nackCount"] and got["retransmittedPacketsReceived"] and ours.packets_resent
    assert got["keyFramesDecoded"] <= 3
    assert pair["availableOutgoingBitrate"] > 300_000  # Where it starts, without our feedback.
    assert len(levels - {None}) > 1
    assert ours.rtt >= 0.04


@pytest.mark.parametrize("name", ["PCMU", "G722"])
async def test_chromium_without_opus_is_heard_and_spoken_to_by_ticket(name):
    audio = needs.module("warp.audio")
    from tests.audio.helpers import pitch, tone

    heard = asyncio.Queue()

    async def talk(call):
        async with audio.Audio(call.audio, 16000) as sound:
            sound.play(tone(1) * 100)
            async for pcm in sound:
                heard.put_nowait(pcm if audio.level(pcm) > -20 else b"")

    with fixtures.network() as net:
        with net.server.entered():
            port = await aio.Port.open([net.server.ip])
        async with port, Server(port, talk) as server, fixtures.chromium(net.client) as browser:
            answer = server.issue(await browser.evaluate(ONE_CODEC, name))
            assert f"{name}/8000" in answer.sdp
            await browser.evaluate(HEAR, answer.sdp)
            async with asyncio.timeout(60):
                sound = b""
                while len(sound) < 16000:
                    sound += await heard.get()
    assert pitch(sound, 16000) == pytest.approx(660, abs=30)


@asynccontextmanager
async def ffmpeg(answer, tmp_path):
    """Gives the process, which posts its offers to `answer`."""
    needs.module("av")

    async def post(request):
        text = await answer(await request.text())
        return web.Response(status=201, text=text, content_type="application/sdp")

    app = web.Application()
    app.router.add_post("/", post)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    (pem := tmp_path / "ffmpeg.pem").write_bytes(Certificate.generate().to_pem())
    arguments = f"http://127.0.0.1:{runner.addresses[0][1]}/", pem, str(RUNS)
    script = Path(__file__).with_name("publisher.py")
    child = await asyncio.create_subprocess_exec(
        sys.executable, script, *arguments, stdout=asyncio.subprocess.PIPE, env={}
    )
    try:
        async with asyncio.timeout(200):
            yield child
    finally:
        if child.returncode is None:
            child.kill()
        await child.wait()
        await runner.cleanup()


async def published(child):
    return [[int(count) for count in line.split()] async for line in child.stdout]


def decoded_pictures(packets):
    av, codecs = needs.module("av"), needs.module("aiortc.codecs")
    decoder, pictures = av.CodecContext.create("h264", "r"), {}
    for packet in packets:
        pictures.setdefault(packet.timestamp, []).append(codecs.h264_depayload(packet.payload))
    coded = [*(av.Packet(b"".join(parts)) for parts in pictures.values()), None]
    return sum(not frame.is_corrupt for packet in coded for frame in decoder.decode(packet))


async def test_ffmpeg_publishes_to_a_listener(tmp_path):
    async with warp.listen("127.0.0.1") as listener:
        calls = []

        async def answer(offer):
            text, call = listener.answer(offer)
            calls.append(call)
            return text

        async with ffmpeg(answer, tmp_path) as child:
            assert await published(child) == [[20, 10]] * RUNS
    got = [[[packet async for packet in track] for track in call.tracks] for call in calls]
    assert [[len(audio), decoded_pictures(video)] for audio, video in got] == [[20, 10]] * RUNS


async def test_ffmpeg_publishes_to_the_aiortc_class(tmp_path):
    aiortc, connections, counting = needs.module("aiortc"), [], []
    from warp.integrations.aiortc import RTCPeerConnection

    async def count(track):
        frames = 0
        with pytest.raises(aiortc.mediastreams.MediaStreamError):
            while await track.recv():
                frames += 1
        return frames

    async def answer(offer):
        connections.append(pc := RTCPeerConnection(aiortc.RTCConfiguration([]), port=port))
        pc.on("track", lambda track: counting.append(asyncio.create_task(count(track))))
        await pc.setRemoteDescription(aiortc.RTCSessionDescription(offer, "offer"))
        await pc.setLocalDescription()
        return pc.localDescription.sdp

    async with await aio.Port.open(["127.0.0.1"]) as port:
        try:
            async with ffmpeg(answer, tmp_path) as child:
                assert await published(child) == [[20, 10]] * RUNS
            stats = [(await pc.getStats()).values() for pc in connections]
        finally:
            await asyncio.gather(*(pc.close() for pc in connections))
    sound = (s for each in stats for s in each if s.type == "inbound-rtp" and s.kind == "audio")
    assert [s.packetsReceived for s in sound] == [20] * RUNS
    frames = await asyncio.gather(*counting)
    assert frames[1::2] == [10] * RUNS
    assert min(frames[::2]) >= 15  # aiortc's jitter buffer never gives up its last frames.
