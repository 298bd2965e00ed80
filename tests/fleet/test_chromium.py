import sys

import pytest

from interop.bench._fleet import Deployment, started
from interop.bench._serve import Page
from interop.bench.fleet import TRANSCEIVERS, ServedFleet
from interop.net import Link
from tests import needs
from tests.fleet.support import eventually
from tests.interop import fixtures


async def test_one_packet_through_two_relays_brings_hello_from_the_right_transceiver():
    with fixtures.network(rtt=0.1) as net, (served := ServedFleet(net)).fleet as fleet:
        async with fixtures.chromium(net.client, warp=True, post_quantum=False) as browser:
            await served.start()
            page = Page(browser, served)
            await page.open()
            await page.prepare("instant", silent=True)
            first = []

            def all_but_the_first(_, datagram):
                if datagram.source[0] != net.client.ip:
                    return False
                if not first and datagram.destination[0] == net.server.ip:
                    first.append(datagram)
                    return False
                return True

            # The server never hears from the client again, so there can be no second round trip.
            net.reset(Link(rtt=0.1, drop=all_but_the_first))
            call = await page.click()
            assert (call["first"], call["instant"]) == ("hello", True)
            assert "{}:{}".format(*first[0].destination) == fleet.edge
            net.link = Link(rtt=0.1)
            assert (await page.echo())[0] == "ping"

            async def metric(number, name):
                served.url = f"http://{fleet.internal[number]}"
                return await served.metric(name)

            last = TRANSCEIVERS - 1
            await eventually(lambda: metric(last, "warp_frame_lateness_seconds_count"))
            assert [await metric(n, "warp_packets_total") for n in range(last)] == [0] * last


_AUDIO_HEARD = """
for (;;) {
  const stats = [...(await state.call.pc.getStats()).values()];
  const { selectedCandidatePairId: id } = stats.find((s) => s.type === "transport");
  const pair = stats.find((s) => s.id === id);
  const remote = stats.find((s) => s.id === pair?.remoteCandidateId);
  const inbound = stats.find((s) => s.type === "inbound-rtp");
  if (inbound?.packetsReceived > 25) return `${remote.protocol} ${remote.address}:${remote.port}`;
  await new Promise((resolve) => setTimeout(resolve, 100));
}
"""


@pytest.mark.slow
@pytest.mark.parametrize("warp", [True, False], ids=["warp", "stock"])
async def test_with_udp_dropped_it_echoes_through_the_relays_over_tcp(warp):
    with fixtures.network(rtt=0.1) as net, (served := ServedFleet(net)).fleet as fleet:
        async with fixtures.chromium(net.client, warp=warp) as browser:
            await served.start()
            net.block_udp = True
            page = Page(browser, served)
            await page.open()
            for path in "instant", "signalled":
                await page.prepare(path, silent=path == "instant")
                call = await page.click()
                assert (call["first"], call["instant"]) == ("hello", path == "instant")
                assert (await page.echo())[0] == "ping"
                assert await browser.evaluate(_AUDIO_HEARD) == f"tcp {fleet.edge}"
                print(path, round(call["hello"]), "ms")
                await page.hang_up()


@pytest.mark.slow
async def test_it_hears_and_interrupts_the_pcm_example_behind_a_transceiver(tmp_path):
    needs.module("av")
    from tests.audio.helpers import tone
    from tests.audio.test_commands import CALL, save

    speech = save(tmp_path / "speech.wav", tone(1) * 300, 16000)
    backends = {"primary": "ws://127.0.0.1:9000/"}
    with fixtures.network() as net, Deployment(backends, popen=net.client.popen) as fleet:
        backend = fleet.start(sys.executable, needs.ROOT / "examples/barge_in_backend.py", speech)
        await started(fleet.start_edge(), fleet.start_cluster(), fleet.start_transceiver(0))
        backend.expect("ws://")
        async with fixtures.chromium(net.client) as browser:
            await browser.open(f"http://{fleet.signalling[0]}/healthz")
            hertz, message = await browser.evaluate(CALL, timeout=100)
    assert hertz == pytest.approx(440, abs=25)
    assert message.startswith("interrupted after") and 0.5 < float(message.split()[2]) < 100
