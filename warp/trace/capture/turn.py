"""Takes datagrams out of TURN's indications and channels (RFC 8656 §11, §12)."""

import struct
from collections import OrderedDict

from warp import stun
from warp.trace.capture.framing import is_stun_or_dtls
from warp.trace.model import Frame
from warp.wire import Address

MAX_CHANNELS = 1 << 16

_SEND, _DATA, _CHANNEL_BIND = b"\x00\x16", b"\x00\x17", b"\x00\x09"
_TYPE_LENGTH = struct.Struct("!HH")

_Ends = tuple[Address, Address]


class Turn:
    def __init__(self) -> None:
        self._channels: OrderedDict[tuple[Address, Address, bytes], _Ends] = OrderedDict()
        """From the outer source, destination and channel number to the inner addresses."""

    def unwrap(self, frame: Frame) -> Frame:
        """The datagram inside `frame`, or `frame` itself if it has none."""
        payload = frame.payload
        if len(payload) < 4:
            return frame
        if 0x40 <= payload[0] <= 0x7F:  # RFC 5766 allowed more numbers than RFC 8656 does.
            return self._channel_data(frame)
        if payload[4:8] == stun.COOKIE and payload.startswith((_SEND, _DATA, _CHANNEL_BIND)):
            return self._message(frame)
        return frame

    def _channel_data(self, frame: Frame) -> Frame:
        number, size = frame.payload[:2], int.from_bytes(frame.payload[2:4])
        if not 0 <= frame.length - 4 - size < 4:
            return frame
        inner = frame.payload[4 : 4 + size]
        ends = self._channels.get((frame.source, frame.destination, number))
        if ends is None:
            if not is_stun_or_dtls(inner):
                return frame  # QUIC, for one, begins with the same bits.
            # The channel was bound before the capture began: the server stands in for the peer.
            ends = frame.source, frame.destination
            self._bind(frame, number, frame.destination)
        return _inner(frame, ends, inner, size)

    def _message(self, frame: Frame) -> Frame:
        message, data_size = _read_cut(frame.payload)
        peer = message.address(stun.Attribute.XOR_PEER_ADDRESS)
        if frame.payload.startswith(_CHANNEL_BIND):
            if peer and (number := message.attributes.get(stun.Attribute.CHANNEL_NUMBER)):
                self._bind(frame, number[:2], peer)
            return frame
        data = message.attributes.get(stun.Attribute.DATA)
        if peer is None or data is None:
            return frame
        outbound = frame.payload.startswith(_SEND)
        ends = (frame.source, peer) if outbound else (peer, frame.destination)
        return _inner(frame, ends, data, data_size)

    def _bind(self, frame: Frame, number: bytes, peer: Address) -> None:
        client, server = frame.source, frame.destination
        self._channels[client, server, number] = client, peer
        self._channels[server, client, number] = peer, client
        while len(self._channels) > 2 * MAX_CHANNELS:
            self._channels.popitem(last=False)


def _inner(outer: Frame, ends: _Ends, payload: bytes, length: int) -> Frame:
    transport = "turn" if outer.transport == "udp" else "turn-tcp"
    return Frame(outer.number, outer.time, *ends, payload, length, transport)


def _read_cut(data: bytes) -> tuple[stun.Message, int]:
    """The attributes of a message that a snaplen may have cut, and the full size of its DATA."""
    message = stun.Message(stun.Class.INDICATION, data[8 : stun.HEADER_SIZE])
    data_size = 0
    offset = stun.HEADER_SIZE
    while offset + 4 <= len(data):
        name, size = _TYPE_LENGTH.unpack_from(data, offset)
        if name not in message.attributes:
            message.attributes[name] = data[offset + 4 : offset + 4 + size]
            if name == stun.Attribute.DATA:
                data_size = size
        offset += stun.attribute_size(size)
    return message, data_size
