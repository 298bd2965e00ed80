"""scapy layers that dissect and craft STUN with SPED, DTLS records and `sctp-init`.

A length that is left out is computed, and one that is given is sent as it is. This needs the
`scapy` extra; scapy is under the GPL, and nothing else here imports it.
"""

from typing import Any

try:
    from scapy.layers.inet import UDP
    from scapy.packet import Packet, Raw, bind_bottom_up, split_bottom_up
except ModuleNotFoundError as error:
    message = "this needs the scapy extra: pip install '.[scapy]' in the clone"
    raise ModuleNotFoundError(message, name=error.name) from error

from warp.integrations.scapy.dtls import (
    DTLS,
    DTLSAck,
    DTLSAlert,
    DTLSCiphertext,
    DTLSHandshake,
    DTLSPlaintext,
    DTLSRecordNumber,
    split_record,
)
from warp.integrations.scapy.sctp import SCTPInit, SCTPParameter, SupportedExtensions
from warp.integrations.scapy.stun import (
    STUN,
    ErrorCode,
    Fingerprint,
    IceControlled,
    IceControlling,
    MessageIntegrity,
    Priority,
    SpedAck,
    SpedData,
    STUNAttribute,
    UseCandidate,
    Username,
    XorMappedAddress,
)
from warp.stun import COOKIE, HEADER_SIZE
from warp.wire import Kind, classify

__all__ = [
    "DTLS",
    "STUN",
    "DTLSAck",
    "DTLSAlert",
    "DTLSCiphertext",
    "DTLSHandshake",
    "DTLSPlaintext",
    "DTLSRecordNumber",
    "ErrorCode",
    "Fingerprint",
    "IceControlled",
    "IceControlling",
    "MessageIntegrity",
    "Priority",
    "SCTPInit",
    "SCTPParameter",
    "STUNAttribute",
    "SpedAck",
    "SpedData",
    "SupportedExtensions",
    "UseCandidate",
    "Username",
    "WebRTC",
    "XorMappedAddress",
    "bind",
    "unbind",
]


class WebRTC(Packet):
    """`WebRTC(payload)` is a `STUN`, a `DTLS` or a `Raw`, as the content says (RFC 9443)."""

    @classmethod
    def dispatch_hook(cls, _pkt: bytes = b"", *_: Any, **__: Any) -> type[Packet]:
        kind = classify(_pkt or b"")
        if kind is Kind.STUN and len(_pkt) >= HEADER_SIZE and _pkt[4:8] == COOKIE:
            return STUN
        if kind is Kind.DTLS and split_record(Raw(), _pkt)[0] is not Raw:
            return DTLS
        return Raw


def bind() -> None:
    """Have scapy dissect these layers in any UDP that no layer loaded so far has claimed."""
    unbind()
    bind_bottom_up(UDP, WebRTC)


def unbind() -> None:
    split_bottom_up(UDP, WebRTC)
