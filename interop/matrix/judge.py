"""Decides a cell: from what the peers received, and from what the tracer finds in the capture.

Round trips are counted from the order of flights and never from the clock, so that a busy machine
cannot change a verdict.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from interop.contract import Message
from interop.matrix.call import Evidence, other
from interop.matrix.cases import SIDES, Side
from interop.matrix.drops import read_stun
from interop.net.network import CLIENT_IP
from warp import sdp, stun, trace
from warp.trace.model import Analysis, Session
from warp.wire import Kind, classify

_NAMES = {"sped": "SPED", "snap": "SNAP", "post_quantum": "post-quantum key exchange"}


@dataclass(frozen=True, slots=True)
class RoundTrips:
    """What the DTLS client waits for before it can send a message, as the WARP draft counts."""

    signalling: int
    ice: int
    dtls: int
    sctp: int

    @property
    def total(self) -> int:
        return self.signalling + self.ice + self.dtls + self.sctp

    def __str__(self) -> str:
        return (
            f"{self.total} (signalling {self.signalling}, ICE {self.ice}, "
            f"DTLS {self.dtls}, SCTP {self.sctp})"
        )


@dataclass(frozen=True, slots=True)
class Verdict:
    problems: tuple[str, ...]
    analysis: Analysis
    session: Session | None
    round_trips: RoundTrips | None = None


def judge(evidence: Evidence) -> Verdict:
    analysis = analyse(evidence)
    # An expired ticket's checks are a session of their own, which has no answer to a hello.
    session = max(analysis.sessions, key=lambda each: len(each.flights), default=None)
    if evidence.problem:
        return Verdict((evidence.problem, *_explain(evidence, session)), analysis, session)
    if session is None:
        return Verdict(("the tracer finds no session in the capture",), analysis, session)
    if evidence.case.deceived:
        return Verdict(tuple(_refusal(evidence, session)), analysis, session)
    problems = list(_deliveries(evidence))
    if evidence.case.drop and not evidence.dropped:
        problems.append("nothing was dropped: the capture lacks the step that this case loses")
    if session.outcome != "connected" or not session.flights:
        problems.append(f"the tracer finds the call {session.outcome}: {session.verdict}")
        return Verdict(tuple(problems), analysis, session)
    counted = _count(evidence, session)
    problems += _features(evidence, session)
    if not problems and counted != (expected := _expect(evidence, session)):
        problems.append(f"round trips: {counted}, where {expected} were expected")
    if not session.sped and _waited_for_nomination(evidence):  # RFC 8445 allows it, at this price.
        counted = dataclasses.replace(counted, ice=counted.ice + 1)
    return Verdict(tuple(problems), analysis, session, counted)


def analyse(evidence: Evidence) -> Analysis:
    try:
        offer, answer = sdp.parse(evidence.offer), sdp.parse(evidence.answer)
    except ValueError:  # The call ended before it had both, and its problem says so.
        return trace.analyse(evidence.capture, keylog=evidence.keylog)
    return trace.analyse(evidence.capture, offer=offer, answer=answer, keylog=evidence.keylog)


def _explain(evidence: Evidence, session: Session | None) -> Iterator[str]:
    if evidence.too_big:
        yield f"the MTU stopped datagrams of up to {evidence.too_big:,} bytes"
    if session and session.outcome != "connected":
        yield f"the tracer: {session.verdict}"


def _deliveries(evidence: Evidence) -> Iterator[str]:
    for side in SIDES:
        sent, received = evidence.sent[other(side)], evidence.status[side].messages
        if received != sent:
            yield f"the {side} received {_sketch(received)}, not the {_sketch(sent)} sent"


def _sketch(messages: list[Message]) -> str:
    return str([m[:24] if isinstance(m, str) else f"{len(m)} bytes" for m in messages[:8]])


def _refusal(evidence: Evidence, session: Session) -> Iterator[str]:
    victim = evidence.case.deceived
    assert victim
    if evidence.status[victim].state != "failed":
        yield f"the {victim} accepted a certificate that does not match the fingerprint"
    elif any(status.messages or status.audio for status in evidence.status.values()):
        yield f"data passed before the {victim} refused the certificate"
    hellos = ("ClientHello", "HelloVerifyRequest", "HelloRetryRequest")
    senders = {_side(session, f.sender) for f in session.flights if f.messages[0] not in hellos}
    if other(victim) not in senders:
        yield f"the call ended before the {victim} was shown a certificate: {session.verdict}"


def _side(session: Session, index: int) -> Side:
    return "client" if session.peers[index].addresses[0][0] == CLIENT_IP else "server"


def _dtls_server(session: Session) -> int:
    return 1 - session.flights[0].sender


def shared_version(use: Mapping[Side, frozenset[str]]) -> str:
    """The DTLS version that two sides must reach."""
    able = ("dtls-1.3" in features and "dtls-1.2-only" not in features for features in use.values())
    return "1.3" if all(able) else "1.2"


def _features(evidence: Evidence, session: Session) -> Iterator[str]:
    version = shared_version(evidence.use)
    if session.dtls_version != version:
        yield f"DTLS {session.dtls_version} was used, not {version}"
    if (init := re.search(r"a=sctp-init:\S+", evidence.offer)) and init[0] in evidence.answer:
        yield "the answer echoes the offer's a=sctp-init"
    expected = {"sped": evidence.shared("sped")}
    if evidence.shared("channels"):
        expected["snap"] = evidence.shared("snap")
    if "post-quantum" in evidence.case.both:
        expected["post_quantum"] = True
    for name, wanted in expected.items():
        found = getattr(session, name)
        if wanted and not found:
            yield f"silent fall-back: both sides have {_NAMES[name]}, but the capture shows none"
        elif found and not wanted:
            yield f"the capture shows {_NAMES[name]}, which one side should not have used"
    if evidence.case.negotiated and any(s.code == "negotiated-channel" for s in session.savings):
        yield "the capture shows a DCEP OPEN, though the channel was negotiated"
    yield from _roles(evidence, session)


def _roles(evidence: Evidence, session: Session) -> Iterator[str]:
    case, index = evidence.case, _dtls_server(session)
    dtls_server = _side(session, index)
    if case.setup and (dtls_server == "server") != (case.setup == "passive"):
        yield f"the {dtls_server} was the DTLS server, against a=setup"
    for number, peer in enumerate(session.peers):
        side = _side(session, number)
        if "lite" in evidence.use[side] and not peer.ice_lite:
            yield f"the {side} was not ICE-lite"
    early = "early-data" in evidence.use[dtls_server] and shared_version(evidence.use) == "1.3"
    if early and case.negotiated and evidence.shared("snap") and not _sent_early(session, index):
        yield f"the {dtls_server} held its greeting until the handshake had ended"


def _sent_early(session: Session, server: int) -> bool:
    """Whether its first data left before the client's Finished could have reached it."""
    peer = session.peers[server]
    finished = max(flight.time for flight in session.flights if flight.sender != server)
    return peer.first_data is not None and peer.first_data < finished + (peer.delay or 0)


