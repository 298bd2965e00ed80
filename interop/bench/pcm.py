"""Calls that one core takes through PCM and back, with 99% of frames within 10 ms of schedule.

Each server echoes speech through 48 kHz PCM, at its own defaults: ours is `warp.audio.Audio`, and
aiortc's sends the track that it receives. The load and its measure are those of `sessions`.

`python -m interop.bench.pcm STACK PORT` is the server.
"""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial

from aiohttp import web

import warp
from interop.bench import Result
from interop.bench._processes import LOOPBACK, Process, free_port
from interop.bench._speech import TEXTS, VOICES, encode, speak
from interop.bench._stacks import aiortc_name
from interop.bench.sessions import compare
from warp.aio import Call
from warp.audio import Audio
from warp.audio.pcm import Format

_FORMAT = Format(48000)


async def _echo(call: Call) -> None:
    async with Audio(call.audio) as audio:
        async for pcm in audio:
            audio.play(pcm, live=True)


async def _ours(port: int) -> None:
    async with warp.listen(LOOPBACK) as listener:

        async def answer(offer: str) -> str:
            return listener.answer(offer)[0]

        await serve_offers(answer, port)
        await listener.serve(_echo)


async def _aiortc(port: int) -> None:
    import aioice.ice
    from aiortc import RTCConfiguration, RTCPeerConnection, RTCSessionDescription

    aioice.ice.get_host_addresses = lambda use_ipv4, use_ipv6: [LOOPBACK]
    calls = []

    async def answer(offer: str) -> str:
        calls.append(connection := RTCPeerConnection(RTCConfiguration(iceServers=[])))
        connection.on("track", connection.addTrack)
        await connection.setRemoteDescription(RTCSessionDescription(offer, "offer"))
        await connection.setLocalDescription()
        return connection.localDescription.sdp

    await serve_offers(answer, port)
    await asyncio.Event().wait()


async def serve_offers(answer: Callable[[str], Awaitable[str]], port: int) -> None:
    async def post(request: web.Request) -> web.Response:
        return web.Response(status=201, text=await answer(await request.text()))

    app = web.Application()
    app.router.add_post("/calls", post)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, LOOPBACK, port).start()
    print("Running on", port, flush=True)


def start(module: str, name: str, stack: ExitStack) -> tuple[Process, str]:
    port = free_port()
    server = stack.enter_context(Process([sys.executable, "-m", module, name, port]))
    server.expect("Running on")
    return server, f"{LOOPBACK}:{port}"


def speech() -> list[bytes]:
    return encode(speak(TEXTS[0], VOICES[0], _FORMAT), _FORMAT)


def run(quick: bool) -> Result:
    stacks = {"ours": "ours", aiortc_name(): "aiortc"}
    servers = {name: partial(start, __name__, stack) for name, stack in stacks.items()}
    return compare(servers, quick, speech(), first=3)


if __name__ == "__main__":
    asyncio.run({"ours": _ours, "aiortc": _aiortc}[sys.argv[1]](int(sys.argv[2])))
