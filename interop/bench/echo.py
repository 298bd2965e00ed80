"""CPU time for `warp serve` to echo one Opus frame, with 60 paced calls.

The baseline is the floor for an asyncio program: a flat loop that reads each packet, passes it
through pylibsrtp twice and sends it back. The servers take turns on a core of their own, and each
figure is the median of the turns.
"""

import asyncio
import statistics
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from interop.bench import Result, _flat
from interop.bench._flat import FLAT
from interop.bench._fleet import frame
from interop.bench._load import paced_load, spare_core
from interop.bench._processes import SERVE, Process, start_server

CALLS = 60
SERVERS = {"ours": SERVE, FLAT: (sys.executable, "-u", "-m", __spec__.name)}


def run(quick: bool) -> Result:
    cpu = measure(SERVERS, turns=5 if quick else 15)
    return Result("µs CPU a frame", cpu["ours"], cpu[FLAT], FLAT, False, {"calls": CALLS})


def measure(commands: Mapping[str, Sequence[str]], turns: int) -> dict[str, float]:
    """Microseconds for each frame, by the name of the command that starts the server."""
    samples: dict[str, list[float]] = {name: [] for name in commands}
    with spare_core() as core, ExitStack() as stack:
        servers = {name: start_server(stack, command, core) for name, command in commands.items()}
        for _ in range(turns):
            for name, (server, url) in servers.items():
                samples[name].append(asyncio.run(_turn(server, url)))
    return {name: statistics.median(values) for name, values in samples.items()}


async def _turn(server: Process, url: str) -> float:
    async with paced_load(f"{url}calls", [frame(0)]) as load:
        await load.grow(CALLS)
        return float((await load.measure(server, seconds=1))["cpu_us_per_frame"])


async def _send_back(send: _flat.Take) -> _flat.Take:
    return send


if __name__ == "__main__":
    asyncio.run(_flat.serve(_send_back))
