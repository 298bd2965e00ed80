"""Shortens a conversation by quoting it. A small model's summary loses names, or invents some."""

import re
from collections.abc import Iterable

from instant_connect.agent.model import Speaker

_QUOTE = "The user said: "
_LONGEST = 160
_WEIGHTS = (
    (re.compile(r"\b(name is|name's|call me|called|remember)\b", re.I), 4),
    (re.compile(r"\b(I am|I'm|[Tt]his is) [A-Z]"), 3),
    (re.compile(r"\bmy name\b(?!\?)", re.I), 2),
    (re.compile(r"(?<=[\w,] )[A-Z][a-z]|\d"), 2),
    (re.compile(r"\b(I|my|we|our)\b", re.I), 1),
    (re.compile(r"[^?]$"), 1),
)


def quote_facts(summary: str, turns: Iterable[tuple[Speaker, str]], size: int) -> str:
    """The user's sentences that most likely hold a fact, from `turns` and the quotes in an earlier
    summary, in at most `size` characters. Of two that are alike the newer stays."""
    lines = [line for line in summary.splitlines() if line.startswith(_QUOTE)]
    for speaker, text in turns:
        if speaker == "user":
            sentences = re.split(r"(?<=[.!?]) ", " ".join(text.split()))
            lines += [_QUOTE + sentence[:_LONGEST] for sentence in sentences]
    lines = list(dict.fromkeys(lines))
    kept = set()
    for line in sorted(lines, key=_weight)[::-1]:
        if len(line) < size:
            kept.add(line)
            size -= len(line) + 1
    return "\n".join(line for line in lines if line in kept)


def _weight(line: str) -> int:
    sentence = line.removeprefix(_QUOTE)
    return sum(weight for pattern, weight in _WEIGHTS if pattern.search(sentence))
