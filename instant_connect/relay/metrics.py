"""A relay's counters, kept in shared memory so that a process of its own can serve them."""

import asyncio
import socket
from collections.abc import Iterator, Sequence
from multiprocessing.sharedctypes import RawArray

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

from instant_connect.relay.forwarder import DROPS

_SIDES = ("outside", "inside")
_SLOTS = {
    name: slot for slot, name in enumerate((*_SIDES, *DROPS, "flows", "restored", "redis", "valid"))
}


class Tally:
    """One worker's numbers. It is made before the fork, so they outlive the worker."""

    def __init__(self) -> None:
        self._values = RawArray("Q", len(_SLOTS))

    def __getitem__(self, name: str) -> int:
        return int(self._values[_SLOTS[name]])

    def add(self, name: str, count: int = 1) -> None:
        self._values[_SLOTS[name]] += count

    def set(self, name: str, value: int) -> None:
        self._values[_SLOTS[name]] = value


class _Relay(Collector):
    def __init__(self, tallies: Sequence[Tally]) -> None:
        self._tallies = tallies

    def collect(self) -> Iterator[Metric]:
        received = CounterMetricFamily(
            "warp_relay_packets", "Datagrams received.", labels=["worker", "side"]
        )
        for worker, tally in enumerate(self._tallies):
            for side in _SIDES:
                received.add_metric([str(worker), side], tally[side])
        yield received
        dropped = CounterMetricFamily("warp_relay_dropped", "Datagrams dropped.", labels=["reason"])
        for reason in DROPS:
            dropped.add_metric([reason], self._sum(reason))
        yield dropped
        yield GaugeMetricFamily("warp_relay_flows", "Flows in the tables.", self._sum("flows"))
        yield CounterMetricFamily(
            "warp_relay_restored_flows", "Flows that came back from Redis.", self._sum("restored")
        )
        yield CounterMetricFamily(
            "warp_relay_redis_errors", "Failed exchanges with Redis.", self._sum("redis")
        )
        valid = min(tally["valid"] for tally in self._tallies)
        yield GaugeMetricFamily("warp_config_valid", "0 while an edit is being ignored.", valid)

    def _sum(self, name: str) -> int:
        return sum(tally[name] for tally in self._tallies)


async def serve(listener: socket.socket, tallies: Sequence[Tally], stop: asyncio.Event) -> None:
    """Answer `/metrics` and `/healthz`."""
    # Only this process needs aiohttp, whose import would lengthen the gap at a restart.
    from aiohttp import web
    from prometheus_client.aiohttp import make_aiohttp_handler

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    registry = CollectorRegistry()
    registry.register(_Relay(tallies))
    app = web.Application()
    app.add_routes(
        [web.get("/metrics", make_aiohttp_handler(registry)), web.get("/healthz", health)]
    )
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    await stop.wait()
    await runner.cleanup()
