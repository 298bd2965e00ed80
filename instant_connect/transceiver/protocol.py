"""What a backend and a transceiver say to each other; docs/backend.md is the reference."""

import base64
import json
import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from warp.rtp import opus_samples
from warp.wire import DecodeError

EVENTS = "warp-events.v1"
AUDIO = "warp-audio.v1"
"""The WebSocket subprotocols, which carry the version."""

MAX_EVENT = 2 << 20
"""Room for the largest data-channel message, even if JSON escapes every character."""
MAX_FRAME = 1100
"""An Opus packet that fits in a datagram with RTP's and SRTP's additions."""
MAX_MARK = 128
MAX_STATE = 1 << 16

INPUT = struct.Struct("!BHI")
"""Before a frame from the client: its kind, RTP sequence number and RTP timestamp."""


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


@dataclass(slots=True)
class Frame:
    payload: bytes
    samples: int
    early: bool


@dataclass(slots=True)
class Mark:
    name: str


@dataclass(frozen=True, slots=True)
class Accept:
    audio_url: str | None


@dataclass(frozen=True, slots=True)
class Send:
    channel: int
    message: str | bytes
    early: bool


@dataclass(frozen=True, slots=True)
class HandOver:
    backend: str


@dataclass(frozen=True, slots=True)
class Ready:
    pass


@dataclass(frozen=True, slots=True)
class Released:
    state: str | None


Command = Accept | Send | HandOver | Ready | Released

_FRAME_KINDS = (int(Output.FRAME), int(Output.EARLY_FRAME))
_NOUNS = {int: "a whole number", str: "a string", bool: "true or false"}


def decode_audio(data: bytes) -> Frame | Mark | Output:
    """A frame, a mark, `Output.END` or `Output.CLEAR`."""
    kind, body = data[0] if data else None, data[1:]
    if kind in _FRAME_KINDS:
        if len(body) > MAX_FRAME:
            raise DecodeError(f"a frame may have {MAX_FRAME} bytes, and this has {len(body)}")
        return Frame(body, opus_samples(body), kind == _FRAME_KINDS[1])
    if kind == Output.MARK and len(body) <= MAX_MARK:
        return Mark(body.decode(errors="replace"))
    if kind in (Output.END, Output.CLEAR) and not body:
        return Output(kind)
    raise DecodeError(f"no audio message has the kind {kind} and {len(body)} more bytes")


def decode_event(text: str) -> Command:
    """Fields that this version does not know are ignored."""
    try:
        event = json.loads(text)
    except (ValueError, RecursionError):
        raise DecodeError("an event must be JSON") from None
    if not isinstance(event, dict):
        raise DecodeError("an event must be a JSON object")
    match kind := _required(event, "type", str):
        case "message":
            early = bool(_optional(event, "early", bool))
            return Send(_required(event, "channel", int), _content(event), early)
        case "accept":
            return Accept(_optional(event, "audio_url", str))
        case "handover":
            return HandOver(_required(event, "backend", str))
        case "ready":
            return Ready()
        case "released":
            if len((state := _optional(event, "state", str)) or "") > MAX_STATE:
                raise DecodeError(f'"state" may have {MAX_STATE} characters')
            return Released(state)
    raise DecodeError(f"no event has the type {kind[:40]!r}")


def message_fields(message: str | bytes) -> dict[str, str]:
    if isinstance(message, str):
        return {"text": message}
    return {"data": base64.b64encode(message).decode()}


def _content(event: dict[str, Any]) -> str | bytes:
    text, data = _optional(event, "text", str), _optional(event, "data", str)
    if (text is None) == (data is None):
        raise DecodeError('a message has either "text" or "data"')
    try:
        return (
            base64.b64decode(data, validate=True) if text is None else str(text.encode(), "utf-8")
        )
    except ValueError:
        raise DecodeError('"text" must be Unicode, and "data" base64') from None


def _optional(event: dict[str, Any], name: str, kind: type) -> Any:
    return None if event.get(name) is None else _required(event, name, kind)


def _required(event: dict[str, Any], name: str, kind: type) -> Any:
    if type(event.get(name)) is not kind:
        raise DecodeError(f'"{name}" must be {_NOUNS[kind]}')
    return event[name]
