"""Across a test network: `warp serve`, browsers, a TURN server and the examples.

Nothing is timed. To show that one round trip is enough, the path drops everything from the client
but its hello, so it cannot reply to anything that it has heard.
"""

import asyncio
import subprocess
import sys
from array import array
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import aiortc
import av
import pytest
import pytest_asyncio
from aiortc import AudioStreamTrack, RTCConfiguration, RTCIceServer, RTCIceTransportPolicy

from instant_connect import signalling_app
from instant_connect.aiortc import AiortcServer
from interop.bench import _aiortc as app
from interop.bench._serve import Page, Served
from interop.net import Link
from tests import needs
from tests.integrations.aiortc.support import collect, frame, is_hello, stats
from tests.interop import fixtures
from warp import aio
from warp.integrations.aiortc import RTCPeerConnection
from warp.sped import DATA
from warp.stun import Message
from warp.wire import Kind, classify

pytestmark = pytest.mark.asyncio(loop_scope="module")

LINK = Link(rtt=0.02)
ECHOED = """
channel.send("ping");
await until(() => messages.some(([data]) => data === "ping"));
await until(async () => {
  const inbound = [...(await pc.getStats()).values()].filter((s) => s.type === "inbound-rtp");
  return inbound.some((s) => s.framesDecoded > 2) && inbound.some((s) => s.totalAudioEnergy > 1e-3);
});
"""


@pytest.fixture(scope="module")
def network():
    with fixtures.network(rtt=LINK.rtt) as made:
        yield made


@pytest.fixture(autouse=True)
def _clear_path(network):
    network.reset(LINK)


