"""An aiortc server that greets each caller, then echoes its messages, audio and video.

    python examples/aiortc_server.py 8080

Only the import of `RTCPeerConnection` differs from a plain aiortc application.
"""

import sys

from aiohttp import web
from aiortc import MediaStreamTrack, RTCConfiguration, RTCSessionDescription

from warp.integrations.aiortc import RTCPeerConnection

connections: set[RTCPeerConnection] = set()


async def call(request: web.Request) -> web.Response:
    pc = RTCPeerConnection(RTCConfiguration(iceServers=[]))
    connections.add(pc)
    channel = pc.createDataChannel("chat", negotiated=True, id=0)
    channel.on("open", lambda: channel.send("hello"))
    channel.on("message", channel.send)

    @pc.on("track")
    def echo(track: MediaStreamTrack) -> None:
        pc.addTrack(track)

    @pc.on("connectionstatechange")
    async def forget() -> None:
        if pc.connectionState in ("failed", "closed"):
            connections.discard(pc)
            await pc.close()

    try:
        await pc.setRemoteDescription(RTCSessionDescription(await request.text(), "offer"))
        await pc.setLocalDescription(await pc.createAnswer())
    except Exception as error:  # aiortc has no one type for an offer that it cannot answer.
        await pc.close()
        raise web.HTTPBadRequest(text=f"cannot answer: {error}\n") from None
    return web.Response(status=201, text=pc.localDescription.sdp, content_type="application/sdp")


async def hang_up(app: web.Application) -> None:
    for pc in list(connections):
        await pc.close()


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/calls", call)
    app.on_shutdown.append(hang_up)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8080)
