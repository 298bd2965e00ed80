import io
import random
import struct

import pytest

from tests.trace.capture.build import A6, ACK, SYN, A, B, check, pcap, read, tcp, udp
from warp.stun import Attribute, Class, Message
from warp.trace.capture import Capture, turn
from warp.trace.capture import tcp as streams

PEER = ("203.0.113.9", 7000)
MEDIA = [b"\x80\x6f" + bytes([n]) * (150 + n) for n in range(8)]
MESSAGES = [check(), *MEDIA]


def framed(*messages):
    return b"".join(len(message).to_bytes(2) + message for message in messages)


def segments(parts, start=1000):
    packets, sequence = [tcp(b"", start - 1, SYN)], start
    for part in parts:
        packets.append(tcp(part, sequence))
        sequence += len(part)
    return packets


def chop(data, size):
    return [data[offset : offset + size] for offset in range(0, len(data), size)]


def payloads(packets, **options):
    return [frame.payload for frame in read(pcap(packets, **options))]


def turn_message(method, kind, peer=PEER, **attributes):
    message = Message(kind, bytes(range(12)), method=method)
    message.set_address(peer, Attribute.XOR_PEER_ADDRESS)
    message.attributes |= {Attribute[name]: value for name, value in attributes.items()}
    return message.encode()


def send(data, peer=PEER):
    return turn_message(6, Class.INDICATION, peer, DATA=data)


def bind(number=0x4001):
    return turn_message(9, Class.REQUEST, CHANNEL_NUMBER=number.to_bytes(2) + bytes(2))


def channel(data, number=0x4001, pad=False):
    return struct.pack("!HH", number, len(data)) + data + bytes(-len(data) % 4 if pad else 0)


@pytest.mark.parametrize("size", [1, 2, 7, 100, 5000])
@pytest.mark.parametrize("start", [1000, 2**32 - 300])
def test_ice_tcp_however_it_is_segmented(size, start):
    frames = read(pcap(segments(chop(framed(*MESSAGES), size), start), step=1))
    assert [frame.payload for frame in frames] == MESSAGES
    assert {(frame.source, frame.destination, frame.transport) for frame in frames} == {
        (A, B, "tcp")
    }


@pytest.mark.parametrize("seed", range(20))
def test_reordered_repeated_and_overlapping_segments(seed):
    data = framed(*MESSAGES)
    syn, *rest = segments(chop(data, 100))
    rest += [*rest[:5], *segments(chop(data, 130))[3:], syn]
    random.Random(seed).shuffle(rest)
    assert payloads([syn, *rest]) == MESSAGES


def test_a_message_has_the_number_of_the_frame_that_completed_it():
    syn, first, second, third = segments([framed(message) for message in MESSAGES[:3]])
    assert [frame.number for frame in read(pcap([syn, first, third, second]))] == [2, 4, 4]


def test_a_stream_is_joined_at_its_next_check():
    parts = [framed(MEDIA[0])[9:], framed(check()), framed(MEDIA[1])]
    assert payloads(segments(parts)[1:]) == [check(), MEDIA[1]]


def test_a_segment_that_the_capture_missed_is_passed_once_it_is_acknowledged():
    packets = segments([framed(message) for message in MESSAGES[:4]])
    del packets[2]
    packets += tcp(b"", 1, ACK, 9999, B, A), udp(b"later")
    frames = read(pcap(packets))
    assert [frame.payload for frame in frames] == [check(), *MEDIA[1:3], b"later"]
    assert [frame.number for frame in frames] == [2, 3, 4, 6]


def test_a_hole_inside_a_message_cuts_only_that_one():
    packets = segments([framed(check()), *chop(framed(*MEDIA[:2]), 50)])
    del packets[3]
    frames = read(pcap(packets))
    assert [frame.payload for frame in frames] == [check(), MEDIA[0][:48], MEDIA[1]]
    assert frames[1].length == len(MEDIA[0])


