"""What the analyser reads (`Frame`) and what it reports (`Analysis`).

Times are in seconds. A session's times count from its first frame and are those of the capture
point. None always means unknown or absent, never false. Text that came from a packet has been
through `warp.text.printable`; a renderer still escapes it for its own medium.
"""

from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Literal, NamedTuple

from warp.wire import Address, format_address

JSON_VERSION = 1
MIN_RTT = 0.008
"""Below this, hosts take longer than the path, and a count of round trips would mislead."""

Outcome = Literal["connected", "failed", "incomplete"]
Evidence = Literal["observed", "inferred"]
Severity = Literal["error", "warning", "info"]
Suspect = Literal["loss", "size", "peer"]
Reason = Literal[
    "closed", "alert", "consent-lost", "consent-revoked", "silence", "restart", "unseen"
]
Layer = Literal["ice", "dtls", "sctp", "data", "media"]
Cause = Literal["round-trip", "pacing", "timer", "processing", "stall"]

LOSS_OR_PEER: tuple[Suspect, ...] = ("loss", "peer")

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
    suspects: tuple[Suspect, ...] = ()
    """What fits the evidence, the likeliest first: `loss` on the path, a `size` that it drops, or
    a `peer` that was slow, not ready or unwilling. Of several, the advice tells which it was."""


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
    nacks: int = 0
    """RTCP packets that began with a NACK. Behind a report, SRTCP hides one."""
    plis: int = 0
    """The same for requests for a new picture."""

    @property
    def who(self) -> str:
        """Internal: its name in a sentence."""
        return self.name if len(self.name) == 1 else f"the {self.name}"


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


@dataclass(frozen=True, slots=True)
class Sample:
    """A stream in the interval that ends at `time`."""

    time: float = field(metadata=_SECONDS)
    bitrate: int
    lost: int
    jitter: float | None = field(metadata=_SECONDS)


@dataclass(frozen=True, slots=True, kw_only=True)
class Stream:
    """One SSRC, as it passed the capture point. What was lost further on does not show."""

    sender: int
    ssrc: int
    payload_type: int | None = None
    kind: str | None = None
    """`audio` or `video`."""
    codec: str | None = None
    clock_rate: int | None = None
    repairs: int | None = None
    """The SSRC whose packets it retransmits, if it is RTX."""
    start: float = field(metadata=_SECONDS)
    duration: float = field(metadata=_SECONDS)
    frames: tuple[int, ...] = ()
    """The first and the last."""
    packets: int
    """Without duplicates."""
    bytes: int
    bitrate: int | None = None
    """Bits of UDP payload in a second."""
    lost: int | None = None
    reordered: int | None = None
    duplicates: int | None = None
    jitter: float | None = field(default=None, metadata=_SECONDS)
    """RFC 3550's, at the last packet."""
    mean_jitter: float | None = field(default=None, metadata=_SECONDS)
    max_jitter: float | None = field(default=None, metadata=_SECONDS)
    longest_gap: float | None = field(default=None, metadata=_SECONDS)
    samples: tuple[Sample, ...] = ()

    @property
    def loss(self) -> float | None:
        """The fraction of its packets that was lost."""
        return self.lost and self.lost / (self.packets + self.lost)


@dataclass(frozen=True, slots=True)
class RttSample:
    time: float = field(metadata=_SECONDS)
    rtt: float = field(metadata=_SECONDS)


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened in the course of a call."""

    time: float = field(metadata=_SECONDS)
    duration: float = field(metadata=_SECONDS)
    code: str
    """`gap`, `pause`, `outage`, `stall` or `path-change`; in a browser's dump also `state`."""
    label: str
    sender: int | None = None
    frames: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Ending:
    """Why a call that had connected ended. `unseen`: it outlasted the capture."""

    time: float = field(metadata=_SECONDS)
    reason: Reason
    message: str
    sender: int | None = None
    """The side that closed, or fell silent."""
    frames: tuple[int, ...] = ()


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
    psk: bool | None = None
    """A pre-shared key stood in for the certificates."""
    zero_rtt: bool | None = None
    """The server accepted data that came with the hello. Known only with keys."""
    decrypted: bool = False
    rtt: float | None = field(default=None, metadata=_SECONDS)
    ice_done: float | None = field(default=None, metadata=_SECONDS)
    """The first successful check."""
    dtls_done: float | None = field(default=None, metadata=_SECONDS)
    """The later of the two Finished messages."""
    sctp_done: float | None = field(default=None, metadata=_SECONDS)
    """When SCTP was up, told by record sizes so that it is the same with keys and without."""
    setup: float | None = field(default=None, metadata=_SECONDS)
    """The end of the time budget: as far as the capture shows the set-up."""
    round_trips: float | None = None
    """`setup` in RTTs. Signalling is not in a capture, and is not counted."""
    exchanges: int | None = None
    """The round trips of the set-up, counted from the order of packets and not by the clock."""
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
    streams: tuple[Stream, ...] = ()
    rtt_samples: tuple[RttSample, ...] = ()
    events: tuple[Event, ...] = ()
    ending: Ending | None = None

    def to_json(self) -> dict[str, Any]:
        """Internal: its part of `Analysis.to_json`."""
        return dict(_plain(self))


@dataclass(frozen=True, slots=True, kw_only=True)
class Analysis:
    sessions: tuple[Session, ...] = ()
    """In the order of their first frames."""
    findings: tuple[Finding, ...] = ()
    """About the capture as a whole."""
    datagrams: int = 0
    unrelated: int = 0
    """Datagrams that belong to no session."""
    source: Literal["capture", "dump"] = "capture"
    """A browser's dump has no frames, and so no steps; `first_frame` and `last_frame` are 0."""

    def to_json(self) -> dict[str, Any]:
        """Plain values for `json.dumps`."""
        return {"version": JSON_VERSION, **_plain(self)}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, tuple):
        return [item if type(item) in (str, int) else _plain(item) for item in value]
    result = {}
    for name, seconds in _fields(value.__class__):
        item = getattr(value, name)
        if seconds:
            result[f"{name}_ms"] = None if item is None else round(item * 1000, 3)
        elif item is None or type(item) in (str, int, bool):
            result[name] = item
        elif name == "addresses":
            result[name] = [format_address(address) for address in item]
        else:
            result[name] = _plain(item)
    return result


@cache
def _fields(kind: Any) -> list[tuple[str, bool]]:
    return [(spec.name, bool(spec.metadata)) for spec in fields(kind)]
