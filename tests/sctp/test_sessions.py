"""Each feature of SCTP and of channels once more, through SDP, ICE and DTLS."""

from dataclasses import replace

import pytest

from tests.calls import Peers
from warp.config import Config
from warp.events import ChannelClosed, ChannelDrained, ChannelOpened
from warp.parameters import Identity
from warp.sim import Link

RTT = 0.2
NUMBERS = [str(number).ljust(1000) for number in range(100)]

snaps = pytest.mark.parametrize("snap", [True, False])


def connected(snap=True, **server):
    peers = Peers(Config(snap=snap), Config.server(**server)).negotiate()
    assert peers.exchange()
    peers.run(2)
    for side in peers.a, peers.b:
        side.events.clear()
    return peers


def of(side, kind):
    return [event.channel for event in side.events if isinstance(event, kind)]


def send(side, *messages):
    for message in messages:
        side.send(message)


@snaps
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("limit", [{}, {"max_retransmits": 0}, {"max_lifetime": 0.1}])
def test_each_kind_of_channel_keeps_its_promise_under_loss(snap, ordered, limit):
    peers = connected(snap)
    peers.a.channel = peers.a.session.open_channel("x", ordered=ordered, **limit)
    peers.a.wake()
    peers.run(1)
    peers.set_link(loss=0.15)
    for message in NUMBERS:
        peers.a.send(message)
        peers.run(0.1)
    peers.set_link(loss=0)
    peers.run(20)
    got = list(map(int, peers.b.messages))
    assert len(set(got)) == len(got) > 50
    assert (len(got) == len(NUMBERS)) is (not limit)
    assert got == sorted(got) if ordered else limit or got != sorted(got)
    assert peers.exchange(timeout=RTT)


@snaps
def test_a_closed_channel_delivers_everything_and_its_id_is_used_again(snap):
    peers = connected(snap)
    peers.set_link(loss=0.1)
    send(peers.a, *NUMBERS)
    peers.a.session.close_channel(peers.a.channel)
    assert peers.run(60, lambda: of(peers.a, ChannelClosed) and of(peers.b, ChannelClosed))
    assert peers.b.messages == NUMBERS
    for side in peers.a, peers.b:
        side.channel = side.session.open_channel(id=0)
    assert peers.exchange()


@snaps
def test_both_sides_open_the_association_and_a_channel_at_once(snap):
    peers = Peers(Config(snap=snap), Config())
    peers.a.session.open_channel("a")
    peers.b.session.open_channel("b")
    peers.negotiate().run(2)
    for side in peers.a, peers.b:
        ids = {channel.label: channel.id for channel in of(side, ChannelOpened)}
        assert ids == {"": 0, "a": 2, "b": 1}


def test_a_gap_is_repaired_one_round_trip_later():
    peers = connected()
    first = len(peers.network.sent)
    peers.set_link(drop=lambda number, _: number == first)
    send(peers.a, *NUMBERS[:6])
    assert peers.run(1.5 * RTT + 0.001, lambda: peers.b.messages == NUMBERS[:6])


def test_a_closed_window_outlasts_every_timeout_and_then_drains():
    peers = connected()
    peers.b.session.set_backlog(1 << 20)
    peers.b.send("with the new window")
    peers.a.send("probe")
    peers.run(1)
    send(peers.a, *NUMBERS)
    peers.run(150)
    assert not peers.b.messages and peers.a.channel.buffered_amount == 1000 * len(NUMBERS)
    peers.a.events.clear()
    peers.b.session.set_backlog(0)
    peers.b.wake()
    peers.run(3)
    assert peers.b.messages == ["probe", *NUMBERS]
    assert of(peers.a, ChannelDrained) == [peers.a.channel]
    assert peers.a.channel.buffered_amount == 0


@pytest.mark.parametrize("alive", [True, False])
def test_heartbeats_find_a_dead_association_on_a_live_path(alive):
    peers = connected()
    peers.set_link(drop=lambda _, datagram: not alive and datagram.payload[0] > 1)
    peers.run(200)
    reasons = {side.session.reason and side.session.reason.code for side in (peers.a, peers.b)}
    assert reasons == {None if alive else "sctp-timeout"}


@snaps
def test_tsns_wrap(snap):
    peers = Peers(link=Link(loss=0.1))
    identity = replace(Identity.generate(peers.network.entropy), sctp_tsn=2**32 - 20)
    peers.a.session = peers.a.host.new_session(Config(snap=snap), identity=identity)
    peers.a.channel = peers.a.session.open_channel(id=0)
    send(peers.negotiate().a, *NUMBERS)
    assert peers.run(60, lambda: peers.b.messages == NUMBERS)


def test_max_message_size_travels_in_the_sdp():
    peers = connected(sctp__max_message_size=5000)
    with pytest.raises(ValueError, match="5000"):
        peers.a.send(bytes(5001))
    peers.a.send(bytes(5000))
    peers.b.send(bytes(5001))
    peers.run(2 * RTT)
    assert (peers.a.messages, peers.b.messages) == ([bytes(5001)], [bytes(5000)])


def test_an_abort_reaches_the_peer_with_its_cause():
    peers = connected(sctp__send_buffer=5000)
    send(peers.b, *NUMBERS[:6])
    peers.run(RTT)
    assert peers.b.session.reason.code == "send-buffer-full"
    assert peers.a.session.reason.code == "sctp-abort"
    assert "5000 bytes" in peers.a.session.reason.message
