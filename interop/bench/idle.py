"""A server's CPU time for each packet with 1,000 idle calls on its port, and with 10.

Each server is a process of its own. Its time includes answering the idle calls' consent checks.
"""

import asyncio
import resource
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from multiprocessing import get_context
from multiprocessing.connection import Connection

from interop.bench import Result
from warp import aio

_MANY, _FEW = 1000, 10
_ECHOES_PER_ROUND = 500


def run(quick: bool) -> Result:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * _MANY, hard)), hard))
    many, few = asyncio.run(_measure(rounds=15 if quick else 101))
    return Result("µs CPU", many, few, f"with {_FEW} idle calls", False, {"idle_calls": _MANY})


async def _measure(rounds: int) -> tuple[float, float]:
    async with _server(_MANY) as many, _server(_FEW) as few:
        samples = [(await _round(*many), await _round(*few)) for _ in range(rounds)]
    return statistics.median(s[0] for s in samples), statistics.median(s[1] for s in samples)


async def _round(pipe: Connection, channel: aio.Channel) -> float:
    pipe.send(None)
    cpu, packets = pipe.recv()
    for _ in range(_ECHOES_PER_ROUND):
        await channel.send(bytes(100))
        await channel.receive()
    pipe.send(None)
    later_cpu, later_packets = pipe.recv()
    return float((later_cpu - cpu) / (later_packets - packets) * 1e6)


@asynccontextmanager
async def _server(idle_calls: int) -> AsyncIterator[tuple[Connection, aio.Channel]]:
    async def signal(offer: str) -> str:
        pipe.send(offer)
        return str(pipe.recv())

    pipe, remote = get_context("spawn").Pipe()
    process = get_context("spawn").Process(target=_main, args=(remote,), daemon=True)
    process.start()
    try:
        async with AsyncExitStack() as calls:
            for _ in range(idle_calls + 1):
                call = await calls.enter_async_context(aio.connect(signal, hosts=["127.0.0.1"]))
            yield pipe, call.channel
    finally:
        process.kill()
        process.join()


def _main(pipe: Connection) -> None:
    asyncio.run(_serve(pipe))


async def _serve(pipe: Connection) -> None:
    """Answers an offer from the pipe with SDP, and None with its CPU time and packet count."""
    packets = 0

    def count(_: object) -> None:
        nonlocal packets
        packets += 1

    def reply() -> None:
        offer = pipe.recv()
        pipe.send(
            listener.answer(offer, channel_id=0)[0] if offer else (time.process_time(), packets)
        )

    async def echo(call: aio.Call) -> None:
        async for message in call.channel:
            await call.channel.send(message)

    async with aio.listen() as listener:
        listener.port.observe = count
        asyncio.get_running_loop().add_reader(pipe.fileno(), reply)
        await listener.serve(echo)
