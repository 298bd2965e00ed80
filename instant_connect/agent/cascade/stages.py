"""The four models of a cascade. All but the detector are awaited, so they can run anywhere."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from instant_connect.agent.model import Word

MAX_REPLY = 80
"""Tokens."""

Messages = Sequence[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Speech:
    """PCM, and its words with times from its start."""

    pcm: bytes
    words: tuple[Word, ...]


class Chat(Protocol):
    """A chat model, with one instance's prompt cache."""

    def fill(self, messages: Messages) -> float:
        """The share of its context that these would take."""

    async def prefill(self, messages: Messages) -> None: ...

    def reply(self, messages: Messages) -> AsyncGenerator[str, None]:
        """Text, in pieces of any size."""


@dataclass(frozen=True, slots=True)
class Stages:
    """`detector` and `chat` make one for each instance. A detector says whether a frame has a
    voice in it."""

    detector: Callable[[], Callable[[bytes], bool]]
    recognise: Callable[[bytes], Awaitable[str]]
    chat: Callable[[], Chat]
    synthesise: Callable[[str], Awaitable[Speech]]


def estimate_fill(messages: Messages, context: int) -> float:
    """For a context of so many tokens. It errs on the safe side, and needs no tokeniser."""
    return sum(len(message["content"]) / 3.5 + 5 for message in messages) / (context - MAX_REPLY)


def spread(text: str, start: float, end: float) -> tuple[Word, ...]:
    """Times by the words' lengths, where a model gives none."""
    words, step = [], (end - start) / max(len("".join(text.split())), 1)
    for word in text.split():
        words.append(Word(word, start, start := start + step * len(word)))
    return tuple(words)
