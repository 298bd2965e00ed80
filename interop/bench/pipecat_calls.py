"""Calls that one core takes through a Pipecat pipeline that echoes speech.

Ours is `WarpTransport`, and the baseline `SmallWebRTCTransport`, each at Pipecat's defaults. The
load and its measure are those of `sessions`.

`python -m interop.bench.pipecat_calls STACK PORT` is the server.
"""

import asyncio
import sys
from functools import partial
from importlib.util import find_spec
from typing import Any

import warp
from interop.bench import Result, Unavailable
from interop.bench._processes import LOOPBACK
from interop.bench.pcm import serve_offers, speech, start
from interop.bench.sessions import compare


def run(quick: bool) -> Result:
    if find_spec("pipecat") is None:
        raise Unavailable("it needs Pipecat: pip install '.[pipecat]' 'pipecat-ai[webrtc]'")
    stacks = {"ours": "ours", "SmallWebRTCTransport": "small"}
    servers = {name: partial(start, __name__, stack) for name, stack in stacks.items()}
    return compare(servers, quick, speech(), first=2)


async def _ours(port: int) -> None:
    from instant_connect.integrations.pipecat import WarpTransport
    from interop.bench._pipecat_bot import echo

    async with warp.listen(LOOPBACK) as listener:

        async def answer(offer: str) -> str:
            return listener.answer(offer)[0]

        await serve_offers(answer, port)
        await listener.serve(lambda call: echo(partial(WarpTransport, call)))


async def _small(port: int) -> None:
    import aioice.ice
    from pipecat.transports.smallwebrtc.connection import SmallWebRTCConnection
    from pipecat.transports.smallwebrtc.transport import SmallWebRTCTransport

    from interop.bench._pipecat_bot import echo

    aioice.ice.get_host_addresses = lambda use_ipv4, use_ipv6: [LOOPBACK]
    bots: list[asyncio.Task[None]] = []

    async def answer(offer: str) -> Any:
        connection = SmallWebRTCConnection(ice_servers=[])
        await connection.initialize(offer, "offer")
        bots.append(asyncio.create_task(echo(partial(SmallWebRTCTransport, connection))))
        return connection.get_answer()["sdp"]

    await serve_offers(answer, port)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run({"ours": _ours, "small": _small}[sys.argv[1]](int(sys.argv[2])))
