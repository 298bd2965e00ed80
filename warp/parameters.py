"""What one side tells the other before a call: the content of an offer or answer, without SDP."""

import base64
from dataclasses import dataclass, field
from typing import Literal, Self

from warp.wire import Address, Entropy

Setup = Literal["actpass", "active", "passive"]
Direction = Literal["sendrecv", "sendonly", "recvonly", "inactive"]

SPED_OPTIONS = ("sped", "googspedv1", "goog-sped-v1")
"""The ICE option of the SPED draft, then libwebrtc's two older names for it."""


@dataclass(frozen=True, slots=True)
class Fingerprint:
    algorithm: str
    """The lower-case name of RFC 8122, such as `sha-256`."""
    digest: bytes

    def __str__(self) -> str:
        return f"{self.algorithm} {self.digest.hex(':').upper()}"


@dataclass(frozen=True, slots=True)
class IceCredentials:
    ufrag: str
    password: str = field(repr=False)

    @classmethod
    def generate(cls, entropy: Entropy) -> Self:
        """The ufrag is long enough to be unique among all the calls on a port."""
        return cls(base64.b64encode(entropy(9)).decode(), base64.b64encode(entropy(18)).decode())


@dataclass(frozen=True, slots=True)
class Candidate:
    """An `a=candidate` line (RFC 8839 §5.1). `host` is an IP address or an mDNS name."""

    foundation: str
    priority: int
    host: str
    port: int
    type: str = "host"
    related: Address | None = None
    protocol: str = "udp"
    component: int = 1

    @property
    def address(self) -> Address:
        return self.host, self.port


@dataclass(frozen=True, slots=True)
class TransportParameters:
    """One side's half of the ICE and DTLS set-up."""

    ice: IceCredentials
    fingerprints: tuple[Fingerprint, ...]
    setup: Setup = "actpass"
    lite: bool = False
    options: tuple[str, ...] = ()
    """The tokens of `a=ice-options`."""
    candidates: tuple[Candidate, ...] = ()
    end_of_candidates: bool = False

    @property
    def sped(self) -> bool:
        return any(option in SPED_OPTIONS for option in self.options)


@dataclass(frozen=True, slots=True)
class Codec:
    payload_type: int
    name: str
    clock_rate: int
    channels: int | None = None
    parameters: str = ""
    """The text of `a=fmtp`."""
    feedback: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class MediaSection:
    mid: str
    kind: str
    """`audio`, `video`, or whatever a rejected section was called."""
    codecs: tuple[Codec, ...] = ()
    direction: Direction = "sendrecv"
    ssrcs: tuple[int, ...] = ()
    cname: str | None = None
    rejected: bool = False


@dataclass(frozen=True, slots=True)
class DataSection:
    mid: str
    port: int = 5000
    max_message_size: int = 65536
    """The largest message that this side accepts; 0 means any size (RFC 8841 §6)."""
    init: bytes | None = None
    """The SCTP INIT chunk of `a=sctp-init` (SNAP)."""
    rejected: bool = False


@dataclass(frozen=True, slots=True)
class Description:
    """An offer or an answer. All its live sections share one transport."""

    transport: TransportParameters
    sections: tuple[MediaSection | DataSection, ...]


@dataclass(frozen=True, slots=True)
class Identity:
    """The values that a session would otherwise draw at random and put in its description.

    A server that derives them from a ticket can rebuild a session that it never stored.
    """

    ice: IceCredentials
    sctp_tag: int
    sctp_tsn: int
    cname: str
    ssrcs: tuple[int, ...] = ()
    """One for each live media section, in order; further sections get random ones."""

    @classmethod
    def generate(cls, entropy: Entropy) -> Self:
        return cls(
            ice=IceCredentials.generate(entropy),
            sctp_tag=int.from_bytes(entropy(4)) or 1,
            sctp_tsn=int.from_bytes(entropy(4)),
            cname=base64.b64encode(entropy(12)).decode(),
        )
