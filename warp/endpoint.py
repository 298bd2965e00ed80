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

__all__ = ["Admit", "Endpoint", "Machine"]

_BINDING_REQUEST = b"\x00\x01"
_STUN_HEADER = 20
_USERNAME = b"\x00\x06"
_MAX_BEFORE_USERNAME = 8
_MAX_CLAIMANTS = 64
"""Sessions that may claim one pair of addresses, as calls from one port to another do."""
_MAX_ROUTES = 128


class Machine(Protocol):
    """What an endpoint drives: a `Session` or a `Transport`."""

    @property
    def ufrags(self) -> tuple[str, ...]: ...
    def receive(self, data: bytes, remote: Address, local: Address, now: float) -> bool: ...
    def poll_transmit(self, now: float) -> Datagram | None: ...
    def next_deadline(self) -> float | None: ...
    def handle_timeout(self, now: float) -> None: ...


M = TypeVar("M", bound=Machine)

Admit = Callable[[Message, Address, Address, float], object]
"""Called with a check for an unknown ufrag, its remote and local address, and the time. The check
is not authenticated. If the hook adds a session with that ufrag, the session gets the check."""


@dataclass(slots=True, eq=False)
class _Entry(Generic[M]):
    machine: M | None
    receive_media: Callable[[bytes, Address, Address, float], object] | None
    ufrags: tuple[str, ...] = ()
    routes: list[Path] = field(default_factory=list)
    used: Path | None = None
    """The route of the latest traffic, which is never the one to make room."""
    deadline: float = math.inf


class Endpoint(Generic[M]):
    """After `receive`, `handle_timeout` or `wake`, serve each session that `poll_ready` gives:
    handle its events, then send what `transmit` yields for it."""

    def __init__(self, admit: Admit | None = None) -> None:
        self.admit = admit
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
        entry = self._ufrags.get(ufrag)
        return entry.machine if entry else None

    def add(self, machine: M) -> None:
        """Add a session. Add it again after an ICE restart, which changes its ufrags."""
        entry = self._entries.get(machine) or _Entry(
            machine, getattr(machine, "receive_media", machine.receive)
        )
        if any(self._ufrags.get(ufrag, entry) is not entry for ufrag in machine.ufrags):
            raise ValueError("another session on this endpoint has that ufrag")
        self._entries[machine] = entry
        self._name(entry, machine.ufrags)
        self.wake(machine)

    def remove(self, machine: M) -> None:
        if entry := self._entries.pop(machine, None):
            self._ready.pop(machine, None)
            self._name(entry, ())
            for path in entry.routes:
                self._release(entry, path)
            entry.machine = entry.receive_media = None
            entry.routes, entry.deadline = [], math.inf

    def wake(self, machine: M) -> None:
        """Say that the application has used `machine`, which may now have something to send."""
        if machine in self._entries:
            self._ready[machine] = None

    def receive(self, data: bytes, remote: Address, local: Address, now: float) -> None:
        if data[:2] == _BINDING_REQUEST:
            self._receive_check(data, remote, local, now)
            return
        # The oldest claimant goes first: it can tell by its keys whether a datagram is its own,
        # so a newer session cannot take a live call's traffic by claiming its address.
        path = local, remote
        for entry in self._routes.get(path, ()):
            if machine := entry.machine:
                self._ready[machine] = None
                if machine.receive(data, remote, local, now):
                    entry.used = path
                    return
        self.dropped += 1

    def receive_media(
        self, data: bytes, remote: Address, local: Address, now: float
    ) -> tuple[M, object] | None:
        """Internal. Like `receive`, for SRTP. Returns the session and its event, if that is all
        there is to serve; otherwise the session is made ready."""
        path = local, remote
        for entry in self._routes.get(path, ()):
            machine, receive = entry.machine, entry.receive_media
            if machine and receive and (result := receive(data, remote, local, now)):
                entry.used = path
                if result is not True:
                    return machine, result
                self._ready[machine] = None
                return None
        self.dropped += 1
        return None

    def claimed(self, remote: Address, local: Address) -> bool:
        """Internal. Whether a session uses these addresses."""
        return (local, remote) in self._routes

    def poll_ready(self) -> M | None:
        """A session that may have events or datagrams."""
        for machine in self._ready:
            del self._ready[machine]
            return machine
        return None

    def transmit(self, machine: M, now: float) -> Iterator[Datagram]:
        """Everything that `machine` has to send. Its timer is set once this is exhausted."""
        entry = self._entries[machine]
        while datagram := machine.poll_transmit(now):
            if datagram.payload[:2] == _BINDING_REQUEST:
                self._claim(entry, (datagram.source, datagram.destination))
            yield datagram
        # A deadline that moves later is left alone: waking early is harmless, and cheaper.
        deadline = machine.next_deadline()
        if deadline is not None and deadline < entry.deadline:
            entry.deadline = deadline
            heapq.heappush(self._timers, (deadline, next(self._order), entry))
            if len(self._timers) > 4 * len(self._entries) + 64:
                self._timers = [timer for timer in self._timers if timer[0] == timer[2].deadline]
                heapq.heapify(self._timers)

    def next_deadline(self) -> float | None:
        timers = self._timers
        while timers and timers[0][0] != timers[0][2].deadline:
            heapq.heappop(timers)
        return timers[0][0] if timers else None

    def handle_timeout(self, now: float) -> None:
        while self._timers and self._timers[0][0] <= now:
            deadline, _, entry = heapq.heappop(self._timers)
            if deadline == entry.deadline and (machine := entry.machine):
                entry.deadline = math.inf
                machine.handle_timeout(now)
                self._ready[machine] = None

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
        if entry is None or (machine := entry.machine) is None:
            self.dropped += 1
            return
        self._ready[machine] = None
        if machine.receive(data, remote, local, now):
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


def addressee(check: bytes) -> str:
    """The ufrag to which a check is sent, or "", at a fraction of the cost of decoding it."""
    at = _STUN_HEADER
    for _ in range(_MAX_BEFORE_USERNAME):
        size = int.from_bytes(check[at + 2 : at + 4])
        if check[at : at + 2] == _USERNAME:
            return check[at + 4 : at + 4 + size].partition(b":")[0].decode("latin-1")
        at += 4 + size + -size % 4
    return ""