class Tone(AudioStreamTrack):
    async def recv(self):
        made = await super().recv()
        made.planes[0].update(array("h", ([8000] * 8 + [-8000] * 8) * (made.samples // 16)))
        return made


def only_hellos(network):
    client = network.client.ip
    network.reset(Link(rtt=LINK.rtt, drop=lambda _, d: d.source[0] == client and not is_hello(d)))


@asynccontextmanager
async def closing(pc):
    try:
        yield pc
    finally:
        await pc.close()


async def test_warp_serves_greeting_and_audio_answer_the_first_flight(network, tmp_path):
    served = Served(network, tmp_path)
    await served.start()

    async def signal(offer):
        return (await served.request("POST", "/calls?dcid=0", offer))[0]

    only_hellos(network)
    async with closing(RTCPeerConnection()) as pc:
        pc.addTrack(Tone())
        track = collect(pc, "track")
        assert (await app.call(pc, network.client, signal))[0] == "hello"
        async with asyncio.timeout(60):
            while not await stats(pc, "inbound-rtp"):
                await asyncio.sleep(0.01)
        # The amplification limit may allow fewer packets than the jitter buffer wants for a frame.
        network.reset(LINK)
        echo = await track()
        async with asyncio.timeout(60):  # The early frames are silence.
            while max(memoryview((heard := await frame(echo)).planes[0]).cast("h")[:960]) < 2000:
                assert heard.sample_rate == 48000
        assert (pc.features.sped, pc.features.snap) == (True, True)
    # With no configuration, aiortc would have asked a public STUN server, or its DNS.
    assert {crossing.datagram.destination[0] for crossing in network.crossings} == {
        network.client.ip,
        network.server.ip,
    }


@pytest.mark.parametrize("early", [True, False])
async def test_nothing_leaves_early_unless_asked(network, early):
    def finishes(_, datagram):
        """Later checks pass, since an address that is not proven gets only a few packets."""
        if datagram.source[0] != network.client.ip or is_hello(datagram):
            return False
        stun = classify(datagram.payload) is Kind.STUN
        return not stun or bool(Message.decode(datagram.payload).attributes.get(DATA))

    network.reset(Link(rtt=LINK.rtt, drop=finishes))
    server = RTCPeerConnection(lite=True, early_data=early)
    async with closing(server), closing(RTCPeerConnection()) as pc:
        server.addTrack(AudioStreamTrack())
        pc.addTransceiver("audio", "recvonly")
        track = collect(pc, "track")
        call = asyncio.create_task(
            app.call(pc, network.client, partial(app.answer, server, network.server))
        )
        if not early:
            changed = collect(pc, "connectionstatechange")
            while pc.connectionState != "connected":
                await changed()
            await asyncio.sleep(5 * LINK.rtt)
            assert (call.done(), await stats(pc, "inbound-rtp")) == (False, [])
            network.reset(LINK)
        assert (await call)[0] == "hello"
        await frame(await track())
        assert server.connectionState == ("connecting" if early else "connected")


async def test_ice_servers_give_a_relayed_call(network, tmp_path):
    ip = network.server.ip
    options = f"-n -L {ip} -E {ip} -a -r test -u user:secret --no-tls --no-dtls --no-cli -l stdout"
    files = ["--db", tmp_path / "db", "--pidfile", tmp_path / "pid"]
    turn = network.server.popen(
        [needs.program("turnserver"), *options.split(), *files], stdout=subprocess.DEVNULL
    )
    servers = [RTCIceServer([f"stun:{ip}", f"turn:{ip}"], "user", "secret")]
    await listening(network.server, 3478)
    pc = RTCPeerConnection(RTCConfiguration(servers, RTCIceTransportPolicy.RELAY))
    async with closing(pc), closing(app.make(aiortc.RTCPeerConnection)) as peer:
        signal = partial(app.answer, peer, network.server)
        assert (await app.call(pc, network.client, signal))[0] == "hello"
        candidates = pc.sctp.transport.transport.iceGatherer.getLocalCandidates()
        assert [(candidate.type, candidate.ip) for candidate in candidates] == [("relay", ip)]
    network.server.stop(turn)


async def listening(host, port, ip=None):
    async with asyncio.timeout(60):
        while True:
            with host.socket_factory((2, 1, 0)) as probe:
                if probe.connect_ex((ip or host.ip, port)) == 0:
                    return
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("server", ["aiortc_server.py", "aiortc_tickets.py"])
async def test_the_examples(network, tmp_path, server):
    host, examples, recording = network.client, needs.ROOT / "examples", tmp_path / "echo.mkv"
    process = host.popen([sys.executable, examples / server, "8081"], stdout=subprocess.DEVNULL)
    try:
        await listening(host, 8081, "127.0.0.1")
        command = [sys.executable, examples / "aiortc_client.py", "http://127.0.0.1:8081"]
        client = host.popen([*command, recording], stdout=subprocess.PIPE, text=True)
        output, _ = await asyncio.to_thread(client.communicate)
        process.terminate()
        assert await asyncio.to_thread(process.wait, 60) == 0
    finally:
        host.stop(process)
    assert client.returncode == 0
    assert output.startswith("hello ping\nFeatures(sped=True, snap=True, dtls_version='1.3'")
    with av.open(recording) as container:
        assert {type(frame) for frame in container.decode()} == {av.AudioFrame, av.VideoFrame}


class TestBrowsers:
    @pytest_asyncio.fixture(
        scope="class", loop_scope="module", params=["warp", "stock", fixtures.slow("firefox")]
    )
    @classmethod
    async def browser(cls, network, request):
        launch = partial(fixtures.chromium, warp=request.param == "warp")
        launch = fixtures.firefox if request.param == "firefox" else launch
        network.reset(LINK)
        async with launch(network.client) as browser, app.website(network.server) as url:
            browser.warp, browser.url = request.param == "warp", url
            yield browser

    @pytest.mark.parametrize("lite", [False, True])
    async def test_a_server_echoes_audio_video_and_data(self, network, browser, lite):
        await browser.open(browser.url)
        async with closing(RTCPeerConnection(lite=lite, early_data=lite)) as pc:
            answer = await app.answer(
                pc, network.server, await app.browser_offer(browser, media=True)
            )
            if lite and browser.warp:
                only_hellos(network)
            assert (await app.browser_answer(browser, answer))[0] == "hello"
            network.reset(LINK)
            await browser.evaluate(ECHOED)
            features = pc.features
            assert (features.sped, features.snap) == (browser.warp, browser.warp)
            assert features.dtls_version == "1.3"

    async def test_a_browser_answers_our_offer(self, network, browser):
        await browser.open(browser.url)
        script = """
        const pc = (globalThis.pc = new RTCPeerConnection());
        const channel = pc.createDataChannel("", { negotiated: true, id: 0 });
        channel.onopen = () => channel.send("hello");
        await pc.setRemoteDescription({ type: "offer", sdp: args[0] });
        const stream = await navigator.mediaDevices.getUserMedia({ audio: true, video: true });
        for (const track of stream.getTracks()) pc.addTrack(track);
        await pc.setLocalDescription();
        return pc.localDescription.sdp;
        """
        async with closing(RTCPeerConnection()) as pc:
            track = collect(pc, "track")
            pc.addTransceiver("audio", "recvonly")
            pc.addTransceiver("video", "recvonly")
            signal = partial(browser.evaluate, script)
            assert (await app.call(pc, network.server, signal))[0] == "hello"
            assert (await frame(await track())).samples
            assert (await frame(await track())).width
            assert (pc.features.sped, pc.features.snap) == (browser.warp, browser.warp)

    async def test_a_ticket_starts_a_call_without_signalling(self, network, browser):
        async def setup(call):
            call.pc.on("track", call.pc.addTrack)
            call.channel.on("open", lambda: call.channel.send("hello"))
            call.channel.on("message", call.channel.send)

        with network.server.entered():
            port = await aio.Port.open([network.server.ip])
        async with (
            port,
            AiortcServer(port, setup, early_data=True) as server,
            app.website(network.server, signalling_app(server), 80) as url,
        ):
            page = Page(browser, SimpleNamespace(url=url.removesuffix(":80/")))
            await page.open()
            await page.prepare("instant", silent=True)
            if browser.warp:
                only_hellos(network)
            call = await page.click()
            assert (call["first"], call["instant"]) == ("hello", True)
            network.reset(LINK)
            assert (await page.echo())[0] == "ping"
            await browser.evaluate("""
            for (;;) {
              const stats = [...(await state.call.pc.getStats()).values()];
              if (stats.some((s) => s.type === "inbound-rtp" && s.packetsReceived > 5)) return;
              await new Promise((resolve) => setTimeout(resolve, 20));
            }
            """)
