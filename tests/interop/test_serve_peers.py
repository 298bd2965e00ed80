"""Ordinary peers, which have no SPED and no SNAP, against `warp serve` and against our client."""

import asyncio
import subprocess
import sys

import aiohttp
import pytest

from interop.contract import Options, Status, encode_message
from interop.peers.serve import OPUS_SILENCE
from interop.peers.stacks import STACKS
from tests.interop import fixtures
from warp import aio, trace

MESSAGES = ["größer", bytes(range(256)) * 20]
PACKETS = 20
"""More than the silence with which the server may start."""


async def open_call(peer, host, role, version):
    use = {"channels", "audio", "dtls-1.3" if version == "1.3" else "dtls-1.2-only"}
    options = Options(role=role, ip=host.ip, use=frozenset(use), negotiated=False, greeting="hi")
    await peer.request("open", **options.to_json())
    return Status()


async def until(peer, status, messages, packets=0):
    async with asyncio.timeout(60):
        while len(status.messages) < messages or status.audio < packets:
            await asyncio.sleep(0.02)
            status.update(await peer.request("poll"))
            assert status.state != "failed", status.detail


async def call_the_server(network, peer, version):
    status = await open_call(peer, network.client, "offerer", version)
    offer = (await peer.request("offer", restart=False))["sdp"]
    network.reset(network.link)
    connector = aiohttp.TCPConnector(socket_factory=network.client.socket_factory)
    url, headers = f"http://{network.server.ip}:8080/calls", {"Content-Type": "application/sdp"}
    async with aiohttp.request("POST", url, data=offer, headers=headers, connector=connector) as r:
        await peer.request("accept", sdp=await r.text())
    await connector.close()
    await until(peer, status, 2)
    for message in MESSAGES:
        await peer.request("send", message=encode_message(message))
    await until(peer, status, 4, PACKETS)
    assert status.messages == ["hello", "hi", *MESSAGES]
    sessions = trace.analyse(network.capture()).sessions
    assert [s.dtls_version for s in sessions if s.flights] == [version]
    await peer.request("close")


async def answer_our_client(network, peer, version):
    status = await open_call(peer, network.client, "answerer", version)

    async def signal(offer):
        return (await peer.request("answer", sdp=offer))["sdp"]

    with network.server.entered():
        hosts = [network.server.ip]
        async with aio.connect(signal, channel_id=None, audio=True, hosts=hosts) as call:
            assert call.features.dtls_version == version
            assert await call.channel.receive() == "hi"
            for count, message in enumerate(MESSAGES, 1):
                await call.channel.send(message)
                await until(peer, status, count)
                await peer.request("send", message=encode_message(status.messages[-1]))
                assert await call.channel.receive() == message
            async for _ in call.audio:
                call.audio.send(OPUS_SILENCE)
                status.update(await peer.request("poll"))
                if status.audio >= PACKETS:
                    break
    assert status.audio >= PACKETS
    await peer.request("close")


@pytest.mark.parametrize(
    ("name", "versions"),
    [
        ("chromium-stock", ["1.3"]),
        fixtures.slow("firefox", ["1.3", "1.2"]),
        ("aiortc", ["1.3", "1.2"]),
        fixtures.slow("gstreamer", ["1.2"]),
    ],
    ids=["chromium", "firefox", "aiortc", "gstreamer"],
)
async def test_messages_and_audio_come_back(name, versions):
    start = fixtures.require(STACKS[name].prepare)
    with fixtures.network(rtt=0.01) as network:
        command = [sys.executable, "-m", "warp.cli", "serve", "--host", network.server.ip]
        with network.server.popen(command, stdout=subprocess.PIPE).stdout as output:
            async with start(network.client) as peer:
                assert output.readline().startswith(b"Serving")
                for version in versions:
                    await call_the_server(network, peer, version)
                    await answer_our_client(network, peer, version)
