"""Handshake fragments (RFC 9147 §5.2, §5.5): their codec, and putting messages together again."""

from collections.abc import Iterator
from typing import NamedTuple

from warp.wire import DecodeError, Reader

HEADER_SIZE = 12
"""Type (1 byte), length (3), sequence (2), the fragment's offset (3) and its length (3)."""
_UINT24 = 0xFFFFFF

MAX_MESSAGE_SIZE = 32768
"""The largest handshake message, and so the largest certificate chain."""
MAX_MESSAGES_AHEAD = 8
MAX_BUFFERED_MESSAGES = 16
MAX_BUFFERED_BYTES = 2 * MAX_MESSAGE_SIZE


class Fragment(NamedTuple):
    type: int
    length: int
    """Of the whole message."""
    sequence: int
    offset: int
    data: bytes

    def encode(self) -> bytes:
        header = self.type << 88 | self.length << 64 | self.sequence << 48 | self.offset << 24
        return (header | len(self.data)).to_bytes(HEADER_SIZE) + self.data


def split_fragments(content: bytes) -> Iterator[Fragment]:
    """Yield each fragment in a handshake record. Raises `DecodeError` at a malformed one."""
    reader = Reader(content)
    while reader:
        header = reader.uint(HEADER_SIZE)
        length, offset, size = header >> 64 & _UINT24, header >> 24 & _UINT24, header & _UINT24
        if offset + size > length:
            raise DecodeError("a fragment reaches past the end of its message")
        yield Fragment(header >> 88, length, header >> 48 & 0xFFFF, offset, reader.take(size))


class RawMessage(NamedTuple):
    """A whole handshake message, with its body not decoded."""

    type: int
    sequence: int
    body: bytes

    def fragment(self, offset: int = 0, size: int | None = None) -> Fragment:
        data = self.body[offset : None if size is None else offset + size]
        return Fragment(self.type, len(self.body), self.sequence, offset, data)


class Partial:
    """One message being reassembled, from fragments in any order that may overlap."""

    __slots__ = ("body", "missing")

    def __init__(self, length: int) -> None:
        self.body = bytearray(length)
        self.missing = (1 << length) - 1
        """One bit for each byte still to come."""

    def add(self, offset: int, data: bytes) -> bool:
        """Returns whether any of it was new."""
        new = self.missing & ((1 << len(data)) - 1) << offset
        if new:
            self.body[offset : offset + len(data)] = data
            self.missing ^= new
        return bool(new)


class Reassembler:
    """Gives a peer's messages whole and in order.

    Fragments that disagree on epoch, type or length are kept apart, so that a stray plaintext
    fragment cannot take the place of the real message. When room runs out, the oldest goes.
    """

    __slots__ = ("_partials", "next_sequence")

    def __init__(self) -> None:
        self.next_sequence = 0
        self._partials: dict[tuple[int, int, int, int], Partial] = {}

    def wants(self, fragment: Fragment) -> bool:
        ahead = fragment.sequence - self.next_sequence
        return 0 <= ahead < MAX_MESSAGES_AHEAD and fragment.length <= MAX_MESSAGE_SIZE

    def add(self, fragment: Fragment, epoch: int) -> bool:
        """Returns whether the fragment was wanted, and brought anything new."""
        if not self.wants(fragment):
            return False
        key = fragment.sequence, epoch, fragment.type, fragment.length
        if partial := self._partials.get(key):
            return partial.add(fragment.offset, fragment.data)
        self._make_room(fragment.length)
        self._partials[key] = partial = Partial(fragment.length)
        partial.add(fragment.offset, fragment.data)
        return True

    def take(self, epoch: int) -> RawMessage | None:
        """Remove the next message, if it came whole in `epoch`. Call `advance` to accept it."""
        for key, partial in self._partials.items():
            if key[0] == self.next_sequence and key[1] == epoch and not partial.missing:
                del self._partials[key]
                return RawMessage(key[2], key[0], bytes(partial.body))
        return None

    def advance(self) -> None:
        self.next_sequence += 1
        self._partials = {k: v for k, v in self._partials.items() if k[0] >= self.next_sequence}

    def forget(self) -> None:
        self._partials = {}

    def _make_room(self, length: int) -> None:
        partials = self._partials
        while partials and (
            len(partials) >= MAX_BUFFERED_MESSAGES
            or length + sum(key[3] for key in partials) > MAX_BUFFERED_BYTES
        ):
            del partials[next(iter(partials))]
