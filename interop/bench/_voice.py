"""Servers that the fleet's benchmarks start: `python -m interop.bench._voice KIND PORT LEAD`.

Each sends LEAD frames of silence and then echoes the client's, so it speaks at the client's rate
but ahead of time, as a speech model does. `backend` sits behind a transceiver. `aiortc` is a whole
server that does the same.
"""

import asyncio
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from aiohttp import WSMsgType, web

from instant_connect.transceiver.protocol import AUDIO, EVENTS, INPUT, Input, Output

_SILENCE = b"\xf8\xff\xfe"
_FRAME = bytes([Output.FRAME])


def backend(lead: int) -> web.Application:
    async def connect(request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(protocols=[EVENTS, AUDIO], compress=False)
        await socket.prepare(request)
        if socket.ws_protocol == EVENTS:
            await socket.send_json({"type": "accept"})
        unsent = lead
        async for message in socket:
            if message.type is WSMsgType.BINARY and message.data[0] == Input.LIVE:
                while unsent:
                    await socket.send_bytes(_FRAME + _SILENCE)
                    unsent -= 1
                await socket.send_bytes(_FRAME + message.data[INPUT.size :])
            elif message.type is WSMsgType.TEXT:
                match event := message.json():
                    case {"type": "channel"}:
                        await socket.send_json(event | {"type": "message", "text": "hello", "early": True})
                    case {"type": "message"}:
                        await socket.send_json(event)
        return socket

    app = web.Application()
    app.router.add_get("/", connect)
    return app


class _Undecoded:
    """Stands in for the queue to aiortc's decoder thread, which it has no option to do without."""

    def __init__(self, take: Callable[[bytes], None]) -> None:
        self._take = take

    def put(self, item: Any) -> None:
        if item:
            self._take(item[1].data)

    def get(self) -> None:
        """Ends the thread."""


def aiortc(lead: int) -> web.Application:
    import aioice.ice
    import av
    from aiortc import MediaStreamTrack, RTCConfiguration, RTCPeerConnection, RTCSessionDescription

    aioice.ice.get_host_addresses = lambda use_ipv4, use_ipv6: ["127.0.0.1"]
    time_base, calls = Fraction(1, 48_000), []

    class Echo(MediaStreamTrack):
        kind = "audio"

        def __init__(self) -> None:
            super().__init__()
            self.queue: asyncio.Queue[bytes] = asyncio.Queue()
            self._count, self._start = 0, 0.0

        async def recv(self) -> av.Packet:
            now = asyncio.get_running_loop().time
            if self._count:
                await asyncio.sleep(self._start + self._count * 0.02 - now())
            else:
                await self.queue.get()
                self._start = now()
            packet = av.Packet(_SILENCE if self._count < lead else await self.queue.get())
            packet.pts, packet.time_base = self._count * 960, time_base
            self._count += 1
            return packet

    async def answer(request: web.Request) -> web.Response:
        connection, track = RTCPeerConnection(RTCConfiguration(iceServers=[])), Echo()
        calls.append(connection)
        await connection.setRemoteDescription(RTCSessionDescription(await request.text(), "offer"))
        connection.addTrack(track)
        [receiver] = connection.getReceivers()
        vars(receiver)["_RTCRtpReceiver__decoder_queue"] = _Undecoded(track.queue.put_nowait)
        await connection.setLocalDescription(await connection.createAnswer())
        return web.Response(status=201, text=connection.localDescription.sdp)

    app = web.Application()
    app.router.add_post("/calls", answer)
    return app


if __name__ == "__main__":
    kind, port, lead = sys.argv[1:]
    application = {"backend": backend, "aiortc": aiortc}[kind](int(lead))
    web.run_app(application, host="127.0.0.1", port=int(port), access_log=None)
