"""A peer that begins anew on the same carrier, and a carrier that moves."""

import pytest

from tests.sctp.pair import RTT, End, Pair
from warp.channels import ChannelClosed, ChannelOpened
from warp.sctp import Chunk, ChunkType, Init, State
from warp.sctp.chunks import Cause, with_cause


def restart_a(pair):
    pair.a = End(pair, pair.config, 33, 5, pair.mtu)
    pair.a.sctp.start(pair.now)
    pair.a.channels.start(dtls_client=True)


@pytest.mark.parametrize("snap", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_a_restart_closes_every_channel_and_new_ones_work(snap, seed):
    pair = Pair(snap=snap, seed=seed)
    pair.a.send(pair.channel(), "old")
    pair.run(1)
    pair.a.send(pair.a.open("old"), bytes(200_000))
    pair.b.send(pair.back, bytes(200_000))
    pair.run(1.2 * RTT)
    restart_a(pair)
    pair.loss = seed / 20
    pair.a.send(pair.a.open("new"), "new")
    pair.run(20)
    assert [event.channel.label for event in pair.b.of(ChannelClosed)] == ["", "old"]
    channel = pair.b.of(ChannelOpened)[-1].channel
    assert (channel.id, channel.label) == (0, "new")
    pair.b.send(channel, "back")
    pair.run(20)
    assert (pair.a.messages, pair.b.messages) == (["back"], ["old", "new"])
    assert pair.b.sctp._receiver.window() == pair.config.window


def test_what_is_sent_before_the_restart_is_known_stays_with_the_old_association():
    pair = Pair()
    pair.channel()
    pair.run(1)
    restart_a(pair)
    pair.a.open(id=0)
    pair.b.take_events, take_events = (lambda: None), pair.b.take_events
    pair.run(1)
    pair.b.send(pair.back, "stale")
    pair.b.channels.close(pair.back)
    pair.b.take_events = take_events
    pair.run(1)
    pair.b.send(pair.b.open(id=0), "fresh")
    pair.run(1)
    assert pair.a.messages == ["fresh"]


def test_an_init_with_another_tag_changes_nothing_without_its_cookie():
    pair = Pair()
    pair.a.send(pair.channel(), "hello")
    pair.b.inject(Init(99, 0, 9000), tag=0)
    pair.run(0)
    [(_, answer)] = pair.b.chunks(ChunkType.INIT_ACK)
    new = Init.decode(answer)
    assert new.tag != pair.b.tag
    pair.b.inject(Chunk(ChunkType.COOKIE_ECHO, 0, bytes(16)), tag=new.tag)
    pair.b.inject(Chunk(ChunkType.COOKIE_ECHO, 0, new.cookie), tag=new.tag ^ 1)
    pair.b.inject(Chunk(ChunkType.COOKIE_ECHO, 0, new.cookie))
    pair.run(1)
    assert pair.b.messages == ["hello"] and pair.back.state == "open"


def test_an_init_during_the_last_step_of_a_shutdown_draws_shutdown_ack():
    pair = Pair()
    pair.a.sctp.shutdown()
    pair.run(0.6 * RTT)
    pair.b.inject(Init(99, 0, 9000), tag=0)
    pair.run(0)
    assert len(pair.b.chunks(ChunkType.SHUTDOWN_ACK)) == 2
    assert not pair.b.chunks(ChunkType.INIT_ACK)


def test_a_stale_cookie_ends_only_a_handshake():
    error = with_cause(ChunkType.ERROR, Cause.STALE_COOKIE, bytes(4))
    pair = Pair(snap=False)
    pair.run(1, lambda: pair.a.sctp.state is State.COOKIE_ECHOED)
    pair.a.inject(error)
    assert "stale cookie" in pair.a.sctp.reason.message
    pair = Pair()
    pair.a.inject(error)
    assert pair.a.sctp.established


def test_a_new_path_starts_from_the_first_window():
    pair = Pair()
    first = pair.a.sctp.congestion_window
    pair.a.send(pair.channel(), *[bytes(100_000)] * 8)
    pair.run(3.2 * RTT)
    assert pair.a.sctp.congestion_window > 3 * first
    pair.a.sctp.on_path_change(pair.now)
    pair.run(0.9 * RTT)
    assert pair.a.sctp.congestion_window == first, "the old path's SACKs do not count"
    pair.run(3)
    tsns = [data.tsn for _, data in pair.a.data()]
    assert len(pair.b.messages) == 8 and len(tsns) == len(set(tsns))


@pytest.mark.parametrize("options", [{}, {"max_retransmits": 0}])
def test_a_new_path_ends_the_back_off_of_a_dead_one(options):
    pair = Pair(loss=1)
    channel = pair.channel(**options)
    pair.a.send(channel, "before")
    pair.run(12)
    pair.loss = 0
    pair.a.sctp.on_path_change(pair.now)
    pair.a.send(channel, "after")
    pair.run(0.6 * RTT)
    assert pair.b.messages == ["before", "after"][len(options) :]
