"""Greet each caller, then echo its messages.

python examples/echo_server.py 8080
"""

import asyncio
import sys

from aiohttp import web

from instant_connect import Server, signalling_app
from warp.aio import Call, Port


async def echo(call: Call) -> None:
    async for channel in call.channels():
        await channel.send("hello", early=True)  # No secret, so it need not wait a round trip.
        async for message in channel:
            await channel.send(message)


async def main(http_port: int) -> None:
    async with await Port.open(["127.0.0.1"]) as port, Server(port, echo) as server:
        await (runner := web.AppRunner(signalling_app(server))).setup()
        await web.TCPSite(runner, "127.0.0.1", http_port).start()
        print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
        await asyncio.Event().wait()


asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 8080))
