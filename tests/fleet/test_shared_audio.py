"""Many calls' audio on one WebSocket, with our backend and with one on another library."""

import asyncio
import json
import struct
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import aiohttp
import pytest

from instant_connect.backend import Backend
from instant_connect.fleet.shared_audio import WINDOW
from interop.bench._fleet import Talker, frame
from interop.bench._processes import LOOPBACK
from tests import needs
from tests.fleet.support import behind, counter, eventually, transceiver, websocket_of
from warp.testing import virtual

SHARED = "warp-shared-audio.v1"
AUDIO, OPEN, CREDIT, CLOSE = range(4)


def record(stream, kind, body):
    return struct.pack("!QBH", stream, kind, len(body)) + body


def records(message):
    while message:
        stream, kind, size = struct.unpack_from("!QBH", message)
        yield stream, kind, message[11 : 11 + size]
        message = message[11 + size :]


@asynccontextmanager
async def foreign(credit=1 << 20, address="{}:{}"):
    """An echo on `websockets`, which uses none of our code."""
    needs.module("websockets")
    from websockets.asyncio.server import serve
    from websockets.exceptions import ConnectionClosed

    seen = SimpleNamespace(sockets=[], messages=[], streams=[], events=[])

    async def handle(socket):
        with suppress(ConnectionClosed):
            if socket.subprotocol == SHARED:
                seen.sockets.append(socket)
                async for message in socket:
                    seen.messages.append(list(records(message)))
                    if replies := b"".join(reply(*each) for each in records(message)):
                        await socket.send(replies)
            else:
                seen.events.append(socket)
                await socket.recv()
                peer = address.format(*socket.remote_address)
                await socket.send(json.dumps({"type": "accept", "shared_audio": "a", "peer": peer}))
                await socket.wait_closed()

    def reply(stream, kind, body):
        if kind == OPEN:
            seen.streams.append(stream)
            return record(stream, CREDIT, credit.to_bytes(4)) if credit else b""
        return record(stream, AUDIO, b"\x01" + body[7:]) if kind == AUDIO else b""

    async with (
        serve(handle, LOOPBACK, 0, subprotocols=["warp-events.v1", SHARED]) as server,
        transceiver(primary=server.sockets[0].getsockname()[1]) as seen.node,
    ):
        yield seen


def audio_transports(backend):
    return {websocket_of(call._link.audio) for call in backend.calls.values()}


@virtual
async def test_calls_share_writes_and_each_hears_only_itself():
    async with foreign() as seen:
        calls = await asyncio.gather(*(seen.node.call() for _ in range(20)))
        heard = [[] for _ in calls]
        for call, own in zip(calls, heard, strict=True):
            call.on_media = lambda _, packet, own=own: own.append(packet.payload)
        await asyncio.sleep(0.1)
        for tick in range(5):
            for number, call in enumerate(calls):
                call.audio.send(frame(100 * number + tick))
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.2)
        assert heard == [[frame(100 * n + tick) for tick in range(5)] for n in range(20)]
        assert len(seen.sockets) == 1 and max(map(len, seen.messages)) > 10


@virtual
async def test_the_socket_closes_with_its_last_call_and_opens_for_the_next():
    async with behind(counter) as node:
        backend = node.backends["primary"]
        for _ in range(2):
            talkers = [Talker(await node.call()) for _ in range(2)]
            await talkers[0].hear()
            assert len(audio_transports(backend)) == len(backend._shared) == 1
            await talkers[0].call.close()
            await talkers[1].hear()
            await talkers[1].call.close()
            await eventually(lambda: not backend._shared)


