"""What differs between two calls."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from warp.trace.model import Session
from warp.trace.render import words

_NOISE = 0.1
"""In round trips."""


class Side(NamedTuple):
    """A call, and what to call it: usually the name of its file."""

    name: str
    session: Session


class Row(NamedTuple):
    label: str
    first: str
    second: str
    change: str = ""
    """From the first to the second, if both are known and differ."""
    tone: str = ""
    """`better` or `worse`, unless the change is as small as the noise between two captures."""


def headline(first: Side, second: Side) -> str:
    a, b = first.session, second.session
    if a.outcome != "connected" or b.outcome != "connected" or a.setup is None or b.setup is None:
        said = {"connected": "connected", "failed": "failed", "incomplete": "is incomplete"}
        return f"{first.name} {said[a.outcome]}; {second.name} {said[b.outcome]}."
    text = f"{second.name} sets up as fast as {first.name}"
    if round(gap := b.setup - a.setup, 4):
        speed = "slower" if gap > 0 else "faster"
        text = f"{second.name} sets up {words.duration(abs(gap))} {speed} than {first.name}"
    if a.round_trips is not None and b.round_trips is not None:
        text += f": {words.plural(b.round_trips, 'round trip')} against {round(a.round_trips, 1):g}"
    return text + "."


def rows(first: Session, second: Session) -> Iterator[Row]:
    yield Row("outcome", first.outcome, second.outcome)
    for (label, a), (_, b) in zip(words.features(first), words.features(second), strict=True):
        yield Row(label, a, b)
    yield Row("group", first.group or words.UNKNOWN, second.group or words.UNKNOWN)
    yield _measured("retransmissions", first.retransmissions, second.retransmissions, str, 0)
    noise = max(_NOISE * (first.rtt or 0), 0.001)
    for (label, x), (_, y) in zip(_times(first), _times(second), strict=True):
        if x is not None or y is not None:
            yield _measured(label, x, y, words.duration, noise)
    yield _measured("round trips", first.round_trips, second.round_trips, "{:.1f}".format, _NOISE)


def _times(session: Session) -> Iterator[tuple[str, float | None]]:
    yield "ICE connected", session.ice_done
    yield "DTLS complete", session.dtls_done
    yield "messages both ways", _later(*(peer.first_message for peer in session.peers))
    yield "media both ways", _later(*(peer.first_media for peer in session.peers))
    yield "set-up", session.setup if session.outcome == "connected" else None


def _later(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else max(a, b)


def _measured(
    label: str, a: float | None, b: float | None, show: Callable[[float], str], noise: float
) -> Row:
    first, second = ("–" if value is None else show(value) for value in (a, b))
    if a is None or b is None or first == second:
        return Row(label, first, second)
    sign, tone = ("+", "worse") if b > a else ("-", "better")
    return Row(label, first, second, sign + show(abs(b - a)), tone if abs(b - a) > noise else "")
