"""Call echo_server.py or `warp serve`, and print its greeting and one echo.

python examples/echo_client.py http://127.0.0.1:8080
"""

import asyncio
import sys

import aiohttp

import warp

URL = (sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8080").rstrip("/") + "/calls?dcid=0"


async def signal(offer: str) -> str:
    headers = {"Content-Type": "application/sdp"}
    async with aiohttp.request("POST", URL, data=offer, headers=headers) as response:
        response.raise_for_status()
        return await response.text()


async def main() -> None:
    async with warp.connect(signal) as call:
        await call.channel.send("ping")
        print(await call.channel.receive())
        print(await call.channel.receive())


asyncio.run(main())
