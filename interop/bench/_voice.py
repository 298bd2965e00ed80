"""Servers that the fleet's benchmarks start: `python -m interop.bench._voice KIND PORT ARGUMENT`.

`backend PORT LEAD` sends LEAD frames of silence and then echoes the client's, so it speaks at the
client's rate but ahead of time, as a speech model does. `aiortc PORT URL` does a transceiver's work
on audio: it passes each frame to the backend at URL, and paces what comes back. `flat PORT URL`
does the same with no more than it takes.
"""

import asyncio
import itertools
import json
import sys
from collections import deque
from fractions import Fraction
from typing import Any

import picows
from aiohttp import web

from instant_connect.fleet.protocol import AUDIO, INPUT, Input, Output
from interop.bench import _flat
from warp.rtp.packet import HEADER, VERSION

_SILENCE = b"\xf8\xff\xfe"
_FRAME, _LIVE = bytes([Output.FRAME]), int(Input.LIVE)
_BINARY = picows.WSMsgType.BINARY
_SUBPROTOCOL = "Sec-WebSocket-Protocol"


class _Backend(picows.WSListener):
    """One socket. It must cost less than the transceiver, since it shares a core with the load."""

    def __init__(self, lead: int) -> None:
        self._unsent = lead

    def on_ws_frame(self, transport: picows.WSTransport, frame: picows.WSFrame) -> None:
        data = frame.get_payload_as_bytes()
        if frame.msg_type is _BINARY and data[0] == _LIVE:
            while self._unsent:
                transport.send(_BINARY, _FRAME + _SILENCE)
                self._unsent -= 1
            transport.send(_BINARY, _FRAME + data[INPUT.size :])
        elif frame.msg_type is picows.WSMsgType.TEXT:
            if reply := _reply(json.loads(data)):
                transport.send(picows.WSMsgType.TEXT, json.dumps(reply).encode())
        elif frame.msg_type is picows.WSMsgType.CLOSE:
            transport.send_close(picows.WSCloseCode.OK)
            transport.disconnect()


def _reply(event: dict[str, Any]) -> dict[str, Any] | None:
    hello = event | {"type": "message", "text": "hello", "early": True}
    replies: dict[str, dict[str, Any]] = {"start": {"type": "accept"}, "channel": hello}
    return event if event["type"] == "message" else replies.get(event["type"])


async def backend(port: int, lead: int) -> None:
    def accept(request: picows.WSUpgradeRequest) -> picows.WSUpgradeResponseWithListener:
        chosen = {_SUBPROTOCOL: request.headers[_SUBPROTOCOL]}
        response = picows.WSUpgradeResponse.create_101_response(chosen)
        return picows.WSUpgradeResponseWithListener(response, _Backend(lead))

    server = await picows.ws_create_server(accept, "127.0.0.1", port)
    print("Running on", port)
    await server.serve_forever()


class _Undecoded:
    """Stands in for the queue to aiortc's decoder thread, which it has no option to do without."""

    def __init__(self, backend: picows.WSTransport) -> None:
        self._backend = backend

    def put(self, item: Any) -> None:
        if item:
            frame = item[1]
            self._backend.send(_BINARY, INPUT.pack(_LIVE, 0, frame.timestamp) + frame.data)

    def get(self) -> None:
        """Ends the thread."""


class _Speech(picows.WSListener):
    def __init__(self) -> None:
        self.frames: asyncio.Queue[bytes] = asyncio.Queue()

    def on_ws_frame(self, transport: picows.WSTransport, frame: picows.WSFrame) -> None:
        self.frames.put_nowait(frame.get_payload_as_bytes()[1:])


def aiortc(backend_url: str) -> web.Application:
    import aioice.ice
    import av
    from aiortc import MediaStreamTrack, RTCConfiguration, RTCPeerConnection, RTCSessionDescription

    aioice.ice.get_host_addresses = lambda use_ipv4, use_ipv6: ["127.0.0.1"]
    time_base, calls = Fraction(1, 48_000), []

    class Paced(MediaStreamTrack):
        kind = "audio"

        def __init__(self, speech: _Speech) -> None:
            super().__init__()
            self._frames = speech.frames
            self._count, self._start = 0, 0.0

        async def recv(self) -> "av.Packet[Any]":
            now = asyncio.get_running_loop().time
            if self._count:
                await asyncio.sleep(self._start + self._count * 0.02 - now())
            packet = av.Packet(await self._frames.get())
            self._start = self._start or now()
            packet.pts, packet.time_base = self._count * 960, time_base
            self._count += 1
            return packet

    async def answer(request: web.Request) -> web.Response:
        connection, speech = RTCPeerConnection(RTCConfiguration(iceServers=[])), _Speech()
        socket, _ = await picows.ws_connect(
            lambda: speech, backend_url, extra_headers={_SUBPROTOCOL: AUDIO}
        )
        calls.append(connection)
        await connection.setRemoteDescription(RTCSessionDescription(await request.text(), "offer"))
        connection.addTrack(Paced(speech))
        [receiver] = connection.getReceivers()
        vars(receiver)["_RTCRtpReceiver__decoder_queue"] = _Undecoded(socket)
        await connection.setLocalDescription(await connection.createAnswer())
        return web.Response(status=201, text=connection.localDescription.sdp)

    app = web.Application()
    app.router.add_post("/calls", answer)
    return app


class _FlatSpeech(picows.WSListener):
    def __init__(self, send: _flat.Take) -> None:
        self._send = send
        self._frames: deque[bytes] = deque()
        self._count = 0

    def on_ws_frame(self, transport: picows.WSTransport, frame: picows.WSFrame) -> None:
        self._frames.append(frame.get_payload_as_bytes()[1:])

    def play(self) -> None:
        if self._frames:
            self._count = count = self._count + 1
            header = HEADER.pack(VERSION, 111, count & 0xFFFF, count * 960, 1)
            self._send(header + self._frames.popleft())


async def flat(port: int, backend_url: str) -> None:
    """Each call plays in one of twenty slots, which come round every 20 ms."""
    slots: list[list[_FlatSpeech]] = [[] for _ in range(20)]
    next_slot, loop = itertools.cycle(slots), asyncio.get_running_loop()

    async def connect(send: _flat.Take) -> _flat.Take:
        next(next_slot).append(speech := _FlatSpeech(send))
        socket, _ = await picows.ws_connect(
            lambda: speech, backend_url, extra_headers={_SUBPROTOCOL: AUDIO}
        )
        header = INPUT.pack(_LIVE, 0, 0)
        return lambda packet: socket.send(_BINARY, header + packet[12:])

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
        web.run_app(aiortc(argument), host="127.0.0.1", port=int(port), access_log=None)
