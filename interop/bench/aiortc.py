"""One aiortc application with our class and with aiortc's: round trips from answer to greeting.

The path has a 200 ms RTT, and the answer takes half of that to reach the caller. The headline is a
client that calls `warp serve`. The details have the application as the server too.
"""

import asyncio
import statistics
import tempfile
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import aiortc

from interop.bench import Result
from interop.bench import _aiortc as app
from interop.bench._network import bench_network
from interop.bench._serve import Served
from interop.bench._stacks import aiortc_name
from interop.browser import Browser, chromium, firefox
from interop.net import Link, Network
from warp.integrations.aiortc import RTCPeerConnection

RTT = 0.2

_STOCK, _OURS, _SERVE = "stock", "import changed", "client to warp serve"
_CLIENTS: dict[str, app.Factory] = {_STOCK: aiortc.RTCPeerConnection, _OURS: RTCPeerConnection}
_SERVERS: dict[str, app.Factory] = {
    **_CLIENTS,
    "lite with early data": partial(RTCPeerConnection, lite=True, early_data=True),
}
_BROWSERS: dict[str, Any] = {
    "WARP Chromium": partial(chromium, warp=True, post_quantum=False),
    "stock Chromium": partial(chromium, warp=False),
    "Firefox": firefox,
}


def run(quick: bool) -> Result:
    rounds, browsers = (2, list(_BROWSERS)[:1]) if quick else (7, list(_BROWSERS))
    with bench_network(Link(rtt=RTT)) as network, tempfile.TemporaryDirectory() as directory:
        rows = asyncio.run(_measure(Served(network, Path(directory)), browsers, rounds))
    details = {"rtt_ms": RTT * 1000, "calls_per_median": rounds, **rows}
    ours, stock = rows[_SERVE][_OURS], rows[_SERVE][_STOCK]
    return Result("round trips from answer to hello", ours, stock, aiortc_name(), False, details)


async def _measure(served: Served, browsers: list[str], rounds: int) -> dict[str, dict[str, float]]:
    network = served.network

    async def row(
        call: Callable[[app.Factory], Awaitable[float]], factories: dict[str, app.Factory]
    ) -> dict[str, float]:
        """The classes take turns, so that a busy moment favours none."""
        times = [[await call(factory) for factory in factories.values()] for _ in range(rounds)]
        medians = (statistics.median(column) / RTT for column in zip(*times, strict=True))
        return dict(zip(factories, medians, strict=True))

    await served.start()
    rows = {_SERVE: await row(partial(_call_serve, served), _CLIENTS)}
    for name, client in _CLIENTS.items():
        rows[f"server for aiortc, {name}"] = await row(partial(_pair, network, client), _SERVERS)
    async with app.website(network.server) as url:
        for name in browsers:
            async with _BROWSERS[name](network.client) as browser:
                await browser.open(url)
                call = partial(_from_browser, network, browser)
                await call(RTCPeerConnection)  # A browser's first call is slower.
                rows[f"server for {name}"] = await row(call, _SERVERS)
    return rows


async def _call_serve(served: Served, factory: app.Factory) -> float:
    async def signal(offer: str) -> str:
        answer, _ = await served.request("POST", "/calls?dcid=0", offer)
        await asyncio.sleep(RTT / 2)
        return answer

    return await _call(served.network, factory, signal)


async def _pair(network: Network, client: app.Factory, factory: app.Factory) -> float:
    server = app.make(factory)

    async def signal(offer: str) -> str:
        answer = await app.answer(server, network.server, offer)
        await asyncio.sleep(RTT / 2)
        return answer

    try:
        return await _call(network, client, signal)
    finally:
        await server.close()


async def _call(network: Network, factory: app.Factory, signal: app.Signal) -> float:
    pc = app.make(factory)
    try:
        return (await app.call(pc, network.client, signal))[1]
    finally:
        await pc.close()


async def _from_browser(network: Network, browser: Browser, factory: app.Factory) -> float:
    server = app.make(factory)
    try:
        offer = await app.browser_offer(browser, media=False)
        answer = await app.answer(server, network.server, offer)
        return float((await app.browser_answer(browser, answer, network.now() + RTT / 2))[1])
    finally:
        await browser.evaluate("pc.close()")
        await server.close()
