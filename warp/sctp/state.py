"""The states of an association, and the reasons for which it closes."""

from contextlib import suppress
from enum import IntEnum

from warp.reason import Reason
from warp.sctp.chunks import Cause
from warp.sctp.packet import Chunk, decode_parameters
from warp.wire import DecodeError

ABORTED = Reason("closed", "the association was aborted", error=False)
SHUT_DOWN = Reason("closed", "the association was shut down", error=False)
SHUT_DOWN_BY_PEER = Reason("peer-closed", "the peer shut SCTP down", error=False, remote=True)
TIMED_OUT = Reason("sctp-timeout", "the peer stopped answering SCTP")

_HUNG_UP = Reason("peer-closed", "the peer hung up", error=False, remote=True)
_NAMES = {cause.value: cause.name.lower().replace("_", " ") for cause in Cause}
_MAX_QUOTE = 120


class State(IntEnum):
    """RFC 9260 §4, in the order of a life."""

    NEW = 0
    COOKIE_WAIT = 1
    COOKIE_ECHOED = 2
    ESTABLISHED = 3
    SHUTDOWN_PENDING = 4
    SHUTDOWN_RECEIVED = 5
    SHUTDOWN_SENT = 6
    SHUTDOWN_ACK_SENT = 7
    CLOSED = 8


def abort_reason(chunk: Chunk) -> Reason:
    """Browsers hang up with a user-initiated ABORT, and aiortc with one that has no cause."""
    causes = []
    with suppress(DecodeError):
        causes = decode_parameters(chunk.value)
    if not causes or causes[0][0] == Cause.USER_INITIATED:
        return _HUNG_UP
    cause, detail = causes[0]
    message = f"the peer aborted SCTP: {_NAMES.get(cause, f'cause {cause}')}"
    if cause == Cause.PROTOCOL_VIOLATION and detail:
        message += f" {detail[:_MAX_QUOTE].decode(errors='replace')!r}"
    return Reason("sctp-abort", message, remote=True)