@virtual
async def test_behind_a_proxy_each_call_has_a_socket_of_its_own():
    async def pipe(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def forward(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*backend.address)
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    async with (
        Backend(counter, port=0) as backend,
        await asyncio.start_server(forward, LOOPBACK) as proxy,
    ):
        async with transceiver(primary=proxy.sockets[0].getsockname()[1]) as node:
            for _ in range(2):
                await Talker(await node.call()).hear()
            assert len(audio_transports(backend)) == 2 and not backend._shared
        await asyncio.sleep(0.1)


@virtual
async def test_a_call_whose_queue_is_full_holds_up_no_other(monkeypatch):
    monkeypatch.setattr("instant_connect.transceiver.link.MAX_AHEAD", WINDOW)
    reply = [frame(number, 1000) for number in range(2000)]

    async def application(call):
        if await call.channel.receive() == "reply":
            assert all(call.audio.send(payload, samples=960) for payload in reply)
            await call.wait_closed()
        async for packet in call.audio:
            call.audio.send_packet(packet)

    async with behind(application) as node:
        listener, heard = await node.call(), []
        listener.on_media = lambda _, packet: heard.append(packet.payload)
        await listener.channel.send("reply")
        await asyncio.sleep(0.5)
        [call] = node.backends["primary"].calls.values()
        talker = Talker(await node.call())
        await talker.call.channel.send("echo")
        await talker.hear(timeout=0.5)
        assert call._link.audio.unsent
        talker.stop()
        await eventually(lambda: len(heard) == len(reply), timeout=45)
        assert heard == reply


@virtual
async def test_input_stops_at_the_credit_and_the_newest_frames_follow():
    async with foreign(credit=1) as seen:
        talker = Talker(await seen.node.call())
        await asyncio.sleep(4)
        talker.stop()
        await asyncio.sleep(0.1)
        assert len(talker.numbers) == 1
        await seen.sockets[0].send(record(seen.streams[0], CREDIT, WINDOW.to_bytes(4)))
        await asyncio.sleep(3)
        assert talker.numbers[1:] == list(range(talker.sent - 100, talker.sent))


@virtual
async def test_a_stream_that_overdraws_its_credit_ends_only_its_own_call(monkeypatch):
    monkeypatch.setattr("instant_connect.transceiver.link.MAX_AHEAD", WINDOW)
    async with foreign() as seen:
        flooded, other = await seen.node.call(), Talker(await seen.node.call())
        await other.hear()
        for _ in range(40):
            await seen.sockets[0].send(record(seen.streams[0], AUDIO, b"\x06" + frame(0, 999)) * 50)
        assert (await flooded.wait_closed()).error
        await other.hear()


@pytest.mark.parametrize("breaks", ["text", b"", b"\0" * 10, record(1, AUDIO, b"abc")[:-1], None])
@virtual
async def test_a_broken_socket_ends_its_calls_with_an_error_and_the_next_call_works(breaks):
    async with foreign() as seen:
        talkers = [Talker(await seen.node.call()) for _ in range(2)]
        await talkers[1].hear()
        await (seen.sockets[0].close(1011) if breaks is None else seen.sockets[0].send(breaks))
        for talker in talkers:
            assert "backend-lost" in str(await talker.call.wait_closed())
        await Talker(await seen.node.call()).hear()


@virtual
async def test_a_farewell_is_played_although_the_backend_closes_its_sockets():
    async with foreign() as seen:
        call, heard = await seen.node.call(), []
        call.on_media = lambda _, packet: heard.append(packet.payload)
        [stream], farewell = await eventually(lambda: seen.streams), list(map(frame, range(50)))
        for message in *(b"\x01" + payload for payload in farewell), b"\x03":
            await seen.sockets[0].send(record(stream, AUDIO, message))
        await seen.sockets[0].close()
        await seen.events[0].close()
        assert not (await call.wait_closed()).error and heard == farewell


@pytest.mark.parametrize("address", ["::ffff:{}:{}", "[::FFFF:{}]:{}"])
@virtual
async def test_a_dual_stack_sockets_name_for_the_transceiver_is_understood(address):
    async with foreign(address=address) as seen:
        await Talker(await seen.node.call()).hear()
        assert len(seen.sockets) == 1


@virtual
async def test_a_handlers_frame_leaves_before_the_handler_can_block():
    async with behind(counter) as node:
        talkers = [Talker(await node.call()) for _ in range(20)]
        await talkers[-1].hear()
        backend = node.backends["primary"]
        [call, *_], [shared] = backend.calls.values(), backend._shared
        assert call.audio.send(frame(0)) and not (shared._batch or shared.socket.unsent)


@virtual
async def test_records_of_an_unknown_kind_or_stream_are_ignored():
    async with foreign() as seen:
        talker = Talker(await seen.node.call())
        await talker.hear()
        junk = record(seen.streams[0], 200, b"new") + record(99, AUDIO, b"") + record(98, OPEN, b"")
        await seen.sockets[0].send(junk)
        await talker.hear()


@virtual
async def test_a_stream_that_never_gets_credit_fails_its_call():
    async with foreign(credit=0) as seen:
        assert "backend-lost" in str(await (await seen.node.call()).wait_closed())


@virtual
async def test_a_socket_that_falls_silent_is_given_up():
    async with foreign() as seen:
        talker = Talker(await seen.node.call())
        await talker.hear()
        seen.sockets[0].transport.pause_reading()
        seen.sockets[0].keepalive_task.cancel()
        async with asyncio.timeout(45):
            assert "backend-lost" in str(await talker.call.wait_closed())
        seen.sockets[0].transport.abort()


@virtual
async def test_the_library_refuses_strangers_and_closes_the_stream_of_an_unknown_link():
    async with Backend(counter, port=0, token="t") as backend, aiohttp.ClientSession() as http:
        url, own = "ws://{}:{}/".format(*backend.address), backend._accept.shared_audio
        for query, status in (f"shared={own}", 401), ("token=t&shared=other", 404):
            with pytest.raises(aiohttp.WSServerHandshakeError, match=str(status)):
                await http.ws_connect(f"{url}?{query}", protocols=[SHARED])
        async with http.ws_connect(f"{url}?token=t&shared={own}", protocols=[SHARED]) as socket:
            await socket.send_bytes(record(7, OPEN, b"ended") + record(7, CREDIT, bytes(4)))
            assert await socket.receive_bytes() == bytes.fromhex("0000000000000007 03 0002 03e8")
