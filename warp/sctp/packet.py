"""SCTP's framing: the common header, its checksum, and type-length-value lists (RFC 9260 §3)."""

import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple, Self

from google_crc32c import extend, value

from warp.wire import DecodeError

HEADER_SIZE = 12
TSN_MASK = 0xFFFFFFFF
PADDING = (b"", b"\0\0\0", b"\0\0", b"\0")
"""What follows a value, by its length modulo four."""

_HEADER = struct.Struct("!HHI")
_TLV = struct.Struct("!HH")
_NO_CHECKSUM = bytes(4)

Parameter = tuple[int, bytes]
"""The type and value of a parameter or an error cause."""


class ChunkType(IntEnum):
    DATA = 0
    INIT = 1
    INIT_ACK = 2
    SACK = 3
    HEARTBEAT = 4
    HEARTBEAT_ACK = 5
    ABORT = 6
    SHUTDOWN = 7
    SHUTDOWN_ACK = 8
    ERROR = 9
    COOKIE_ECHO = 10
    COOKIE_ACK = 11
    SHUTDOWN_COMPLETE = 14
    RE_CONFIG = 130
    FORWARD_TSN = 192


class Chunk(NamedTuple):
    """Any chunk, with its value undecoded."""

    type: int
    flags: int = 0
    value: bytes = b""

    @property
    def name(self) -> str:
        try:
            return ChunkType(self.type).name.replace("_", "-")
        except ValueError:
            return f"chunk {self.type}"

    def encode(self) -> bytes:
        """With its padding."""
        kind, flags, item = self
        return _TLV.pack(kind << 8 | flags, _TLV.size + len(item)) + item + PADDING[len(item) & 3]


class Packet(NamedTuple):
    source_port: int
    destination_port: int
    tag: int
    chunks: tuple[Chunk, ...]

    @classmethod
    def decode(cls, data: bytes, *, verify: bool = True) -> Self:
        """`verify=False` also reads packets with the zero checksum of RFC 9653."""
        if len(data) < HEADER_SIZE + _TLV.size:
            raise DecodeError(f"an SCTP packet of {len(data)} bytes holds no chunk")
        source, destination, tag = _HEADER.unpack_from(data)
        body = data[HEADER_SIZE:]
        if verify and Envelope(source, destination, tag).open(data) is None:
            raise DecodeError("wrong SCTP checksum")
        chunks = (Chunk(kind >> 8, kind & 0xFF, item) for kind, item in decode_parameters(body))
        return cls(source, destination, tag, tuple(chunks))

    def encode(self) -> bytes:
        envelope = Envelope(self.source_port, self.destination_port, self.tag)
        return envelope.seal(b"".join(chunk.encode() for chunk in self.chunks))


class Envelope:
    """The common header of one direction, with its share of the checksum worked out once."""

    __slots__ = ("_crc", "_header")

    def __init__(self, source_port: int, destination_port: int, tag: int) -> None:
        self._header = _HEADER.pack(source_port, destination_port, tag)
        self._crc: int = value(self._header + _NO_CHECKSUM)

    def seal(self, chunks: bytes) -> bytes:
        checksum: int = extend(self._crc, chunks)
        return self._header + checksum.to_bytes(4, "little") + chunks

    def open(self, packet: bytes) -> bytes | None:
        """The chunks, if the ports, the tag and the checksum are right."""
        chunks = packet[HEADER_SIZE:]
        header = self._header + extend(self._crc, chunks).to_bytes(4, "little")
        return chunks if packet.startswith(header) else None


def encode_parameters(parameters: Iterable[Parameter]) -> bytes:
    """Without the last one's padding, which a chunk's length leaves out (§3.2)."""
    data = b""
    for kind, item in parameters:
        data += PADDING[len(data) & 3] + _TLV.pack(kind, _TLV.size + len(item)) + item
    return data


def decode_parameters(data: bytes) -> list[Parameter]:
    parameters, offset, size = [], 0, len(data)
    while offset < size:
        if size - offset < _TLV.size:
            raise DecodeError(f"an SCTP header is cut short at offset {offset}")
        kind, length = _TLV.unpack_from(data, offset)
        if not _TLV.size <= length <= size - offset:
            raise DecodeError(f"impossible SCTP length {length} at offset {offset}")
        parameters.append((kind, data[offset + _TLV.size : offset + length]))
        offset += (length + 3) & ~3
    return parameters


def unwrap(tsn: int, near: int) -> int:
    """The number closest to `near` with these low 32 bits. Inside, TSNs never wrap (§1.6)."""
    return near + ((tsn - near + 0x80000000) & TSN_MASK) - 0x80000000
