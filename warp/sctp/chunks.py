"""The values of SCTP's chunks (RFC 9260 §3.3, RFC 3758 §3.2, RFC 6525 §4).

Each `decode` takes a `Chunk`, and each `chunk` gives one back.
"""

import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

from warp.sctp.packet import (
    Chunk,
    ChunkType,
    Parameter,
    decode_parameters,
    encode_parameters,
)
from warp.wire import DecodeError, Reader

END, BEGINNING, UNORDERED, IMMEDIATE = 1, 2, 4, 8
"""The flags of DATA."""
REFLECTED = 1
"""The T bit of ABORT and SHUTDOWN-COMPLETE: the packet bears its sender's own tag."""

DATA_HEADER = struct.Struct("!BBHIHHI")
"""Type, flags, length, TSN, stream, stream sequence number and payload protocol."""
MAX_STREAMS = 65535
MIN_WINDOW = 1500

_DATA = struct.Struct("!IHHI")
_INIT = struct.Struct("!IIHHI")
_SACK = struct.Struct("!IIHH")
_PLAIN_SACK = struct.Struct("!BxHII4x")
_PAIR = struct.Struct("!HH")

_COOKIE, _UNRECOGNISED, _EXTENSIONS, _FORWARD_TSN = 7, 8, 0x8008, 0xC000
_IGNORED = frozenset({5, 6, _UNRECOGNISED, 9, 12})
"""Addresses, their types and the cookie's lifetime, which mean nothing over DTLS (RFC 8261)."""


class Cause(IntEnum):
    """Why an ABORT or ERROR was sent (§3.3.10)."""

    INVALID_STREAM = 1
    MISSING_PARAMETER = 2
    STALE_COOKIE = 3
    OUT_OF_RESOURCE = 4
    UNRESOLVABLE_ADDRESS = 5
    UNRECOGNISED_CHUNK = 6
    INVALID_PARAMETER = 7
    UNRECOGNISED_PARAMETERS = 8
    NO_USER_DATA = 9
    COOKIE_WHILE_SHUTTING_DOWN = 10
    RESTART_WITH_NEW_ADDRESSES = 11
    USER_INITIATED = 12
    PROTOCOL_VIOLATION = 13


def with_cause(kind: ChunkType, cause: Cause, detail: bytes = b"") -> Chunk:
    """An ABORT or an ERROR."""
    return Chunk(kind, 0, encode_parameters([(cause, detail)]))


class Data(NamedTuple):
    flags: int
    tsn: int
    stream: int
    sequence: int
    protocol: int
    payload: bytes

    @classmethod
    def decode(cls, chunk: Chunk) -> Self:
        reader = Reader(chunk.value)
        tsn, stream, sequence, protocol = _DATA.unpack(reader.take(_DATA.size))
        return cls(chunk.flags, tsn, stream, sequence, protocol, reader.rest())

    def chunk(self) -> Chunk:
        return Chunk(ChunkType.DATA, self.flags, _DATA.pack(*self[1:5]) + self.payload)


