"""Finding a path, and keeping one."""

import itertools

import pytest

from tests.calls import Peers, stun
from warp.config import Config
from warp.events import Closed, PathSelected
from warp.ice import make_candidate
from warp.parameters import IceCredentials
from warp.sim import Link, Nat
from warp.sim.call import CLIENT, SERVER
from warp.stun import Attribute, Class

FULL, LITE = Config(), Config.server()
CLIENT_6, SERVER_6 = ("2001:db8::1", 5000), ("2001:db8::2", 5000)
PRIVATE_A, PRIVATE_B = ("10.0.0.2", 5000), ("10.1.0.2", 5000)
either_server = pytest.mark.parametrize("server", [LITE, FULL], ids=["lite", "full"])


@either_server
def test_ipv6(server):
    peers = Peers(b=server, a_at=[CLIENT, CLIENT_6], b_at=[SERVER_6]).negotiate()
    assert peers.exchange()
    assert (peers.a.path.local, peers.a.path.remote) == (CLIENT_6, SERVER_6)


@either_server
def test_data_does_not_wait_for_nomination(server):
    def best_path(_, datagram):
        return CLIENT_6 in (datagram.source, datagram.destination)

    link = Link(drop=best_path)
    peers = Peers(b=server, link=link, a_at=[CLIENT_6, CLIENT], b_at=[SERVER_6, SERVER])
    assert peers.negotiate().exchange()
    assert peers.now < 0.4
    assert not peers.a.path.nominated
    peers.run(2)
    assert peers.a.path.nominated
    assert peers.b.path.nominated
    assert peers.a.path.local == peers.b.path.remote == CLIENT


@either_server
def test_both_sides_settle_on_the_best_pair(server):
    peers = Peers(b=server, a_at=[CLIENT_6, CLIENT], b_at=[SERVER_6, SERVER]).negotiate()
    assert peers.exchange()
    peers.run(3)
    assert peers.a.path.local == peers.b.path.remote == CLIENT_6
    nominated = {d.source for d, m in stun(peers.a.sent) if Attribute.USE_CANDIDATE in m.attributes}
    assert nominated == {CLIENT_6}


@pytest.mark.parametrize(
    ("server", "at_once"),
    [(Config(sped=False), True), (Config.server(sped=False), False), (FULL, False)],
    ids=["full", "lite", "sped"],
)
def test_the_first_check_nominates_only_where_dtls_could_wait_for_that(server, at_once):
    peers = Peers(b=server, a_at=[CLIENT_6, CLIENT], b_at=[SERVER_6, SERVER]).negotiate()
    assert peers.exchange()
    peers.run(3)
    checks = [(d.source, Attribute.USE_CANDIDATE in m.attributes) for d, m in stun(peers.a.sent)]
    assert checks[0] == (CLIENT_6, at_once)
    assert (CLIENT, True) not in checks
    assert peers.a.path.nominated and peers.b.path.nominated
    assert peers.a.path.local == peers.b.path.remote == CLIENT_6


def test_another_pair_is_nominated_if_the_one_nominated_first_is_dead():
    link = Link(drop=lambda _, datagram: CLIENT_6 in (datagram.source, datagram.destination))
    peers = Peers(b=Config(sped=False), link=link, a_at=[CLIENT_6, CLIENT], b_at=[SERVER_6, SERVER])
    assert peers.negotiate().exchange()
    peers.run(2)
    assert peers.a.path.nominated and peers.b.path.nominated
    assert peers.a.path.local == peers.b.path.remote == CLIENT


def test_a_lite_offerer_is_controlled_and_setup_alone_gives_the_dtls_role():
    for setup in "active", "passive":
        peers = Peers(LITE, Config(setup=setup)).negotiate()
        assert peers.exchange()
        assert all(Attribute.ICE_CONTROLLING in m.attributes for _, m in stun(peers.b.sent))
        assert not stun(peers.a.sent)
        assert peers.b.session.agreement.dtls_client is (setup == "active")


@pytest.mark.parametrize("seed", range(6))
def test_two_controlling_agents_resolve_it_by_tie_breaker(seed):
    peers = Peers(FULL, FULL, seed=seed).negotiate(offer={"lite": True})
    assert peers.exchange()
    peers.run(10)
    first = [
        stun(side.sent)[0][1].attributes[Attribute.ICE_CONTROLLING] for side in (peers.a, peers.b)
    ]
    winner, loser = (peers.a, peers.b) if first[0] > first[1] else (peers.b, peers.a)
    assert Attribute.ICE_CONTROLLING in stun(winner.sent)[-1][1].attributes
    assert Attribute.ICE_CONTROLLED in stun(loser.sent)[-1][1].attributes
    assert winner.path.nominated
    assert loser.path.nominated


@pytest.mark.parametrize(
    ("a", "b"),
    [
        *itertools.product(["open", "restricted"], repeat=2),
        ("symmetric", "open"),
        ("open", "symmetric"),
    ],
)
def test_peers_behind_two_nats_connect(a, b):
    nats = {"a_nat": Nat("198.51.100.1", a), "b_nat": Nat("203.0.113.1", b)}
    peers = Peers(FULL, FULL, a_at=[PRIVATE_A], b_at=[PRIVATE_B], **nats).negotiate()
    assert peers.exchange(timeout=1)
    assert peers.a.path.remote[0] == "203.0.113.1"
    assert peers.b.path.signalled is (a != "symmetric")


