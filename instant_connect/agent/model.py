"""What the runtime asks of a model that listens and speaks at once.

Times are seconds on the conversation's clock, which goes on across a move to another process.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

RATE = 16000
FRAME = 0.02
FRAME_BYTES = 640
"""Audio is mono PCM of 16 bits, both ways."""

Speaker = Literal["user", "assistant"]


@dataclass(frozen=True, slots=True)
class Word:
    text: str
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class Utterance:
    """All the words so far of one stretch of speech. It replaces the last one that had this speaker
    and start. The assistant's has only the words whose sound has left."""

    speaker: Speaker
    start: float
    words: tuple[Word, ...] = ()
    done: bool = False
    interrupted: bool = False

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    @property
    def end(self) -> float:
        return self.words[-1].end if self.words else self.start


@dataclass(frozen=True, slots=True)
class Delegation:
    """A request for slow work. The model later gets one `Result` for it."""

    request: str


@dataclass(frozen=True, slots=True)
class Result:
    request: str
    text: str | None
    """None if the work failed."""


@dataclass(frozen=True, slots=True)
class Budget:
    """Where the time went. The stages, in seconds, add up to the whole wait."""

    kind: Literal["reply", "filler", "interruption"]
    """The first two run from the end of the user's speech to the first sound, and the last from
    the start of the user's speech to silence."""
    stages: Mapping[str, float]


Event = Utterance | Delegation | Budget
Emit = Callable[[Event], None]


@dataclass(frozen=True, slots=True)
class Context:
    """What a model knows of the conversation."""

    instructions: str
    summary: str = ""
    turns: tuple[tuple[Speaker, str], ...] = ()

    def as_chat(self) -> list[dict[str, Any]]:
        """As the `messages` of a chat completion."""
        earlier = f"\n\nEarlier in this call:\n{self.summary}" if self.summary else ""
        messages = [{"role": "system", "content": self.instructions + earlier}]
        for speaker, text in self.turns:
            if messages[-1]["role"] == speaker:  # Many templates insist that the roles alternate.
                messages[-1]["content"] += f" {text}"
            else:
                messages.append({"role": speaker, "content": text})
        return messages


class DuplexModel(Protocol):
    """One instance serves one call, until a replacement takes over. It is made with an `Emit`.

    All methods run on the loop that carries the audio, so none may compute: inference belongs on a
    thread or another machine. Before `resume` an instance only listens, and emits nothing.
    """

    @property
    def fill(self) -> float:
        """How much of its context is used, from 0 to 1."""

    @property
    def busy(self) -> bool:
        """Whether somebody speaks, or a reply is on its way. A planned switch waits for False."""

    async def prefill(self, context: Context) -> None:
        """Get ready to go on from this context. It is called again as the context grows."""

    def resume(self, context: Context, carried: Mapping[str, Any] | None) -> None:
        """Take the call. `carried` is from the last instance's `suspend`, or None in a new call."""

    def hear(self, frame: bytes, now: float) -> None:
        """Take the 20 ms of the user's audio that end now."""

    def speak(self, now: float) -> bytes | None:
        """Give the next 20 ms, or None for silence."""

    def read(self, text: str, now: float) -> None:
        """Take a turn that the user typed."""

    def deliver(self, result: Result) -> None:
        """Take a delegation's result, to use when it sees fit."""

    def suspend(self) -> dict[str, Any]:
        """Stop for good. Returns what is half heard or half said, as JSON of at most 36,000
        characters. Utterances that are not done are the next instance's to finish."""
