"""CPU time for `warp serve` to carry a whole ticket call over a path with 100 ms RTT.

The call is what `Client` makes by default, with audio: it fetches a ticket, clicks, races an
ordinary offer, has one message echoed and hangs up. The baseline is the same call without a ticket.
Calls are made one at a time, so the server wakes for every packet, as a lightly loaded one does.
The details have the floor: a flat asyncio loop that gets and sends the same packets at the same
times, and does their cryptography.
"""

import asyncio
import statistics
import sys
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from instant_connect import Client
from interop.bench import Result, _flat_call
from interop.bench._load import spare_core
from interop.bench._network import bench_network
from interop.bench._processes import SERVE, Process, start_server
from interop.net import Link

RTT = 0.1
SIGNALLED = "the same call without a ticket"
FLAT = "a flat loop"

_FLAT_SERVER = sys.executable, "-m", _flat_call.__name__


def run(quick: bool) -> Result:
    cpu = measure({"ours": (SERVE, True), SIGNALLED: (SERVE, False)}, calls=15 if quick else 60)
    details = {"rtt_ms": RTT * 1000, FLAT: cpu[FLAT]}
    return Result("ms CPU", cpu["ours"], cpu[SIGNALLED], SIGNALLED, False, details)


def measure(kinds: dict[str, tuple[Sequence[str], bool]], calls: int) -> dict[str, float]:
    """The median for each kind of call: a command that starts a server, and whether to use a
    ticket. The kinds take turns with the flat loop, which imitates the first of them."""
    turns: dict[str, tuple[Process, Callable[[], Coroutine[Any, Any, None]]]] = {}
    with spare_core() as core, bench_network(Link(rtt=RTT)) as network, ExitStack() as stack:

        def start(command: Sequence[str]) -> tuple[Process, str]:
            with network.server.entered():
                return start_server(stack, [*command, "--host", network.server.ip], core)

        for name, (command, instant) in kinds.items():
            server, url = start(command)
            turns[name] = server, partial(_call, url, instant)
        flat, url = start(_FLAT_SERVER)
        with network.client.entered():
            for _ in range(2):  # The first call is slow, which changes its packets.
                network.reset(Link(rtt=RTT))
                asyncio.run(next(iter(turns.values()))[1]())
            network.record, recorded = False, [each.datagram for each in network.crossings]
            turns[FLAT] = flat, partial(_flat_call.replay, url, recorded, RTT)
            rounds = [{name: _cpu_ms(*turns[name]) for name in turns} for _ in range(calls)]
    return {name: statistics.median(each[name] for each in rounds) for name in turns}


def _cpu_ms(server: Process, call: Callable[[], Coroutine[Any, Any, None]]) -> float:
    start = server.cpu_seconds()
    asyncio.run(call())
    time.sleep(RTT)
    return (server.cpu_seconds() - start) * 1000


async def _call(url: str, instant: bool) -> None:
    async with Client(url, instant=instant, audio=True) as client:
        await client.ready()
        async with await client.connect() as call:
            assert call.instant == instant
            await call.channel.send("ping")
            assert [await call.channel.receive() for _ in range(2)] == ["hello", "ping"]