def test_two_symmetric_nats_fail_with_a_reason():
    nats = {"a_nat": Nat("198.51.100.1", "symmetric"), "b_nat": Nat("203.0.113.1", "symmetric")}
    peers = Peers(FULL, FULL, a_at=[PRIVATE_A], b_at=[PRIVATE_B], **nats).negotiate()
    assert not peers.exchange()
    assert peers.a.session.reason.code == "ice-no-response"


def test_a_peer_with_no_candidates_is_found_by_its_checks():
    peers = Peers(FULL, FULL).negotiate(offer={"candidates": ()})
    assert peers.exchange(timeout=1)
    assert not peers.b.path.signalled


def test_a_trickled_candidate_is_checked_at_once():
    peers = Peers().negotiate(answer={"candidates": ()})
    peers.run(5)
    assert not peers.a.sent
    peers.a.session.add_remote_candidate(make_candidate(SERVER), peers.now)
    assert peers.exchange()
    assert peers.now == pytest.approx(5.3)


def test_a_check_triggers_one_back_even_after_back_off():
    peers = Peers(FULL, FULL, link=Link(loss=1)).negotiate()
    peers.run(10)
    peers.set_link(loss=0)
    assert peers.exchange()
    heard = next(d.time for d in peers.a.host.capture + peers.b.host.capture if d.time > 10)
    assert peers.now - heard < 2.5
    for side in peers.a, peers.b:
        arrival = stun(d for d in side.host.capture if d not in side.sent)[0][0].time
        if not side.session.milestones["path"] < arrival:
            assert any(0 <= d.time - arrival <= 0.0051 for d, _ in stun(side.sent))


@either_server
def test_a_wrong_ice_password_never_connects(server):
    peers = Peers(b=server)
    wrong = IceCredentials(peers.b.session.ufrags[0], "x" * 24)
    assert not peers.negotiate(answer={"ice": wrong}).exchange()
    assert peers.a.session.reason.code == "ice-auth-failed"
    assert stun(peers.b.sent, Class.ERROR)[0][1].error_code == 401
    assert not peers.a.messages


@either_server
def test_consent_is_renewed_every_four_to_six_seconds(server):
    peers = Peers(b=server).negotiate()
    assert peers.exchange()
    peers.run(300)
    times = [d.time for d, _ in stun(peers.a.sent) if d.time > 2]
    gaps = [later - earlier - 0.2 for earlier, later in itertools.pairwise(times)]
    assert 4 - 1e-6 <= min(gaps) < max(gaps) <= 6 + 1e-6
    assert peers.exchange()


@either_server
def test_nothing_is_sent_once_consent_expires(server):
    peers = Peers(b=server).negotiate()
    assert peers.exchange()
    peers.run(10)
    peers.set_link(loss=1)
    start = peers.now
    peers.run(100)
    for side in peers.a, peers.b:
        assert side.events[-1] == Closed(side.session.reason)
        assert side.session.reason.code == "consent-expired"
        assert side.sent[-1].time <= start + 30.2


@either_server
def test_a_call_outlasts_a_twenty_second_outage(server):
    peers = Peers(b=server).negotiate()
    assert peers.exchange()
    peers.set_link(loss=1)
    peers.run(20)
    peers.set_link(loss=0)
    assert peers.exchange(timeout=10)


@either_server
def test_a_call_follows_a_client_whose_address_changes(server):
    nat = Nat("198.51.100.1")
    peers = Peers(b=server, a_at=[PRIVATE_A], a_nat=nat).negotiate()
    assert peers.exchange()
    peers.run(3)
    before = peers.b.path.remote
    nat.rebind()
    assert peers.exchange(timeout=15)
    assert peers.b.path.remote != before
    peers.run(60)
    assert peers.exchange(timeout=0.2)


@either_server
def test_a_client_moves_to_its_other_interface_when_one_dies(server):
    peers = Peers(b=server, a_at=[CLIENT_6, CLIENT], b_at=[SERVER_6, SERVER]).negotiate()
    assert peers.exchange()
    peers.run(3)
    peers.set_link(drop=lambda _, datagram: ":" in datagram.source[0])
    assert peers.exchange(timeout=25)
    assert [e.local for e in peers.a.events if isinstance(e, PathSelected)][-1] == CLIENT


@either_server
@pytest.mark.parametrize("restarter", "ab")
def test_an_ice_restart_changes_credentials_and_loses_nothing(server, restarter):
    peers = Peers(b=server).negotiate()
    assert peers.exchange()
    old = peers.a.session.ufrags[0], peers.b.session.ufrags[0]
    peers.negotiate(by=getattr(peers, restarter), ice_restart=True, answer_delay=0.1)
    assert peers.exchange(timeout=0.11)
    peers.run(60)
    assert peers.exchange(timeout=0.11)
    assert not set(old) & set(stun(peers.a.sent)[-1][1].ufrags)
