"""SDP's outline: a session block and media blocks of attributes, each with its line number."""

from dataclasses import dataclass

from warp.sdp.error import SdpError, number, quote
from warp.sdp.mangled import join_wrapped
from warp.sdp.pasted import Type, several_descriptions, unwrap

MAX_SECTIONS = 256

Attribute = tuple[int, str]
"""A line's number, and what follows the colon."""

_OTHER_FIELDS = frozenset("siuepcbtrzk")


class Block:
    """The lines under one `m=` line, or above the first."""

    __slots__ = ("attributes", "formats", "kind", "line", "mid", "port", "protocol")

    def __init__(self, line: int) -> None:
        self.line = line
        self.attributes: dict[str, list[Attribute]] = {}
        self.kind = self.protocol = self.mid = ""
        self.port = 0
        self.formats: list[str] = []

    def last(self, name: str) -> Attribute | None:
        """Of an attribute that should stand once, browsers take the last."""
        found = self.attributes.get(name)
        return found[-1] if found else None

    def every(self, name: str) -> list[Attribute]:
        return self.attributes.get(name, [])

    def line_of(self, name: str) -> int:
        """The attribute's line, or else the block's."""
        found = self.attributes.get(name)
        return found[0][0] if found else self.line

    @property
    def rejected(self) -> bool:
        """Port 0 rejects, unless the section only waits to be bundled (RFC 9143 §6)."""
        return self.port == 0 and "bundle-only" not in self.attributes


@dataclass(slots=True)
class Document:
    session: Block
    media: list[Block]
    origin: list[str]
    """The fields of the `o=` line."""
    type: Type | None
    tolerated: list[SdpError]
    """Faults that Chromium reads past, and so do we. `warp lint` warns of them."""


def outline(text: str) -> Document:
    """Text above `v=0` and below the last SDP line is ignored; text in between is an error."""
    lines, first, type = unwrap(text)
    try:
        return _outline(lines, first, type)
    except SdpError as error:
        if error.code != "malformed" or (joined := join_wrapped(lines)) is lines:
            raise
        return _outline(joined, first, type)


def _outline(lines: list[str], first: int, type: Type | None) -> Document:
    document = Document(Block(first), [], [], type, [])
    attributes = document.session.attributes
    stray: Attribute | None = None
    for at, line in enumerate(lines[1:], first + 1):
        line = line.strip()
        if line[1:2] != "=":
            if line and stray is None:
                stray = at, line
            continue
        field = line[0]
        if field == "a" or field == "A":
            name, _, value = line[2:].partition(":")
            attributes.setdefault(name.lower(), []).append((at, value.lstrip()))
        else:
            attributes = _read_field(document, line, at).attributes
        if stray:
            raise _not_a_line(*stray)
    if stray and not document.media:
        raise _not_a_line(*stray)
    return document


def _read_field(document: Document, line: str, at: int) -> Block:
    """Reads a line that is no attribute. Returns the block that the next one belongs to."""
    field = line[0].lower()
    if field == "m":
        if len(document.media) == MAX_SECTIONS:
            raise SdpError(f"there are more than {MAX_SECTIONS} m= sections", at, "too-large")
        document.media.append(_media_block(line, at))
    elif field == "o":
        document.origin = line[2:].split()
    elif field == "v":
        raise several_descriptions(at)
    elif field not in _OTHER_FIELDS:
        if not (document.media and line[0].islower()):
            raise _not_a_line(at, line)
        problem = f"SDP has no field {quote(line[:2])}, so the line is ignored"
        document.tolerated.append(SdpError(problem, at, "unknown-field"))
    return document.media[-1] if document.media else document.session


def _media_block(line: str, at: int) -> Block:
    fields = line[2:].split()
    if len(fields) < 4 or not "".join(fields).isprintable():
        raise SdpError(f"expected 'm=KIND PORT PROTOCOL FORMAT...', not {quote(line)}", at)
    block = Block(at)
    block.kind = fields[0].lower()
    block.port = number(fields[1].partition("/")[0], "the port", 0xFFFF, at)
    block.protocol = fields[2].upper()
    block.formats = fields[3:]
    return block


def _not_a_line(at: int, line: str) -> SdpError:
    return SdpError(f"{quote(line)} is not an SDP line; was it wrapped, or has it a prefix?", at)
