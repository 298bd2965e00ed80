"""STUN (RFC 8489) with the attributes of ICE and of SPED (draft-hancke-webrtc-sped)."""

import hmac
import zlib
from typing import Any, ClassVar, Self

from scapy.fields import (
    BitField,
    ByteEnumField,
    ByteField,
    FieldListField,
    IntField,
    ShortField,
    StrField,
    XIntField,
    XLongField,
    XShortEnumField,
    XShortField,
    XStrField,
    XStrFixedLenField,
)
from scapy.packet import Packet

from warp import stun
from warp.integrations.scapy.dtls import describe, split_record
from warp.integrations.scapy.fields import Items, fill
from warp.stun import Attribute
from warp.wire import Address, DecodeError

_METHODS = {1: "Binding", 3: "Allocate", 4: "Refresh", 6: "Send", 7: "Data"}
_METHODS |= {8: "CreatePermission", 9: "ChannelBind"}
_TYPES = {
    kind | number: f"{method} {kind.name.lower()}"
    for number, method in _METHODS.items()
    for kind in stun.Class
}
_NAMES = {name.value: name.name.replace("_", "-") for name in Attribute}
_FINGERPRINT_XOR = 0x5354554E


def _header(name: int) -> list[Any]:
    return [XShortEnumField("type", int(name), _NAMES), ShortField("length", None)]


class STUNAttribute(Packet):
    """Any attribute, by its number. The message adds the padding."""

    name = "STUN attribute"
    fields_desc: ClassVar[list[Any]] = [*_header(0), StrField("value", b"")]

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        return fill(pkt + pay, 2, 2, self.length, len(pkt + pay) - 4)


class Username(STUNAttribute):
    name = "USERNAME"
    fields_desc: ClassVar[list[Any]] = [*_header(Attribute.USERNAME), StrField("value", b"")]


class Priority(STUNAttribute):
    name = "PRIORITY"
    fields_desc: ClassVar[list[Any]] = [*_header(Attribute.PRIORITY), IntField("priority", 1)]


class UseCandidate(STUNAttribute):
    name = "USE-CANDIDATE"
    fields_desc: ClassVar[list[Any]] = _header(Attribute.USE_CANDIDATE)


class IceControlling(STUNAttribute):
    name = "ICE-CONTROLLING"
    fields_desc: ClassVar[list[Any]] = [
        *_header(Attribute.ICE_CONTROLLING),
        XLongField("tiebreaker", 0),
    ]


class IceControlled(STUNAttribute):
    name = "ICE-CONTROLLED"
    fields_desc: ClassVar[list[Any]] = [
        *_header(Attribute.ICE_CONTROLLED),
        XLongField("tiebreaker", 0),
    ]


class ErrorCode(STUNAttribute):
    name = "ERROR-CODE"
    fields_desc: ClassVar[list[Any]] = [
        *_header(Attribute.ERROR_CODE),
        BitField("reserved", 0, 21),
        BitField("hundreds", 4, 3),
        ByteField("number", 0),
        StrField("reason", b""),
    ]


class XorMappedAddress(STUNAttribute):
    """The fields are as on the wire. `of` and `STUN.mapped_address` do the masking."""

    name = "XOR-MAPPED-ADDRESS"
    fields_desc: ClassVar[list[Any]] = [
        *_header(Attribute.XOR_MAPPED_ADDRESS),
        ByteField("reserved", 0),
        ByteEnumField("family", 1, {1: "IPv4", 2: "IPv6"}),
        XShortField("x_port", 0),
        XStrField("x_address", bytes(4)),
    ]

    @classmethod
    def of(cls, address: Address, transaction: bytes) -> Self:
        message = stun.Message(stun.Class.SUCCESS, transaction)
        message.set_address(address)
        ((name, value),) = message.attributes.items()
        return cls(bytes(STUNAttribute(type=name, value=value)))


