"""Data-channel throughput with 16 KiB messages: on loopback, and at 50 ms RTT with 1% loss."""

import asyncio
import re
import statistics
import time
from contextlib import AsyncExitStack
from typing import Any

from interop.bench import Result
from interop.bench._stacks import LOOPBACK, STACKS, Edit, End, Stack, aiortc_name, run_confined
from warp.sim import Link
from warp.sim.link import Direction
from warp.wire import Address, Datagram

_MESSAGE = bytes(16 * 1024)
_LOSSY = Link(rtt=0.05, loss=0.01)


def run(quick: bool) -> Result:
    fast, lossy = run_confined(_measure(quick))
    details = {"50 ms RTT, 1% loss": {**lossy, "advantage": lossy["ours"] / lossy["aiortc"]}}
    return Result("MB/s", fast["ours"], fast["aiortc"], aiortc_name(), True, details)


def ours_alone() -> float:
    return run_confined(_transfer(STACKS["ours"], str, seconds=3))


async def _measure(quick: bool) -> tuple[dict[str, float], dict[str, float]]:
    fast: dict[str, list[float]] = {name: [] for name in STACKS}
    for _ in range(5 if quick else 11):
        for name, stack in STACKS.items():
            fast[name].append(await _transfer(stack, str, seconds=1))
    # These mostly wait, so they can run side by side. A seed gives both stacks the same losses.
    seeds, seconds = range(3), 12 if quick else 60
    lossy = {
        name: await asyncio.gather(*(_lossy_transfer(stack, seed, seconds) for seed in seeds))
        for name, stack in STACKS.items()
    }
    return (
        {name: statistics.median(rates) for name, rates in fast.items()},
        {name: statistics.fmean(rates) for name, rates in lossy.items()},
    )


async def _transfer(stack: Stack, edit: Edit, seconds: float) -> float:
    async def flood(end: End) -> None:
        while True:
            await end.send(_MESSAGE)

    async with stack(edit) as (sender, receiver):
        task = asyncio.create_task(flood(sender))
        received, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            received += len(await receiver.receive())
        task.cancel()
    return received / elapsed / 1e6


class _Side(asyncio.DatagramProtocol):
    """The address at which one end of a lossy path appears to the other."""

    transport: asyncio.DatagramTransport
    other: "_Side"
    real: Address

    def __init__(self, seed: int) -> None:
        self._direction = Direction(seed)

    def datagram_received(self, data: bytes, addr: tuple[Any, ...]) -> None:
        loop = asyncio.get_running_loop()
        for arrival in self._direction.carry(_LOSSY, 0, Datagram(loop.time(), addr, addr, data))[1]:
            loop.call_at(arrival, self._forward, data)

    def _forward(self, data: bytes) -> None:
        if not self.other.transport.is_closing():
            self.other.transport.sendto(data, self.real)


async def _lossy_transfer(stack: Stack, seed: int, seconds: float) -> float:
    sides = _Side(2 * seed), _Side(2 * seed + 1)
    sides[1].other, sides[0].other = sides
    unassigned = iter(sides)

    def divert(sdp: str) -> str:
        side, candidate = next(unassigned), re.search(r" (\d+) typ host", sdp)
        assert candidate
        side.real = LOOPBACK, int(candidate[1])
        return sdp.replace(
            candidate[0], f" {side.transport.get_extra_info('sockname')[1]} typ host"
        )

    async with AsyncExitStack() as cleanup:
        for side in sides:
            side.transport, _ = await asyncio.get_running_loop().create_datagram_endpoint(
                lambda side=side: side,  # type: ignore[misc]
                local_addr=(LOOPBACK, 0),
            )
            cleanup.callback(side.transport.close)
        return await _transfer(stack, divert, seconds)
