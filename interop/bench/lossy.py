"""Real Chromium with WARP at 200 ms RTT under loss: from the click until both have a message.

It calls our server, with signalling and with a ticket, and a second Chromium, in turn on one path.
Both browsers keep their default post-quantum hello. Calls have a pre-negotiated channel and no
audio. The loss is seeded, but which datagram it hits depends on how the calls overlap.
"""

import asyncio
import math
from functools import partial
from typing import Any

from interop.bench import Result
from interop.bench._calls import TIMEOUT, Tab, Times, call_browser, call_us, our_server, staggered
from interop.bench._network import bench_network
from interop.browser import chromium
from interop.net import Link, Network
from warp.config import Config

RTT = 0.2

_LOSSES = (10, 25)
_PAUSE = 0.45


def run(quick: bool) -> Result:
    with bench_network(Link(rtt=RTT)) as network:
        network.record = False
        details = asyncio.run(_measure(network, runs=5 if quick else 50))
    worst = details[f"{_LOSSES[-1]}%"]
    return Result(
        unit=f"ms to a message each way, p95 at {_LOSSES[-1]}% loss",
        ours=worst["ours"]["p95_ms"],
        baseline=worst["chromium-pair"]["p95_ms"],
        baseline_name="a Chromium pair with WARP",
        higher_is_better=False,
        details=details,
    )


async def _measure(network: Network, runs: int) -> dict[str, Any]:
    async with (
        our_server(network) as callee,
        chromium(network.client) as near,
        chromium(network.server) as far,
    ):
        tab = await Tab(near).load()
        ours = partial(call_us, tab, callee, RTT, Config.server())
        kinds = {
            "ours": partial(ours, ticket=False),
            "chromium-pair": partial(call_browser, tab, await Tab(far).load(), RTT),
            "ours-with-ticket": partial(ours, ticket=True),
        }
        for call in kinds.values():  # A browser's first call is slow.
            await call()
        details: dict[str, Any] = {"version": near.version, "rtt_ms": RTT * 1000, "runs": runs}
        # The lossless row shows whether overlapping calls, or the machine's load, distort.
        for loss, count in {0: runs // 5, **dict.fromkeys(_LOSSES, runs)}.items():
            network.reset(Link(rtt=RTT, loss=loss / 100), seed=loss)
            calls = await staggered([*kinds.values()] * count, _PAUSE)
            details[f"{loss}%"] = {
                name: summarise(calls[index :: len(kinds)]) for index, name in enumerate(kinds)
            }
    return details


def summarise(calls: list[Times | None]) -> dict[str, int]:
    """Percentiles are by nearest rank. A failed call counts as the time for which it was given."""
    times = sorted(call.both_heard if call else TIMEOUT for call in calls)
    ranks = {f"p{p}_ms": math.ceil(len(times) * p / 100) for p in (50, 95)}
    return {
        **{name: round(times[rank - 1] * 1000) for name, rank in ranks.items()},
        "failed": calls.count(None),
    }
