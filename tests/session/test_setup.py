"""Round trips to the first message, for every switch and role, and how each falls back."""

import itertools
from dataclasses import replace

import pytest

from tests.calls import Peers, stun
from warp.config import Config
from warp.dtls import Certificate
from warp.events import MediaReceived
from warp.sim import Link, Scenario, run_call
from warp.sim.call import CLIENT
from warp.sped import ACK, DATA
from warp.stun import Attribute, Class
from warp.wire import Kind, classify

OPUS = b"\xf8\xff\xfe"
HYBRID = {"dtls__key_shares": ("X25519MLKEM768",)}
OLD_DTLS = {"dtls__versions": ("1.2",)}
ORDINARY = {"sped": False, "snap": False, **OLD_DTLS}


def scenario(client=None, server=None, **options):
    return Scenario(
        client=Config().replace(**client or {}), server=Config.server(**server or {}), **options
    )


def round_trips(*arguments, **options):
    return round(run_call(scenario(*arguments, **options)).client_first_message / 0.2, 3)


def test_warp_takes_two_round_trips_with_signalling():
    run = run_call()
    assert run.client_first_message == pytest.approx(0.4)
    assert run.server_first_message == pytest.approx(0.5)
    assert (run.features.sped, run.features.snap, run.features.dtls_version) == (True, True, "1.3")


def test_the_ordinary_set_up_takes_six():
    assert round_trips(ORDINARY, ORDINARY, dcep=True) == 6


def test_both_fragments_of_a_hybrid_hello_leave_at_the_pacing_floor():
    run = run_call(scenario(HYBRID))
    assert run.features.post_quantum
    assert run.client_first_message == pytest.approx(0.405)


@pytest.mark.parametrize("lacking", [{"sped": False}, {"snap": False}, OLD_DTLS, ORDINARY], ids=str)
def test_a_fall_back_costs_no_more_than_never_trying(lacking):
    never = round_trips(lacking, lacking)
    assert round_trips(lacking, {}) <= never
    assert round_trips({}, lacking) <= never


@pytest.mark.parametrize("lite", [(False, True), (False, False), (True, False)], ids=str)
@pytest.mark.parametrize("setup", ["passive", "active"])
def test_every_combination_of_switches_and_roles_connects(lite, setup):
    sides = list(itertools.product([True, False], [True, False], [("1.3", "1.2"), ("1.2",)]))
    for a, b, dcep in itertools.product(sides, sides, [False, True]):
        client, server = (
            {"sped": sped, "snap": snap, "dtls__versions": versions, "ice__lite": is_lite}
            for (sped, snap, versions), is_lite in zip((a, b), lite, strict=True)
        )
        run = run_call(scenario(client, {**server, "setup": setup}, dcep=dcep))
        assert run.both_messages is not None, (a, b, dcep, run.reason)
        assert run.both_messages < 6.6 * 0.2, (a, b, dcep)
        assert run.features.sped is (a[0] and b[0])
        assert run.features.snap is (a[1] and b[1])
        assert run.features.dtls_version == min(a[2][0], b[2][0])


def test_without_the_ice_option_nothing_is_embedded():
    peers = Peers().negotiate(answer={"options": ()})
    assert peers.exchange()
    messages = stun(peers.a.host.capture) + stun(peers.a.host.capture, Class.SUCCESS)
    assert not any({ACK, DATA} & set(message.attributes) for _, message in messages)


def test_a_peer_that_signals_sped_but_sends_none_costs_no_extra_round_trip():
    honest = Peers(b=Config.server(sped=False)).negotiate()
    boastful = Peers(b=Config.server(sped=False)).negotiate(answer={"options": ("sped",)})
    assert honest.exchange()
    assert boastful.exchange()
    assert boastful.now == pytest.approx(honest.now)
    assert not boastful.a.session.features.sped


def test_a_lite_dtls_client_puts_its_hello_in_the_first_response():
    peers = Peers(b=Config.server(setup="active")).negotiate()
    assert peers.exchange()
    first = stun(peers.b.sent, Class.SUCCESS)[0]
    assert first[0] == peers.b.sent[0]
    assert first[1].attributes[DATA][0] == 22
    assert Attribute.USE_CANDIDATE not in stun(peers.a.sent)[0][1].attributes


