"""Two-way Opus calls that one core carries with 99% of frames within 10 ms of schedule.

Each server has a core to itself, and calls are added until it falls behind. Each load is tried
three times, and every try is reported. The figure is the most calls at which the median try was on
time; `spread` has the most at which all were, and at which any was.

Each call sends and receives a frame every 20 ms, and neither side decodes.
Both pass every frame to the same backend and back with one WebSocket library. The transceiver's
calls share a socket, and aiortc's have one each. A full run adds aiortc with the shared socket, and
the floor: the transceiver's system calls and SRTP in a flat asyncio loop.

Lateness is taken outside both, from the kernel's arrival times at the client, against each call's
own best-fitting 20 ms grid. A frame that does not come is late. So it needs an idle machine: on a
busy one neither server passes a step, and only `cpu_us_per_frame` says anything.
"""

import asyncio
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import aiohttp

from interop.bench import Result
from interop.bench._flat import FLAT
from interop.bench._fleet import VOICE, Deployment, frame
from interop.bench._load import SHARE_ON_TIME, paced_load, spare_core
from interop.bench._processes import LOOPBACK, Process, free_port
from interop.bench._stacks import aiortc_name
from warp import aio

TRIES = 3

_LEAD = 3
"""Frames that the backend is ahead by: few, so that input which falls behind makes output late."""
_FELL_BEHIND = "no try was on time"

Start = Callable[[ExitStack], tuple[Process, str]]
"""Starts a server. Gives it, and its HTTP address."""


@dataclass
class Ramp:
    tries: dict[int, list[dict[str, Any]]] = field(default_factory=dict)
    """By the number of calls."""
    ended: str = _FELL_BEHIND

    def on_time(self, calls: int) -> int:
        return sum(one["on_time"] >= SHARE_ON_TIME for one in self.tries[calls])

    def most(self, tries: int) -> int:
        """The most calls at which that many tries were on time."""
        return max((calls for calls in self.tries if self.on_time(calls) >= tries), default=0)

    @property
    def calls(self) -> int:
        """The most calls at which the median try was on time."""
        return self.most(TRIES // 2 + 1)

    def report(self) -> dict[str, Any]:
        return {
            "calls": self.calls,
            "spread": {"every try": self.most(TRIES), "any try": self.most(1)},
            "ended": self.ended,
            **{
                f"{calls} calls" + (f", try {number}" if number > 1 else ""): one
                for calls, tries in self.tries.items()
                for number, one in enumerate(tries, 1)
            },
        }


async def _ramp(
    server: Process,
    address: str,
    frames: Sequence[bytes],
    count: int,
    seconds: float,
    growth: float,
    limit: float,
) -> Ramp:
    """A server that looks busy gets cheaper, as it does more at each waking, so steps are large
    only while it is mostly idle."""
    ramp = Ramp()
    async with paced_load(f"http://{address}/calls", frames) as load:
        try:
            async with asyncio.timeout(limit):
                while True:
                    await load.grow(count)
                    tries = ramp.tries[count] = []
                    for _ in range(TRIES):
                        tries.append(await load.measure(server, seconds))
                    if not ramp.on_time(count):
                        break
                    busy = max(one["server_cpu"] for one in tries)
                    count = max(count + 1, int(count * max(growth, 0.7 / busy)))
        except TimeoutError:
            ramp.ended = f"its {limit} s ran out at {count} calls, so it may carry more"
        except (aio.CallEnded, aiohttp.ClientError) as error:
            ramp.ended = f"a call failed at {count} calls: {error}"
    return ramp


def _transceiver(stack: ExitStack) -> tuple[Process, str]:
    fleet = stack.enter_context(Deployment({}))
    fleet.sections["regions"] = {}
    fleet.start_backend(lead=_LEAD)
    server = fleet.start_transceiver(0, "--max-calls", 10_000)
    server.expect(" is process ")
    return server, fleet.signalling[0]


def _rival(kind: str, stack: ExitStack) -> tuple[Process, str]:
    fleet, port = stack.enter_context(Deployment({})), free_port()
    fleet.start_backend(lead=_LEAD)
    server = fleet.start(*VOICE, kind, port, fleet.sections["backends"]["primary"])
    server.expect("Running on|Serving")
    return server, f"{LOOPBACK}:{port}"


def run(quick: bool) -> Result:
    servers: dict[str, Start] = {"ours": _transceiver, aiortc_name(): partial(_rival, "aiortc")}
    if not quick:
        servers["aiortc with our shared socket"] = partial(_rival, "aiortc-shared")
        servers[FLAT] = partial(_rival, "flat")
    return compare(servers, quick, [frame(0)], first=10)


def compare(
    servers: Mapping[str, Start], quick: bool, frames: Sequence[bytes], first: int
) -> Result:
    """The first server is ours and the second the baseline. Each caller sends `frames` over and
    over. The ramp starts at `first` calls."""
    ramps = {}
    with spare_core() as core:
        for name, start in servers.items():
            with ExitStack() as stack:
                server, address = start(stack)
                server.pin(core)
                plan = (0.6, 1.3, 18) if quick else (2, 1.06, 150)
                ramps[name] = asyncio.run(_ramp(server, address, frames, first, *plan))
            if ramps[name].ended != _FELL_BEHIND:
                print(f"{name}: the ramp ended early: {ramps[name].ended}", file=sys.stderr)
    ours, baseline, *_ = ramps
    return Result(
        unit="calls per core",
        ours=ramps[ours].calls,
        baseline=ramps[baseline].calls,
        baseline_name=baseline,
        higher_is_better=True,
        details={name: ramp.report() for name, ramp in ramps.items()},
    )
