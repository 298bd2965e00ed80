"""The echo of `aiortc_server.py` behind `warp serve`'s routes: tickets, one port, early data.

    python examples/aiortc_tickets.py 8080

Open http://127.0.0.1:8080 in a browser, or run `warp connect http://127.0.0.1:8080`.
"""

import sys

from aiohttp import web

from instant_connect import signalling_app
from instant_connect.aiortc import AiortcServer, PeerCall
from warp import aio


async def setup(call: PeerCall) -> None:
    call.pc.on("track", call.pc.addTrack)
    if channel := call.channel:
        channel.on("open", lambda: channel.send("hello"))
        channel.on("message", channel.send)


async def make_app() -> web.Application:
    port = await aio.Port.open(["127.0.0.1"])
    server = AiortcServer(port, setup, early_data=True)
    app = signalling_app(server)
    app.on_shutdown.extend([lambda _: server.close(), lambda _: port.close()])
    return app


if __name__ == "__main__":
    web.run_app(make_app(), host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8080)
