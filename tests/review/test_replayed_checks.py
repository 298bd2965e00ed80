"""Someone who has recorded a call's STUN messages, and knows no password, gains nothing by them."""

import pytest

from tests.calls import Peers, stun
from warp.config import Config
from warp.ice import IceConfig, make_candidate
from warp.ice.full import FullAgent
from warp.ice.lite import LiteAgent
from warp.parameters import IceCredentials
from warp.sim.call import CLIENT, SERVER
from warp.stun import Attribute, Class, Message

ELSEWHERE = ("192.0.2.77", 53)
OURS, THEIRS = IceCredentials("ours", "o" * 22), IceCredentials("theirs", "t" * 22)


def test_checks_from_the_middle_of_a_long_call_do_not_keep_it_alive():
    peers = Peers(Config().replace(ice__consent_interval=1)).negotiate()
    assert peers.exchange()
    peers.run(300)
    peers.set_link(loss=1)
    for datagram, _ in stun(peers.a.sent)[100:140]:
        peers.network.inject(CLIENT, SERVER, datagram.payload)
        peers.run(1)
    assert peers.b.session.reason.code == "consent-expired"


def nominate(agent, number, source, now):
    """As Chromium's checks do, all through a call."""
    attributes = {Attribute.USERNAME: b"ours:theirs", Attribute.USE_CANDIDATE: b""}
    data = Message(Class.REQUEST, number.to_bytes(12), attributes).encode(OURS.password.encode())
    return agent.receive(Message.decode(data), len(data), source, SERVER, now)


def test_no_old_nomination_moves_a_quiet_call():
    agent = LiteAgent(OURS, IceConfig(lite=True))
    agent.start(THEIRS, controlling=False, now=0)
    for number in range(1000):
        assert nominate(agent, number, CLIENT, number)
    assert [pair.requests for pair in agent.pairs.values()] == [1000]
    assert not any(nominate(agent, number, ELSEWHERE, 1002) for number in range(1000))
    assert agent.selected.remote == CLIENT


def test_the_memory_of_checks_is_bounded(monkeypatch):
    monkeypatch.setattr("warp.ice.agent._REMEMBERED", 60)
    agent = LiteAgent(OURS, IceConfig(lite=True))
    for number in range(100):
        nominate(agent, number, CLIENT, 0)
    assert len(agent._transactions) == 120
    assert not any(nominate(agent, number, ELSEWHERE, 0) for number in (0, 9, 90, 99))


def checking(**limits):
    agent = FullAgent(OURS, IceConfig(**limits))
    agent.start(THEIRS, controlling=True, now=0)
    agent.add_local_candidate(make_candidate(CLIENT), 0)
    agent.add_remote_candidate(make_candidate(SERVER), 0)
    return agent


def answer(agent, check, now):
    transaction = Message.decode(check.payload).transaction
    data = Message(Class.SUCCESS, transaction).encode(THEIRS.password.encode())
    return agent.receive(Message.decode(data), len(data), check.destination, check.source, now)


def test_answers_that_were_held_back_do_not_stretch_consent():
    agent = checking()
    answer(agent, agent.poll_transmit(0), 0.1)
    held = [check for now in range(1, 29) if (check := agent.poll_transmit(now))]
    assert len(held) > 10
    for number, check in enumerate(held, 1):
        agent.handle_timeout(29 * number)
        if agent.failure:
            break
        answer(agent, check, 29 * number)
    assert (agent.failure and agent.failure.code, number) == ("consent-expired", 3)


@pytest.mark.parametrize("evicted", [False, True])
def test_an_answer_selects_only_a_pair_whose_consent_will_be_kept(evicted):
    agent = checking(max_pairs=1 if evicted else 2)
    check = agent.poll_transmit(0)
    agent.add_local_candidate(make_candidate((CLIENT[0], 7)), 0)
    answer(agent, check, 0.1)
    assert agent.selected is agent.pairs.get((CLIENT, SERVER))
