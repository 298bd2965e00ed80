"""What one exchange leaves to the next."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from warp.negotiation.agreement import Agreement
from warp.parameters import Codec, DataSection, Direction, MediaSection

Section = MediaSection | DataSection


class RtpTransceiver(NamedTuple):
    """What the application wants of one section (RFC 8829 §3.4.1), the data section included."""

    kind: str
    direction: Direction = "sendrecv"
    codecs: Sequence[Codec] = ()
    ssrc: int = 0
    stopped: bool = False


class State(NamedTuple):
    transceivers: Mapping[str, RtpTransceiver] = MappingProxyType({})
    """By mid."""
    agreement: Agreement | None = None
    sections: tuple[Section, ...] = ()
    """Our side of the last exchange, as the peer's side amended it."""
    bundle: tuple[str, ...] = ()
    data_ended: bool = False
    """A call has one association, once."""


def free_mid(transceivers: Mapping[str, RtpTransceiver]) -> str:
    """Above the peer's, so not one that it has used and dropped."""
    return str(max([int(mid) + 1 for mid in transceivers if mid.isdigit()], default=0))


def live_mids(sections: Sequence[Section]) -> tuple[str, ...]:
    return tuple([section.mid for section in sections if not section.rejected])


def with_transceiver(state: State, mid: str, transceiver: RtpTransceiver) -> State:
    return State({**state.transceivers, mid: transceiver}, *state[1:])
