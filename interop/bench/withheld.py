"""How often Chromium withholds its Finished, on paths that close the gaps between datagrams.

When early data reaches it together with the first STUN response, it drops the Finished that it was
about to send, and sends it only when its DTLS timer fires, two round trips later. Only an X25519
hello is exposed without loss: a post-quantum one has had a response before the flight comes.

With any `Config.libwebrtc_gap` above 0, a check goes ahead of the data and fetches the Finished.
Ours is the default gap, and the baseline is neither gap nor check, on the bunching paths.
"""

import asyncio
import statistics
from functools import partial
from typing import Any

from interop.bench import Result
from interop.bench._calls import Tab, Times, call_us, our_server, staggered
from interop.bench._network import bench_network
from interop.browser import chromium
from interop.net import Link, Network
from warp.config import Config

RTT = 0.2

_PATHS = {"steady": (0, 0), "jitter 10, bunches 4": (10, 4), "jitter 30, bunches 20": (30, 20)}
"""In ms: how much longer a datagram may take, and the interval at which datagrams are let out."""
_DEFAULT = Config().libwebrtc_gap
_GAPS = sorted({0, 0.002, _DEFAULT, 0.02})
_WITHHELD = 2.5 * RTT
"""Finished comes one round trip after our flight, or three if it is withheld."""
_PAUSE = 0.3


def run(quick: bool) -> Result:
    runs = 3 if quick else 25
    with bench_network(Link(rtt=RTT)) as network:
        network.record = False
        version, table = asyncio.run(_measure(network, runs))

    def rate(gap: float) -> float:
        rows = [table[path][_name(gap)] for path, (_, bunch) in _PATHS.items() if bunch]
        return statistics.fmean(100 * cell["withheld"] / runs for r in rows for cell in r.values())

    details = {"version": version, "rtt_ms": RTT * 1000, "runs": runs, **table}
    ours, baseline = rate(_DEFAULT), rate(0)
    return Result("% of calls withheld", ours, baseline, "no gap or check", False, details)


async def _measure(network: Network, runs: int) -> tuple[str, dict[str, Any]]:
    async with (
        our_server(network) as callee,
        chromium(network.client, post_quantum=False) as browser,
    ):
        call = partial(call_us, await Tab(browser).load(), callee, RTT, audio=True)
        await call(Config.server(), ticket=False)  # A browser's first call is slow.
        cells = {
            (_name(gap), start): partial(
                call, Config.server(libwebrtc_gap=gap), ticket=start == "ticket"
            )
            for gap in _GAPS
            for start in ("signalled", "ticket")
        }
        table: dict[str, Any] = {}
        for path, (jitter, bunch) in _PATHS.items():
            network.reset(Link(rtt=RTT, jitter=jitter / 1000), bunch=bunch / 1000)
            calls = await staggered([*cells.values()] * runs, _PAUSE)
            table[path] = {_name(gap): {} for gap in _GAPS}
            for index, (gap, start) in enumerate(cells):
                table[path][gap][start] = summarise(calls[index :: len(cells)])
    return browser.version, table


def summarise(calls: list[Times | None]) -> dict[str, int | None]:
    done = [call for call in calls if call]
    hellos = [call.caller_heard * 1000 for call in done]
    return {
        "withheld": sum(call.finished_wait > _WITHHELD for call in done),
        "failed": len(calls) - len(done),
        "hello_ms": round(statistics.median(hellos)) if hellos else None,
    }


def _name(gap: float) -> str:
    return f"gap {gap * 1000:g} ms"
