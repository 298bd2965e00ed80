import collections
import itertools

import pytest

from tests.sctp.pair import RTT, Pair
from warp.sctp import ChunkType
from warp.sctp.pmtu import BASE

PACKET = 1148
CHUNKS = 2
"""In a full packet."""
both = pytest.mark.parametrize("congestion", ["cubic", "reno"])


def flood(size, **options):
    pair = Pair(**options)
    pair.forward = pair.channel()
    pair.a.send(pair.forward, *[bytes(16384)] * (size // 16384))
    return pair


def packets_per_round(end):
    return list(collections.Counter(round(time / RTT) for time, _ in end.sent).values())


@pytest.mark.parametrize("initial", [3, 10])
def test_slow_start_at_most_doubles(initial):
    pair = flood(500_000, initial_window=initial)
    pair.run(3.2 * RTT)
    rounds = packets_per_round(pair.a)
    assert rounds[0] == initial
    assert all(1.5 * a <= b <= 2 * a + 1 for a, b in itertools.pairwise(rounds))


def test_an_unused_window_does_not_grow():
    pair = Pair()
    channel = pair.channel()
    for _ in range(50):
        pair.a.send(channel, bytes(1000))
        pair.run(RTT / 2)
    assert pair.a.sctp.congestion_window == 10 * PACKET


@pytest.mark.parametrize(("congestion", "factor"), [("cubic", 0.7), ("reno", 0.5)])
def test_the_losses_of_one_window_shrink_it_once(congestion, factor):
    pair = flood(500_000, initial_window=40, congestion=congestion)
    pair.a.lose(ChunkType.DATA, 0, 1, 2, 20, 30)
    pair.run(1.5 * RTT)
    assert pair.a.sctp.congestion_window == pytest.approx(factor * 40 * PACKET, rel=0.06)


def test_reno_adds_at_most_a_packet_each_round_trip():
    pair = flood(900_000, initial_window=40, congestion="reno")
    pair.a.lose(ChunkType.DATA, 0)
    pair.run(1.5 * RTT)
    before = pair.a.sctp.congestion_window
    pair.run(10 * RTT)
    assert 7 <= (pair.a.sctp.congestion_window - before) / PACKET <= 10


@both
def test_a_timeout_leaves_one_packet_in_flight_and_backs_off(congestion):
    pair = flood(100_000, loss=1, congestion=congestion)
    pair.run(5)
    assert (pair.a.sctp.congestion_window, pair.a.sctp.in_flight) == (PACKET, BASE)
    times = [time for time, _ in pair.a.sent[10:]]
    assert times == pytest.approx([0.15, 0.3, 0.6, 1.2, 2.4, 4.8])
    pair.loss = 0
    pair.run(10)
    assert len(pair.b.messages) == 6


def test_a_short_pause_of_the_peer_costs_one_packet():
    pair = flood(50_000, rtt=0.001)
    pair.rtt = 0.08
    pair.run(1)
    tsns = [data.tsn for _, data in pair.a.data()]
    assert len(pair.b.messages) == 3 and len(tsns) - len(set(tsns)) <= 3 * CHUNKS


def test_an_idle_window_decays():
    pair = flood(300_000)
    pair.run(5)
    assert pair.a.sctp.congestion_window > 100 * PACKET
    before = len(pair.a.sent)
    pair.a.send(pair.forward, bytes(100_000))
    pair.run(0)
    assert len(pair.a.sent) - before == 4


@both
def test_a_bottleneck_is_filled_and_not_flooded(congestion):
    pair = flood(4_000_000, rate=250_000, queue=RTT, congestion=congestion)
    pair.run(2)
    messages, packets, overflows = len(pair.b.messages), len(pair.a.sent), pair.overflows
    pair.run(10)
    assert (len(pair.b.messages) - messages) * 16384 > 0.9 * 250_000 * 10
    assert 0 < pair.overflows - overflows < 0.01 * (len(pair.a.sent) - packets)


def chat_then_slow_down(before, after):
    pair = Pair(rtt=before)
    pair.forward = pair.channel()
    for _ in range(5):
        pair.a.send(pair.forward, "chat")
        pair.run(1)
    pair.rtt = after
    return pair


@pytest.mark.parametrize(("before", "after"), [(0.02, 0.1), (0.02, 0.2), (0.1, 0.4), (0.02, 1)])
def test_a_round_trip_that_grows_costs_a_transfer_little(before, after):
    def duration(pair):
        start = pair.now
        pair.a.send(pair.forward, bytes(200_000))
        pair.run(100, lambda: len(pair.b.messages) == 6)
        return pair.now - start

    steady = duration(chat_then_slow_down(after, after))
    assert duration(chat_then_slow_down(before, after)) < steady + 2.5 * after


@pytest.mark.parametrize("reports", [True, False])
@pytest.mark.parametrize("after", [0.2, 0.6])
def test_lone_messages_learn_a_longer_round_trip(after, reports, monkeypatch):
    if not reports:
        monkeypatch.setattr("warp.sctp.receiver.MAX_DUPLICATES", 0)
    pair = chat_then_slow_down(0.02, after)
    for _ in range(40):
        pair.a.send(pair.forward, "chat")
        pair.run(2)
    tsns = [data.tsn for _, data in pair.a.data()]
    assert len(set(tsns[-25:])) == 25
    assert pair.a.rtt.smoothed == pytest.approx(after, rel=0.05)


def test_a_real_loss_of_the_whole_flight_is_not_taken_back():
    pair = flood(100_000)
    pair.a.lose(ChunkType.DATA, *range(11))
    pair.run(0.45)
    assert pair.a.sctp.congestion_window <= 2 * PACKET
