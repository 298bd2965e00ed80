"""Real browsers against a real `warp serve`.

Nothing here is timed. To show that something needs no second round trip, the path withholds all
that the client could only have sent after hearing from the server; to show that a ticket needs no
signalling, signalling hangs.
"""

import asyncio
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio

from interop.bench._serve import BAD_TICKETS, Page, Served
from interop.net import Link
from tests.interop import fixtures
from warp.sped import DATA
from warp.stun import Message
from warp.wire import Kind, classify

pytestmark = pytest.mark.asyncio(loop_scope="module")

LINK = Link(rtt=0.04)
HANDSHAKE_RECORD = b"\x16"
UNTIL = """
const until = async (condition) => {
  for (;;) {
    const value = await condition();
    if (value) return value;
    await new Promise((resolve) => setTimeout(resolve, 20));
  }
};
const inbound = async () =>
  [...(await state.call.pc.getStats()).values()].find((s) => s.type === "inbound-rtp") ?? {};
"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served(tmp_path_factory):
    with fixtures.network(rtt=LINK.rtt) as network:
        served = Served(network, tmp_path_factory.mktemp("serve"))
        await served.start()
        yield served


@asynccontextmanager
async def opened(launch, served, **options):
    async with launch(served.network.client, **options) as browser:
        page = Page(browser, served)
        await page.open()
        yield page


@asynccontextmanager
async def one_call(page, served):
    """Checks that exactly one call reaches the application, and that it echoes."""
    before = await served.metric("warp_calls_started_total")
    try:
        yield
    finally:
        served.network.reset(LINK)
    assert (await page.echo())[0] == "ping"
    await page.hang_up()
    await asyncio.sleep(2 * LINK.rtt)
    assert await served.metric("warp_calls_started_total") == before + 1


def is_hello(datagram):
    """Whether it is a check with (a part of) the ClientHello, the only plaintext that is sent."""
    if classify(datagram.payload) is not Kind.STUN:
        return False
    return Message.decode(datagram.payload).attributes.get(DATA, b"")[:1] == HANDSHAKE_RECORD


async def hello_after_one_flight(page, served, path):
    client = served.network.client.ip
    await page.prepare(path, silent=path == "instant")
    async with one_call(page, served):
        withheld = Link(rtt=LINK.rtt, drop=lambda _, d: d.source[0] == client and not is_hello(d))
        served.network.reset(withheld)
        call = await page.click()
        assert (call["first"], call["instant"]) == ("hello", path == "instant")
        await page.browser.evaluate(
            UNTIL + "await until(async () => (await inbound()).packetsReceived)"
        )


async def falls_back(page, served, kind):
    await page.prepare(kind)
    async with one_call(page, served):
        call = await page.click()
    status = "racing" if kind == "dead-address" else kind
    assert (call["first"], call["instant"], call["status"]) == ("hello", False, status)


async def needs_no_signalling(page, served):
    await page.prepare("instant", silent=True)
    async with one_call(page, served):
        call = await page.click()
    assert (call["first"], call["instant"]) == ("hello", True)


class TestWarpChromium:
    @pytest_asyncio.fixture(scope="class", loop_scope="module")
    @classmethod
    async def page(cls, served):
        async with opened(fixtures.chromium, served, warp=True, post_quantum=False) as page:
            yield page

    @pytest.mark.parametrize("path", ["signalled", "instant"])
    async def test_hello_and_srtp_answer_its_first_flight(self, page, served, path):
        await hello_after_one_flight(page, served, path)

    @pytest.mark.parametrize("path", ["signalled", "instant"])
    async def test_its_finished_answers_our_check_though_data_comes_with_it(
        self, page, served, path
    ):
        def bare_finished(_, datagram):
            payload, ours = datagram.payload, datagram.source[0] == served.network.server.ip
            return not ours and classify(payload) is Kind.DTLS and payload[0] & 3 == 2

        await page.prepare(path, silent=path == "instant")
        async with one_call(page, served):
            served.network.reset(Link(rtt=LINK.rtt, drop=bare_finished), bunch=0.05)
            await page.click()
            assert (await page.echo())[0] == "ping"

    async def test_it_decodes_its_echoed_audio(self, page, served):
        await page.prepare("instant")
        async with one_call(page, served):
            await page.click()
            # The early frames are silence, so energy can only be the microphone's own beep.
            stats = await page.browser.evaluate(
                UNTIL
                + """
                await Object.assign(new Audio(), { srcObject: state.call.stream }).play();
                await until(async () => (await inbound()).totalAudioEnergy > 0.001);
                return await inbound();
                """
            )
        assert stats["totalSamplesReceived"] > stats["concealedSamples"]

    async def test_a_ticket_outlives_a_killed_server(self, page, served):
        await page.prepare("instant", silent=True)
        await served.start()
        async with one_call(page, served):
            assert (await page.click())["instant"]

    @pytest.mark.parametrize("kind", BAD_TICKETS)
    async def test_a_bad_ticket_falls_back(self, page, served, kind):
        await falls_back(page, served, kind)

    async def test_one_call_wins_a_close_race(self, page, served):
        """The ticket's packets get through only from the fallback's first one on."""
        ports = set()

        def drop(_, datagram):
            if datagram.source[0] == served.network.client.ip and is_hello(datagram):
                ports.add(datagram.source)
            return len(ports) < 2

        await page.prepare("instant")
        async with one_call(page, served):
            served.network.reset(Link(rtt=LINK.rtt, drop=drop))
            await page.click()
        assert len(ports) == 2

    async def test_the_module_refreshes_and_reports(self, page):
        script = """
        const { InstantConnect } = await import("/instant-connect.js");
        let tickets = 0;
        const brief = async (url, init) => {
          const response = await fetch(url, init);
          if (!url.includes("/tickets")) return response;
          tickets++;
          return new Response(await response.text(), { headers: { "Instant-Ticket-Lifetime": 1 } });
        };
        const client = new InstantConnect("/calls", { channelId: null, fetch: brief });
        await until(() => tickets >= 2);
        const call = await client.connect();
        const { data } = await new Promise((resolve) => (call.channel.onmessage = resolve));
        call.close();
        client.close();
        const closed = await client.connect().catch((error) => error.name);
        const lost = new InstantConnect("/nowhere");
        const failure = [await lost.ready, await lost.connect().catch((error) => error.status)];
        lost.close();
        return [data, closed, ...failure];
        """
        assert await page.browser.evaluate(UNTIL + script) == ["hello", "AbortError", False, 404]


class TestPostQuantumChromium:
    async def test_hello_and_srtp_answer_its_first_flight(self, served):
        async with opened(fixtures.chromium, served, warp=True, post_quantum=True) as page:
            await hello_after_one_flight(page, served, "instant")
        assert await served.metric("warp_calls_connected_total", post_quantum="true")


class TestStockBrowsers:
    @pytest_asyncio.fixture(
        scope="class", loop_scope="module", params=["chromium", fixtures.slow("firefox")]
    )
    @classmethod
    async def page(cls, served, request):
        options = {"warp": False} if request.param == "chromium" else {}
        async with opened(getattr(fixtures, request.param), served, **options) as page:
            yield page

    async def test_a_ticket_needs_no_signalling(self, page, served):
        await needs_no_signalling(page, served)

    @pytest.mark.parametrize("kind", ["expired", "dead-address"])
    async def test_a_bad_ticket_falls_back(self, page, served, kind):
        await falls_back(page, served, kind)
