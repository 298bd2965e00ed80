"""What the analyser reads (`Frame`) and what it reports (`Analysis`).

Times are in seconds. A session's times count from its first frame and are those of the capture
point. None always means unknown or absent, never false. Text that came from a packet has been
through `warp.text.printable`; a renderer still escapes it for its own medium.
"""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from warp.wire import Address, format_address

JSON_VERSION = 1
MIN_RTT = 0.008
"""Below this, hosts take longer than the path, and a count of round trips would mislead."""

Outcome = Literal["connected", "failed", "incomplete"]
Evidence = Literal["observed", "inferred"]
Severity = Literal["error", "warning", "info"]
Layer = Literal["ice", "dtls", "sctp", "data", "media"]
Cause = Literal["round-trip", "pacing", "timer", "processing", "stall"]

_SECONDS = {"unit": "seconds"}
"""Marks a field that JSON gives in milliseconds, with `_ms` after its name."""


class Frame(NamedTuple):
    """One datagram between two peers, unwrapped from whatever carried it.

    Several may share a number, as when one TCP segment holds several.
    """

    number: int
    """Wireshark's frame number; for reassembled data, that of the frame which completed it."""
    time: float
    source: Address
    destination: Address
    payload: bytes
    length: int
    """The payload's size on the wire: more than `len(payload)` after a short snaplen."""
    transport: str = "udp"
    """`udp`, `tcp` (ICE-TCP), `turn` or `turn-tcp`. Inside TURN the two addresses are the TURN
    client's and its peer's."""


@dataclass(frozen=True, slots=True)
class Finding:
    code: str
    """A stable kebab-case name; docs/findings.md lists them."""
    severity: Severity
    """`error`: why the set-up failed. `warning`: it cost time, or limits the analysis.
    `info`: nothing went wrong."""
    message: str
    advice: str
    frames: tuple[int, ...] = ()
    evidence: Evidence = "observed"
    cost: float | None = field(default=None, metadata=_SECONDS)


@dataclass(frozen=True, slots=True)
class Peer:
    """One side of a session. Elsewhere a side is its index in `Session.peers`."""

    name: str
    """`offerer` and `answerer` with SDP; else `client` and `server` (of DTLS); else `A`, `B`."""
    addresses: tuple[Address, ...]
    """The one that carried the call comes first."""
    ufrag: str | None = None
    ice_role: str | None = None
    """`controlling` or `controlled`."""
    ice_lite: bool | None = None
    dtls_role: str | None = None
    """`client` or `server`."""
    delay: float | None = field(default=None, metadata=_SECONDS)
    """From the capture point to this side and back. The two delays add up to the RTT."""
    fingerprint: str | None = None
    """Of its certificate, if that was readable."""
    fingerprint_verified: bool | None = None
    integrity_verified: bool | None = None
    """Whether its STUN messages match the passwords of the SDP."""
    first_data: float | None = field(default=None, metadata=_SECONDS)
    """Its first application record. With SCTP that may be an INIT."""
    first_message: float | None = field(default=None, metadata=_SECONDS)
    """Its first data channel message. Known only with keys."""
    first_media: float | None = field(default=None, metadata=_SECONDS)
    packets: int = 0
    bytes: int = 0


@dataclass(frozen=True, slots=True)
class Pair:
    """A candidate pair. `addresses` are in the order of `Session.peers`."""

    addresses: tuple[Address, Address]
    transport: str
    checks: int
    responses: int
    nominated: bool
    selected: bool
    """It carried the call."""
    rtt: float | None = field(default=None, metadata=_SECONDS)