def test_tcp_under_a_snaplen():
    frames = read(pcap(segments([framed(message) for message in MESSAGES]), snaplen=72))
    assert [frame[4:6] for frame in frames] == [(m[:30], len(m)) for m in MESSAGES]


def test_a_new_connection_on_the_same_ports():
    packets = segments([framed(check(1))], 5000) + segments([framed(check(2))], 100)
    assert payloads(packets) == [check(1), check(2)]


def test_other_tcp_is_ignored_and_turn_over_tls_is_named():
    hello = b"\x16\x03\x01" + bytes(200)
    packets = [*segments([b"GET / HTTP/1.1\r\n\r\n"]), tcp(hello, 1, destination=(B[0], 5349))]
    capture = Capture(io.BytesIO(pcap(packets)))
    assert list(capture) == []
    assert "TURN over TLS" in capture.warnings[0]


def test_what_tcp_holds_is_bounded(monkeypatch):
    monkeypatch.setattr(streams, "MAX_HELD", 1000)
    packets = segments([framed(message) for message in MESSAGES])
    del packets[2]
    assert payloads([*packets, udp(b"later")]) == [check(), *MEDIA[1:], b"later"]
    monkeypatch.setattr(streams, "MAX_STREAMS", 2)
    many = [tcp(framed(check(port)), 1, source=(A[0], port)) for port in range(1, 5)]
    capture = Capture(io.BytesIO(pcap(many)))
    assert len(list(capture)) == 4
    assert "too many TCP streams" in capture.warnings[0]


@pytest.mark.parametrize("peer", [PEER, A6])
def test_turn_indications(peer):
    data = turn_message(7, Class.INDICATION, peer, DATA=MEDIA[1])
    out, back = read(pcap([udp(send(check(), peer)), udp(data, B, A)]))
    assert out[2:] == (A, peer, check(), len(check()), "turn")
    assert back[2:] == (peer, A, MEDIA[1], len(MEDIA[1]), "turn")


@pytest.mark.parametrize("number", [0x4001, 0x7000])
def test_turn_channels(number):
    packets = [
        udp(bind(number)),
        udp(channel(MEDIA[1], number)),
        udp(channel(MEDIA[1], number, pad=True), B, A),
    ]
    request, out, back = read(pcap(packets))
    assert request[2:] == (A, B, bind(number), len(bind(number)), "udp")
    assert out[2:] == (A, PEER, MEDIA[1], len(MEDIA[1]), "turn")
    assert back[2:] == (PEER, A, MEDIA[1], len(MEDIA[1]), "turn")


def test_a_channel_bound_before_the_capture_is_known_by_its_checks():
    packets = [udp(channel(MEDIA[0])), udp(channel(check())), udp(channel(MEDIA[1]), B, A)]
    frames = read(pcap(packets))
    assert [frame.transport for frame in frames] == ["udp", "turn", "turn"]
    assert frames[2][2:5] == (B, A, MEDIA[1])


@pytest.mark.parametrize("size", [1, 50, 5000])
def test_turn_over_tcp(size):
    data = bind() + send(check()) + b"".join(channel(media, pad=True) for media in MEDIA)
    request, *frames = read(pcap(segments(chop(data, size)), step=1))
    assert request.payload == bind()
    assert [frame.payload for frame in frames] == MESSAGES
    assert {(frame.destination, frame.transport) for frame in frames} == {(PEER, "turn-tcp")}


def test_turn_under_a_snaplen():
    _, *frames = read(pcap([udp(bind()), udp(send(MEDIA[0])), udp(channel(MEDIA[0]))], snaplen=100))
    assert [frame[3:6] for frame in frames] == [(PEER, MEDIA[0][:n], 152) for n in (36, 68)]


def test_channels_are_bounded(monkeypatch):
    monkeypatch.setattr(turn, "MAX_CHANNELS", 1)
    packets = [
        udp(bind(0x4001)),
        udp(bind(0x4002)),
        *(udp(channel(MEDIA[0], n)) for n in (0x4001, 0x4002)),
    ]
    assert [frame.transport for frame in read(pcap(packets))[2:]] == ["udp", "turn"]
