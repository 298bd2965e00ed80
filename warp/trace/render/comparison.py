"""What differs between two calls."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from warp.trace.model import Session
from warp.trace.render import words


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
        text += f": {b.round_trips:.1f} round trips against {a.round_trips:.1f}"
    return text + "."


def rows(first: Session, second: Session) -> Iterator[Row]:
    yield Row("outcome", first.outcome, second.outcome)
    for (label, a), (_, b) in zip(words.features(first), words.features(second), strict=True):
        yield Row(label, a, b)
    yield Row("group", first.group or words.UNKNOWN, second.group or words.UNKNOWN)
    yield _measured("retransmissions", first.retransmissions, second.retransmissions, str)
    for (label, x), (_, y) in zip(_times(first), _times(second), strict=True):
        if x is not None or y is not None:
            yield _measured(label, x, y, words.duration)
    yield _measured("round trips", first.round_trips, second.round_trips, "{:.1f}".format)


def _times(session: Session) -> Iterator[tuple[str, float | None]]:
    yield "ICE connected", session.ice_done
    yield "DTLS complete", session.dtls_done
    yield "data both ways", _later(*(peer.first_data for peer in session.peers))
    yield "messages both ways", _later(*(peer.first_message for peer in session.peers))
    yield "media both ways", _later(*(peer.first_media for peer in session.peers))
    yield "set-up", session.setup if session.outcome == "connected" else None


def _later(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else max(a, b)


def _measured(label: str, a: float | None, b: float | None, show: Callable[[float], str]) -> Row:
    first, second = ("–" if value is None else show(value) for value in (a, b))
    if a is None or b is None or first == second:
        return Row(label, first, second)
    return Row(label, first, second, ("+" if b > a else "-") + show(abs(b - a)))
