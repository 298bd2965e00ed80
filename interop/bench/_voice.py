"""Servers that the fleet's benchmarks start: `python -m interop.bench._voice KIND PORT ARGUMENT`.

`backend PORT LEAD` sends LEAD frames of silence and then echoes the client's, so it speaks at the
client's rate but ahead of time, as a speech model does.

The others take the backend's URL, and do a transceiver's work on audio: they pass each frame to the
backend, and pace what comes back. `aiortc` opens a WebSocket for each call, and `aiortc-shared` one
for all calls. `flat` shares one too, and does no more than the work takes.
"""

import asyncio
import itertools
import json
import sys
from collections import deque
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import picows
from aiohttp import web
from yarl import URL

from instant_connect.fleet import websocket
from instant_connect.fleet.link_socket import LinkSocket, Write
from instant_connect.fleet.protocol import AUDIO, INPUT, SHARED_AUDIO, Input, Output
from instant_connect.fleet.shared_audio import SharedAudio
from instant_connect.transceiver.audio_pool import AudioPool
from interop.bench import _flat
from warp.rtp.packet import HEADER, VERSION
from warp.wire import format_address

_SILENCE = b"\xf8\xff\xfe"
_FRAME, _LIVE = bytes([Output.FRAME]), int(Input.LIVE)
_BINARY = picows.WSMsgType.BINARY
_SUBPROTOCOL = "Sec-WebSocket-Protocol"


class _Echo:
    """One call's audio. It must cost less than the transceiver, since it shares the load's core."""

    def __init__(self, lead: int) -> None:
        self._unsent = lead
        self.socket = LinkSocket(AUDIO, self._take, lambda: True, lambda: None)

    def _take(self, data: bytes | None) -> None:
        if data and data[0] == _LIVE:
            while self._unsent:
                self.socket.send(_FRAME + _SILENCE)
                self._unsent -= 1
            self.socket.send(_FRAME + data[INPUT.size :])


class _Events(picows.WSListener):
    def on_ws_frame(self, transport: picows.WSTransport, frame: picows.WSFrame) -> None:
        if frame.msg_type is picows.WSMsgType.TEXT:
            peer = format_address(transport.underlying_transport.get_extra_info("peername"))
            if reply := _reply(json.loads(frame.get_payload_as_bytes()), peer):
                transport.send(picows.WSMsgType.TEXT, json.dumps(reply).encode())
        elif frame.msg_type is picows.WSMsgType.CLOSE:
            transport.send_close(picows.WSCloseCode.OK)
            transport.disconnect()


def _reply(event: dict[str, Any], peer: str) -> dict[str, Any] | None:
    hello = event | {"type": "message", "text": "hello", "early": True}
    accept = {"type": "accept", "shared_audio": "only", "peer": peer}
    replies: dict[str, dict[str, Any]] = {"start": accept, "channel": hello}
    return event if event["type"] == "message" else replies.get(event["type"])


async def backend(port: int, lead: int) -> None:
    def accept(request: picows.WSUpgradeRequest) -> picows.WSUpgradeResponseWithListener:
        chosen = request.headers[_SUBPROTOCOL]
        listener: picows.WSListener = _Events()
        if chosen == AUDIO:
            listener = websocket.WebSocket(_Echo(lead).socket)
        elif chosen == SHARED_AUDIO:
            shared = SharedAudio(lambda _: None, lambda _: _Echo(lead).socket)
            listener = websocket.WebSocket(shared.socket)
        response = picows.WSUpgradeResponse.create_101_response({_SUBPROTOCOL: chosen})
        return picows.WSUpgradeResponseWithListener(response, listener)

    server = await picows.ws_create_server(accept, "127.0.0.1", port)
    print("Running on", port)
    await server.serve_forever()


class _Speech(picows.WSListener):
    def __init__(self, take: Callable[[bytes], None]) -> None:
        self._take = take

    def on_ws_frame(self, transport: picows.WSTransport, frame: picows.WSFrame) -> None:
        if frame.msg_type is _BINARY:
            self._take(frame.get_payload_as_bytes())