@dataclass(frozen=True, slots=True)
class Step:
    """One arrow of the ladder: a datagram, or a run of like ones."""

    time: float = field(metadata=_SECONDS)
    sender: int
    layer: Layer
    """The innermost layer: a check that carries a hello is `dtls`."""
    label: str
    """One short line, such as `Binding request + ClientHello`."""
    frames: tuple[int, ...]
    size: int
    """Of the first datagram, in bytes."""
    details: tuple[tuple[str, str], ...] = ()
    """Names and values of the first datagram's fields."""
    count: int = 1
    """How many datagrams the step stands for. `frames` may list fewer."""
    embedded: bool = False
    """DTLS inside STUN."""
    repeat: Literal["retransmission", "repeat"] | None = None
    """`retransmission`: a timer resent it. `repeat`: SPED sent it again by design."""
    lost: bool = False
    """It evidently never arrived."""
    error: bool = False
    """An error response, a fatal alert or an abort."""


@dataclass(frozen=True, slots=True)
class Flight:
    sender: int
    messages: tuple[str, ...]
    time: float = field(metadata=_SECONDS)
    frames: tuple[int, ...]
    """Those that first showed each part."""
    size: int
    embedded: bool
    retransmissions: int
    repeats: int


@dataclass(frozen=True, slots=True)
class Phase:
    """A row of the time budget. The rows follow one another and add up to `Session.setup`."""

    label: str
    cause: Cause
    start: float = field(metadata=_SECONDS)
    duration: float = field(metadata=_SECONDS)
    frames: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Saving:
    """What one missing optimisation would take off the set-up."""

    code: str
    """`sped`, `dtls-1.3`, `no-cookie`, `snap` or `negotiated-channel`."""
    label: str
    round_trips: float
    time: float | None = field(metadata=_SECONDS)
    evidence: Evidence = "inferred"


@dataclass(frozen=True, slots=True, kw_only=True)
class Session:
    """One ICE session with all its candidate pairs, or one DTLS association without ICE."""

    outcome: Outcome
    verdict: str
    """One sentence: what happened, and why."""
    start: float
    """The first frame's time, on the capture's clock."""
    first_frame: int
    last_frame: int
    duration: float = field(metadata=_SECONDS)
    peers: tuple[Peer, Peer]
    """The first is the one nearer the capture point, if that is known."""
    pairs: tuple[Pair, ...] = ()
    """Empty without ICE."""
    dtls_version: str | None = None
    cipher_suite: str | None = None
    group: str | None = None
    srtp_profile: str | None = None
    sped: bool | None = None
    snap: bool | None = None
    post_quantum: bool | None = None
    decrypted: bool = False
    rtt: float | None = field(default=None, metadata=_SECONDS)
    ice_done: float | None = field(default=None, metadata=_SECONDS)
    """The first successful check."""
    dtls_done: float | None = field(default=None, metadata=_SECONDS)
    """The later of the two Finished messages."""
    setup: float | None = field(default=None, metadata=_SECONDS)
    """The end of the time budget: as far as the capture shows the set-up."""
    round_trips: float | None = None
    """`setup` in RTTs. Signalling is not in a capture, and is not counted."""
    retransmissions: int = 0
    """Of DTLS flights, by a timer."""
    duplicates: int = 0
    """Copies that the network or the capture made."""
    flights: tuple[Flight, ...] = ()
    steps: tuple[Step, ...] = ()
    steps_omitted: int = 0
    budget: tuple[Phase, ...] = ()
    savings: tuple[Saving, ...] = ()
    findings: tuple[Finding, ...] = ()
    """The gravest first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Analysis:
    sessions: tuple[Session, ...] = ()
    """In the order of their first frames."""
    findings: tuple[Finding, ...] = ()
    """About the capture as a whole."""
    datagrams: int = 0
    unrelated: int = 0
    """Datagrams that belong to no session."""

    def to_json(self) -> dict[str, Any]:
        """Plain values for `json.dumps`."""
        return {"version": JSON_VERSION, **_plain(self)}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    result = {}
    for spec in fields(value):
        item = getattr(value, spec.name)
        if spec.metadata:
            result[f"{spec.name}_ms"] = None if item is None else round(item * 1000, 3)
        elif spec.name == "addresses":
            result[spec.name] = [format_address(address) for address in item]
        else:
            result[spec.name] = _plain(item)
    return result