def _count(evidence: Evidence, session: Session) -> RoundTrips:
    server = _dtls_server(session)
    answers = [f for f in session.flights if f.sender == server and f.messages != ("ACK",)]
    return RoundTrips(
        signalling=int(evidence.case.script != "ticket"),
        ice=0 if _hello_skipped_ice(evidence, session) else 1,
        dtls=len(answers),
        sctp=2 * (evidence.shared("channels") and not session.snap),
    )


def _hello_skipped_ice(evidence: Evidence, session: Session) -> bool:
    # The first hello in the capture may rightly be a bare one: if an embedded one was lost, or if
    # a lite offerer answered the first check before it learned that it is the DTLS client.
    case = evidence.case
    excused = case.drop or case.loss or "lite" in evidence.use["client"]
    return bool(session.sped and (excused or session.flights[0].embedded))


def _waited_for_nomination(evidence: Evidence) -> bool:
    """Whether the controlling side nominated only in a second round trip, and sent no DTLS before
    that could have ended. No delay is shorter than the path's, so this too is a matter of order."""
    first: dict[tuple[str, str], float] = {}
    for time, (sender, _), _, payload in evidence.capture:
        if classify(payload) is Kind.DTLS:
            first.setdefault((sender, "dtls"), time)
        elif (message := read_stun(payload)) and message.kind is stun.Class.REQUEST:
            first.setdefault((sender, "check"), time)
            if stun.Attribute.USE_CANDIDATE in message.attributes:
                first.setdefault((sender, "nomination"), time)
    return any(
        first[sender, "check"] + evidence.rtt
        <= time
        <= first.get((sender, "dtls"), 0) - evidence.rtt
        for (sender, what), time in first.items()
        if what == "nomination"
    )


def _expect(evidence: Evidence, session: Session) -> RoundTrips:
    version = shared_version(evidence.use)
    server = evidence.use[_side(session, _dtls_server(session))]
    second_hello = "cookie" in server or ("p256-only" in server and version == "1.3")
    return RoundTrips(
        signalling=int(evidence.case.script != "ticket"),
        ice=0 if evidence.shared("sped") else 1,
        dtls=(1 if version == "1.3" else 2) + second_hello,
        sctp=2 * (evidence.shared("channels") and not evidence.shared("snap")),
    )
