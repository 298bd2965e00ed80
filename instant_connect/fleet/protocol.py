"""What a backend and a transceiver say to each other; docs/reference/backend.md is the reference.

On the event socket a transceiver sends `Event`s and a backend `Command`s. Each is a JSON object
whose members are the fields of its class. On the audio socket the first byte is an `Input` or an
`Output`. A shared audio socket carries those messages of many links, each in a `Record`.
"""

import base64
import dataclasses
import json
import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, TypeVar, get_args

from warp.rtp import opus_samples
from warp.wire import DecodeError

EVENTS = "warp-events.v1"
AUDIO = "warp-audio.v1"
SHARED_AUDIO = "warp-shared-audio.v1"
"""The WebSocket subprotocols, which carry the version."""
REVISION = 4
"""What `start` and `accept` say of their senders. Each revision adds to the last."""

MAX_EVENT = 2 << 20
"""Room for the largest data-channel message, even if JSON escapes every character."""
MAX_MESSAGE = {EVENTS: MAX_EVENT, AUDIO: 64 << 10, SHARED_AUDIO: 128 << 10}
"""The largest WebSocket message, by subprotocol."""
MAX_FRAME = 1100
"""An Opus packet that fits in a datagram with RTP's and SRTP's additions."""
MAX_MARK = 128
MAX_STATE = 1 << 16

INPUT = struct.Struct("!BHI")
"""Before a frame from the client: its kind, RTP sequence number and RTP timestamp."""
RECORD = struct.Struct("!QBH")
"""Before each record on a shared socket: its stream's number, its kind and its body's length."""

Role = Literal["primary", "standby", "shadow"]


class Input(IntEnum):
    """The first byte of an audio message to a backend."""

    LIVE = 1
    COPY = 2
    END = 3


class Output(IntEnum):
    """The first byte of an audio message from a backend."""

    FRAME = 1
    EARLY_FRAME = 2
    END = 3
    CLEAR = 4
    MARK = 5
    KEPT_FRAME = 6


class Record(IntEnum):
    """The kind of a record on a shared audio socket."""

    AUDIO = 0
    OPEN = 1
    CREDIT = 2
    CLOSE = 3


@dataclass(slots=True)
class OutputFrame:
    payload: bytes
    samples: int
    early: bool
    kept: bool = False
    """It is never skipped to catch up."""


@dataclass(frozen=True, slots=True)
class Mark:
    """Among a backend's frames, and an event once those before it have been sent."""

    name: str


@dataclass(frozen=True, slots=True)
class Start:
    call: str
    link: str
    role: str
    instant: bool
    context: bytes
    client: str | None
    audio: bool
    revision: int
    max_message: int
    """The client's limit in bytes; 0 if the call has no data section."""
    opus: str = "useinbandfec=1"
    """The client's Opus parameters, as in `a=fmtp`."""
    api: str | None = None
    """`live` or `realtime`, for a call that came through one of OpenAI's APIs."""
    session: dict | None = None  # type: ignore[type-arg]  # `_member` checks the bare class.
    """The `session` object of that request."""


@dataclass(frozen=True, slots=True)
class ChannelAdded:
    channel: int
    label: str
    protocol: str
    request: int | None = None


@dataclass(frozen=True, slots=True)
class Verified:
    client: str | None
    sped: bool
    snap: bool
    dtls_version: str | None
    group: str | None
    post_quantum: bool
    psk: bool | None = None
    zero_rtt: bool | None = None


@dataclass(frozen=True, slots=True)
class Received:
    channel: int
    live: bool
    message: str | bytes
    early: bool | None = None


@dataclass(frozen=True, slots=True)
class ChannelRemoved:
    channel: int
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Pause:
    pass


@dataclass(frozen=True, slots=True)
class Resume:
    pass


@dataclass(frozen=True, slots=True)
class Release:
    pass


@dataclass(frozen=True, slots=True)
class Activate:
    state: str | None


@dataclass(frozen=True, slots=True)
class NotHandedOver:
    message: str


@dataclass(frozen=True, slots=True)
class Error:
    message: str
    request: int | None = None


@dataclass(frozen=True, slots=True)
class Ended:
    reason: str
    message: str
    error: bool
    remote: bool
    messages: int
    """How many of this link's were taken for the client."""


@dataclass(frozen=True, slots=True)
class Accept:
    audio_url: str | None = None
    live: bool = False
    revision: int = 2
    shared_audio: str | None = None
    """Names the backend's process, if that takes a shared audio socket."""
    peer: str | None = None
    """The `IP:PORT` from which the backend sees the event socket come."""


@dataclass(frozen=True, slots=True)
class Send:
    channel: int
    message: str | bytes
    early: bool = False


@dataclass(frozen=True, slots=True)
class OpenChannel:
    request: int
    label: str = ""
    protocol: str = ""
    channel: int | None = None
    ordered: bool = True
    max_retransmits: int | None = None
    max_lifetime_ms: int | None = None


@dataclass(frozen=True, slots=True)
class CloseChannel:
    channel: int


@dataclass(frozen=True, slots=True)
class HangUp:
    pass


@dataclass(frozen=True, slots=True)
class HandOver:
    backend: str


@dataclass(frozen=True, slots=True)
class Unread:
    channel: int
    message: str | bytes


