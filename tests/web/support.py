"""A browser on a test network, and what its scripts share."""

from contextlib import asynccontextmanager

from tests.interop import fixtures

RTT = 0.02
BROWSERS = ["chromium", "firefox"]

_PRELUDE = """
const $ = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const until = async (condition) => {
  for (const late = Date.now() + 50_000; Date.now() < late; await sleep(20)) {
    const value = await condition();
    if (value) return value;
  }
  throw new Error(`never true: ${condition}; the page says: ${$("#status")?.textContent}`);
};
"""


class Tab:
    def __init__(self, name, browser, network):
        self.name, self.browser, self.network = name, browser, network

    async def run(self, script, *args):
        return await self.browser.evaluate(_PRELUDE + script, *args)

    async def get(self, expression):
        return await self.run(f"return {expression}")

    async def until(self, expression):
        return await self.run(f"return until(async () => {expression})")


@asynccontextmanager
async def opened(name):
    """`chromium` and `firefox` are as they are shipped; `warp` is Chromium with its trials."""
    with fixtures.network(rtt=RTT) as network:
        network.record = False
        launch = (
            fixtures.firefox(network.client, mdns=True)
            if name == "firefox"
            else fixtures.chromium(network.client, warp=name == "warp", mdns=True)
        )
        async with launch as browser:
            yield Tab(name, browser, network)