@dataclass(frozen=True, slots=True)
class Init:
    """INIT, or INIT-ACK if it has a cookie."""

    tag: int
    tsn: int
    window: int
    streams: tuple[int, int] = (MAX_STREAMS, MAX_STREAMS)
    """How many its sender may send on, and receive on."""
    extensions: tuple[int, ...] = (ChunkType.RE_CONFIG, ChunkType.FORWARD_TSN)
    """The types of the optional chunks that its sender understands."""
    cookie: bytes | None = None
    unknown: tuple[Parameter, ...] = ()
    """Parameters that we do not know and that ask to be reported (§3.2.1). Never encoded."""

    @classmethod
    def decode(cls, chunk: Chunk) -> Self:
        if len(chunk.value) < _INIT.size:
            raise DecodeError("an INIT is cut short")
        tag, window, outbound, inbound, tsn = _INIT.unpack_from(chunk.value)
        if not (tag and outbound and inbound):
            raise DecodeError("an INIT's tag and numbers of streams may not be zero")
        if window < MIN_WINDOW:
            raise DecodeError(f"an INIT's window must be at least {MIN_WINDOW} bytes")
        known, unknown = _sort_parameters(chunk.value[_INIT.size :])
        extensions = known.get(_EXTENSIONS, b"")
        if _FORWARD_TSN in known:
            extensions += bytes([ChunkType.FORWARD_TSN])
        cookie = known.get(_COOKIE) if chunk.type == ChunkType.INIT_ACK else None
        if chunk.type == ChunkType.INIT_ACK and cookie is None:
            raise DecodeError("an INIT-ACK has no cookie")
        streams = (outbound, inbound)
        return cls(tag, tsn, window, streams, tuple(dict.fromkeys(extensions)), cookie, unknown)

    def chunk(self, report: tuple[Parameter, ...] = ()) -> Chunk:
        """An INIT-ACK may `report` the unknown parameters of the INIT."""
        parameters = [] if self.cookie is None else [(_COOKIE, self.cookie)]
        parameters += [(_UNRECOGNISED, encode_parameters([each])) for each in report]
        if ChunkType.FORWARD_TSN in self.extensions:
            parameters.append((_FORWARD_TSN, b""))
        if self.extensions:
            parameters.append((_EXTENSIONS, bytes(self.extensions)))
        fixed = _INIT.pack(self.tag, self.window, *self.streams, self.tsn)
        kind = ChunkType.INIT if self.cookie is None else ChunkType.INIT_ACK
        return Chunk(kind, 0, fixed + encode_parameters(parameters))

    def encode(self) -> bytes:
        """As in `a=sctp-init`: with no common header and no final padding (SNAP §4.1)."""
        chunk = self.chunk()
        return encode_parameters([(chunk.type << 8, chunk.value)])


def _sort_parameters(data: bytes) -> tuple[dict[int, bytes], tuple[Parameter, ...]]:
    """The top bits of an unknown type say whether to read on and to report it (§3.2.1)."""
    known, unknown = {}, []
    for kind, value in decode_parameters(data):
        if kind in (_COOKIE, _EXTENSIONS, _FORWARD_TSN):
            known[kind] = value
        elif kind not in _IGNORED:
            if kind & 0x4000:
                unknown.append((kind, value))
            if not kind & 0x8000:
                break
    return known, tuple(unknown)


def parse_init(chunk: bytes) -> Init:
    """Read the decoded value of `a=sctp-init`, with or without its padding."""
    items = decode_parameters(chunk)
    if len(items) != 1 or items[0][0] >> 8 != ChunkType.INIT:
        raise DecodeError("not exactly one SCTP INIT chunk")
    return Init.decode(Chunk(ChunkType.INIT, 0, items[0][1]))


_SACK_TYPE = ChunkType.SACK.value  # Looking up a member of an enum costs as much as a call.
_SACK_SIZE, _PLAIN_SACK_SIZE = _SACK.size, _PLAIN_SACK.size

SackFields = tuple[int, int, tuple[tuple[int, int], ...], tuple[int, ...]]
"""The fields of a `Sack`, in the plain tuple that is quicker to make for every packet."""


def read_sack(value: bytes) -> SackFields:
    if len(value) < _SACK_SIZE:
        raise DecodeError("a SACK is cut short")
    cumulative, window, blocks, duplicates = _SACK.unpack_from(value)
    middle = _SACK_SIZE + 4 * blocks
    if len(value) != middle + 4 * duplicates:
        raise DecodeError("a SACK's length does not match its counts")
    runs = tuple(_PAIR.iter_unpack(value[_SACK_SIZE:middle])) if blocks else ()
    repeated = struct.unpack_from(f"!{duplicates}I", value, middle) if duplicates else ()
    return cumulative, window, runs, repeated