@dataclass(frozen=True, slots=True)
class Ready:
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Released:
    state: str | None = None
    error: str | None = None


Event = (
    Start
    | ChannelAdded
    | Verified
    | Received
    | ChannelRemoved
    | Mark
    | Pause
    | Resume
    | Release
    | Activate
    | NotHandedOver
    | Error
    | Ended
)
Command = Accept | Send | OpenChannel | CloseChannel | HangUp | HandOver | Unread | Ready | Released

_EVENTS: dict[str, type[Event]] = {
    "start": Start,
    "channel": ChannelAdded,
    "connected": Verified,
    "message": Received,
    "channel_closed": ChannelRemoved,
    "mark": Mark,
    "pause": Pause,
    "resume": Resume,
    "release": Release,
    "activate": Activate,
    "handover_failed": NotHandedOver,
    "error": Error,
    "end": Ended,
}
_COMMANDS: dict[str, type[Command]] = {
    "accept": Accept,
    "message": Send,
    "open_channel": OpenChannel,
    "close_channel": CloseChannel,
    "hang_up": HangUp,
    "handover": HandOver,
    "unread": Unread,
    "ready": Ready,
    "released": Released,
}
_TYPES = {kind: name for name, kind in (*_EVENTS.items(), *_COMMANDS.items())}
_CONTENT = str | bytes
"""A field of this type travels as either `text` or `data`."""
_NOUNS = {int: "a whole number", str: "a string", bool: "true or false", dict: "an object"}
_FRAME, _EARLY_FRAME, _KEPT_FRAME = map(int, (Output.FRAME, Output.EARLY_FRAME, Output.KEPT_FRAME))

T = TypeVar("T", Event, Command)


def encode(message: Event | Command) -> bytes:
    members: dict[str, object] = {"type": _TYPES[type(message)]}
    for field in dataclasses.fields(message):
        name, value = field.name, getattr(message, field.name)
        if value is None and field.default is None:
            continue
        if field.type == _CONTENT:
            name = "text" if isinstance(value, str) else "data"
        members[name] = base64.b64encode(value).decode() if isinstance(value, bytes) else value
    return json.dumps(members).encode()


def decode_command(text: str | bytes) -> Command:
    """Members that this version does not know are ignored."""
    members = _object(text)
    if (name := _member(members, "type", str)) not in _COMMANDS:
        raise DecodeError(f"no event has the type {name[:40]!r}")
    command = _build(_COMMANDS[name], members)
    if isinstance(command, Released) and len(command.state or "") > MAX_STATE:
        raise DecodeError(f'"state" may have {MAX_STATE} characters')
    return command


def decode_event(text: str | bytes) -> Event | None:
    """None for an event of a later version, which a backend ignores."""
    members = _object(text)
    kind = _EVENTS.get(_member(members, "type", str))
    return _build(kind, members) if kind else None


def decode_audio(data: bytes) -> OutputFrame | Mark | Output:
    """A frame, a mark, `Output.END` or `Output.CLEAR`."""
    kind, body = data[0] if data else None, data[1:]
    if kind == _FRAME or kind == _KEPT_FRAME or kind == _EARLY_FRAME:  # noqa: SIM109
        if len(body) > MAX_FRAME:
            raise DecodeError(f"a frame may have {MAX_FRAME} bytes, and this has {len(body)}")
        return OutputFrame(body, opus_samples(body), kind == _EARLY_FRAME, kind != _FRAME)
    if kind == Output.MARK and len(body) <= MAX_MARK:
        return Mark(body.decode(errors="replace"))
    if kind in (Output.END, Output.CLEAR) and not body:
        return Output(kind)
    raise DecodeError(f"no audio message has the kind {kind} and {len(body)} more bytes")


def _object(text: str | bytes) -> dict[str, Any]:
    try:
        members = json.loads(text if isinstance(text, str) else text.decode())
    except (ValueError, RecursionError):
        raise DecodeError("an event must be JSON") from None
    if not isinstance(members, dict):
        raise DecodeError("an event must be a JSON object")
    return members


def _build(kind: type[T], members: dict[str, Any]) -> T:
    values: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        name, (first, *others) = field.name, get_args(field.type) or (field.type,)
        if field.type == _CONTENT:
            values[name] = _content(members)
        elif members.get(name) is None and field.default is not dataclasses.MISSING:
            values[name] = field.default
        elif members.get(name) is None and others:
            values[name] = None
        else:
            values[name] = _member(members, name, first)
    return kind(**values)


def _content(members: dict[str, Any]) -> str | bytes:
    if (members.get("text") is None) == (members.get("data") is None):
        raise DecodeError('a message has either "text" or "data"')
    name, kind = ("data", bytes) if members.get("text") is None else ("text", str)
    content: str | bytes = _member(members, name, kind)
    try:
        return str(content.encode(), "utf-8") if isinstance(content, str) else content
    except ValueError:
        raise DecodeError('"text" must be Unicode') from None


def _member(members: dict[str, Any], name: str, kind: Any) -> Any:
    if kind is bytes:
        text = _member(members, name, str)
        try:
            return base64.b64decode(text, validate=True)
        except ValueError:
            raise DecodeError(f'"{name}" must be base64') from None
    if type(members.get(name)) is not kind:
        raise DecodeError(f'"{name}" must be {_NOUNS[kind]}')
    return members[name]