def test_a_lite_agent_sends_its_flight_bare_when_no_check_arrives():
    link = Link(drop=lambda number, datagram: datagram.source == CLIENT and number > 1)
    peers = Peers(Config().replace(**HYBRID), link=link).negotiate()
    peers.run(2)
    assert len(stun(peers.b.sent, Class.SUCCESS)) == 2
    assert any(classify(d.payload) is Kind.DTLS and d.time > 0.11 for d in peers.b.sent)


@pytest.mark.parametrize("sped", [True, False])
def test_a_client_keeps_checking_while_a_lite_peer_lacks_the_credit_for_its_hello(sped):
    server = {**HYBRID, "setup": "active", "sped": sped}
    link = Link(rtt=0.002, drop=lambda _, d: d.source != CLIENT and d.payload[:2] == b"\0\1")
    assert run_call(scenario({}, server, link=link)).both_messages < 0.6


@pytest.mark.parametrize("sped", [True, False])
def test_a_lite_agent_that_lacks_the_credit_for_its_hello_challenges_the_address(sped):
    def later_checks(number, datagram):
        return number > 0 and datagram.source == CLIENT and datagram.payload[:2] == b"\0\1"

    server = {**HYBRID, "setup": "active", "sped": sped}
    assert run_call(scenario({}, server, link=Link(drop=later_checks))).both_messages < 1


@pytest.mark.parametrize("sped", [True, False])
def test_a_hello_that_comes_before_the_answer_is_kept(sped):
    peers = Peers(Config(sped=sped), Config(setup="active")).negotiate(answer_delay=1)
    assert peers.exchange()
    assert peers.a.session.milestones["connected"] == pytest.approx(1.2 if sped else 1.4)


@pytest.mark.parametrize("versions", [("1.3",), ("1.2",)])
@pytest.mark.parametrize("victim", ["offer", "answer"])
def test_a_wrong_fingerprint_never_connects(victim, versions):
    peers = Peers(Config().replace(dtls__versions=versions))
    peers.negotiate(**{victim: {"fingerprints": (Certificate.generate().fingerprint(),)}})
    assert not peers.exchange()
    checker, other = (peers.b, peers.a) if victim == "offer" else (peers.a, peers.b)
    assert checker.session.reason.code == "fingerprint-mismatch"
    assert other.session.reason.remote
    assert not checker.messages


def test_only_what_is_marked_early_precedes_the_clients_finished():
    for options, config, arrival in [
        ({"early": True}, Config.server(), 0.2),
        ({}, Config.server(), 0.4),
        ({"early": True}, Config.server(early_data=False), 0.4),
    ]:
        peers = Peers(b=config).negotiate()
        peers.b.send("hello", **options)
        assert peers.run(1, lambda peers=peers: peers.a.messages)
        assert peers.now == pytest.approx(arrival)


def test_early_media_arrives_after_one_round_trip():
    peers = Peers()
    mid = peers.a.session.add_media("audio")
    peers.negotiate().run(0.1)
    assert not peers.b.session.send_frame(mid, OPUS, peers.now)
    assert peers.b.session.send_frame(mid, OPUS, peers.now, early=True)
    peers.b.wake()
    peers.run(0.101)
    assert [e.packet.payload for e in peers.a.events if isinstance(e, MediaReceived)] == [OPUS]


@pytest.mark.parametrize("client", [{}, HYBRID, ORDINARY], ids=["warp", "hybrid", "ordinary"])
@pytest.mark.parametrize("server", [{}, {"setup": "active"}, {"ice__lite": False}], ids=str)
def test_dropping_each_datagram_in_turn_still_connects(client, server):
    base = scenario(client, server, dcep=client is ORDINARY)
    clean = run_call(base)
    for lost in range(len(clean.sent)):
        run = run_call(replace(base, link=Link(drop=lambda n, _, lost=lost: n == lost)))
        assert run.both_messages is not None, lost
        assert run.both_messages - clean.both_messages < 0.7, lost


@pytest.mark.parametrize("client", [{}, HYBRID, OLD_DTLS], ids=["x25519", "hybrid", "1.2"])
def test_with_sped_one_lost_datagram_costs_one_check_interval(client):
    clean = run_call(scenario(client))
    for lost in range(len(clean.sent)):
        run = run_call(scenario(client, link=Link(drop=lambda n, _, lost=lost: n == lost)))
        assert run.both_messages - clean.both_messages <= 0.036, lost


def test_a_path_that_passes_only_small_datagrams_fails_in_dtls_and_not_in_ice():
    run = run_call(scenario(HYBRID, link=Link(mtu=300)))
    assert run.both_messages is None
    assert not run.reason.code.startswith("ice")
