"""Cuts an ordered TCP stream into messages.

ICE-TCP puts a length before each (RFC 4571 §2). TURN sends STUN and padded ChannelData as they are
(RFC 8656 §12.5). The content tells which it is, as neither has a port of its own.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from warp import stun
from warp.trace.model import Frame
from warp.wire import Kind, classify

_TELLING_SIZE = 12
"""This many bytes tell the framing."""

_CHANNELS = range(0x40, 0x80)


class Framing(NamedTuple):
    prefix: int
    """Bytes before the message."""
    measure: Callable[[bytes], tuple[int, int] | None]
    """From the first four bytes, the sizes of the message and its padding; None if it is none."""


def _measure_ice(head: bytes) -> tuple[int, int]:
    return int.from_bytes(head[:2]), 0


def _measure_turn(head: bytes) -> tuple[int, int] | None:
    size = int.from_bytes(head[2:4])
    if head[0] in _CHANNELS:
        return 4 + size, -size % 4
    return (stun.HEADER_SIZE + size, 0) if head[0] <= 3 else None


ICE_TCP = Framing(2, _measure_ice)
TURN = Framing(0, _measure_turn)


def is_stun_or_dtls(data: bytes) -> bool:
    """Whether `data` begins with what no other protocol does: the cookie, or a DTLS hello."""
    if data[4:8] == stun.COOKIE:
        return data[0] <= 3
    return data.startswith((b"\x16\xfe\xfd\0\0", b"\x16\xfe\xff\0\0"))


def recognise(data: bytes) -> Framing | None:
    """The framing of a stream in which a message begins with `data`."""
    if data[4:8] == stun.COOKIE and data[0] <= 3:
        return TURN
    if is_stun_or_dtls(data[2:_TELLING_SIZE]):
        return ICE_TCP
    return TURN if data[8:12] == stun.COOKIE and data[0] in _CHANNELS else None


class Messages:
    """One direction of a connection. After a hole it waits for a segment that begins a message."""

    def __init__(self) -> None:
        self._framing: Framing | None = None
        self._buffer = bytearray()
        self._skip = 0
        """What is yet to come of a message that has been given out."""
        self._lost = False

    @property
    def size(self) -> int:
        return len(self._buffer)

    @property
    def foreign(self) -> bool:
        """Whether the stream has turned out to carry something else."""
        return self._lost and self._framing is None

    def feed(self, segment: Frame) -> Iterator[Frame]:
        """The messages that the next segment completes."""
        if self._lost and not self._begins_message(segment):
            return
        self._lost = False
        self._buffer += segment.payload[self._skip :]
        self._skip = max(self._skip - len(segment.payload), 0)
        self._framing = self._framing or recognise(bytes(self._buffer[:_TELLING_SIZE]))
        if self._framing:
            yield from self._whole_messages(self._framing, segment)
        elif len(self._buffer) >= _TELLING_SIZE:
            self._lose()
        if segment.length > len(segment.payload):
            yield from self.hole(segment.length - len(segment.payload), segment)

    def hole(self, size: int, last: Frame) -> Iterator[Frame]:
        """`size` bytes after `last` were not captured. Yields the message that this cuts."""
        framing = self._framing
        if framing and self.size >= 4 and (sizes := framing.measure(bytes(self._buffer[:4]))):
            yield last._replace(payload=bytes(self._buffer[framing.prefix :]), length=sizes[0])
            self._consume(framing.prefix + sum(sizes))
        if self._buffer or size > self._skip:
            self._lose()
        else:
            self._skip -= size

    def _whole_messages(self, framing: Framing, segment: Frame) -> Iterator[Frame]:
        prefix, measure = framing
        while len(self._buffer) >= 4:
            sizes = measure(bytes(self._buffer[:4]))
            if sizes is None:
                self._lose()
                return
            size, padding = sizes
            if len(self._buffer) < prefix + size:
                return
            if size:
                message = bytes(self._buffer[prefix : prefix + size])
                yield segment._replace(payload=message, length=size)
            self._consume(prefix + size + padding)

    def _consume(self, size: int) -> None:
        self._skip = max(size - len(self._buffer), 0)
        del self._buffer[:size]

    def _lose(self) -> None:
        self._buffer.clear()
        self._skip = 0
        self._lost = True

    def _begins_message(self, segment: Frame) -> bool:
        """Either it shows its framing, or its lengths lead exactly to its end."""
        data = segment.payload
        if framing := recognise(data):
            return self._framing in (None, framing)
        if self._framing is None or classify(data[self._framing.prefix :]) is Kind.UNKNOWN:
            return False
        offset = 0
        while offset + 4 <= len(data) and (
            sizes := self._framing.measure(data[offset : offset + 4])
        ):
            offset += self._framing.prefix + sum(sizes)
        return offset == segment.length
