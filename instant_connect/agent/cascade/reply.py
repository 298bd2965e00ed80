"""One reply, from its first token to its last frame. Text, sound and playing overlap."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import asdict
from typing import Any, Self

from instant_connect.agent.cascade.sound import pack, unpack
from instant_connect.agent.cascade.stages import Speech
from instant_connect.agent.model import FRAME, FRAME_BYTES, Utterance, Word
from instant_connect.agent.state import read_utterance

FIRST_PHRASE, PHRASE = 4, 14
"""The most words that are synthesised together. The first phrase is what the user waits for."""

_BYTES_A_SECOND = FRAME_BYTES / FRAME
_BREAK = re.compile(r"(?<!\bMr)(?<!\bMrs)(?<!\bMs)(?<!\bDr)(?<!\bSt)[,;:.!?]['\")]*$")
_MARKUP = re.compile(r"[*#`_]+")


class Reply:
    def __init__(self) -> None:
        self.said: Utterance | None = None
        """None until its first frame has been taken."""
        self.marks: dict[str, float] = {}
        """When each stage of its first sound ended, on the loop's clock."""
        self.filler = False
        self._unvoiced: deque[str] = deque()
        self._writing = False
        self._more = asyncio.Event()
        self._pcm = bytearray()
        self._words: deque[Word] = deque()
        """Those in `_pcm`, which begins at `_position` on their clock."""
        self._position = 0.0

    @property
    def left(self) -> float:
        """Seconds of sound, which is infinite while more is being made."""
        return float("inf") if self._writing or self._unvoiced else len(self._pcm) / _BYTES_A_SECOND

    def add_text(self, text: str) -> None:
        self._unvoiced += _MARKUP.sub("", text).split()
        self._more.set()

    def add_speech(self, speech: Speech) -> None:
        offset = self._position + len(self._pcm) / _BYTES_A_SECOND
        self._words += (Word(w.text, w.start + offset, w.end + offset) for w in speech.words)
        self._pcm += speech.pcm

    def write(self, pieces: AsyncGenerator[str, None]) -> Awaitable[None]:
        self._writing = True
        return self._write(pieces)

    async def _write(self, pieces: AsyncGenerator[str, None]) -> None:
        partial = ""
        async with aclosing(pieces):
            async for piece in pieces:
                self._mark("first_token")
                *whole, partial = re.split(r"\s", partial + piece)
                self.add_text(" ".join(whole))
        self._writing = False
        self.add_text(partial)

    async def voice(self, synthesise: Callable[[str], Awaitable[Speech]]) -> None:
        while self._writing or self._unvoiced:
            if not (phrase := self._next_phrase()):
                self._more.clear()
                await self._more.wait()
                continue
            self._mark("first_phrase")
            self.add_speech(await synthesise(" ".join(phrase)))
            self._mark("synthesis")
            for _ in phrase:
                self._unvoiced.popleft()

    def take(self, now: float) -> bytes | None:
        """The next frame, if it is ready. A word counts as said once half of it has left."""
        if not self._pcm or (len(self._pcm) < FRAME_BYTES and self.left > FRAME):
            return None
        frame = bytes(self._pcm[:FRAME_BYTES]).ljust(FRAME_BYTES, b"\0")
        del self._pcm[:FRAME_BYTES]
        shift, self._position = now - self._position, self._position + FRAME
        self.said = said = self.said or Utterance("assistant", now)
        words = []
        while self._words and (not self._pcm or _middle(self._words[0]) <= self._position):
            word = self._words.popleft()
            words.append(Word(word.text, word.start + shift, word.end + shift))
        if words:
            self.said = Utterance("assistant", said.start, (*said.words, *words))
        return frame

    def carry(self, seconds: float) -> dict[str, Any]:
        """Whole words' sound for up to so long, in which the next instance voices the rest."""
        words, size = list(self._words), len(self._pcm)
        if size > seconds * _BYTES_A_SECOND:
            words = [word for word in words if word.end <= self._position + seconds]
            end = words[-1].end - self._position if words else 0
            size = 2 * round(end * _BYTES_A_SECOND / 2)
        rest = [word.text for word in self._words][len(words) :]
        return {
            "said": self.said and asdict(self.said),
            "pcm": pack(self._pcm[:size]),
            "words": [(w.text, w.start - self._position, w.end - self._position) for w in words],
            "text": " ".join([*rest, *self._unvoiced]),
        }

    @classmethod
    def carried(cls, fields: dict[str, Any]) -> Self:
        reply = cls()
        reply.said = fields["said"] and read_utterance(fields["said"])
        reply.add_speech(Speech(unpack(fields["pcm"]), tuple(Word(*w) for w in fields["words"])))
        reply.add_text(fields["text"])
        return reply

    def _next_phrase(self) -> list[str]:
        # With little sound in hand, a long phrase would come too late.
        ahead = len(self._pcm) / _BYTES_A_SECOND
        most = min(FIRST_PHRASE + int(4 * ahead), PHRASE)
        phrase = []
        for word in self._unvoiced:
            phrase.append(word)
            if len(phrase) == most or _BREAK.search(word):
                return phrase
        return [] if self._writing else phrase

    def _mark(self, stage: str) -> None:
        self.marks.setdefault(stage, asyncio.get_running_loop().time())


def _middle(word: Word) -> float:
    return (word.start + word.end) / 2
