"""Puts IPv4 and IPv6 fragments back together (RFC 791 §3.2, RFC 8200 §4.5)."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_DATAGRAMS = 1024
MAX_PIECES = 128
MAX_SIZE = 0xFFFF
LIFETIME = 2.0
"""Seconds. The fragments of a datagram travel together, so one that is this late is lost."""


class IpPayload(NamedTuple):
    """The payload of an IP packet, or as much of its beginning as was captured."""

    number: int
    time: float
    addresses: bytes
    """Source, then destination."""
    protocol: int
    data: bytes
    length: int


@dataclass(slots=True)
class _Datagram:
    began: float
    pieces: dict[int, IpPayload] = field(default_factory=dict)
    held: int = 0
    length: int | None = None
    done: bool = False
    """A whole datagram is remembered, so that late copies of its fragments do not look lost."""

    def is_whole(self) -> bool:
        reached = 0
        for offset in sorted(self.pieces):
            if offset > reached:
                return False
            reached = max(reached, offset + self.pieces[offset].length)
        return self.length is not None and reached >= self.length

    def beginning(self) -> bytes:
        data = b""
        for offset in sorted(self.pieces):
            if offset > len(data):
                break
            data += self.pieces[offset].data[len(data) - offset :]
        return data


class Fragments:
    def __init__(self) -> None:
        self.pending: OrderedDict[tuple[bytes, int, int], _Datagram] = OrderedDict()

    def add(
        self, piece: IpPayload, identifier: int, offset: int, more: bool
    ) -> Iterator[IpPayload]:
        """Yields the datagram if `piece` completes it, and any that was given up to make room."""
        key = piece.addresses, piece.protocol, identifier
        datagram = self.pending.get(key)
        if datagram and offset in datagram.pieces:
            if datagram.pieces[offset].data == piece.data:
                return
            yield from _remains(self.pending.pop(key))  # The identifier is being used again.
            datagram = None
        if datagram is None:
            if len(self.pending) == MAX_DATAGRAMS:
                yield from _remains(self.pending.popitem(last=False)[1])
            datagram = self.pending[key] = _Datagram(piece.time)
        too_much = len(datagram.pieces) == MAX_PIECES or datagram.held + piece.length > MAX_SIZE
        if datagram.done or too_much:
            return
        datagram.pieces[offset] = piece
        datagram.held += piece.length
        if not more:
            datagram.length = offset + piece.length
        if datagram.length is not None and datagram.is_whole():
            datagram.done = True
            data = datagram.beginning()[: datagram.length]
            yield piece._replace(data=data, length=datagram.length)

    def expire(self, now: float) -> Iterator[IpPayload]:
        """Yields the beginnings of datagrams that will never be whole."""
        while self.pending and abs(now - next(iter(self.pending.values())).began) > LIFETIME:
            yield from _remains(self.pending.popitem(last=False)[1])


def _remains(datagram: _Datagram) -> Iterator[IpPayload]:
    if not datagram.done and 0 in datagram.pieces:
        yield datagram.pieces[0]._replace(
            data=datagram.beginning(), length=datagram.length or MAX_SIZE
        )
