"""SPED beside aioice's own agent: against our stack, another aioice, and Chromium."""

import asyncio
import dataclasses
import os
from contextlib import asynccontextmanager

import aioice
import pytest

from tests.interop import fixtures
from warp import Config, Transport, aio, sdp
from warp.channels import Channels, MessageReceived
from warp.dtls import Certificate
from warp.events import Closed, DataReceived
from warp.integrations.aioice import SecureConnection
from warp.negotiation import Negotiator
from warp.parameters import Identity
from warp.reason import StateError
from warp.sctp import Association
from warp.sped import ACK, DATA
from warp.stun import Attribute, Class, Message
from warp.wire import Kind, classify

pytestmark = pytest.mark.timeout(90)


@pytest.fixture(autouse=True)
def hosts(monkeypatch):
    addresses = ["127.0.0.1"]
    monkeypatch.setattr(aioice.ice, "get_host_addresses", lambda **_: addresses)
    return addresses


async def gathered(config=None, *, controlling=True):
    ice = aioice.Connection(ice_controlling=controlling)
    await ice.gather_candidates()
    return SecureConnection(ice, config)


class Ours:
    """Our own transport, as an echo. It loses the datagrams that `lose` picks, both ways."""

    def __init__(self, port, config):
        self.port, self.transport = port, Transport(config)
        self.seen, self.closed = [], asyncio.Event()
        self.lose = lambda payload: False
        receive, send = port.endpoint.receive, port.send
        port.endpoint.receive = lambda data, *rest: self.passes(data) and receive(data, *rest)
        port.send = lambda datagram: self.passes(datagram.payload) and send(datagram)
        self.transport.add_local_candidate(port.candidates[0], port.now())
        port.attach(self.transport, self.on_event)

    def passes(self, payload):
        self.seen.append(payload)
        return not self.lose(payload)

    def on_event(self, event):
        if isinstance(event, DataReceived):
            self.transport.send_data(event.data.upper())
        elif isinstance(event, Closed):
            self.closed.set()

    def start(self, secure, dtls_client=False):
        controlling = not secure.ice.ice_controlling
        now = self.port.now()
        self.transport.start(
            secure.local, controlling=controlling, dtls_client=dtls_client, now=now
        )
        self.port.wake(self.transport)

    @property
    def stun(self):
        return [Message.decode(data) for data in self.seen if classify(data) is Kind.STUN]


@asynccontextmanager
async def pair(theirs=None, ours=None, *, controlling=True):
    async with (
        await aio.Port.open(["127.0.0.1"]) as port,
        await gathered(theirs, controlling=controlling) as secure,
    ):
        yield secure, Ours(port, ours or Config.server())


async def echoes(secure):
    """A record may overtake the end of the handshake, so it is sent until it comes back."""
    while True:
        await secure.send(b"ping")
        try:
            return await asyncio.wait_for(secure.recv(), 0.2) == b"PING"
        except TimeoutError:
            continue


