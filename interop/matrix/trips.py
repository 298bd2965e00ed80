"""A cell's round trips, counted from the order of flights and never from the clock, so that a busy
machine cannot change a verdict."""

from dataclasses import dataclass

from interop.matrix.call import Evidence
from interop.matrix.drops import read_stun
from warp import stun
from warp.trace.model import Session
from warp.wire import Kind, classify

_RETRIES = ("HelloVerifyRequest", "HelloRetryRequest")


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


def dtls_server(session: Session) -> int:
    return 1 - session.flights[0].sender


def retries(session: Session) -> list[str]:
    """The server's requests for a second hello. A server may make one, for a cookie or a group."""
    return [name for flight in session.flights for name in flight.messages if name in _RETRIES]


def sent_early(session: Session, time: float | None) -> bool:
    """Whether what the DTLS server sent then left before the client's Finished could reach it."""
    server = dtls_server(session)
    finished = max(flight.time for flight in session.flights if flight.sender != server)
    return time is not None and time < finished + (session.peers[server].delay or 0)


def first_sent(session: Session, *chunks: str) -> tuple[float | None, str]:
    """The time and the label of the DTLS server's first packet with one of these SCTP chunks."""
    for step in session.steps:
        if step.sender == dtls_server(session) and {*step.label.split(", ")} & {*chunks}:
            return step.time, step.label
    return None, ""


def count(evidence: Evidence, session: Session) -> RoundTrips:
    server = dtls_server(session)
    answers = [f for f in session.flights if f.sender == server and f.messages != ("ACK",)]
    return RoundTrips(
        signalling=int(evidence.case.script != "ticket"),
        ice=0 if _hello_skipped_ice(evidence, session) else 1,
        dtls=len(answers) - evidence.shared("zero-rtt"),
        sctp=_sctp(session) if evidence.shared("channels") and not session.snap else 0,
    )


def _sctp(session: Session) -> int:
    """One if the server's INIT came with its last flight, and its COOKIE-ECHO ended the wait.
    Without keys that cannot be seen, and the usual two stand."""
    init, _ = first_sent(session, "INIT")
    _, ending = first_sent(session, "COOKIE-ECHO", "COOKIE-ACK")
    with_flight = session.dtls_version != "1.3" or sent_early(session, init)
    return 1 if with_flight and "COOKIE-ECHO" in ending else 2


def _hello_skipped_ice(evidence: Evidence, session: Session) -> bool:
    # The first hello in the capture may rightly be a bare one: if an embedded one was lost, or if
    # a lite offerer answered the first check before it learned that it is the DTLS client.
    case = evidence.case
    excused = case.drop or case.loss or "lite" in evidence.use["client"]
    return bool(session.sped and (excused or session.flights[0].embedded))


def waited_for_nomination(evidence: Evidence) -> bool:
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
