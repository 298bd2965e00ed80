"""Calls in progress while 200 clients, each on an address of its own, fetch tickets without pause.

One transceiver behind a relay echoes five calls through a backend. A frame is on time if it leaves
within 20 ms of when it is due, by `warp_frame_lateness_seconds`. The baseline is the same calls,
for as long, with no flood. That metric cannot see frames that were read late, so the details have
what the clients saw: gaps, the echo's delay, and how soon after the flood it stays under 100 ms.
"""

import asyncio
import itertools
import multiprocessing
import statistics
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from instant_connect import Client
from interop.bench import Result
from interop.bench._fleet import FRAME_TIME, Deployment, Talker, started
from interop.bench._processes import LOOPBACK

_CALLS, _FLOODERS = 5, 200
_LATE, _RECOVERED, _AFTER = 0.02, 0.1, 3.0


def run(quick: bool) -> Result:
    with Deployment({}) as fleet:
        return asyncio.run(_measure(fleet, 3 if quick else 10))


async def _measure(fleet: Deployment, seconds: float) -> Result:
    loop, url = asyncio.get_running_loop(), f"http://{fleet.signalling[0]}"
    fleet.start_backend()
    processes = fleet.start_edge(), fleet.start_cluster()
    await started(*processes, fleet.start_transceiver(0, "--rate-limit", 50))
    async with AsyncExitStack() as stack:
        pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        await loop.run_in_executor(pool, _flood, url, "", 0)
        client = await stack.enter_async_context(Client(url, audio=True, hosts=[LOOPBACK]))
        calls = [await client.connect() for _ in range(_CALLS)]
        began, talkers = loop.time(), [Talker(call) for call in calls]
        await asyncio.sleep(1)
        counts = [await _lateness(fleet)]
        await asyncio.sleep(seconds)
        counts.append(await _lateness(fleet))
        flood = loop.time()
        statuses = await loop.run_in_executor(pool, _flood, url, calls[0].offer, seconds)
        ended = loop.time()
        counts.append(await _lateness(fleet))
        await asyncio.sleep(_AFTER + 1)

    def delays(start: float, end: float) -> list[tuple[float, float]]:
        """When each frame was due to leave, and how long its echo took; a lost one's is endless."""
        numbers = range(round((start - began) / FRAME_TIME), round((end - began) / FRAME_TIME))
        found = []
        for talker in talkers:
            heard = dict(zip(talker.numbers, (when for when, _ in talker.heard), strict=True))
            due = ((number, began + number * FRAME_TIME) for number in numbers)
            found += [(at, heard.get(number, float("inf")) - at) for number, at in due]
        return found

    calm, during = delays(flood - seconds, flood), delays(flood, ended)
    usual = statistics.median(delay for _, delay in calm)
    slow = [at for at, delay in delays(ended, ended + _AFTER) if delay > _RECOVERED]
    on_time = [100 * (b[0] - a[0]) / (b[1] - a[1]) for a, b in itertools.pairwise(counts)]
    heard = ([when for when, _ in talker.heard if flood <= when < ended] for talker in talkers)
    gaps = [b - a for times in heard for a, b in itertools.pairwise(times)]
    steady = statistics.fmean(gap <= FRAME_TIME + _LATE for gap in gaps)

    return Result(
        unit="% of frames on time",
        ours=on_time[1],
        baseline=on_time[0],
        baseline_name="no flood",
        higher_is_better=True,
        details={
            "frames": len(during),
            "frames_lost": sum(delay == float("inf") for _, delay in during),
            "percent_heard_within_20_ms_of_their_turn": 100 * steady,
            "longest_gap_ms": 1000 * max(gaps),
            "usual_echo_ms": 1000 * usual,
            "median_echo_ms_in_flood": 1000 * statistics.median(delay for _, delay in during),
            "seconds_until_under_100_ms": max(slow, default=ended) - ended,
            "flood_responses_per_second": {k: n / seconds for k, n in statuses.items()},
        },
    )


async def _lateness(fleet: Deployment) -> tuple[float, float]:
    """The frames that have left on time, and all that have left."""
    async with aiohttp.request("GET", f"http://{fleet.internal[0]}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    samples = next(f.samples for f in families if f.name == "warp_frame_lateness_seconds")
    buckets = {float(s.labels["le"]): s.value for s in samples if "le" in s.labels}
    return buckets[_LATE], buckets[float("inf")]


def _flood(url: str, offer: str, seconds: float) -> Counter[str]:
    statuses: Counter[str] = Counter()

    async def fetch(number: int, end: float) -> None:
        connector = aiohttp.TCPConnector(local_addr=(f"127.0.1.{number + 1}", 0))
        async with aiohttp.ClientSession(connector=connector) as http:
            while time.monotonic() < end:
                async with http.post(f"{url}/tickets?dcid=0", data=offer) as response:
                    await response.read()
                    statuses[str(response.status)] += 1

    async def fetch_all() -> None:
        end = time.monotonic() + seconds
        await asyncio.gather(*(fetch(number, end) for number in range(_FLOODERS)))

    asyncio.run(fetch_all())
    return statuses
