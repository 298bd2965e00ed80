"""Many sessions on one port, sans-IO: routing by ufrag and address, and one timer for all.

A check names its session in USERNAME. Everything else is routed by its addresses, which a session
claims by accepting a check from them or by sending one to them. No work here grows with the
number of idle sessions.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from warp.stun import Class, Decoded, Message
from warp.wire import Address, Datagram, DecodeError, Path

__all__ = ["Admit", "Connection", "Endpoint"]

_BINDING_REQUEST = b"\x00\x01"
_MAX_CLAIMANTS = 64
"""Sessions that may claim one pair of addresses, as calls from one port to another do."""
_MAX_ROUTES = 128
_EARLY_WAKE = 0.005
"""A timer is not moved later by less than this many seconds, as each packet of a busy call would
move it. Waking early is harmless, but an idle process pays more for that than for a new timer."""


class Connection(Protocol):
    """What an endpoint drives: a `Session` or a `Transport`."""

    @property
    def ufrags(self) -> tuple[str, ...]: ...
    def receive(self, data: bytes, remote: Address, local: Address, now: float) -> bool: ...
    def poll_transmit(self, now: float) -> Datagram | None: ...
    def next_deadline(self) -> float | None: ...
    def handle_timeout(self, now: float) -> None: ...


M = TypeVar("M", bound=Connection)

Admit = Callable[[Message, Address, Address, float], object]
"""Called with a check for an unknown ufrag, its remote and local address, and the time. The check
is not authenticated. If the hook adds a session with that ufrag, the session gets the check."""


@dataclass(slots=True, eq=False)
class _Entry(Generic[M]):
    connection: M | None
    ufrags: tuple[str, ...] = ()
    routes: list[Path] = field(default_factory=list)
    used: Path | None = None
    """The route of the latest traffic, which is never the one to make room."""
    deadline: float = math.inf


class Endpoint(Generic[M]):
    """Routes the datagrams of one port to many sessions, and keeps one timer for all of them.

    After `receive`, `handle_timeout` or `wake`, serve each session that `poll_ready` returns:
    handle its events, and then send what `transmit` yields for it.
    """

    def __init__(self, admit: Admit | None = None) -> None:
        self.admit = admit
        """Gets each check for an unknown ufrag, and may add a session for it."""
        self.dropped = 0
        """Datagrams that belonged to no session."""
        self._entries: dict[M, _Entry[M]] = {}
        self._ufrags: dict[str, _Entry[M]] = {}
        self._routes: dict[Path, list[_Entry[M]]] = {}
        self._ready: dict[M, None] = {}
        self._timers: list[tuple[float, int, _Entry[M]]] = []
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[M]:
        return iter(list(self._entries))

    def find(self, ufrag: str) -> M | None:
        """The session that has this local ufrag."""
        entry = self._ufrags.get(ufrag)
        return entry.connection if entry else None

    def add(self, connection: M) -> None:
        """Add a session. Add it again after an ICE restart, which changes its ufrags."""
        entry = self._entries.get(connection) or _Entry(connection)
        if any(self._ufrags.get(ufrag, entry) is not entry for ufrag in connection.ufrags):
            raise ValueError("another session on this endpoint has that ufrag")
        self._entries[connection] = entry
        self._name(entry, connection.ufrags)
        self.wake(connection)

    def remove(self, connection: M) -> None:
        """Forget a session, its ufrags and its addresses."""
        if entry := self._entries.pop(connection, None):
            self._ready.pop(connection, None)
            self._name(entry, ())
            for path in entry.routes:
                self._release(entry, path)
            entry.connection = None
            entry.routes, entry.deadline = [], math.inf

    def wake(self, connection: M) -> None:
        """Say that the application has used `connection`, which may now have something to send."""
        if connection in self._entries:
            self._ready[connection] = None

    def receive(self, data: bytes, remote: Address, local: Address, now: float) -> None:
        """Give a datagram to the session that it belongs to."""
        if data[:2] == _BINDING_REQUEST:
            self._receive_check(data, remote, local, now)
            return
        # The oldest claimant goes first: it can tell by its keys whether a datagram is its own,
        # so a newer session cannot take a live call's traffic by claiming its address.
        path = local, remote
        for entry in self._routes.get(path, ()):
            if connection := entry.connection:
                self._ready[connection] = None
                if connection.receive(data, remote, local, now):
                    entry.used = path
                    return
        self.dropped += 1

    def poll_ready(self) -> M | None:
        """A session that may have events or datagrams."""
        for connection in self._ready:
            del self._ready[connection]
            return connection
        return None

    def transmit(self, connection: M, now: float) -> Iterator[Datagram]:
        """Everything that `connection` has to send. Its timer is set once this is exhausted."""
        entry = self._entries[connection]
        while datagram := connection.poll_transmit(now):
            if datagram.payload[:2] == _BINDING_REQUEST:
                self._claim(entry, (datagram.source, datagram.destination))
            yield datagram
        deadline = connection.next_deadline()
        if deadline is not None and not 0.0 <= deadline - entry.deadline < _EARLY_WAKE:
            entry.deadline = deadline
            heapq.heappush(self._timers, (deadline, next(self._order), entry))
            if len(self._timers) > 4 * len(self._entries) + 64:
                live = {timer[2]: timer for timer in self._timers if timer[0] == timer[2].deadline}
                self._timers = list(live.values())
                heapq.heapify(self._timers)

    def next_deadline(self) -> float | None:
        """The earliest deadline of any session."""
        timers = self._timers
        while timers and timers[0][0] != timers[0][2].deadline:
            heapq.heappop(timers)
        return timers[0][0] if timers else None

    def handle_timeout(self, now: float) -> None:
        """Run the timers of the sessions that are due."""
        while self._timers and self._timers[0][0] <= now:
            deadline, _, entry = heapq.heappop(self._timers)
            if deadline == entry.deadline and (connection := entry.connection):
                entry.deadline = math.inf
                connection.handle_timeout(now)
                self._ready[connection] = None

    def _claimants(self, remote: Address, local: Address) -> int:
        """How many sessions use these addresses."""
        return len(self._routes.get((local, remote), ()))

    def _keep(self, connection: M, path: Path) -> None:
        """Note traffic on `path` that bypasses `receive`."""
        self._entries[connection].used = path

    def _receive_check(self, data: bytes, remote: Address, local: Address, now: float) -> None:
        entry = None
        try:
            data = Decoded.of(data)
        except DecodeError:
            pass
        else:
            message = data.message
            if message.kind is Class.REQUEST and (ufrags := message.ufrags):
                if ufrags[0] not in self._ufrags and self.admit:
                    self.admit(message, remote, local, now)
                entry = self._ufrags.get(ufrags[0])
        if entry is None or (connection := entry.connection) is None:
            self.dropped += 1
            return
        self._ready[connection] = None
        if connection.receive(data, remote, local, now):
            self._claim(entry, (local, remote))

    def _name(self, entry: _Entry[M], ufrags: tuple[str, ...]) -> None:
        for ufrag in entry.ufrags:
            del self._ufrags[ufrag]
        entry.ufrags = ufrags
        self._ufrags.update(dict.fromkeys(ufrags, entry))

    def _claim(self, entry: _Entry[M], path: Path) -> None:
        claimants = self._routes.setdefault(path, [])
        if entry in claimants:
            entry.routes.remove(path)
        elif len(claimants) < _MAX_CLAIMANTS:
            claimants.append(entry)
        else:
            return
        entry.routes.append(path)
        if len(entry.routes) > _MAX_ROUTES:
            self._release(entry, entry.routes.pop(int(entry.routes[0] == entry.used)))

    def _release(self, entry: _Entry[M], path: Path) -> None:
        self._routes[path].remove(entry)
        if not self._routes[path]:
            del self._routes[path]
