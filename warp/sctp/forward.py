"""FORWARD-TSN: telling the peer to stop waiting for abandoned messages (RFC 3758 §3.5)."""

from collections.abc import Mapping
from typing import Protocol

from warp.sctp.chunks import ForwardTsn
from warp.sctp.outbox import Outgoing
from warp.sctp.packet import TSN_MASK
from warp.sctp.pmtu import PathMtu


class _Outstanding(Protocol):
    message: Outgoing
    abandoned: bool


class ForwardPoint:
    """The RFC's Advanced.Peer.Ack.Point: the last of the abandoned TSNs that directly follow the
    peer's cumulative one.

    A FORWARD-TSN is due when the point moves. It has no timer of its own: while the peer lags
    behind, the sender asks for it again at a timeout, or at a SACK from `repeat_time` on.
    """

    __slots__ = ("_chunks", "_path", "_point", "due", "repeat_time")

    def __init__(self, chunks: Mapping[int, _Outstanding], cumulative: int, path: PathMtu) -> None:
        """`chunks` is the sender's own map of every TSN beyond the cumulative one."""
        self._chunks = chunks
        self._path = path
        self._point = cumulative
        self.due = False
        self.repeat_time = 0.0

    def advance(self, cumulative: int, *, repeat: bool) -> None:
        point = start = max(self._point, cumulative)
        while (chunk := self._chunks.get(point + 1)) and chunk.abandoned:
            point += 1
        self._point = point
        self.due |= point > (cumulative if repeat else start)

    def take(self, cumulative: int, room: int, repeat_time: float) -> bytes:
        """The chunk, if there is anything to skip. It stays due if it needs more than `room`."""
        skipped: dict[int, int] = {}
        point, wire = cumulative, b""
        while point < self._point:
            message = self._chunks[point + 1].message
            if message.ordered:
                if message.stream.id not in skipped and 12 + 4 * len(skipped) > self._path.base:
                    break
                skipped[message.stream.id] = message.sequence
            point = message.last_tsn
        if point > cumulative:
            wire = ForwardTsn(point & TSN_MASK, tuple(skipped.items())).chunk().encode()
            if len(wire) > room:
                return b""
            self.repeat_time = repeat_time
        self.due = False
        return wire
