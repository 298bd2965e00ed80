"""Which keys a connection writes and reads with now, and the records that await theirs."""

from warp.dtls.protection import Protection, Protection13
from warp.dtls.records import EPOCH_BITS, Record

HANDSHAKE_EPOCH = 2
APPLICATION_EPOCH = 3
"""DTLS 1.3's first two protected epochs (RFC 9147 §6.1). DTLS 1.2 has only epoch 1."""

MAX_HELD_RECORDS = 64
MAX_HELD_BYTES = 65536


class Epochs:
    __slots__ = ("_held", "_previous", "reader", "writer")

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Have no keys, as at the start."""
        self.writer = Protection()
        self.reader = Protection()
        """The newest. The one before it stays, for records that were overtaken or repeated."""
        self._previous: Protection | None = None
        self._held: tuple[Record, ...] = ()

    def read_with(self, reader: Protection) -> None:
        self._previous, self.reader = self.reader, reader

    def drop_handshake_reader(self) -> None:
        if self._previous and self._previous.epoch == HANDSHAKE_EPOCH:
            self._previous = None

    def reader_of(self, record: Record) -> Protection | None:
        """For a protected record: the keys of the epoch that its header names."""
        if record.content_type is not None:
            return self.reader if record.epoch == self.reader.epoch == 1 else None
        for reader in self.reader, self._previous:
            if isinstance(reader, Protection13) and reader.epoch & EPOCH_BITS == record.epoch:
                return reader
        return None

    def hold(self, record: Record) -> None:
        """Keep a record that cannot be read yet. When room runs out, the oldest goes."""
        if record not in self._held:
            held = (*self._held, record)[-MAX_HELD_RECORDS:]
            while sum(len(each.body) for each in held) > MAX_HELD_BYTES:
                held = held[1:]
            self._held = held

    def release(self) -> tuple[Record, ...]:
        held, self._held = self._held, ()
        return held
