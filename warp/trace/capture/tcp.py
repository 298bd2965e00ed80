"""Puts the TCP streams that carry WebRTC in order, and keeps nothing of the others."""

import heapq
from collections import OrderedDict

from warp.trace.capture import framing
from warp.trace.model import Frame
from warp.wire import Address

MAX_STREAMS = 1 << 14
MAX_HELD = 1 << 20
"""Bytes that one stream holds behind a hole."""
MAX_HELD_IN_ALL = 32 << 20

_SYN, _ACK = 0x02, 0x10
_SEGMENT_COST = 256
"""What holding a segment takes beyond its payload."""
_TURN_TLS_PORT = 5349

_Key = tuple[Address, Address]


class _Stream:
    """One direction. Positions are sequence numbers that do not wrap."""

    def __init__(self, position: int, first: Frame) -> None:
        self.first_position = self._position = position
        self._messages = framing.Messages()
        self._ahead: list[tuple[int, Frame]] = []
        self._held = 0
        self._last = first._replace(payload=b"")

    @property
    def size(self) -> int:
        return self._held + self._messages.size

    @property
    def foreign(self) -> bool:
        return self._messages.foreign and not self._ahead

    def add(self, segment: Frame, sequence: int, frames: list[Frame]) -> None:
        heapq.heappush(self._ahead, (self._unwrap(sequence), segment))
        self._held += len(segment.payload) + _SEGMENT_COST
        self._deliver(frames)
        while self._held > MAX_HELD:
            self._pass_hole(frames)

    def acknowledge(self, sequence: int, frames: list[Frame]) -> None:
        """A hole that the receiver does not have is the capture's, and will never be filled."""
        while self._ahead and self._ahead[0][0] <= self._unwrap(sequence):
            self._pass_hole(frames)

    def finish(self, frames: list[Frame]) -> None:
        while self._ahead:
            self._pass_hole(frames)
        frames += self._messages.hole(1, self._last)

    def _unwrap(self, sequence: int) -> int:
        return self._position + (sequence - self._position + 2**31) % 2**32 - 2**31

    def _pass_hole(self, frames: list[Frame]) -> None:
        position = self._ahead[0][0]
        frames += self._messages.hole(position - self._position, self._last)
        self._position = position
        self._deliver(frames)

    def _deliver(self, frames: list[Frame]) -> None:
        while self._ahead and self._ahead[0][0] <= self._position:
            position, segment = heapq.heappop(self._ahead)
            self._held -= len(segment.payload) + _SEGMENT_COST
            seen = self._position - position
            if seen >= segment.length:
                continue
            # What waited behind a hole could be read only when the hole was filled.
            if (segment.time, segment.number) > (self._last.time, self._last.number):
                self._last = segment._replace(payload=b"")
            fresh = self._last._replace(
                payload=segment.payload[seen:], length=segment.length - seen
            )
            self._position += fresh.length
            frames += self._messages.feed(fresh)


class TcpStreams:
    """Appends the messages that it finds to `frames`."""

    def __init__(self, frames: list[Frame]) -> None:
        self._frames = frames
        self._streams: OrderedDict[_Key, _Stream] = OrderedDict()
        self._openings: OrderedDict[_Key, int] = OrderedDict()
        """The first sequence numbers of streams that have carried nothing yet."""
        self._size = 0
        self.evicted = False
        self.saw_turn_over_tls = False

    def receive(self, segment: Frame, sequence: int, acknowledged: int, flags: int) -> None:
        key = segment.source, segment.destination
        if flags & _SYN:
            sequence = (sequence + 1) % 2**32
            self._open(key, sequence)
        if flags & _ACK and (reverse := self._streams.get((key[1], key[0]))):
            self._size -= reverse.size
            reverse.acknowledge(acknowledged, self._frames)
            self._size += reverse.size
        if not segment.length:
            return
        if stream := self._streams.get(key) or self._start(key, segment, sequence):
            self._streams.move_to_end(key)
            self._size -= stream.size
            stream.add(segment, sequence, self._frames)
            self._size += stream.size
            if stream.foreign:
                self._close(key)
            while len(self._streams) > MAX_STREAMS or self._size > MAX_HELD_IN_ALL:
                self.evicted = True
                self._close(next(iter(self._streams)))

    def finish(self) -> None:
        for key in list(self._streams):
            self._close(key)

    def _open(self, key: _Key, sequence: int) -> None:
        if key in self._streams:
            if self._streams[key].first_position == sequence:
                return  # A late copy of the SYN.
            self._close(key)
        self._openings[key] = sequence
        if len(self._openings) > MAX_STREAMS:
            self._openings.popitem(last=False)

    def _close(self, key: _Key) -> None:
        stream = self._streams.pop(key)
        self._size -= stream.size
        stream.finish(self._frames)

    def _start(self, key: _Key, segment: Frame, sequence: int) -> _Stream | None:
        """Follow a stream from its beginning or, failing that, from any STUN message."""
        if key[1][1] == _TURN_TLS_PORT and segment.payload.startswith(b"\x16\x03"):
            self.saw_turn_over_tls = True
        if key not in self._openings and not framing.recognise(segment.payload):
            return None
        stream = self._streams[key] = _Stream(self._openings.pop(key, sequence), segment)
        return stream
