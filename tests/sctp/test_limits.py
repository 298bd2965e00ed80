"""What a peer can make us keep or do is bounded."""

import sys

import pytest

from tests.sctp.pair import Pair
from warp.channels import MAX_HELD_RESETS, MAX_NAMES, ChannelClosed, ChannelOpened
from warp.sctp import Chunk, ChunkType, association, dcep, receiver, sender
from warp.sctp.chunks import (
    BEGINNING,
    END,
    UNORDERED,
    Data,
    ForwardTsn,
    ResetRequest,
    ResetResponse,
    ResetResult,
    Sack,
)


def lone(**config):
    """An end whose peer is the test."""
    pair = Pair(**config)
    pair.channel()
    pair.b.drop = lambda packet: True
    return pair, pair.b


def last_sack(pair):
    pair.run(0)
    return Sack.decode(pair.b.chunks(ChunkType.SACK)[-1][1])


@pytest.mark.parametrize(
    ("chunks", "code"),
    [
        ([Data(3, 1000, 0, 0, 53, bytes(501))], "message-too-large"),
        ([Data(0, 1001 + n, 0, 0, 53, bytes(200)) for n in (0, 2, 1)], "message-too-large"),
        ([Data(3, 1000, 0, 0, 53, b"")], "sctp-violation"),
        (
            [Data(BEGINNING, 1000, 0, 0, 53, b"a"), Data(END, 1001, 1, 0, 53, b"b")],
            "sctp-violation",
        ),
        ([Data(BEGINNING, 1000 + n, 0, 0, 53, b"a") for n in (1, 0)], "sctp-violation"),
        ([Sack(1000, 9000)], "sctp-violation"),
    ],
)
def test_a_violation_aborts_with_a_named_reason(chunks, code):
    pair, end = lone(max_message_size=500)
    end.inject(*chunks)
    pair.run(0)
    assert end.events[-1].reason.code == code
    assert len(end.chunks(ChunkType.ABORT)) == 1


@pytest.mark.parametrize("size", [1, 1000])
def test_a_peer_that_ignores_the_window_is_not_stored(size):
    pair, end = lone(receive_window=20000, max_message_size=1000)
    for index in range(1, 400):
        end.inject(Data(3, 1000 + index, 0, index, 53, bytes(size)))
    sack = last_sack(pair)
    assert sack.window == 0 and sack.blocks[0][1] <= 20000 / (size + 128) + 2
    end.inject(Data(3, 1000, 0, 0, 53, bytes(size)))
    assert last_sack(pair).window == 20000, "the gap can still be filled"


def test_a_tsn_too_far_ahead_is_dropped():
    pair, end = lone()
    end.inject(*(Data(3, 999 + receiver.MAX_AHEAD + n, 0, 1, 53, b"x") for n in (0, 1)))
    assert last_sack(pair).blocks == ((receiver.MAX_AHEAD,) * 2,)


@pytest.mark.parametrize("mtu", [512, 1163, 9000])
def test_sacks_and_replies_are_bounded(mtu):
    pair, end = lone(mtu=mtu)
    for index in range(400):
        data = Data(3, 1001 + 2 * index, 0, 1, 53, b"x")
        end.inject(*[data] * (20 if index == 399 else 2), Chunk(ChunkType.HEARTBEAT, 0, b"beat"))
    sack = last_sack(pair)
    assert 100 < len(sack.blocks) <= receiver.MAX_BLOCKS
    assert len(sack.duplicates) == receiver.MAX_DUPLICATES
    assert len(end.sent) == association.MAX_REPLIES + receiver.MAX_QUEUED_SACKS + 1


def test_outstanding_chunks_are_bounded():
    pair = Pair(initial_window=10000)
    pair.a.send(pair.channel(), *[b"x"] * (sender.MAX_OUTSTANDING + 10))
    pair.run(0)
    assert len(pair.a.data()) == sender.MAX_OUTSTANDING


@pytest.mark.parametrize(("size", "count"), [(1000, 9), (1, 78), (0, 78)])
def test_a_peer_that_does_not_read_cannot_fill_our_memory(size, count):
    pair = Pair(send_buffer=10000)
    channel = pair.channel()
    for _ in range(3):
        pair.run(1)
        pair.a.send(channel, *[bytes(size)] * count)
    assert pair.a.sctp.established
    pair.a.send(channel, bytes(size))
    assert pair.a.sctp.reason.code == "send-buffer-full"