@pytest.mark.parametrize("dtls_client", [True, False])
@pytest.mark.parametrize(("lite", "controlling"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize(
    "dtls", [{}, {"dtls__versions": ("1.2",)}, {"dtls__key_shares": ("X25519MLKEM768",)}], ids=str
)
async def test_every_role_connects_to_our_stack(dtls, lite, controlling, dtls_client):
    config = Config().replace(**dtls)
    async with pair(config, config.replace(ice__lite=lite), controlling=controlling) as (a, b):
        b.start(a, not dtls_client)
        await a.connect(b.transport.local, dtls_client=dtls_client)
        assert await echoes(a)
        assert a.sped and b.transport.sped
        assert a.dtls.srtp_keys().local == b.transport.dtls.srtp_keys().remote
        assert a.dtls.post_quantum == ("dtls__key_shares" in dtls)
        assert max(map(len, b.seen)) <= config.mtu
        await a.close()
        await b.closed.wait()
        assert b.transport.reason.remote and not b.transport.reason.error


async def test_one_check_and_its_response_verify_the_server():
    async with pair() as (secure, ours):
        ours.lose = lambda _: len(ours.seen) > 2
        ours.start(secure)
        await secure.connect(ours.transport.local, dtls_client=True)
        assert [message.kind for message in ours.stun[:2]] == [Class.REQUEST, Class.SUCCESS]
        assert secure.dtls.connected


async def test_the_whole_handshake_fits_in_aioices_checks():
    async with pair() as (secure, ours):
        ours.lose = lambda payload: classify(payload) is Kind.DTLS
        ours.start(secure)
        await secure.connect(ours.transport.local, dtls_client=True)
        while not ours.transport.connected:
            await asyncio.sleep(0.01)
        assert secure.dtls.peer_certificate is not None


@pytest.mark.parametrize("lost", range(1, 5))
async def test_any_one_loss_is_repaired(lost, monkeypatch):
    monkeypatch.setattr(aioice.stun, "RETRY_RTO", 0.1)
    async with pair() as (secure, ours):
        ours.lose = lambda _: len(ours.seen) == lost
        ours.start(secure)
        await secure.connect(ours.transport.local, dtls_client=True)
        assert await echoes(secure)


@pytest.mark.parametrize("dtls_client", [True, False])
@pytest.mark.parametrize("without", ["theirs", "ours"])
async def test_without_sped_on_one_side_nothing_is_embedded(without, dtls_client):
    async with pair(Config(sped=without != "theirs"), Config(sped=without != "ours")) as (a, b):
        b.start(a, not dtls_client)
        await a.connect(b.transport.local, dtls_client=dtls_client)
        assert await echoes(a)
        assert not a.sped
        assert not any({ACK, DATA} & message.attributes.keys() for message in b.stun)


async def test_a_peer_that_signals_sped_but_sends_none_gets_the_hello_bare():
    async with pair(ours=Config.server(sped=False)) as (secure, ours):
        ours.start(secure)
        remote = dataclasses.replace(ours.transport.local, options=("sped",))
        await secure.connect(remote, dtls_client=True)
        assert await echoes(secure) and not secure.sped


async def test_a_hello_that_comes_before_the_answer_is_kept():
    async with pair(ours=Config()) as (secure, ours):
        ours.start(secure, dtls_client=True)
        while not any(m.kind is Class.SUCCESS and m.attributes.get(ACK) for m in ours.stun):
            await asyncio.sleep(0.01)
        await secure.connect(ours.transport.local, dtls_client=False)
        assert await echoes(secure) and secure.sped


async def test_a_check_with_the_wrong_password_says_nothing_about_sped():
    async with pair() as (secure, ours):
        username = f"{secure.local.ice.ufrag}:{ours.transport.local.ice.ufrag}".encode()
        check = Message(Class.REQUEST, bytes(12), {Attribute.USERNAME: username})
        sock = ours.port._sockets[ours.port.addresses[0]]
        sock.sendto(check.encode(b"wrong"), secure.local.candidates[0].address)
        while not ours.stun:
            await asyncio.sleep(0.01)
        assert ours.stun[0].error_code == 401
        ours.start(secure)
        await secure.connect(ours.transport.local, dtls_client=True)
        assert secure.sped


async def test_the_wrong_fingerprint_fails():
    async with pair() as (secure, ours):
        ours.start(secure)
        other = (Certificate.generate().fingerprint(),)
        remote = dataclasses.replace(ours.transport.local, fingerprints=other)
        with pytest.raises(aio.CallEnded, match="fingerprint-mismatch"):
            await secure.connect(remote, dtls_client=True)


@pytest.mark.parametrize(("candidates", "code"), [(0, "ice-failed"), (1, "timeout")])
async def test_a_peer_that_cannot_be_reached_fails(candidates, code):
    async with pair(Config().replace(dtls__timeout=0.3 if candidates else 30)) as (secure, ours):
        ours.lose = lambda _: True
        local = ours.transport.local
        found = local.candidates[:candidates]
        remote = dataclasses.replace(local, candidates=found, end_of_candidates=True)
        with pytest.raises(aio.CallEnded, match=code):
            await secure.connect(remote, dtls_client=True)


async def test_two_aioice_agents_and_what_is_not_dtls():
    async with await gathered() as a, await gathered(controlling=False) as b:
        await asyncio.gather(
            a.connect(b.local, dtls_client=True), b.connect(a.local, dtls_client=False)
        )
        await a.send(b"record")
        assert await b.recv() == b"record"
        assert a.sped and b.sped
        while not all(any(p.selected for p in side.ice.get_statistics()) for side in (a, b)):
            await asyncio.sleep(0.01)
        await a.ice.send(b"\x80 srtp")
        assert await b.ice.recv() == b"\x80 srtp"
        await b.ice.close()
        with pytest.raises(aio.CallEnded, match="ice-closed"):
            await b.recv()


async def test_misuse_is_named():
    with pytest.raises(StateError, match="gather_candidates"):
        SecureConnection(aioice.Connection(ice_controlling=True))
    async with await gathered() as secure:
        with pytest.raises(StateError, match="connect"):
            await secure.send(b"")


OFFER = """
window.pc = new RTCPeerConnection();
const channel = pc.createDataChannel("", {negotiated: true, id: 0});
channel.onopen = () => channel.send("from Chromium");
const found = new Promise(done => pc.onicecandidate = done);
await pc.setLocalDescription();
await found;
return pc.localDescription.sdp;
"""
ACCEPT = 'await pc.setRemoteDescription({type: "answer", sdp: args[0]});'


async def first_message(secure, association, agreement):
    """SCTP with SNAP, as one more layer on its own."""
    now = asyncio.get_running_loop().time
    channels = Channels(association)
    association.start(now(), remote_init=agreement.data.remote_init)
    channels.start(dtls_client=agreement.dtls_client)
    channels.open("", id=0)
    while True:
        association.receive(await secure.recv(), now())
        while event := channels.poll_event():
            if isinstance(event, MessageReceived):
                return event.message


async def test_chromium_embeds_with_it_in_both_dtls_roles(hosts):
    with fixtures.network(rtt=0.04) as net:
        hosts[:] = [net.server.ip]
        async with fixtures.chromium(net.client) as page:
            for setup in "passive", "active":
                with net.server.entered():
                    secure = await gathered(controlling=False)
                async with secure:
                    sctp = Association()
                    identity = Identity.generate(os.urandom)
                    negotiator = Negotiator(identity, sctp_init=sctp.init, setup=setup)
                    answer = negotiator.answer(sdp.parse(await page.evaluate(OFFER)), secure.local)
                    agreed = negotiator.agreement
                    await asyncio.gather(
                        secure.connect(agreed.remote, dtls_client=agreed.dtls_client),
                        page.evaluate(ACCEPT, sdp.write(answer)),
                    )
                    assert await first_message(secure, sctp, agreed) == "from Chromium"
                    assert secure.sped and secure.dtls.version == "1.3"
