"""A lite agent with peers that check once, or that stop checking."""

from itertools import pairwise

import pytest

from tests.calls import Peers, size, stun
from warp.config import Config
from warp.ice.full import FullAgent
from warp.sim import Link
from warp.sim.call import CLIENT, SERVER
from warp.stun import Class, Message

QUIET = Config().replace(ice__consent_interval=1000, ice__consent_timeout=2000)


def test_a_peer_that_never_checks_again_keeps_its_call_by_answering():
    peers = Peers(QUIET).negotiate()
    peers.run(120)
    assert peers.exchange()
    times = [0, *(datagram.time for datagram, _ in stun(peers.b.sent))]
    assert max(b - a for a, b in pairwise(times)) < 10
    assert len(times) < 30


def test_a_peer_that_checks_gets_no_checks():
    peers = Peers().negotiate()
    peers.run(120)
    assert not stun(peers.b.sent)


def test_indications_and_old_answers_are_no_consent():
    peers = Peers(QUIET).negotiate()
    peers.run(20)
    answers = [datagram.payload for datagram, _ in stun(peers.a.sent, Class.SUCCESS)]
    assert answers
    peers.set_link(loss=1)
    for _ in range(31):
        for payload in *answers, Message(Class.INDICATION, bytes(12)).encode(None):
            peers.network.inject(CLIENT, SERVER, payload)
        peers.run(1)
    assert peers.b.session.reason.code == "consent-expired"


@pytest.fixture
def nominates_at_once(monkeypatch):
    monkeypatch.setattr(FullAgent, "_nominates", lambda *_: True)


def checks_once(lost=lambda datagram: False):
    def drop(number, datagram):
        return bool(number and datagram.source == CLIENT and stun([datagram])) or lost(datagram)

    server = Config.server(setup="active")
    return Peers(Config(sped=False), server, link=Link(drop=drop)).negotiate()


@pytest.mark.parametrize("first_byte", [22, 0], ids=["hello", "challenge"])
def test_a_peer_that_checks_once_gets_its_hello_after_a_loss(nominates_at_once, first_byte):
    lost = []

    def first_of_its_kind(datagram):
        kind = datagram.source == SERVER and datagram.payload[0] == first_byte
        return kind and not lost and not lost.append(datagram)

    peers = checks_once(first_of_its_kind)
    assert peers.exchange(5)
    assert lost


def test_an_address_that_answers_nothing_gets_three_times_its_one_check(nominates_at_once):
    peers = checks_once(lambda datagram: datagram.source == SERVER)
    peers.run(60)
    assert 0 < size(peers.b.sent) <= 3 * size(peers.a.sent[:1])


def test_a_withdrawn_restart_leaves_the_old_credentials_at_work():
    peers = Peers().negotiate()
    assert peers.exchange()
    transport = peers.a.session.transport
    before = transport.local.ice
    transport.restart_ice()
    transport.restart_ice()
    assert transport.restarting and before.ufrag in transport.ufrags
    transport.cancel_restart(peers.now)
    assert (transport.local.ice, transport.restarting) == (before, False)
    peers.a.wake()
    peers.run(70)
    assert peers.exchange()


def test_a_flight_is_not_kept_waiting_while_checks_get_through():
    link = Link(drop=lambda _, d: d.payload[0] == 22 and d.time < 14)
    peers = Peers(Config(sped=False), link=link).negotiate()
    assert peers.exchange(20)
