"""What the fast checks and repeats may not do to the network, or to a third party."""

import itertools
import random

import pytest

from tests.calls import Peers, size, stun
from warp.config import Config
from warp.ice import IceConfig
from warp.sim import Link
from warp.sim.call import CLIENT, SERVER
from warp.stun import Attribute, Class, Message

POST_QUANTUM = Config().replace(dtls__key_shares=("X25519MLKEM768",))
VICTIM = ("192.0.2.77", 53)
hellos = pytest.mark.parametrize("client", [Config(), POST_QUANTUM], ids=["x25519", "hybrid"])


def many_pairs(client, link):
    a_at = [(f"198.51.100.{n}", 5000) for n in range(1, 6)]
    b_at = [(f"203.0.113.{n}", 5000) for n in range(1, 6)]
    return Peers(client, link=link, a_at=a_at, b_at=b_at).negotiate()


@hellos
@pytest.mark.parametrize("loss", [0, 0.25, 1])
def test_checks_are_at_least_five_milliseconds_apart(client, loss):
    peers = many_pairs(client, Link(loss=loss))
    peers.run(40)
    times = [datagram.time for datagram, _ in stun(peers.a.sent)]
    assert min(b - a for a, b in itertools.pairwise(times)) >= 0.005 - 1e-9


def test_a_faster_pace_is_refused():
    with pytest.raises(ValueError, match="RFC 8445"):
        IceConfig(check_interval=0.004)


@hellos
@pytest.mark.parametrize("interval", [0.005, 0.03])
def test_unanswered_checks_stay_within_the_budget(client, interval):
    peers = many_pairs(client.replace(ice__check_interval=interval), Link(loss=1))
    peers.run(30)
    sent = peers.a.sent
    for first in sent:
        assert size(d for d in sent if first.time <= d.time < first.time + 0.4999) <= 14_600


@hellos
def test_checks_back_off_on_a_dead_path(client):
    peers = Peers(client, link=Link(loss=1)).negotiate()
    peers.run(60)
    assert len([d for d in peers.a.sent if d.time > 10]) <= 15
    assert peers.a.sent[-1].time <= 30
    assert size(peers.a.sent) < 45_000


def test_repeats_stop_when_the_path_dies_mid_handshake():
    peers = Peers().negotiate()
    peers.a.send("message")
    peers.run(0.15)
    peers.set_link(loss=1)
    peers.run(60)
    for side in peers.a, peers.b:
        assert len([d for d in side.sent if d.time > 1]) < 30


def first_checks(client, server):
    """A server with a large greeting queued, and the checks that carry its client's hello."""
    peers = Peers(client, server, link=Link(drop=lambda _, d: d.source == CLIENT)).negotiate()
    peers.b.send(bytes(50_000), early=True)
    peers.run(0.006)
    return peers, [datagram.payload for datagram in peers.a.sent]


@hellos
@pytest.mark.parametrize("server", [Config.server(), Config()], ids=["lite", "full"])
@pytest.mark.parametrize("copies", [1, 20])
def test_an_unproven_address_gets_at_most_three_times_what_it_sent(client, server, copies):
    peers, checks = first_checks(client, server)
    for _ in range(copies):
        for check in checks:
            peers.network.inject(VICTIM, SERVER, check)
        peers.run(0.05)
    peers.run(60)
    drawn = size(d for d in peers.b.sent if d.destination == VICTIM)
    assert 0 < drawn <= 3 * copies * sum(map(len, checks))


@pytest.mark.parametrize("server", [Config.server(), Config()], ids=["lite", "full"])
def test_replays_from_elsewhere_do_not_move_a_call(server):
    peers = Peers(b=server).negotiate()
    assert peers.exchange()
    peers.run(600)
    for _ in range(3):
        for datagram in peers.a.sent:
            peers.network.inject(VICTIM, SERVER, datagram.payload)
        peers.run(1.5)
        assert peers.b.path.remote == CLIENT
    assert peers.exchange(timeout=0.11)


def test_replayed_checks_do_not_keep_a_call_alive():
    peers = Peers().negotiate()
    assert peers.exchange()
    peers.run(10)
    peers.set_link(loss=1)
    last = stun(peers.a.sent)[-1][0].payload
    for _ in range(40):
        peers.network.inject(CLIENT, SERVER, last)
        peers.run(1)
    assert peers.b.session.reason.code == "consent-expired"


@pytest.mark.parametrize("server", [Config.server(), Config()], ids=["lite", "full"])
def test_garbage_from_the_peers_own_address_disturbs_nothing(server):
    peers = Peers(b=server).negotiate()
    assert peers.exchange()
    rng = random.Random(1)
    for datagram in [*peers.a.sent, *peers.b.sent] * 30:
        mangled = bytearray(datagram.payload)
        mangled[rng.randrange(len(mangled))] ^= 1 << rng.randrange(8)
        for payload in bytes(mangled), datagram.payload[: rng.randrange(60)], rng.randbytes(40):
            peers.network.inject(datagram.source, datagram.destination, payload)
    assert peers.exchange(timeout=0.11)
    assert peers.a.messages == ["from b"] * 2


def test_forged_checks_create_no_pairs_and_real_ones_a_bounded_number():
    peers = Peers().negotiate()
    assert peers.exchange()
    agent = peers.b.session.transport._ice.current
    username = {Attribute.USERNAME: stun(peers.a.sent)[0][1].attributes[Attribute.USERNAME]}
    for key, expected in (b"wrong", 1), (agent.credentials.password.encode(), 100):
        for n in range(500):
            check = Message(Class.REQUEST, n.to_bytes(12), username)
            peers.network.inject((VICTIM[0], 1000 + n), SERVER, check.encode(key))
        peers.run(0.01)
        assert len(agent.pairs) == expected
    assert peers.exchange(timeout=0.11)
