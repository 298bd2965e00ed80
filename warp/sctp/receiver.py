"""Which TSNs have arrived, the receive window, and when to say so in a SACK (RFC 9260 §6.2)."""

import math
from bisect import bisect_right

from warp.sctp.chunks import IMMEDIATE, ForwardTsn, Sack, encode_plain_sack
from warp.sctp.config import SctpConfig
from warp.sctp.packet import TSN_MASK, unwrap
from warp.sctp.reassembly import OVERHEAD, Reassembly

MAX_AHEAD = 16384
"""How far beyond the cumulative TSN a chunk is kept."""
MAX_BLOCKS = 120
"""A SACK then fits the narrowest path."""
MAX_DUPLICATES = 16
MAX_QUEUED_SACKS = 16

_BATCH = 8
"""Packets that arrive in order between two polls share a SACK, up to this many."""


class Receiver:
    __slots__ = (
        "_advertised",
        "_blocks",
        "_capacity",
        "_delay",
        "_duplicates",
        "_irregular",
        "_packets",
        "_queued",
        "backlog",
        "cumulative",
        "deadline",
        "due",
        "edges",
        "reassembly",
    )

    def __init__(self, config: SctpConfig, reassembly: Reassembly, tsn: int, room: int) -> None:
        self.reassembly = reassembly
        self.cumulative = tsn - 1
        self.backlog = 0
        self.due = False
        """Whether a SACK should leave at the next poll."""
        self.deadline = math.inf
        self._capacity = self._advertised = config.window
        self._delay = config.sack_delay
        self.edges: list[int] = []
        """The runs received beyond a gap, in order: each one's first TSN and the TSN after it."""
        self._duplicates: list[int] = []
        self._queued: list[bytes] = []
        self._packets = 1
        """Since the last SACK. The very first one is not delayed (§5.1)."""
        self._irregular = False
        self._blocks = min(MAX_BLOCKS, (room - 16) // 4 - MAX_DUPLICATES)

    @property
    def incomplete(self) -> bool:
        """Whether the peer is known to have sent more than has been delivered."""
        return bool(self.edges) or self.reassembly.incomplete

    def window(self) -> int:
        free = self._capacity - self.reassembly.held - self.backlog
        return free if free > 0 else 0

    def begin_packet(self, now: float) -> None:
        """A packet with DATA has come. Every second one is acknowledged at once."""
        # Keep the SACK that the packets before it earned, since the peer counts SACKs (§7.2.4).
        if (self._irregular or self._packets >= _BATCH) and len(self._queued) < MAX_QUEUED_SACKS:
            self._queued.append(self._sack())
            self.due = True
        self._packets += 1
        if self._packets > 1:
            self.due = True
        else:
            self.deadline = now + self._delay

    def on_data(
        self, flags: int, tsn: int, stream: int, sequence: int, protocol: int, data: bytes | None
    ) -> None:
        """With no `data`, the chunk is acknowledged and discarded."""
        reassembly = self.reassembly
        if (
            tsn == (self.cumulative + 1) & TSN_MASK
            and not self.edges
            and reassembly.held + self.backlog < self._capacity
        ):
            tsn = self.cumulative = self.cumulative + 1
        else:
            self._irregular = self.due = True
            tsn = unwrap(tsn, self.cumulative)
            if not self._admit(tsn):
                return
        if flags & IMMEDIATE:
            self.due = True
        if data is not None:
            reassembly.add(tsn, flags, stream, sequence, protocol, data, tsn <= self.cumulative)

    def on_forward(self, forward: ForwardTsn) -> None:
        """RFC 3758 §3.6. The work is in proportion to what was held, not to the jump."""
        self.due = True
        point = unwrap(forward.cumulative, self.cumulative)
        if point <= self.cumulative:
            return
        self.reassembly.drop(self.cumulative)
        self.cumulative = point
        edges = self.edges
        passed = (bisect_right(edges, point + 1) + 1) & ~1
        for first, after in zip(edges[:passed:2], edges[1:passed:2], strict=True):
            for tsn in range(first, after):
                self.reassembly.drop(tsn, spare_growing=tsn >= point)
            self.cumulative = max(point, after - 1)
        del edges[:passed]
        for stream, sequence in forward.skipped:
            self.reassembly.skip(stream, sequence)

    def note_reading(self) -> None:
        """Announce a window that has grown by a quarter of its full size (§6.2)."""
        free = self._capacity - self.reassembly.held - self.backlog
        if free - self._advertised >= self._capacity // 4:
            self.due = True

    def handle_timeout(self, now: float) -> None:
        if now >= self.deadline:
            self.due, self.deadline = True, math.inf

    def take_sack(self) -> bytes:
        return self._queued.pop(0) if self._queued else self._sack()

    def _admit(self, tsn: int) -> bool:
        """Record a TSN that is out of order or meets a full window. Returns whether to keep it."""
        edges = self.edges
        index = bisect_right(edges, tsn)
        if tsn <= self.cumulative or index & 1:
            if len(self._duplicates) < MAX_DUPLICATES:
                self._duplicates.append(tsn & TSN_MASK)
            return False
        # What fills a gap may overdraw the window, so that nothing acknowledged is taken back.
        limit = self._capacity
        if index < len(edges):
            limit += self._capacity + OVERHEAD * MAX_AHEAD
        if tsn - self.cumulative > MAX_AHEAD or self.reassembly.held + self.backlog >= limit:
            return False
        joins_left = index > 0 and edges[index - 1] == tsn
        joins_right = index < len(edges) and edges[index] == tsn + 1
        edges[index - joins_left : index + joins_right] = (tsn, tsn + 1)[
            joins_left : 2 - joins_right
        ]
        if edges[0] == self.cumulative + 1:
            self.cumulative = edges[1] - 1
            del edges[:2]
        return True

    def _sack(self) -> bytes:
        base, edges, window = self.cumulative, self.edges, self.window()
        self._advertised, self._packets, self.deadline = window, 0, math.inf
        self.due = self._irregular = False
        if not (edges or self._duplicates):
            return encode_plain_sack(base & TSN_MASK, window)
        blocks = tuple(
            (edges[index] - base, edges[index + 1] - 1 - base)
            for index in range(0, min(len(edges), 2 * self._blocks), 2)
        )
        duplicates, self._duplicates = tuple(self._duplicates), []
        return Sack(base & TSN_MASK, window, blocks, duplicates).chunk().encode()