def test_channels_past_the_limit_are_refused_and_the_rest_go_on():
    pair = Pair(max_channels=3)
    channels = [pair.a.open(str(index)) for index in range(5)]
    for channel in channels:
        pair.a.send(channel, channel.label)
    pair.run(1)
    assert [channel.state for channel in channels] == ["open"] * 3 + ["closed"] * 2
    assert pair.b.messages == ["0", "1", "2"]
    assert len(pair.b.of(ChannelOpened)) == 3 and not pair.b.of(ChannelClosed)
    pair.a.channels.close(channels[0])
    pair.run(1)
    pair.a.open("again")
    pair.run(1)
    assert pair.b.of(ChannelOpened)[-1].channel.label == "again"


def test_a_peer_that_ignores_refusals_is_cut_off():
    pair, end = lone(max_channels=3)
    end.inject(*(Data(3, 1000 + n, 1 + n, 0, dcep.DCEP, b"\3bad") for n in range(4)))
    pair.run(0)
    assert end.sctp.reason.code == "too-many-channels"


def test_labels_are_bounded_in_total():
    pair = Pair()
    channels = [pair.a.open("l" * 65535, protocol="p" * 65535) for _ in range(9)]
    pair.run(3)
    assert sum(channel.state == "open" for channel in channels) == MAX_NAMES // (2 * 65535) == 8


def test_too_much_for_a_channel_that_is_not_open_closes_only_that_channel():
    pair = Pair(receive_window=20000, max_message_size=1000)
    known, unknown = pair.channel(0), pair.a.open(id=1)
    pair.a.send(unknown, *[bytes(1000)] * 40)
    pair.run(3)
    pair.a.send(known, "still here")
    pair.run(1)
    assert unknown.state == "closed" and pair.b.messages == ["still here"]


def test_an_id_cannot_be_reused_without_end_before_we_have_let_it_go():
    pair, end = lone()
    for index in range(MAX_HELD_RESETS + 2):
        assert end.sctp.established
        end.inject(Data(3, 1000 + index, 1, 0, dcep.DCEP, dcep.Open().encode()))
        end.inject(ResetRequest(1000 + index, 0, 1000 + index, (1,)))
        pair.run(0)
    assert end.sctp.reason.code == "sctp-violation"


def fragments_backwards(end, count):
    for index in reversed(range(count)):
        flags = BEGINNING * (index == 0) | END * (index == count - 1)
        end.inject(Data(flags, 1000 + index, 0, 0, 53, b"x"))


def messages_backwards(end, count):
    for index in reversed(range(count)):
        end.inject(Data(3, 1000 + index, 0, index, 53, b"x"))


def skips_beside_held_data(end, count):
    for index in range(count):
        end.inject(Data(3, 3000 + index, 0, 5000 + index, 53, b"x"))
        end.inject(Data(BEGINNING | UNORDERED, 6000 + 2 * index % 4, 0, 0, 53, b"x"))
    for index in range(count):
        end.inject(ForwardTsn(1000 + index, ((0, index),)))
    end.inject(ForwardTsn(2**31, ((0, 30000),)))


def repeated_blocks(end, count):
    end.send(end.open(id=1), *[b"x"] * count)
    end.pair.run(0)
    for index in range(count):
        end.inject(Sack(999, 1 << 20, ((2, count if index % 2 else 2),)))


def opens_and_resets(end, count):
    for index in range(count):
        end.inject(Data(3, 1000 + index, 1 + index, 0, dcep.DCEP, dcep.Open().encode()))
        end.inject(ResetRequest(1000 + index, 0, 1000 + index, (1 + index,)))
        end.take_events()


def resets_of_everything(end, count):
    opens_and_resets(end, count)
    for index in range(count):
        end.inject(ResetRequest(1000 + count + index, 0, 1000, ()))
        end.take_events()


def refusals_beside_held_messages(end, count):
    for index in range(count):
        end.inject(Data(3 | UNORDERED, 1000 + index, 1, 0, 53, b"x"))
    for index in range(count):
        tsn = 1000 + count + index
        end.inject(Data(3 | UNORDERED, tsn, 1, 0, dcep.DCEP, b"\3bad"))
        end.inject(ResetRequest(1000 + index, 0, tsn, (1,)))
        end.pair.run(0)
        end.inject(ResetResponse(1000 + index, ResetResult.PERFORMED))


@pytest.mark.parametrize(
    "pattern",
    [
        fragments_backwards,
        messages_backwards,
        skips_beside_held_data,
        repeated_blocks,
        opens_and_resets,
        resets_of_everything,
        refusals_beside_held_messages,
    ],
)
def test_work_grows_no_faster_than_the_input(pattern):
    def lines_run(count):
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += 1
            return trace

        _, end = lone()
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            pattern(end, count)
        finally:
            sys.settrace(previous)
        assert end.sctp.established
        return lines

    assert lines_run(400) < 4.3 * lines_run(100)
