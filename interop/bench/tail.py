"""The browser's tail: WARP Chromium with a ticket, click to echo, at 200 ms RTT and 25% loss.

Ours is the browser module with its probes, and the baseline the same without them, in turn on one
path. A slow call's cause is the stage in which it lost the most time against a lossless call. The
loss is seeded, but which datagram it hits depends on how the calls overlap.
"""

import asyncio
import statistics
from collections import Counter
from functools import partial
from typing import Any

from interop.bench import Result
from interop.bench._calls import staggered
from interop.bench._clicks import STAGES, TIMEOUT, Click, caller, percentile
from interop.bench._network import bench_network
from interop.net import Link, Network

RTT = 0.2
LOSS = 0.25
SLOW = 1.0
"""Seconds above which a call is sorted by cause."""

_PAUSE = 0.3


def run(quick: bool) -> Result:
    with bench_network(Link(rtt=RTT)) as network:
        network.record = False
        details = asyncio.run(_measure(network, runs=30 if quick else 200))
    return Result(
        unit=f"ms from click to echo, p95 at {LOSS:.0%} loss",
        ours=details["probes"]["echo_p95_ms"],
        baseline=details["no-probes"]["echo_p95_ms"],
        baseline_name="the module without probes",
        higher_is_better=False,
        details=details,
    )


async def _measure(network: Network, runs: int) -> dict[str, Any]:
    async with caller(network) as page:
        # These also show whether overlapping calls, or the machine's load, distort.
        lossless = await staggered([page.call] * 7, _PAUSE)
        network.reset(Link(rtt=RTT, loss=LOSS), seed=1)
        kinds = [partial(page.call), partial(page.call, probeId=None)]
        calls = await staggered(kinds * runs, _PAUSE)
    usual = [statistics.median(stage) for stage in zip(*(c.stages for c in lossless), strict=True)]
    return {
        "version": page.browser.version,
        "rtt_ms": RTT * 1000,
        "runs": runs,
        "lossless_echo_ms": percentile([call.echo for call in lossless], 50),
        "probes": summarise(calls[0::2], usual),
        "no-probes": summarise(calls[1::2], usual),
    }


def summarise(calls: list[Click], usual: list[float]) -> dict[str, Any]:
    """`usual` is how long each stage takes without loss."""

    def cause(call: Click) -> str:
        lost = [taken - needed for taken, needed in zip(call.stages, usual, strict=True)]
        return STAGES[lost.index(max(lost))]

    causes = Counter(cause(call) for call in calls if call.echo > SLOW)
    return {
        **{f"greeting_p{p}_ms": percentile([c.ends[0] for c in calls], p) for p in (50, 95)},
        **{f"echo_p{p}_ms": percentile([c.echo for c in calls], p) for p in (50, 95, 99)},
        "failed": sum(call.echo >= TIMEOUT for call in calls),
        f"over_{SLOW:g}_s_by_cause": {stage: causes[stage] for stage in STAGES},
    }
