"""The record codec: splits a datagram into records of either header form (RFC 9147 §4)."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from warp.wire import DecodeError, Reader, vector

# Plain ints, because the record path compares them for every packet.
CHANGE_CIPHER_SPEC = 20
ALERT = 21
HANDSHAKE = 22
APPLICATION_DATA = 23
ACK = 26

MAX_PLAINTEXT = 2**14

HEADER = struct.Struct("!BHQH")
"""DTLSPlaintext's and DTLS 1.2's: type, version, epoch and sequence number as one, length."""
SEQUENCE_BITS = 48

# The first byte of DTLS 1.3's unified header is 001CSLEE.
UNIFIED = 0x20
UNIFIED_MASK = 0xE0
CONNECTION_ID = 0x10
LONG_SEQUENCE = 0x08
HAS_LENGTH = 0x04
EPOCH_BITS = 0x03
_UNIFIED_WITHOUT_ID = UNIFIED_MASK | CONNECTION_ID

RecordNumber = tuple[int, int]
"""An epoch and a sequence number, both in full."""


class Record(NamedTuple):
    """A record as it is on the wire."""

    content_type: int | None
    """None under a unified header, which hides it."""
    epoch: int
    """Under a unified header, only the low two bits."""
    sequence: int | None
    """None under a unified header, which encrypts it."""
    header: bytes
    body: bytes


def split_records(datagram: bytes) -> Iterator[Record]:
    """Yield each record. Raises `DecodeError` on reaching one that is malformed."""
    start, size = 0, len(datagram)
    while start < size:
        first = datagram[start]
        if first & _UNIFIED_WITHOUT_ID == UNIFIED:
            content_type, epoch, sequence = None, first & EPOCH_BITS, None
            body = start + (3 if first & LONG_SEQUENCE else 2)
            end = size
            if first & HAS_LENGTH:
                body += 2
                end = body + (datagram[body - 2] << 8 | datagram[body - 1] if body <= size else 0)
        elif CHANGE_CIPHER_SPEC <= first <= ACK and size - start >= HEADER.size:
            content_type, version, number, length = HEADER.unpack_from(datagram, start)
            if version >> 8 != 0xFE:
                raise DecodeError(f"record version {version:#06x} is not DTLS")
            epoch, sequence = divmod(number, 1 << SEQUENCE_BITS)
            body = start + HEADER.size
            end = body + length
        else:
            raise DecodeError(f"no record header at offset {start}")
        if not body <= end <= size:
            raise DecodeError(f"the record at offset {start} is cut short")
        fields = content_type, epoch, sequence, datagram[start:body], datagram[body:end]
        yield tuple.__new__(Record, fields)  # Half the cost of `Record(...)`, for every packet.
        start = end


def encode_ack(numbers: Iterable[RecordNumber]) -> bytes:
    """The body of an ACK record (RFC 9147 §7)."""
    return vector(2, b"".join(struct.pack("!QQ", *number) for number in numbers))


def decode_ack(body: bytes) -> list[RecordNumber]:
    reader = Reader(body)
    numbers = reader.vector(2)
    reader.finish()
    if len(numbers) % 16:
        raise DecodeError("an ACK holds part of a record number")
    return list(struct.iter_unpack("!QQ", numbers))
