"""The largest packet that the path carries: datagram PLPMTUD (RFC 8899 §5, §6.2).

A DATA chunk cannot be cut again once it has a TSN. So chunks are made small enough for the base
size and bundled, and a packet that vanishes can be sent again as several. That lets an association
begin at its full size without a probe. When large packets keep vanishing it falls to the base,
and searches upwards with padded HEARTBEATs: the full size first, since plain loss looks the same.

Sizes here are of a packet's chunks, without its common header.
"""

import math
from collections.abc import Iterable

from warp.sctp.packet import Chunk, ChunkType, encode_parameters

BASE = 576
"""It makes an IPv6 packet of 673 bytes."""

_MAX_PROBES = 3
_RAISE_TIMER = 600.0
_PRECISION = 32
_NO_SUSPECT = (0, math.inf)
_LABEL = b"PMTU"
_HEADERS = 8
"""Of a HEARTBEAT and its parameter. A PAD chunk would spare the echo, but werift cannot skip it."""


class PathMtu:
    __slots__ = ("_attempts", "_ceiling", "_due", "_heard", "_suspect", "base", "most", "room")

    def __init__(self, most: int) -> None:
        self.most = self.room = most
        self.base = min(most, BASE)
        self._ceiling = math.inf
        """The least size that has failed in this search."""
        self._due = math.inf
        """The earliest time for the next probe."""
        self._attempts = 0
        self._heard = False
        """Whether the peer has spoken since the last probe, without which its loss says nothing."""
        self._suspect = _NO_SUSPECT
        """The size of a large packet that was lost, and when that was noticed."""

    def narrow(self, room: int) -> None:
        """Use this size until a probe shows that a larger one works."""
        self.room, self.base = room, min(self.base, room)
        self._suspect = _NO_SUSPECT
        self.search()

    def search(self) -> None:
        self._ceiling, self._attempts, self._heard = math.inf, 0, False
        self._due = -math.inf if self.room < self.most else math.inf

    def on_arrival(self, sizes: Iterable[int]) -> None:
        self._heard = True
        if self._suspect is not _NO_SUSPECT and max(sizes) > self._suspect[0] - _PRECISION:
            self._suspect = _NO_SUSPECT

    def on_loss(self, size: int, sent: float, now: float) -> bool:
        """Returns whether the size has fallen. It does when large packets are lost in two rounds,
        and none as large arrives in between."""
        if not self.base < size <= self.room:
            return False
        if self._suspect is _NO_SUSPECT:
            self._suspect = size, now
        elif sent >= self._suspect[1]:
            self.narrow(self.base)
            return True
        return False

    def poll(self, now: float, timeout: float) -> bytes:
        """A probe, if one is due. There is no timer: an idle association needs no search."""
        if now < self._due or not self._heard:
            return b""
        if self._attempts >= _MAX_PROBES:
            self._ceiling, self._attempts = self._probed(), 0
        if self._ceiling - self.room <= _PRECISION:
            self._ceiling, self._due = math.inf, now + _RAISE_TIMER
            return b""
        self._attempts += 1
        self._due, self._heard = now + timeout, False
        info = _LABEL.ljust(self._probed() - _HEADERS, b"\0")
        return Chunk(ChunkType.HEARTBEAT, 0, encode_parameters([(1, info)])).encode()

    def on_heartbeat_ack(self, chunk: Chunk) -> None:
        size = len(chunk.value) + 4
        if chunk.value[4:8] == _LABEL and self._attempts and size == self._probed():
            self.room, self._attempts, self._heard = size, 0, True
            self._due = -math.inf if size < self.most else math.inf

    def _probed(self) -> int:
        if self._ceiling == math.inf:
            return self.most
        return int(self.room + self._ceiling) // 2 & ~3
