"""Undoes what consoles, loggers, terminals and web forms do to the lines of a description.

Each repair is chosen by what was done to the first two lines, `v=0` and `o=`, which every
description has. So text that is whole is never touched. Lines keep their numbers.
"""

import base64
import html
import re
from contextlib import suppress
from urllib.parse import unquote, unquote_plus

_ESCAPE = re.compile(r"\x1b\[[0-9;]{0,32}[mK~]")
"""Colours, the erasure that grep adds to them, and the brackets of a paste."""
_INVISIBLE = {0xA0: " ", 0x200B: None, 0xFEFF: None, 0x2028: "\n", 0x201C: '"', 0x201D: '"'}
_SIGN = r"[↵⏎␍␊␤¶]|\^[MJ]\$?|#01[25]|\\x0[ad]|\\u000[ad]|\\01[25]|<(?:CR|LF|CRLF|br ?/?)>"
"""A line end made visible: by Chrome's console, `cat -A`, syslog, or a page."""
_SIGNED_START = re.compile(rf"v=0[ \r\n]{{0,4}}(?:{_SIGN})", re.I)
_SIGNED_END = re.compile(rf"\r?\n?(?:(?:{_SIGN})\r?){{1,2}}\n?", re.I)
_FORM_START = re.compile(r"v(?:=|%3D)0%0[AD]", re.I)
_ENTITY_START = re.compile(r"v(?:=|&#61;|&#x3D;)0&#(?:1[03]|x0?[AD]);", re.I)
_BASE64 = re.compile(r"""["']?((?:eyJ|dj0w)[A-Za-z0-9+/_\s-]+)=*["']?""")
"""Of JSON or of `v=0`, as Pion's examples pass descriptions about."""
_ONE_LINE_START = re.compile(r"v=0 {1,2}o=")
_FIELD = r"a=[a-z]|m=[a-z]+ \d|o=\S+ \d+ \d+ |c=IN |s=|t=\d+ \d|b=[a-z]+:|v=0(?![\w.])"
_LOST_BREAK = re.compile(rf" (?={_FIELD})", re.I)
_LINE = re.compile(_FIELD, re.I)
_LINE_WITHIN = re.compile(r"(?<![\w=])(?:a=[a-z]|m=[a-z]+ \d|o=\S{1,64} \d+ \d+ |v=0(?![\w.]))")
_QUOTES = ('"', "'")
_WIDTHS = range(40, 500)


def restore_text(text: str) -> str:
    """The text with real line ends, and without what a terminal or a form has added."""
    text = _ESCAPE.sub("", text)
    if not text.isascii():
        text = text.translate(_INVISIBLE)
    if encoded := _BASE64.fullmatch(text.strip()):
        with suppress(ValueError):
            return base64.urlsafe_b64decode(encoded[1] + "==").decode()
    if _FORM_START.search(text):
        return unquote(text) if "%20" in text or " IN IP" in text else unquote_plus(text)
    if _ENTITY_START.search(text):
        return html.unescape(text)
    if _SIGNED_START.search(text):
        return _SIGNED_END.sub("\n", text)
    if start := _ONE_LINE_START.search(text):
        return text[: start.start()] + _LOST_BREAK.sub("\n", text[start.start() :])
    return text


def strip_margins(lines: list[str], before: str) -> list[str]:
    """Takes from each line what a logger, a pager or a box has put on either side of it.

    `lines` start at `v=0`, and `before` stood to its left. Other lines of a log become blank.
    """
    second = next((line for line in lines[1:] if line.strip()), "")
    if not _LINE.match(second.lstrip()) and (before.strip() or _LINE_WITHIN.search(second)):
        starts = (_LINE_WITHIN.search(line) for line in lines[1:])
        lines = [lines[0], *(start.string[start.start() :] if start else "" for start in starts)]
    after = lines[0][3:].strip()
    if not (after and (before.endswith(_QUOTES) or second.rstrip().endswith(after))):
        return lines
    if before.endswith(_QUOTES):
        lines = [line.partition(before[-1])[0].rstrip() for line in lines]
        return [line.removesuffix("\\n").removesuffix("\\r") for line in lines]
    return [line.rstrip().removesuffix(after) for line in lines]


def join_wrapped(lines: list[str]) -> list[str]:
    """Joins the lines that a terminal broke at its last column. Continuations become blank."""
    rows = [line.rstrip("\r") for line in lines]
    width = max(map(len, rows))
    if width not in _WIDTHS:
        return lines
    pieces: list[list[str]] = []
    open_line: list[str] | None = None
    for row in rows:
        if open_line and not _LINE.match(row):
            open_line.append(row.ljust(width))
            pieces.append([])
        else:
            pieces.append(open_line := [row.ljust(width)])
        if len(row) < width - 1:  # A space in the last column is not always copied.
            open_line = None
    return ["".join(piece) for piece in pieces]
