"""Transport-wide feedback: when each packet came, from which the sender judges its bandwidth
(draft-holmer-rmcat-transport-wide-cc-extensions-01 §3.1)."""

import struct

INTERVAL = 0.1
FORMAT = 15

_TICKS = 4000
"""In a second. The reference time counts 256 of them."""
_PER_MESSAGE = 300
"""Packets, so that a message fits a datagram whatever their deltas."""
_MAX_GAP = 3 * _PER_MESSAGE
"""Packets that wait to be reported. Older ones never are."""
_REORDERING = 64
"""A packet up to so far behind is reported after all, with those since."""
_SMALL, _LARGE = 1, 2
_TWO_BIT_VECTOR = 0xC000


class Arrivals:
    __slots__ = ("_count", "_newest", "_start", "_times", "due", "ssrc")

    def __init__(self) -> None:
        self.due: float | None = None
        self.ssrc = 0
        """Of the latest packet."""
        self._times: dict[int, int] = {}
        self._start = 0
        """The first number to report. Numbers count on past 65,535."""
        self._newest: int | None = None
        self._count = 0

    def add(self, number: int, now: float) -> None:
        if self._newest is None:
            self._newest = self._start = number
        number = self._newest + (number - self._newest + 0x8000 & 0xFFFF) - 0x8000
        if number < self._newest - _MAX_GAP:  # The sender has started again.
            self._newest = self._start = number
            self._times.clear()
        elif number < self._start - _REORDERING:
            return
        self._newest = max(self._newest, number)
        self._start = max(min(self._start, number), self._newest - _MAX_GAP)
        self._times.setdefault(number, round(now * _TICKS))
        if len(self._times) > 2 * _MAX_GAP:
            self._forget()
        if self.due is None:
            self.due = now + INTERVAL

    def make_feedback(self) -> bytes:
        """The body of one message. `due` stays if there is more."""
        assert self._newest is not None
        times = self._times
        known = [n for n in range(self._start, self._newest + 1) if n in times]
        first = max(self._start, known[0] - _PER_MESSAGE + 1)
        reference = times[known[0]] >> 8
        previous, symbols, deltas = reference << 8, [], bytearray()
        for number in range(first, min(first + _PER_MESSAGE, self._newest + 1)):
            if number not in times:
                symbols.append(0)
                continue
            delta = times[number] - previous
            if not -0x8000 <= delta < 0x8000:
                break
            previous += delta
            symbols.append(size := _SMALL if 0 <= delta < 256 else _LARGE)
            deltas += delta.to_bytes(size, signed=size == _LARGE)
        chunks = [
            sum((symbol << 12 - 2 * n for n, symbol in enumerate(symbols[at : at + 7])), 0)
            | _TWO_BIT_VECTOR
            for at in range(0, len(symbols), 7)
        ]
        stamp = (reference & 0xFFFFFF) << 8 | self._count & 0xFF
        body = struct.pack(f"!HHI{len(chunks)}H", first & 0xFFFF, len(symbols), stamp, *chunks)
        self._count += 1
        self._start = first + len(symbols)
        if self._start > self._newest:
            self.due = None
        return body + deltas + bytes(-(len(body) + len(deltas)) % 4)

    def _forget(self) -> None:
        oldest = self._start - _REORDERING
        self._times = {number: at for number, at in self._times.items() if number >= oldest}
