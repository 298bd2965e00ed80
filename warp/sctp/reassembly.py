"""Fragments into messages, and messages into each stream's order (RFC 9260 §6.5, §6.6, §6.9)."""

from collections import deque
from collections.abc import Iterable
from heapq import heappop, heappush

from warp.sctp.chunks import BEGINNING, END, UNORDERED
from warp.sctp.events import Event, Message, Violation

OVERHEAD = 128
"""What each fragment or message costs in the window beyond its bytes, so that tiny ones count."""

_WHOLE = BEGINNING | END


class _Run:
    """Fragments of one message with consecutive TSNs."""

    __slots__ = ("first", "flags", "last", "size", "stream")

    def __init__(self, tsn: int, stream: int) -> None:
        self.first = self.last = tsn
        self.stream = stream
        self.flags = self.size = 0


class Reassembly:
    __slots__ = ("_events", "_heads", "_limit", "_next", "_parts", "_tails", "_waiting", "held")

    def __init__(self, events: deque[Event], max_message_size: int) -> None:
        self._events = events
        self._limit = max_message_size
        self.held = 0
        """The cost of all that is here or in the queue of events. Its reader subtracts."""
        self._parts: dict[int, bytes] = {}
        self._heads: dict[int, _Run] = {}
        """Incomplete runs by their first TSN; `_tails` has them by their last."""
        self._tails: dict[int, _Run] = {}
        self._next: dict[int, int] = {}
        """The sequence number that each stream delivers next. It does not wrap."""
        self._waiting: dict[int, list[tuple[int, int, Message]]] = {}
        """For each stream, a heap of whole messages that came too soon."""

    @property
    def incomplete(self) -> bool:
        return bool(self._parts)

    def add(
        self,
        tsn: int,
        flags: int,
        stream: int,
        sequence: int,
        protocol: int,
        data: bytes,
        settled: bool,
    ) -> None:
        """Take a chunk whose TSN is new. `settled` says that no earlier one is still to come."""
        self.held += len(data) + OVERHEAD
        if flags & _WHOLE != _WHOLE:
            run = self._join(tsn, flags, stream, data)
            if run.flags & _WHOLE != _WHOLE:
                self._heads[run.first] = self._tails[run.last] = run
                if settled and not run.flags & BEGINNING:
                    self.drop(run.last)
                return
            self._heads.pop(run.first, None)
            data = b"".join(map(self._parts.pop, range(run.first, run.last + 1)))
            self.held -= OVERHEAD * (run.last - run.first)
            if not self._parts:
                # An emptied dict keeps its largest size.
                self._parts, self._heads, self._tails = {}, {}, {}
        elif len(data) > self._limit:
            raise self._too_large()
        message = Message(stream, protocol, data)
        if flags & UNORDERED:
            self._events.append(message)
        else:
            self._order(tsn, sequence, message)

    def drop(self, last: int, *, spare_growing: bool = False) -> None:
        """Forget the incomplete run that ends at this TSN, unless later chunks may complete it."""
        run = self._tails.get(last)
        if run and not (spare_growing and run.flags & BEGINNING):
            del self._heads[run.first], self._tails[last]
            for tsn in range(run.first, last + 1):
                self.held -= len(self._parts.pop(tsn)) + OVERHEAD

    def skip(self, stream: int, sequence: int) -> None:
        """Wait no longer for the messages up to this one (RFC 3758 §3.6)."""
        expected = self._next.get(stream, 0)
        ahead = (sequence - expected) & 0xFFFF
        if ahead < 0x8000:
            self._release(stream, expected + ahead + 1)

    def reset(self, streams: Iterable[int]) -> None:
        """Start these streams, or all if none is given, from sequence number zero."""
        for stream in streams or {*self._next, *self._waiting}:
            self._next.pop(stream, None)
            self._events.extend(item[2] for item in sorted(self._waiting.pop(stream, ())))

    def clear(self) -> None:
        """Forget all that is not in the queue of events."""
        self._parts, self._heads, self._tails, self._next, self._waiting = {}, {}, {}, {}, {}
        self.held = sum(len(e.data) + OVERHEAD for e in self._events if isinstance(e, Message))

    def _join(self, tsn: int, flags: int, stream: int, data: bytes) -> _Run:
        self._parts[tsn] = data
        run = None if flags & BEGINNING else self._tails.pop(tsn - 1, None)
        if run is None:
            run = _Run(tsn, stream)
        elif run.flags & END or run.stream != stream:
            raise Violation("a fragment does not continue the one before it")
        run.last = tsn
        run.flags |= flags
        run.size += len(data)
        if not flags & END and (rest := self._heads.pop(tsn + 1, None)):
            if rest.flags & BEGINNING or rest.stream != stream:
                raise Violation("a fragment is not continued by the one after it")
            del self._tails[rest.last]
            run.last = rest.last
            run.flags |= rest.flags
            run.size += rest.size
        if run.size > self._limit:
            raise self._too_large()
        return run

    def _too_large(self) -> Violation:
        return Violation(f"the peer sent a message over {self._limit} bytes", "message-too-large")

    def _order(self, tsn: int, sequence: int, message: Message) -> None:
        stream = message.stream
        expected = self._next.get(stream, 0)
        ahead = (sequence - expected) & 0xFFFF
        if not ahead:
            self._events.append(message)
            self._release(stream, expected + 1)
        elif ahead < 0x8000:
            heappush(self._waiting.setdefault(stream, []), (expected + ahead, tsn, message))
        else:
            # Its turn has passed, yet its TSN is new and will be acknowledged: do not lose it.
            self._events.append(message)

    def _release(self, stream: int, expected: int) -> None:
        if waiting := self._waiting.get(stream):
            while waiting and waiting[0][0] <= expected:
                sequence, _, message = heappop(waiting)
                self._events.append(message)
                expected = max(expected, sequence + 1)
            if not waiting:
                del self._waiting[stream]
        self._next[stream] = expected
