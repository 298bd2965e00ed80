"""The INIT chunk that SNAP carries in SDP as `a=sctp-init` (RFC 9260 §3.3.2)."""

import base64
import re
from typing import Any, ClassVar, Self

from scapy.fields import (
    ByteEnumField,
    ByteField,
    FieldListField,
    IntField,
    ShortField,
    XByteField,
    XIntField,
    XShortEnumField,
    XStrField,
)
from scapy.packet import Packet

from warp.integrations.scapy.fields import Items, fill

_FIXED_SIZE = 20
_FORWARD_TSN_SUPPORTED = 0xC000
_SUPPORTED_EXTENSIONS = 0x8008
_PARAMETERS = {
    0x8000: "ecn",
    0x8001: "zero-checksum",
    0x8002: "random",
    0x8003: "chunk-list",
    0x8004: "hmac-algorithms",
    _SUPPORTED_EXTENSIONS: "supported-extensions",
    _FORWARD_TSN_SUPPORTED: "forward-tsn-supported",
}
_CHUNKS = {15: "AUTH", 64: "I-DATA", 130: "RE-CONFIG", 192: "FORWARD-TSN", 194: "I-FORWARD-TSN"}
_ATTRIBUTE = re.compile(r"sctp-init:[ \t]*([A-Za-z0-9+/=]*)", re.IGNORECASE)


class SCTPParameter(Packet):
    name = "SCTP parameter"
    fields_desc: ClassVar[list[Any]] = [
        XShortEnumField("type", _FORWARD_TSN_SUPPORTED, _PARAMETERS),
        ShortField("length", None),
        XStrField("value", b""),
    ]

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        return fill(pkt + pay, 2, 2, self.length, len(pkt + pay))


class SupportedExtensions(SCTPParameter):
    name = "SCTP supported extensions"
    fields_desc: ClassVar[list[Any]] = [
        XShortEnumField("type", _SUPPORTED_EXTENSIONS, _PARAMETERS),
        ShortField("length", None),
        FieldListField("chunks", [], ByteEnumField("chunk", 0, _CHUNKS), max_count=256),
    ]


def _split_parameter(_: Packet, data: bytes) -> tuple[type[Packet], int]:
    extensions = int.from_bytes(data[:2]) == _SUPPORTED_EXTENSIONS
    return SupportedExtensions if extensions else SCTPParameter, int.from_bytes(data[2:4])


class SCTPInit(Packet):
    """Its length leaves out the last parameter's padding, and so do its bytes."""

    name = "sctp-init"
    fields_desc: ClassVar[list[Any]] = [
        ByteField("type", 1),
        XByteField("flags", 0),
        ShortField("length", None),
        XIntField("tag", 1),
        IntField("window", 1 << 20),
        ShortField("outbound_streams", 0xFFFF),
        ShortField("inbound_streams", 0xFFFF),
        XIntField("tsn", 0),
        Items(
            "parameters",
            _split_parameter,
            align=4,
            pad_last=False,
            length_from=lambda init: init.length - _FIXED_SIZE,
        ),
    ]

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        return fill(pkt, 2, 2, self.length, len(pkt)) + pay

    @classmethod
    def from_sdp(cls, text: str) -> Self:
        """From a whole description, its `a=sctp-init` line, or that line's value."""
        found = _ATTRIBUTE.search(text)
        try:
            chunk = base64.b64decode(found[1] if found else text.strip(), validate=True)
        except ValueError:
            raise ValueError("there is no a=sctp-init with a base64 value") from None
        if len(chunk) < _FIXED_SIZE:
            raise ValueError(f"an INIT chunk has {_FIXED_SIZE} bytes or more, not {len(chunk)}")
        return cls(chunk)

    def to_sdp(self) -> str:
        return f"a=sctp-init:{base64.b64encode(bytes(self)).decode()}"
