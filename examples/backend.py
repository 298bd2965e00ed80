"""A backend for `warp transceiver`: it greets the client, then echoes messages and audio.

    python examples/backend.py 9000

It needs only aiohttp, and speaks all of docs/backend.md that a handover needs: the count
of messages moves with the call. Put a model where the two echoes are.
"""

import json
import sys
from contextlib import suppress

from aiohttp import WSMsgType, web

EVENTS, AUDIO = "warp-events.v1", "warp-audio.v1"
LIVE, COPY, END = 1, 2, 3
FRAME = b"\x01"
INPUT_HEADER = 7


async def serve_events(socket: web.WebSocketResponse) -> None:
    start = await socket.receive_json()
    # An echo is live: after a stall it should catch up, and not stay late.
    await socket.send_json({"type": "accept", "live": True})
    if start["role"] == "standby":
        # Load the model here. The client's audio and messages already arrive, as copies.
        await socket.send_json({"type": "ready"})
    greet, count = start["role"] == "primary", 0
    async for message in socket:
        if message.type is not WSMsgType.TEXT:
            break
        match json.loads(message.data):
            case {"type": "channel", "channel": channel} if greet:
                # It is no secret, so it may leave before the client is verified.
                hello = {"type": "message", "channel": channel, "text": "hello", "early": True}
                await socket.send_json(hello)
                greet = False
            case {"type": "message", "live": True} as event:
                count += 1
                await socket.send_json(event)
            case {"type": "release"}:
                await socket.send_json({"type": "released", "state": str(count)})
            case {"type": "activate", "state": state}:
                count = int(state or 0)
            case {"type": "error", "message": why}:
                print(f"call {start['call']}: {why!r}", file=sys.stderr)


async def serve_audio(socket: web.WebSocketResponse) -> None:
    async for message in socket:
        if message.type is not WSMsgType.BINARY:
            break
        if message.data[0] == LIVE:
            await socket.send_bytes(FRAME + message.data[INPUT_HEADER:])
        elif message.data[0] == END:
            await socket.send_bytes(bytes([END]))


async def connect(request: web.Request) -> web.WebSocketResponse:
    """Each call makes two connections, which have the same `request.query["link"]`."""
    socket = web.WebSocketResponse(protocols=[EVENTS, AUDIO], compress=False)
    await socket.prepare(request)
    with suppress(ConnectionError):  # The call may end while a reply is on its way.
        await (serve_audio if socket.ws_protocol == AUDIO else serve_events)(socket)
    return socket


if __name__ == "__main__":
    app = web.Application()
    app.router.add_get("/", connect)
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 9000
    host = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1"
    web.run_app(app, host=host, port=port, access_log=None, shutdown_timeout=1)