def encode_plain_sack(cumulative: int, window: int) -> bytes:
    """The encoded chunk of the usual SACK, which has no gaps and no duplicates."""
    return _PLAIN_SACK.pack(_SACK_TYPE, _PLAIN_SACK_SIZE, cumulative, window)


class Sack(NamedTuple):
    cumulative: int
    window: int
    blocks: tuple[tuple[int, int], ...] = ()
    """The first and last TSN of each run received, as offsets from `cumulative`."""
    duplicates: tuple[int, ...] = ()

    @classmethod
    def decode(cls, chunk: Chunk) -> Self:
        return cls(*read_sack(chunk.value))

    def chunk(self) -> Chunk:
        value = _SACK.pack(self.cumulative, self.window, len(self.blocks), len(self.duplicates))
        value += b"".join([_PAIR.pack(*block) for block in self.blocks])
        value += b"".join([tsn.to_bytes(4) for tsn in self.duplicates])
        return Chunk(_SACK_TYPE, 0, value)


class ForwardTsn(NamedTuple):
    cumulative: int
    skipped: tuple[tuple[int, int], ...] = ()
    """Streams, each with the last sequence number that was given up on it."""

    @classmethod
    def decode(cls, chunk: Chunk) -> Self:
        reader = Reader(chunk.value)
        cumulative = reader.uint(4)
        if len(reader) % _PAIR.size:
            raise DecodeError("a FORWARD-TSN ends inside an entry")
        return cls(cumulative, tuple(_PAIR.iter_unpack(reader.rest())))

    def chunk(self) -> Chunk:
        entries = b"".join([_PAIR.pack(*entry) for entry in self.skipped])
        return Chunk(ChunkType.FORWARD_TSN, 0, self.cumulative.to_bytes(4) + entries)


class ResetResult(IntEnum):
    NOTHING_TO_DO = 0
    PERFORMED = 1
    DENIED = 2
    WRONG_SSN = 3
    ALREADY_IN_PROGRESS = 4
    BAD_SEQUENCE_NUMBER = 5
    IN_PROGRESS = 6


_RESET_REQUEST, _RESET_RESPONSE = 13, 16
_OTHER_REQUESTS = (14, 15, 17, 18)


class ResetRequest(NamedTuple):
    """The Outgoing SSN Reset Request. No `streams` means all of them."""

    sequence: int
    response_sequence: int
    last_tsn: int
    streams: tuple[int, ...]

    def chunk(self) -> Chunk:
        value = struct.pack(f"!III{len(self.streams)}H", *self[:3], *self.streams)
        return Chunk(ChunkType.RE_CONFIG, 0, encode_parameters([(_RESET_REQUEST, value)]))


class ResetResponse(NamedTuple):
    sequence: int
    result: int

    def chunk(self) -> Chunk:
        value = struct.pack("!II", *self)
        return Chunk(ChunkType.RE_CONFIG, 0, encode_parameters([(_RESET_RESPONSE, value)]))


class OtherRequest(NamedTuple):
    """A reconfiguration that data channels do not use."""

    sequence: int


def decode_reconfig(chunk: Chunk) -> list[ResetRequest | ResetResponse | OtherRequest]:
    items: list[ResetRequest | ResetResponse | OtherRequest] = []
    for kind, value in decode_parameters(chunk.value):
        reader = Reader(value)
        if kind == _RESET_REQUEST:
            sequence, response, last_tsn = reader.uint(4), reader.uint(4), reader.uint(4)
            streams = struct.unpack_from(f"!{len(reader) // 2}H", reader.rest())
            items.append(ResetRequest(sequence, response, last_tsn, streams))
        elif kind == _RESET_RESPONSE:
            items.append(ResetResponse(reader.uint(4), reader.uint(4)))
        elif kind in _OTHER_REQUESTS:
            items.append(OtherRequest(reader.uint(4)))
    if len(items) > 2:
        raise DecodeError("a RE-CONFIG holds more than two parameters")
    return items
