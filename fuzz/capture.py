"""Capture files: containers, link layers, IP fragments, TCP streams and TURN."""

import gzip
import io
import struct

from warp.pcapng import ip_packet, write_pcapng
from warp.stun import Attribute, Class, Message
from warp.trace.capture import Capture, CaptureError
from warp.wire import Datagram

V4 = ("192.0.2.1", 1), ("192.0.2.2", 3478)
V6 = ("2001:db8::1", 1), ("2001:db8::2", 4789)
CHECK = Message(Class.REQUEST, bytes(12), {Attribute.USERNAME: b"a:b"}).encode()


def run(data: bytes) -> None:
    try:
        capture = Capture(io.BytesIO(data))
    except CaptureError:
        return
    for frame in capture:
        assert 1 <= frame.number <= capture.frames_read
        assert len(frame.payload) <= frame.length
    _ = capture.keylog, capture.warnings


def seeds() -> list[bytes]:
    channel = struct.pack("!HH", 0x4000, len(CHECK)) + CHECK
    turn = [_turn(9, Attribute.CHANNEL_NUMBER, b"\x40\0\0\0"), _turn(6, Attribute.DATA, CHECK)]
    file = io.BytesIO()
    datagrams = [Datagram(1, *ends, data) for ends in (V4, V6) for data in (*turn, channel)]
    write_pcapng(file, datagrams, "CLIENT_RANDOM 00 00")
    v4, v6 = (ip_packet(Datagram(0, *ends, CHECK)) for ends in (V4, V6))
    ethernet = bytes(12) + b"\x81\0\0\1\x08\0" + v4
    vxlan = ip_packet(Datagram(0, *V6, b"\x08" + bytes(7) + ethernet))
    v6_fragment = v6[:4] + struct.pack("!HB", len(v6) - 32, 44) + v6[7:40] + b"\x11" + bytes(7)
    return [
        file.getvalue(),
        gzip.compress(file.getvalue(), mtime=0),
        _pcap(0, b"\2\0\0\0" + v4),
        _pcap(1, ethernet),
        _pcap(113, bytes(14) + b"\x86\xdd" + v6),
        _pcap(276, b"\x08" + bytes(19) + v4),
        _pcap(258, struct.pack("<III", 12, 1, 1) + ethernet),
        _pcap(101, vxlan, v6_fragment + v6[40:], _ip(4, v4)),
        _pcap(101, _ip(17, v4[36:], flags=2), _ip(17, v4[20:36], flags=0x2000)),
        _pcap(101, *_stream((len(CHECK).to_bytes(2) + CHECK) * 2)),
        _pcap(101, *_stream(b"".join(turn) + channel)),
    ]


def _turn(method: int, name: int, value: bytes) -> bytes:
    kind = Class.REQUEST if method == 9 else Class.INDICATION
    message = Message(kind, bytes(12), {name: value}, method)
    message.set_address(V4[0], Attribute.XOR_PEER_ADDRESS)
    return message.encode()


def _ip(protocol: int, body: bytes, flags: int = 0) -> bytes:
    return struct.pack("!BxH2xHxB10x", 0x45, 20 + len(body), flags, protocol) + body


def _stream(data: bytes) -> list[bytes]:
    """A SYN and three segments, out of order. Both ends are alike, so it acknowledges itself."""
    parts = (-1, 2, b""), (0, 0, data[:5]), (40, 16, data[40:]), (5, 16, data[5:40])
    return [
        _ip(6, struct.pack("!4xIIBB6x", offset + 1, 1, 0x50, flags) + part)
        for offset, flags, part in parts
    ]


def _pcap(link_type: int, *packets: bytes) -> bytes:
    records = (struct.pack("<8xII", len(packet), len(packet)) + packet for packet in packets)
    return struct.pack("<IHH12xI", 0xA1B2C3D4, 2, 4, link_type) + b"".join(records)