class MessageIntegrity(STUNAttribute):
    name = "MESSAGE-INTEGRITY"
    fields_desc: ClassVar[list[Any]] = [
        *_header(Attribute.MESSAGE_INTEGRITY),
        XStrField("hmac", bytes(20)),
    ]


class Fingerprint(STUNAttribute):
    name = "FINGERPRINT"
    fields_desc: ClassVar[list[Any]] = [*_header(Attribute.FINGERPRINT), XIntField("crc", 0)]


class SpedData(STUNAttribute):
    """One DTLS datagram."""

    name = "DTLS-IN-STUN-DATA"
    fields_desc: ClassVar[list[Any]] = [
        *_header(Attribute.DTLS_IN_STUN_DATA),
        Items("records", split_record),
    ]

    @property
    def datagram(self) -> bytes:
        return bytes(self)[4:]


class SpedAck(STUNAttribute):
    """The CRC-32 of each DTLS datagram received. Even an empty one announces SPED."""

    name = "DTLS-IN-STUN-ACK"
    fields_desc: ClassVar[list[Any]] = [
        *_header(Attribute.DTLS_IN_STUN_ACK),
        FieldListField("crcs", [], XIntField("crc", 0), max_count=0xFFFF // 4),
    ]

    @classmethod
    def of(cls, *datagrams: bytes | SpedData) -> Self:
        payloads = (item.datagram if isinstance(item, SpedData) else item for item in datagrams)
        return cls(crcs=[zlib.crc32(bytes(payload)) for payload in payloads])


_LAYERS = {layer.fields_desc[0].default: layer for layer in STUNAttribute.__subclasses__()}


def _split_attribute(_: Packet, data: bytes) -> tuple[type[Packet], int]:
    return _LAYERS.get(int.from_bytes(data[:2]), STUNAttribute), 4 + int.from_bytes(data[2:4])


class STUN(Packet):
    name = "STUN"
    fields_desc: ClassVar[list[Any]] = [
        XShortEnumField("type", stun.BINDING, _TYPES),
        ShortField("length", None),
        XStrFixedLenField("cookie", stun.COOKIE, 4),
        XStrFixedLenField("transaction", bytes(12), 12),
        Items("attributes", _split_attribute, align=4, length_from=lambda stun: stun.length),
    ]

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        return fill(pkt, 2, 2, self.length, len(pkt) - stun.HEADER_SIZE) + pay

    def signed(self, password: str | bytes) -> Self:
        """A copy that ends in a new MESSAGE-INTEGRITY and FINGERPRINT (RFC 8489 §14.5, §14.7)."""
        kept = [a for a in self.attributes if not isinstance(a, MessageIntegrity | Fingerprint)]
        digest = hmac.digest(_key(password), self._with(*kept, MessageIntegrity())[:-24], "sha1")
        kept.append(MessageIntegrity(hmac=digest))
        crc = zlib.crc32(self._with(*kept, Fingerprint())[:-8]) ^ _FINGERPRINT_XOR
        return type(self)(self._with(*kept, Fingerprint(crc=crc)))

    def verify(self, password: str | bytes) -> bool:
        """Whether MESSAGE-INTEGRITY was made with `password`, and any FINGERPRINT is right."""
        try:
            return stun.Message.decode(bytes(self)).verify(_key(password))
        except DecodeError:
            return False

    @property
    def mapped_address(self) -> Address | None:
        values = {a.type: bytes(a)[4:] for a in self.attributes if isinstance(a, XorMappedAddress)}
        return stun.Message(stun.Class.SUCCESS, self.transaction, values).address()

    def mysummary(self) -> str:
        carried = [describe(a.records) for a in self.attributes if isinstance(a, SpedData)]
        return " + ".join([self.sprintf("STUN %type%"), *filter(None, carried)])

    def _with(self, *attributes: Packet) -> bytes:
        fields = {name: getattr(self, name) for name in ("type", "cookie", "transaction")}
        return bytes(STUN(attributes=list(attributes), **fields))


def _key(password: str | bytes) -> bytes:
    return password.encode() if isinstance(password, str) else password
