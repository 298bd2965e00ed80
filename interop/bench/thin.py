"""A thin path: Chromium with a ticket, click to echo, at 200 ms RTT and 128 kbit/s each way.

Ours is Chromium with WARP, and the baseline is stock Chromium. Both use the browser module and the
default post-quantum hello. Calls are made one at a time. HTTP takes none of the bandwidth.
"""

import asyncio
from typing import Any

from interop.bench import Result
from interop.bench._clicks import STAGES, caller, percentile
from interop.bench._network import bench_network
from interop.net import Link, Network

LINK = Link(rtt=0.2, bandwidth=128_000)

_KINDS: dict[str, dict[str, object]] = {
    "data": {},
    "data-no-probes": {"probeId": None},
    "audio": {"audio": True},
}


def run(quick: bool) -> Result:
    runs = 1 if quick else 7
    with bench_network(LINK) as network:
        ours, stock = (asyncio.run(_measure(network, runs, warp)) for warp in (True, False))
    return Result(
        unit="ms from click to echo at 128 kbit/s",
        ours=ours["data"]["echo_ms"],
        baseline=stock["data"]["echo_ms"],
        baseline_name="stock Chromium with a ticket",
        higher_is_better=False,
        details={"rtt_ms": LINK.rtt * 1000, "calls_per_median": runs, "warp": ours, "stock": stock},
    )


async def _measure(network: Network, runs: int, warp: bool) -> dict[str, Any]:
    async with caller(network, warp=warp) as page:
        calls = []
        for options in [*_KINDS.values()] * runs:
            network.reset(LINK)  # Which empties its queues.
            calls.append(await page.call(**options))
    return {
        kind: {
            f"{stage}_ms": percentile([call.ends[n] for call in calls[index :: len(_KINDS)]], 50)
            for n, stage in enumerate(STAGES)
        }
        for index, kind in enumerate(_KINDS)
    }