async def _dial(url: str, pool: AudioPool | None, take: Callable[[Any], None]) -> Write:
    """Open one call's audio to the backend, and return what sends on it."""
    if pool:
        await pool.join(URL(url), "", audio := LinkSocket(AUDIO, take, lambda: True, lambda: None))
        return audio.send
    headers = {_SUBPROTOCOL: AUDIO}
    socket, _ = await picows.ws_connect(lambda: _Speech(take), url, extra_headers=headers)
    return partial(socket.send, _BINARY)


class _Undecoded:
    """Stands in for the queue to aiortc's decoder thread, which it has no option to do without."""

    def __init__(self, send: Write) -> None:
        self._send = send

    def put(self, item: Any) -> None:
        if item:
            frame = item[1]
            self._send(INPUT.pack(_LIVE, 0, frame.timestamp) + frame.data)

    def get(self) -> None:
        """Ends the thread."""


def aiortc(backend_url: str, pool: AudioPool | None) -> web.Application:
    import aioice.ice
    import av
    from aiortc import MediaStreamTrack, RTCConfiguration, RTCPeerConnection, RTCSessionDescription

    aioice.ice.get_host_addresses = lambda use_ipv4, use_ipv6: ["127.0.0.1"]
    time_base, calls = Fraction(1, 48_000), []

    class Paced(MediaStreamTrack):
        kind = "audio"

        def __init__(self) -> None:
            super().__init__()
            self.messages: asyncio.Queue[bytes] = asyncio.Queue()
            self._count, self._start = 0, 0.0

        async def recv(self) -> "av.Packet[Any]":
            now = asyncio.get_running_loop().time
            if self._count:
                await asyncio.sleep(self._start + self._count * 0.02 - now())
            packet = av.Packet((await self.messages.get())[1:])
            self._start = self._start or now()
            packet.pts, packet.time_base = self._count * 960, time_base
            self._count += 1
            return packet

    async def answer(request: web.Request) -> web.Response:
        connection, speech = RTCPeerConnection(RTCConfiguration(iceServers=[])), Paced()
        send = await _dial(backend_url, pool, speech.messages.put_nowait)
        calls.append(connection)
        await connection.setRemoteDescription(RTCSessionDescription(await request.text(), "offer"))
        connection.addTrack(speech)
        [receiver] = connection.getReceivers()
        vars(receiver)["_RTCRtpReceiver__decoder_queue"] = _Undecoded(send)
        await connection.setLocalDescription(await connection.createAnswer())
        return web.Response(status=201, text=connection.localDescription.sdp)

    app = web.Application()
    app.router.add_post("/calls", answer)
    return app


class _FlatSpeech:
    def __init__(self, send: _flat.Take) -> None:
        self.messages: deque[bytes] = deque()
        self._send = send
        self._count = 0

    def play(self) -> None:
        if self.messages:
            self._count = count = self._count + 1
            header = HEADER.pack(VERSION, 111, count & 0xFFFF, count * 960, 1)
            self._send(header + self.messages.popleft()[1:])


async def flat(port: int, backend_url: str) -> None:
    """Each call plays in one of twenty slots, which come round every 20 ms."""
    slots: list[list[_FlatSpeech]] = [[] for _ in range(20)]
    next_slot, loop, pool = itertools.cycle(slots), asyncio.get_running_loop(), AudioPool()

    async def connect(send: _flat.Take) -> _flat.Take:
        next(next_slot).append(speech := _FlatSpeech(send))
        forward = await _dial(backend_url, pool, speech.messages.append)
        header = INPUT.pack(_LIVE, 0, 0)
        return lambda packet: forward(header + packet[12:])

    def tick(number: int, start: float) -> None:
        while start + number / 1000 <= loop.time():
            for speech in slots[number % len(slots)]:
                speech.play()
            number += 1
        loop.call_at(start + number / 1000, tick, number, start)

    tick(0, loop.time())
    await _flat.serve(connect, port)


if __name__ == "__main__":
    kind, port, argument = sys.argv[1:]
    if kind == "backend":
        asyncio.run(backend(int(port), int(argument)))
    elif kind == "flat":
        asyncio.run(flat(int(port), argument))
    else:
        app = aiortc(argument, AudioPool() if kind == "aiortc-shared" else None)
        web.run_app(app, host="127.0.0.1", port=int(port), access_log=None)
