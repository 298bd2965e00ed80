"""Finds the lines of a description in text as people paste it: from a console, a log or a chat."""

import json
import re
from typing import BinaryIO, Literal

from warp.sdp.error import SdpError
from warp.sdp.mangled import restore_text, strip_margins

MAX_SIZE = 512 * 1024
"""Characters. A browser's video section, the longest kind, has about 5,000."""
MAX_LINES = 16384
"""A line costs far more than a character, and a server reads it on its event loop."""

Type = Literal["offer", "answer"]

_TYPES: dict[str, Type] = {"offer": "offer", "answer": "answer", "pranswer": "answer"}
_TYPE = re.compile(r"""\btype\\*["']?\s{0,9}[:=]\s{0,9}\\*["']?(offer|answer|pranswer)\b""", re.I)
_START = re.compile(r"(?:(?<![\w=])|(?<=sdp=))v=0(?=[ \t]*(?:[\r\n]|\Z)|\\+[rn])", re.I)
_START_IN_MARGINS = re.compile(r"(?<![\w=])v=0[^\w\n][^\n]{0,200}\n[^\n]{0,400}?(?<!\w)o=")
_CUT_SHORT = re.compile(r"""(?:\n|\\n)[a-z]=[^\n\\]{0,400}(?:…|["']\.\.\. \d+ more char)""")
_AS_SENT = re.compile(r"v=[0-9]\r\no=")
_ESCAPED_BREAK = re.compile(r"(?<!\\)(\\+)(?:r\1n|[rn])")
_JOINT = re.compile(r"""(?<=\\n)(["'])\s*(?:\+\s*)?\1""")
_LITERAL_MARKS = ("'", '"', "`")


def read_text(file: BinaryIO) -> str:
    """The text of a saved description: UTF-8, or the UTF-16 that PowerShell writes."""
    data = file.read(4 * (MAX_SIZE + 2))
    return data.decode(json.detect_encoding(data), "replace")


def unwrap(text: str) -> tuple[list[str], int, Type | None]:
    """Returns the lines from `v=0` on, the number of the first, and the type if the text has it."""
    if len(text) > MAX_SIZE:
        raise SdpError(f"the description is longer than {MAX_SIZE} characters", code="too-large")
    if _AS_SENT.match(text) and text.isascii() and "\x1b" not in text:
        return _split(text), 1, None
    text = restore_text(text)
    if cut := _CUT_SHORT.search(text):
        problem = "the console or logger has cut the description short here; print all of it"
        raise SdpError(problem, text.count("\n", 0, cut.start()) + 1)
    start = _START.search(text) or _START_IN_MARGINS.search(text)
    if start is None:
        raise _no_start(text)
    before, body = text[: start.start()], text[start.start() :]
    if body[3:].lstrip(" \t").startswith("\\") and not _is_one_record_a_line(body):
        body, after = _unescape(body, before[-1:])
        return _split(body), 1, _find_type(before + after)
    above = _split(before)
    if before.endswith(_LITERAL_MARKS) and "\n" in (literal := body.partition(before[-1])[0]):
        body = literal
    return strip_margins(_split(body), above[-1]), len(above), _find_type(before)


def _is_one_record_a_line(body: str) -> bool:
    """A logger that writes JSON, as Docker's does, makes a record of each line that it is given."""
    first, _, rest = body.partition("\n")
    return "o=" not in first and rest.startswith("{")


def _split(text: str) -> list[str]:
    """Not `splitlines`, which also breaks at characters that an editor does not count."""
    end = "\n" if "\n" in text else "\r"
    if text.count(end) > MAX_LINES:
        raise SdpError(f"there are more than {MAX_LINES} lines", code="too-large")
    return text.split(end)


def _find_type(text: str) -> Type | None:
    found = _TYPE.search(text)
    return _TYPES[found[1].lower()] if found else None


def _unescape(body: str, opening: str) -> tuple[str, str]:
    """Undoes a string literal of JSON, JavaScript or Python. Returns it and what follows it."""
    # Node and Python print a long string as one literal for each line.
    body, after = _JOINT.sub("", body), ""
    if opening == '"':
        try:
            decoded, end = json.JSONDecoder().raw_decode('"' + body)
        except ValueError:
            pass
        else:
            if "\n" in decoded or "\r" in decoded:
                body, after = decoded, body[end - 1 :]
                if _START.search(after):
                    raise several_descriptions(None)
                return body, after
    if opening in _LITERAL_MARKS:
        body, _, after = body.partition(opening)
        if _START.search(after):
            raise several_descriptions(None)
    # An escaped break at the end of a real line is one break.
    lines = (_ESCAPED_BREAK.sub("\n", line).rstrip().rstrip("\\") for line in _split(body))
    return "\n".join(line.rstrip() for line in lines).replace("\\/", "/"), after


def several_descriptions(line: int | None) -> SdpError:
    return SdpError("a second description starts here; give each one by itself", line)


def _no_start(text: str) -> SdpError:
    if not text.strip():
        return SdpError("the description is empty", 1, "not-sdp")
    if "\0" in text:
        return SdpError("this is binary data or UTF-16, and SDP is UTF-8 text", 1, "not-sdp")
    if "v=0o=" in text:
        return SdpError("the line breaks have been lost; copy the description again", 1, "not-sdp")
    if "a=ice-ufrag:" in text:
        return SdpError("the start has been lost; copy it from the line 'v=0' on", 1, "not-sdp")
    return SdpError("this is not SDP, which starts with the line 'v=0'", 1, "not-sdp")
