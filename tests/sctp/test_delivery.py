"""Messages under loss: retransmission, acknowledgement, partial reliability and flow control."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.sctp.pair import RTT, Pair
from warp.sctp import ChunkType, Init
from warp.sctp.chunks import BEGINNING, END, IMMEDIATE, Data, ForwardTsn, Sack

FULL = 1116
"""The payload of a full packet, which has two chunks."""


def numbered(count, size=FULL):
    return [index.to_bytes(4) * (size // 4) for index in range(count)]


def sacks(end):
    return [Sack.decode(chunk) for _, chunk in end.chunks(ChunkType.SACK)]


def assert_nothing_is_held(pair):
    for end in pair.a, pair.b:
        assert end.sctp.established and end.sctp.in_flight == 0
        assert end.sctp._sender.is_idle() and end.sctp._receiver.window() == pair.config.window


paths = st.fixed_dictionaries(
    {
        "snap": st.booleans(),
        "loss": st.sampled_from([0, 0.05, 0.25]),
        "duplicate": st.sampled_from([0, 0.2]),
        "jitter": st.sampled_from([0, 0.01, 0.3]),
        "seed": st.integers(0, 1000),
        "tsn": st.sampled_from([0, 2**31 - 3, 2**32 - 3]),
        "mtu": st.sampled_from([512, 1163]),
        "receive_window": st.sampled_from([1500, 1 << 20]),
    }
)
policies = st.sampled_from(
    [{}, {}, {"max_retransmits": 0}, {"max_retransmits": 1}, {"max_lifetime": 0.2}]
)


@given(
    paths,
    st.lists(st.tuples(st.booleans(), policies), min_size=3, max_size=3),
    st.lists(
        st.tuples(st.integers(0, 5), st.integers(1, 1500), st.booleans()), min_size=5, max_size=40
    ),
)
def test_delivery_keeps_each_channels_promise(path, kinds, script):
    check_delivery(path, kinds, script)


def check_delivery(path, kinds, script):
    pair = Pair(**path, max_message_size=6000, timeout=1000, heartbeat_interval=None)
    ends = pair.a, pair.b
    lanes = [
        (end, peer, end.open(id=id, ordered=ordered, **policy), [])
        for id, (ordered, policy) in enumerate(kinds)
        for end, peer in (ends, ends[::-1])
    ]
    for number, (lane, words, pause) in enumerate(script):
        end, _, channel, sent = lanes[lane]
        sent.append(number.to_bytes(4) * words)
        end.send(channel, sent[-1])
        if pause:
            pair.run(0.03)
    pair.run(900)
    for _, peer, channel, sent in lanes:
        got = [
            e.message for e in peer.events if hasattr(e, "message") and e.channel.id == channel.id
        ]
        assert len(set(got)) == len(got) and set(got) <= set(sent)
        assert got == sorted(got) or not channel.ordered
        if channel.max_retransmits is channel.max_lifetime is None:
            assert len(got) == len(sent)
        assert channel.buffered_amount == 0
    assert_nothing_is_held(pair)


def test_large_messages_fit_a_path_mtu_of_1280():
    pair = Pair(mtu=1280 - 40 - 8 - 37, max_message_size=3_000_000)
    message = bytes(range(250)) * 12000
    pair.a.send(pair.channel(), message)
    pair.run(3)
    assert pair.b.messages == [message]
    assert max(len(packet) for _, packet in pair.a.sent) == 1192


def test_sequence_numbers_wrap():
    pair = Pair(tsn=2**32 - 30000, loss=0.002, rtt=0.01)
    messages = numbered(66000, 4)
    pair.a.send(pair.channel(), *messages)
    pair.run(20)
    assert pair.b.messages == messages
    assert len(pair.a.sent) < 1300, "small messages are bundled"


def test_lost_first_data_is_resent_after_about_one_round_trip():
    pair = Pair(spare_copies=0)
    pair.a.lose(ChunkType.DATA, 0)
    pair.a.send(pair.channel(), "hello")
    pair.run(1)
    assert [time for time, _ in pair.a.data()] == [0, pytest.approx(1.5 * RTT)]
    assert pair.b.messages == ["hello"]


@pytest.mark.parametrize(("lost", "rounds"), [([2], 1.5), ([6], 1.8), ([7], 2.5), ([5, 6, 7], 3.8)])
def test_a_loss_anywhere_in_a_burst_is_repaired_quickly_and_once(lost, rounds):
    pair = Pair()
    pair.a.lose(ChunkType.DATA, *lost)
    pair.a.send(pair.channel(), *numbered(8))
    pair.run(rounds * RTT + 0.051 * (7 in lost) + 0.001)
    assert pair.b.messages == numbered(8)
    assert len(pair.a.data()) == 2 * (8 + len(lost))


def test_a_lost_retransmission_needs_no_timeout():
    pair = Pair()
    count = itertools.count()
    pair.a.drop = lambda packet: packet[16:20] == (1000).to_bytes(4) and next(count) < 2
    pair.a.send(pair.channel(), *numbered(60))
    pair.run(2.6 * RTT)
    assert pair.b.messages[:10] == numbered(10)


def test_slight_reordering_causes_no_retransmission():
    pair = Pair(rate=1e6, queue=1, jitter=0.002)
    pair.a.send(pair.channel(), *numbered(100))
    pair.run(3)
    assert len(pair.a.data()) == 2 * len(pair.b.messages) == 200


def test_sacks_come_first_at_once_then_for_every_second_packet_or_after_a_delay():
    pair = Pair()
    pair.channel()
    pair.b.drop = lambda packet: True
    for index, (flags, expected) in enumerate([(0, 1), (0, 1), (0, 2), (IMMEDIATE, 3), (0, 3)]):
        pair.b.inject(Data(3 | flags, 1000 + index, 0, index, 53, b"x"))
        pair.run(0)
        assert len(pair.b.sent) == expected
    pair.run(1)
    assert [time for time, _ in pair.b.sent[3:]] == [pair.config.sack_delay]


def test_each_packet_after_a_gap_draws_a_sack_with_blocks_and_duplicates():
    pair = Pair()
    pair.b.drop = lambda packet: True
    for tsn in 1002, 1005, 1003, 1003, 1000:
        pair.b.inject(Data(3, tsn, 0, tsn - 1000, 53, b"x"))
    pair.run(0)
    assert [(sack.cumulative, sack.blocks, sack.duplicates) for sack in sacks(pair.b)] == [
        (999, ((3, 3),), ()),
        (999, ((3, 3), (6, 6)), ()),
        (999, ((3, 4), (6, 6)), ()),
        (999, ((3, 4), (6, 6)), (1003,)),
        (1000, ((2, 3), (5, 5)), ()),
    ]


def test_data_that_the_peer_takes_back_is_sent_again():
    pair = Pair()
    pair.a.lose(ChunkType.DATA, 0, 1, 2)
    pair.a.send(pair.channel(), *numbered(3))
    pair.run(0.01)
    pair.a.inject(Sack(999, 100000, ((2, 3),)))
    pair.run(3)
    assert pair.b.messages == numbered(3)


def test_the_rtt_is_measured_but_not_from_retransmissions():
    pair = Pair(spare_copies=0)
    channel = pair.channel()
    pair.a.rtt.measured = False
    pair.a.lose(ChunkType.DATA, 0)
    pair.a.send(channel, "lost")
    pair.run(1)
    assert not pair.a.rtt.measured
    pair.rtt = 0.04
    pair.a.send(channel, "timed")
    pair.run(1)
    assert pair.a.rtt.smoothed == pytest.approx(0.04)


def test_a_loss_holds_up_only_its_own_ordered_stream():
    pair = Pair()
    first, second, loose = pair.channel(0), pair.channel(1), pair.channel(2, ordered=False)
    pair.a.lose(ChunkType.DATA, 0, 1)
    for channel, text in (first, "a"), (loose, "b"), (first, "c"), (loose, "d"), (second, "e"):
        pair.a.send(channel, text)
        pair.run(0.001)
    pair.run(1)
    assert pair.b.messages == list("deacb")


def test_streams_take_turns():
    pair = Pair()
    pair.a.send(pair.channel(0), *numbered(100))
    pair.a.send(pair.channel(1), "urgent")
    pair.run(RTT)
    assert pair.b.messages[1] == "urgent"


@pytest.mark.parametrize("limit", [0, 1, 3])
def test_max_retransmits_is_kept_and_the_stream_goes_on(limit):
    pair = Pair()
    channel = pair.channel(max_retransmits=limit)
    pair.a.drop = lambda packet: b"doomed" in packet
    pair.a.send(channel, "doomed")
    pair.run(0.01)
    pair.a.send(channel, "next")
    pair.run(5)
    assert sum(data.payload == b"doomed" for _, data in pair.a.data()) == limit + 1
    assert pair.b.messages == ["next"]
    assert ForwardTsn.decode(pair.a.chunks(ChunkType.FORWARD_TSN)[0][1]) == (1000, ((0, 0),))


def test_nothing_is_sent_after_its_lifetime():
    pair = Pair()
    channel = pair.channel(max_lifetime=0.15)
    pair.a.send(channel, bytes(100000), bytes(10))
    pair.run(2)
    assert max(time for time, _ in pair.a.data()) <= 0.15
    pair.a.send(channel, "fresh")
    pair.run(1)
    assert pair.b.messages == ["fresh"]
    assert_nothing_is_held(pair)


def test_a_lifetime_of_zero_sends_once():
    pair = Pair()
    pair.a.send(pair.channel(max_lifetime=0), "once")
    pair.now += 0.002
    pair.run(1)
    assert pair.b.messages == ["once"]


def test_a_lost_forward_tsn_is_repeated():
    pair = Pair()
    channel = pair.channel(max_retransmits=0)
    pair.a.drop = lambda packet: len(pair.a.sent) in (1, 3)
    pair.a.send(channel, *numbered(2))
    pair.run(2)
    assert len(pair.a.chunks(ChunkType.FORWARD_TSN)) == 2
    assert pair.b.messages == numbered(2)[1:]


def test_the_late_rest_of_an_abandoned_message_is_not_kept():
    pair = Pair()
    pair.b.inject(Data(BEGINNING, 1000, 0, 0, 53, b"a"), Data(END, 1003, 0, 0, 53, b"d"))
    pair.b.inject(ForwardTsn(1001, ((0, 0),)), Data(0, 1002, 0, 0, 53, b"c"))
    assert_nothing_is_held(pair)


def test_a_peer_without_partial_reliability_gets_everything():
    pair = Pair(start=False)
    pair.a.sctp.start(0, remote_init=Init(22, 1000, 9000, extensions=()).encode())
    pair.b.sctp.start(0, remote_init=pair.a.sctp.init)
    pair.a.lose(ChunkType.DATA, 0)
    pair.a.send(pair.channel(max_retransmits=0), "hello")
    pair.run(1)
    assert pair.b.messages == ["hello"]


def test_the_peers_window_is_respected():
    pair = Pair(receive_window=5000, max_message_size=1200)
    pair.a.send(pair.channel(), *numbered(30))
    pair.run(0)
    assert len(pair.a.sent) == 4
    pair.run(3)
    assert pair.b.messages == numbered(30)


@pytest.mark.parametrize(("update_lost", "within"), [(False, 4 * RTT), (True, 11)])
def test_a_closed_window_is_probed_for_as_long_as_it_takes(update_lost, within):
    pair = Pair()
    channel = pair.channel()
    pair.b.channels.set_backlog(pair.config.window)
    pair.a.send(channel, *numbered(15))
    pair.run(300)
    assert not pair.b.messages and sacks(pair.b)[-1].window == 0
    assert pair.a.sctp.established and len(pair.a.sent) < 60
    pair.b.lose(ChunkType.SACK, *[0] * update_lost)
    pair.b.channels.set_backlog(0)
    pair.run(within)
    assert pair.b.messages == numbered(15)
