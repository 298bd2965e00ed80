"""Reads the page's two downloads: the webrtc-internals dump (JSON) and the rtcstats one (lines).

Neither has a specification, and both change between versions. A value of an unexpected type counts
as absent.
"""

import codecs
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from warp.trace.capture.container import CaptureError
from warp.trace.capture.source import READ_ERRORS, Source

MAX_DUMP_SIZE = 256 << 20
"""Unpacked. An hour's conference makes about 50 MB."""

_RTCSTATS = "RTCStatsDump"
_DESCRIPTIONS = {
    f"set{end}description{suffix}": end
    for end in ("local", "remote")
    for suffix in ("", "onsuccess")
}
_LEGACY_SDP = ", sdp: "
_WANTED = frozenset({"transport", "candidate-pair", "codec", "data-channel"})
_WANTED |= {"inbound-rtp", "outbound-rtp", "remote-inbound-rtp"}
_WANTED |= {"local-candidate", "remote-candidate"}


class Entry(NamedTuple):
    """A call of the API, or an event."""

    time: float | None
    """Seconds since 1970. Old versions give only text, in the user's locale."""
    name: str
    """In lower case, and without the `on` that newer versions put before an event."""
    value: Any


class Stat(dict[str, Any]):
    """One object of a getStats report."""

    def number(self, name: str) -> float | None:
        return _number(self.get(name))

    def count(self, name: str) -> int:
        return max(int(self.number(name) or 0), 0)

    def text(self, name: str) -> str:
        value = self.get(name)
        return value if isinstance(value, str) else ""

    @property
    def time(self) -> float:
        return (self.number("timestamp") or 0) / 1000


@dataclass(slots=True)
class Connection:
    """One RTCPeerConnection."""

    log: list[Entry] = field(default_factory=list)
    stats: dict[str, list[Stat]] = field(default_factory=lambda: defaultdict(list))
    """By id, in order of time."""

    def series(self, kind: str) -> dict[str, list[Stat]]:
        return {key: own for key, own in self.stats.items() if own[-1].text("type") == kind}

    def latest(self, key: str) -> Stat:
        return self.stats.get(key, [Stat()])[-1]

    def descriptions(self) -> dict[str, tuple[str, str]]:
        """The first `offer` and `answer`: whether each was `local` or `remote`, and its SDP."""
        found: dict[str, tuple[str, str]] = {}
        for _, name, value in self.log:
            if isinstance(value, str) and _LEGACY_SDP in value:
                kind, _, sdp = value.removeprefix("type: ").partition(_LEGACY_SDP)
                value = {"type": kind, "sdp": sdp}
            if name in _DESCRIPTIONS and isinstance(value, dict) and Stat(value).text("sdp"):
                found.setdefault(Stat(value).text("type"), (_DESCRIPTIONS[name], value["sdp"]))
        return {kind: found[kind] for kind in ("offer", "answer") if kind in found}


def is_dump(source: Source) -> bool:
    try:
        head = source.head().removeprefix(codecs.BOM_UTF8).lstrip()
    except READ_ERRORS as error:
        raise CaptureError(f"its gzip data is damaged: {error}") from None
    return head.startswith((b"{", b"RTC"))


def read_dump(source: Source) -> list[Connection]:
    """The connections that got as far as a description. Raises `CaptureError`."""
    try:
        data = b"".join(_chunks(source))
        text = data.decode("utf-8-sig", "replace").lstrip()
        found = _rtcstats(text) if text.startswith(_RTCSTATS) else _internals(json.loads(text))
        return [each for each in found if each.descriptions() or each.series("candidate-pair")]
    except READ_ERRORS as error:
        raise CaptureError(f"its gzip data is damaged: {error}") from None
    except CaptureError:
        raise
    except (ValueError, RecursionError) as error:
        raise CaptureError(f"it looks like a dump, but its JSON is damaged: {error}") from None


def _chunks(source: Source) -> Iterator[bytes]:
    for _ in range(MAX_DUMP_SIZE >> 20):
        if not (chunk := source.read(1 << 20)):
            return
        yield chunk
    raise CaptureError(f"it is a dump of more than {MAX_DUMP_SIZE >> 20} MiB")


def _internals(dump: Any) -> list[Connection]:
    if not isinstance(_object(dump).get("PeerConnections"), dict):
        raise CaptureError("it is JSON, but not a dump of chrome://webrtc-internals")
    connections = []
    for fields in map(_object, dump["PeerConnections"].values()):
        log = fields.get("updateLog")
        entries = map(_object, log if isinstance(log, list) else ())
        connection = Connection(
            [_entry(e.time or None, e.get("type"), e.get("value")) for e in entries]
        )
        columns: defaultdict[str, dict[str, Stat]] = defaultdict(dict)
        for key, column in _object(fields.get("stats")).items():
            identifier, _, name = key.rpartition("-")
            if _object(column).text("statsType") in _WANTED and not name.endswith("]"):
                columns[identifier][name] = Stat(column)
        connection.stats.update((key, rows) for key, own in columns.items() if (rows := _rows(own)))
        connections.append(connection)
    return connections


def _rows(columns: dict[str, Stat]) -> list[Stat]:
    """A field that appeared late has fewer values, and they are the last ones."""
    values = {name: _decoded(column.get("values")) for name, column in columns.items()}
    values = {name: own for name, own in values.items() if isinstance(own, list) and own}
    if not values:
        return []
    longest = max(values, key=lambda name: len(values[name]))
    rows = [Stat(type=columns[longest].text("statsType")) for _ in values[longest]]
    with suppress(ValueError):  # Old versions time only the first and the last.
        start, end = (
            datetime.fromisoformat(columns[longest].text(name)).timestamp() * 1000
            for name in ("startTime", "endTime")
        )
        for index, row in enumerate(rows):
            row["timestamp"] = start + (end - start) * index / max(len(rows) - 1, 1)
    for name, own in values.items():
        for row, value in zip(reversed(rows), reversed(own), strict=False):
            row[name] = value
    return rows


def _rtcstats(text: str) -> list[Connection]:
    """Each line is a name, a connection, a value and the milliseconds since the line above."""
    connections: defaultdict[str, Connection] = defaultdict(Connection)
    time = 0.0
    for line in map(_decoded, text.split("\n")):
        if not isinstance(line, list) or len(line) < 4:
            continue
        name, key, value, *_, step = line
        time += (_number(step) or 0) / 1000
        if not isinstance(name, str):
            raise CaptureError("it is a compressed dump of rtcstats.js; use Chrome's own download")
        if name == "getStats" and isinstance(key, str):
            for identifier, stat in _object(value).items():
                if _object(stat).text("type") in _WANTED:
                    connections[key].stats[identifier].append(Stat(stat))
        elif isinstance(key, str) and not name.startswith(("navigator.", "MediaStream")):
            connections[key].log.append(_entry(time, name, value))
    return list(connections.values())


def _entry(time: float | None, name: Any, value: Any) -> Entry:
    return Entry(time, str(name).lower().removeprefix("on"), _decoded(value))


def _decoded(value: Any) -> Any:
    """Values are often JSON inside a string."""
    with suppress(ValueError, TypeError):
        return json.loads(value)
    return value


def _object(value: Any) -> Stat:
    return Stat(value) if isinstance(value, dict) else Stat()


def _number(value: Any) -> float | None:
    with suppress(ValueError, TypeError, OverflowError):
        return number if abs(number := float(value)) < 1e15 else None
    return None
