"""Real browsers call `warp serve` on a network that drops UDP."""

from functools import partial

import pytest

from interop.bench._serve import Page, Served
from tests.interop import fixtures

pytestmark = pytest.mark.slow

AUDIO_OVER = """
for (;;) {
  const stats = await state.call.pc.getStats();
  const all = [...stats.values()];
  if (all.find((s) => s.type === "inbound-rtp")?.packetsReceived > 10) {
    const pair = all.find((s) => s.type === "candidate-pair" && s.bytesReceived > 0 && s.nominated);
    if (pair) return stats.get(pair.remoteCandidateId).protocol;
  }
  await new Promise((resolve) => setTimeout(resolve, 50));
}
"""


@pytest.mark.parametrize(
    "launch",
    [partial(fixtures.chromium, warp=False), fixtures.chromium, fixtures.firefox],
    ids=["chromium", "chromium-warp", "firefox"],
)
async def test_messages_and_audio_are_echoed_over_tcp(launch, tmp_path):
    with fixtures.network(rtt=0.04) as network:
        network.block_udp = True
        served = Served(network, tmp_path)
        await served.start()
        async with launch(network.client) as browser:
            page = Page(browser, served)
            await page.open()
            for path in "signalled", "instant":
                await page.prepare(path, silent=path == "instant")
                call = await page.click()
                assert (call["first"], call["instant"]) == ("hello", path == "instant")
                assert (await page.echo())[0] == "ping"
                assert await browser.evaluate(AUDIO_OVER) == "tcp"
                await page.hang_up()
