"""What a fleet adds to a call's start: Chromium's click to `hello` over a 200 ms path.

Ours goes through two relays, a transceiver and a backend. The baseline is `warp serve`, where one
process does it all. Both use a ticket.
"""

import asyncio
import statistics
import tempfile
from pathlib import Path

from interop.bench import Result
from interop.bench._fleet import Deployment, started
from interop.bench._network import bench_network
from interop.bench._serve import Page, Served
from interop.browser import chromium
from interop.net import Link, Network

RTT = 0.2
TRANSCEIVERS = 3

_SECURE_PORT = 8000
"""One on which the test browser lets a plain HTTP page use the microphone."""


class ServedFleet(Served):
    """A fleet on the network's server host. `url` is the signalling of its last transceiver."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.fleet = Deployment({}, TRANSCEIVERS, network.server.ip, network.server.popen)
        self.fleet.signalling[-1] = f"{network.server.ip}:{_SECURE_PORT}"
        self.url = f"http://{self.fleet.signalling[-1]}"

    async def start(self) -> None:
        fleet = self.fleet
        fleet.start_backend()
        transceivers = [fleet.start_transceiver(number) for number in range(TRANSCEIVERS)]
        await started(fleet.start_edge(), fleet.start_cluster(), *transceivers)


def run(quick: bool) -> Result:
    with bench_network(Link(rtt=RTT)) as network, tempfile.TemporaryDirectory() as directory:
        ours, alone = ServedFleet(network), Served(network, Path(directory))
        with ours.fleet:
            times = asyncio.run(_measure([ours, alone], rounds=3 if quick else 15))
    return Result(
        unit="ms from click to hello",
        ours=round(statistics.median(times[0]), 1),
        baseline=round(statistics.median(times[1]), 1),
        baseline_name="warp serve, with no relay or backend",
        higher_is_better=False,
        details={"rtt_ms": RTT * 1000, "calls": len(times[0]), "slowest_ms": round(max(times[0]))},
    )


async def _measure(servers: list[Served], rounds: int) -> list[list[float]]:
    times = []
    async with chromium(servers[0].network.client, warp=True, post_quantum=False) as browser:
        for served in servers:
            await served.start()
            page = Page(browser, served)
            await page.open()
            # The first call loads the browser's codecs.
            times.append([await _call(page) for _ in range(1 + rounds)][1:])
    return times


async def _call(page: Page) -> float:
    await page.prepare("instant")
    await asyncio.sleep(0.3)
    call = await page.click()
    await page.echo()
    await page.hang_up()
    if (call["first"], call["instant"]) != ("hello", True):
        raise RuntimeError(f"the ticket did not start the call: {call}")
    return float(call["hello"])
