"""Paths on which large packets vanish, and spare copies on paths that lose small ones."""

import pytest

from tests.calls import Peers
from tests.sctp.pair import RTT, Pair, has
from warp.config import Config
from warp.sctp import ChunkType
from warp.sctp.pmtu import BASE
from warp.sctp.sender import BULK
from warp.sim import Link


def narrow(pair, size):
    pair.a.drop = pair.b.drop = lambda packet: len(packet) > size


def largest(end, since):
    return max(len(p) for time, p in end.sent if time > since and has(p, ChunkType.DATA))


@pytest.mark.parametrize("snap", [True, False])
@pytest.mark.parametrize("mtu", [BASE + 12, 735, 1035, 1140])
@pytest.mark.parametrize("sizes", [[1100], [100] * 50, [100_000]], ids=len)
def test_messages_cross_a_path_that_is_narrower_than_thought(mtu, sizes, snap):
    pair = Pair(snap=snap)
    narrow(pair, mtu)
    messages = [bytes(size) for size in sizes]
    pair.a.send(pair.channel(), *messages)
    pair.run(3 if sum(sizes) < 10_000 else 6)
    assert pair.b.messages == messages


@pytest.mark.parametrize("mtu", [735, 1035])
def test_the_search_ends_just_under_the_paths_size_and_is_repeated_later(mtu):
    pair = Pair()
    channel = pair.channel()

    def size_after_a_while():
        for _ in range(30):
            pair.a.send(channel, bytes(5000))
            pair.run(0.5)
        return largest(pair.a, pair.now - 1)

    narrow(pair, mtu)
    assert mtu - 48 < size_after_a_while() <= mtu
    narrow(pair, 2000)
    assert size_after_a_while() <= mtu
    pair.run(600)
    assert size_after_a_while() == 1160


def test_an_outage_costs_one_probe():
    pair = Pair(loss=1)
    pair.a.send(pair.channel(), bytes(100_000))
    pair.run(3)
    pair.loss = 0
    pair.run(10)
    assert pair.b.messages and len(pair.a.chunks(ChunkType.HEARTBEAT)) == 1
    assert largest(pair.a, 3) == 1160


def test_messages_that_are_sent_only_once_find_the_size_too():
    pair = Pair()
    narrow(pair, 800)
    channel = pair.channel(max_retransmits=0, ordered=False)
    for _ in range(40):
        pair.a.send(channel, bytes(1000))
        pair.run(0.05)
    assert len(pair.b.messages) > 20


def test_only_a_long_transfer_fills_a_packet_with_one_chunk():
    pair = Pair()
    channel = pair.channel()
    pair.a.send(channel, *[bytes(BULK)] * 3)
    pair.run(5)
    assert max(len(data.payload) for _, data in pair.a.data()) == 1132
    narrow(pair, 800)
    pair.a.send(channel, bytes(20_000))
    pair.run(5)
    assert len(pair.b.messages) == 4


@pytest.mark.parametrize("mtu", [700, 1100])
def test_a_post_quantum_call_carries_large_messages_on_a_narrow_path(mtu):
    client = Config().replace(dtls__key_shares=("X25519MLKEM768",))
    peers = Peers(client, link=Link(mtu=mtu)).negotiate()
    assert peers.exchange()
    for side in peers.a, peers.b:
        side.send(bytes(50_000))
    assert peers.run(10, lambda: len(peers.a.messages) == len(peers.b.messages) == 2)


def test_a_path_that_loses_nothing_gets_no_spare_copies():
    pair = Pair()
    pair.a.send(pair.channel(), "hello")
    pair.run(1)
    assert len(pair.a.data()) == 1


def test_after_a_loss_a_small_reply_does_not_wait_for_its_timeout():
    pair = Pair()
    channel = pair.channel(ordered=False)
    pair.a.lose(ChunkType.DATA, 0)
    pair.b.lose(ChunkType.DATA, 0, 1)
    for message in "lost", "question":
        pair.a.send(channel, message)
        pair.run(0.001)
    pair.run(1, lambda: pair.b.messages)
    asked = pair.now
    pair.b.send(pair.back, "reply")
    pair.run(1)
    assert pair.a.messages == ["reply"]
    assert pair.a.times[0] - asked == pytest.approx(RTT / 2 + 2 * RTT / 12)


def test_spare_copies_run_out():
    pair = Pair()
    channel = pair.channel()
    pair.a.lose(ChunkType.DATA, 0)
    for _ in range(20):
        pair.a.send(channel, "hello")
        pair.run(1)
    assert len(pair.a.data()) == 20 + 1 + pair.config.spare_copies


@pytest.mark.parametrize("lost", [False, True])
def test_early_data_goes_again_if_no_sack_follows_the_peers_finished(lost):
    pair = Pair()
    pair.a.early = True
    pair.a.lose(ChunkType.DATA, *[0] * lost)
    pair.a.send(pair.channel(), "hello", early=True)
    pair.run(RTT - 0.001)
    pair.a.early = False
    pair.run(1)
    assert pair.b.times == [pytest.approx(RTT / 2 + lost * (RTT * 13 / 12 - 0.001))]
    assert lost or len(pair.a.data()) == 1


def test_timeouts_during_a_slow_handshake_do_not_hold_up_what_follows():
    pair = Pair(loss=1)
    pair.a.early = True
    channel = pair.channel()
    pair.a.send(channel, "hello", early=True)
    pair.run(2)
    pair.loss, pair.a.early = 0, False
    pair.a.send(channel, bytes(5000))
    pair.run(RTT / 2 + 0.001)
    assert pair.b.messages == ["hello", bytes(5000)]


def test_a_dead_path_gets_spare_copies_only_at_its_first_timeout():
    pair = Pair(loss=1)
    pair.a.send(pair.channel(), "hello")
    pair.run(2)
    assert [time for time, _ in pair.a.data()][6:] == pytest.approx([0.3, 0.6, 1.2])
