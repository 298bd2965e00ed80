"""DTLS records with either header (RFC 9147 §4), and what is in them."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from scapy.fields import (
    BitField,
    ByteEnumField,
    ByteField,
    ConditionalField,
    FieldLenField,
    LongField,
    MultipleTypeField,
    ShortField,
    XShortEnumField,
    XStrField,
)
from scapy.packet import Packet, Raw

from warp.dtls import records
from warp.dtls.alerts import Alert
from warp.dtls.messages import MessageType
from warp.dtls.protection import Protection13
from warp.dtls.suites import SUITES
from warp.integrations.scapy.fields import Items, fill
from warp.wire import DecodeError

_CONTENT_TYPES = {
    records.CHANGE_CIPHER_SPEC: "change_cipher_spec",
    records.ALERT: "alert",
    records.HANDSHAKE: "handshake",
    records.APPLICATION_DATA: "application_data",
    records.ACK: "ack",
}
_HANDSHAKE_HEADER_SIZE = 12
_AES_128_GCM_SHA256 = 0x1301


class DTLSHandshake(Packet):
    """One fragment of a handshake message (RFC 9147 §5.2)."""

    name = "DTLS handshake"
    fields_desc: ClassVar[list[Any]] = [
        ByteEnumField("type", 1, {kind.value: kind.name.lower() for kind in MessageType}),
        BitField("length", None, 24),
        ShortField("message_seq", 0),
        BitField("fragment_offset", 0, 24),
        BitField("fragment_length", None, 24),
        XStrField("body", b""),
    ]

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        size = len(pkt + pay) - _HANDSHAKE_HEADER_SIZE
        return fill(fill(pkt, 1, 3, self.length, size), 9, 3, self.fragment_length, size) + pay


class DTLSAlert(Packet):
    name = "DTLS alert"
    fields_desc: ClassVar[list[Any]] = [
        ByteEnumField("level", 2, {1: "warning", 2: "fatal"}),
        ByteEnumField("description", 0, {alert.value: alert.name.lower() for alert in Alert}),
    ]


class DTLSRecordNumber(Packet):
    name = "DTLS record number"
    fields_desc: ClassVar[list[Any]] = [LongField("epoch", 0), LongField("sequence", 0)]


class DTLSAck(Packet):
    name = "DTLS ACK"
    fields_desc: ClassVar[list[Any]] = [
        FieldLenField("length", None, length_of="numbers"),
        Items("numbers", lambda *_: (DTLSRecordNumber, 16), length_from=lambda ack: ack.length),
    ]


def _split_content(record: "DTLSPlaintext", data: bytes) -> tuple[type[Packet], int]:
    if record.epoch == 1:  # DTLS 1.2's encrypted epoch. WebRTC's DTLS 1.3 skips it.
        return Raw, len(data)
    if record.type == records.HANDSHAKE:
        return DTLSHandshake, _HANDSHAKE_HEADER_SIZE + int.from_bytes(data[9:12])
    return {records.ALERT: DTLSAlert, records.ACK: DTLSAck}.get(record.type, Raw), len(data)


class DTLSPlaintext(Packet):
    """A record with the long header: every one of DTLS 1.2, and the hellos of DTLS 1.3."""

    name = "DTLS record"
    fields_desc: ClassVar[list[Any]] = [
        ByteEnumField("type", records.HANDSHAKE, _CONTENT_TYPES),
        XShortEnumField("version", 0xFEFD, {0xFEFF: "DTLS 1.0", 0xFEFD: "DTLS 1.2"}),
        ShortField("epoch", 0),
        BitField("sequence", 0, 48),
        ShortField("length", None),
        Items("content", _split_content, length_from=lambda record: record.length),
    ]

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        return fill(pkt + pay, 11, 2, self.length, len(pkt + pay) - records.HEADER.size)


class DTLSCiphertext(Packet):
    """A DTLS 1.3 record with the unified header. On the wire `sequence` is encrypted too."""

    name = "DTLS 1.3 record"
    fields_desc: ClassVar[list[Any]] = [
        BitField("fixed", 1, 3),
        BitField("has_connection_id", 0, 1),
        BitField("long_sequence", 1, 1),
        BitField("has_length", 1, 1),
        BitField("epoch", 3, 2),
        MultipleTypeField(
            [(ShortField("sequence", 0), lambda record: record.long_sequence)],
            ByteField("sequence", 0),
        ),
        ConditionalField(ShortField("length", None), lambda record: record.has_length),
        XStrField("body", b""),
    ]

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        if not self.has_length:
            return pkt + pay
        offset = 2 + self.long_sequence
        return fill(pkt + pay, offset, 2, self.length, len(pkt + pay) - offset - 2)

    @classmethod
    def encrypt(
        cls, record: DTLSPlaintext, secret: bytes, suite: int = _AES_128_GCM_SHA256
    ) -> Self:
        """`record`, with its epoch and sequence number, under a key log's traffic secret."""
        protection = _protection(suite, secret, record.epoch, record.sequence)
        return cls(protection.seal(record.type, bytes(record)[records.HEADER.size :]))

    def decrypt(
        self, secret: bytes, suite: int = _AES_128_GCM_SHA256, near: int = 0
    ) -> DTLSPlaintext | None:
        """None if the secret does not fit. The sequence number is taken to be close to `near`."""
        try:
            record = next(records.split_records(bytes(self)))
        except DecodeError:
            return None
        opened = _protection(suite, secret, self.epoch, near).open(record)
        if opened is None:
            return None
        kind, content, sequence = opened
        header = DTLSPlaintext(type=kind, epoch=self.epoch, sequence=sequence)
        return DTLSPlaintext(bytes(header / content))


def _protection(suite: int, secret: bytes, epoch: int, sequence: int) -> Protection13:
    if suite >> 8 != 0x13 or suite not in SUITES:
        raise ValueError(f"{suite:#06x} is not a supported DTLS 1.3 cipher suite")
    protection = Protection13(SUITES[suite], secret, epoch)
    protection.sequence = sequence
    return protection


def split_record(_: Packet, data: bytes) -> tuple[type[Packet], int]:
    try:
        record = next(records.split_records(data))
    except DecodeError:
        return Raw, len(data)
    layer = DTLSCiphertext if record.content_type is None else DTLSPlaintext
    return layer, len(record.header) + len(record.body)


class DTLS(Packet):
    """A datagram of records."""

    name = "DTLS"
    fields_desc: ClassVar[list[Any]] = [Items("records", split_record)]

    def mysummary(self) -> str:
        return f"DTLS {describe(self.records)}"


def describe(items: Sequence[Packet]) -> str:
    """Records in a few words."""
    names = []
    for record in items:
        if isinstance(record, DTLSCiphertext):
            names.append(f"epoch {record.epoch}")
        elif isinstance(record, DTLSPlaintext):
            messages: list[Packet] = [
                item for item in record.content if isinstance(item, DTLSHandshake)
            ]
            names += [item.sprintf("%type%") for item in messages or [record]]
        else:
            names.append("malformed")
    return ", ".join(names)
