"""Turn-taking rules over four separate models, behind the interface of a duplex one.

the user pauses     -> recognise, and draft a reply; more speech discards the draft
the pause lasts     -> the turn is over, and the draft is the reply
a voice over ours   -> a hum changes nothing. Anything else holds the reply at once; its words
                       then cut it, unless they only acknowledge, and it goes on
"""

import asyncio
import logging
import re
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from instant_connect.agent.cascade.hearing import Hearing
from instant_connect.agent.cascade.reply import Reply
from instant_connect.agent.cascade.stages import Messages, Speech, Stages, spread
from instant_connect.agent.model import (
    FRAME,
    FRAME_BYTES,
    Budget,
    Context,
    Delegation,
    Emit,
    Result,
    Speaker,
    Utterance,
)
from instant_connect.agent.transcript import is_acknowledgement

FILLER = "Let me check."
FAILED = "Sorry, I could not find that out."
LATE = "About your earlier question:"

_ONSET, _PRE_ROLL = 3, 15
"""Frames: so many voiced ones start an utterance, which begins with the last so many."""
_NEARLY_DONE = 0.3
_ABSENT = 1.0
_CARRIED = 1.4
"""Seconds of sound that a handover has room for."""
_CUES = re.compile(
    r"\b(look (\w+ )?up|find out|check|search|calculate|work out|think about|weather|book|order"
    r"|what time|the time|what day|the date|how (much|many))\b",
    re.I,
)

log = logging.getLogger(__name__)


def asks_for_work(text: str) -> bool:
    """A rule by cue words, since a chat model this small cannot tell what it does not know."""
    return bool(_CUES.search(text))


class Cascade:
    """A `DuplexModel`. The `greeting` is sound, so that it is ready at a call's first packet.
    `delegates` says which of the user's turns go to the delegate."""

    def __init__(
        self,
        stages: Stages,
        emit: Emit,
        *,
        greeting: Speech | None = None,
        delegates: Callable[[str], bool] | None = None,
    ) -> None:
        self.fill = 0.0
        self._stages, self._emit = stages, emit
        self._greeting, self._delegates = greeting, delegates
        self._chat = stages.chat()
        self._detect = stages.detector()
        self._context = Context("")
        self._active = False
        self._recent: deque[tuple[bytes, bool]] = deque(maxlen=_PRE_ROLL)
        self._hearing: Hearing | None = None
        self._closing: list[Hearing] = []
        self._draft: Reply | None = None
        self._reply: Reply | None = None
        self._held = False
        self._owed = False
        """The user's last turn has had no sound in answer."""
        self._waiting_since = self._spoke_until = self._time = self._heard_at = 0.0
        self._results: deque[Result] = deque()
        self._tasks: dict[asyncio.Future[None], object] = {}
        """Each with what it works for."""

    @property
    def busy(self) -> bool:
        return bool(self._hearing or self._closing or self._reply or self._owed)

    async def prefill(self, context: Context) -> None:
        await self._chat.prefill(self._fit(context))

    def resume(self, context: Context, carried: Mapping[str, Any] | None) -> None:
        self._active = True
        self._set_context(context)
        if carried is None and self._greeting:
            self._reply = Reply()
            self._reply.add_speech(self._greeting)
        elif carried:
            self._hearing = carried["hearing"] and Hearing.carried(carried["hearing"])
            self._heard_at = self._hearing.voiced_at if self._hearing else 0.0
            self._owed, self._held = carried["owed"], carried["held"]
            self._results += (Result(*result) for result in carried["results"])
            for start, end, text in carried["closing"]:
                self._finish(Hearing(start, end, bytearray(), text), answer=False)
            if carried["reply"]:
                self._reply = self._voiced(Reply.carried(carried["reply"]))
        self._start(self.prefill(self._context), self._chat)

    def suspend(self) -> dict[str, Any]:
        self._active = False
        for task in self._tasks:
            task.cancel()
        hearing, reply = self._hearing, None if self._owed else self._reply
        ours = 0 if not reply or self._held else _CARRIED / 2 if hearing else _CARRIED
        return {
            "hearing": hearing and hearing.carry(_CARRIED - ours),
            "closing": [(each.start, each.voiced_at, each.text) for each in self._closing],
            "reply": reply and reply.carry(ours),
            "owed": self._owed,
            "held": self._held,
            "results": [(result.request, result.text) for result in self._results],
        }

    def hear(self, frame: bytes, now: float) -> None:
        self._time = self._heard_at = now
        self._take(frame, self._detect(frame), now)

    def _take(self, frame: bytes, voiced: bool, now: float) -> None:
        if hearing := self._hearing:
            hearing.add(frame, voiced, now)
        else:
            self._recent.append((frame, voiced))
            if not (self._active and sum(v for _, v in list(self._recent)[-_ONSET:]) == _ONSET):
                return
            hearing = self._hearing = Hearing(now - _ONSET * FRAME, now, bytearray())
            while self._recent:
                hearing.add(*self._recent.popleft(), now)
            self._emit(hearing.utterance())
        if voiced:
            self._discard_draft()
            hearing.marks.clear()
            self._hold(hearing, now)
        elif hearing.paused:
            hearing.marks.setdefault("pause", _clock())
        if hearing.ended:
            self._hearing = None
            self._finish(hearing)
        elif hearing.too_long and not hearing.paused:
            self._hearing = Hearing(now, now, bytearray(), open_frames=hearing.open_frames)
            self._emit(self._hearing.utterance())
            self._closing.append(hearing)
            self._stop(hearing)
            self._start(self._close(hearing), hearing)
        elif hearing.wants_recognition and hearing not in self._tasks.values():
            self._start(self._follow(hearing), hearing)

    def speak(self, now: float) -> bytes | None:
        self._time = now
        if self._hearing and now > self._heard_at + _ABSENT:  # It stopped sending, so speaking too.
            self._take(bytes(FRAME_BYTES), False, now)
        if not (self._reply or self._hearing or self._closing):
            self._reply = self._compose(None) if self._owed else self._report()
        reply = self._reply
        if not reply or self._held or (self._hearing and not reply.said):
            return None
        before, frame = reply.said, reply.take(now)
        if reply.said and not before:
            self._begun(reply)
        if not reply.left:
            self._end_reply(interrupted=False)
        elif reply.said and reply.said is not before:
            self._emit(reply.said)
        return frame

    def read(self, text: str, now: float) -> None:
        self._time = now
        self._end_reply(interrupted=True)
        self._discard_draft()
        self._emit(Utterance("user", now, spread(text, now, now), done=True))
        self._add_turn("user", text)
        self._owed, self._waiting_since = True, _clock()

    def deliver(self, result: Result) -> None:
        self._results.append(result)

    def _hold(self, hearing: Hearing, now: float) -> None:
        reply = self._reply
        if reply and reply.said and hearing.spoken and not self._held and reply.left > _NEARLY_DONE:
            self._held = True
            self._emit(Budget("interruption", {"detection": now - hearing.start}))

    def _is_turn(self, hearing: Hearing) -> bool:
        speaking = bool(self._reply and self._reply.said) or self._spoke_until > hearing.voiced_at
        return bool(hearing.text) and not (speaking and is_acknowledgement(hearing.text))

    async def _recognise(self, hearing: Hearing) -> None:
        size = len(hearing.pcm)
        try:
            if hearing.spoken or not (self._reply and self._reply.said):
                heard = await self._stages.recognise(bytes(hearing.pcm))
                hearing.text = f"{hearing.prefix} {heard}".strip()
        except Exception:
            log.exception("recognition failed")
        hearing.recognised = size

    async def _follow(self, hearing: Hearing) -> None:
        while hearing.wants_recognition:
            await self._recognise(hearing)
            self._emit(hearing.utterance())
            if self._is_turn(hearing) and (hearing.understood or len(hearing.text.split()) > 2):
                self._end_reply(interrupted=True)
        if hearing.understood and self._is_turn(hearing) and not self._closing:
            hearing.marks["recognition"] = _clock()
            self._draft = self._compose(hearing)

    async def _close(self, hearing: Hearing) -> None:
        await self._recognise(hearing)
        self._closing.remove(hearing)
        self._finish(hearing, answer=False)

    def _finish(self, hearing: Hearing, answer: bool = True) -> None:
        self._emit(hearing.utterance(done=True))
        draft, self._draft = self._draft, None
        if self._is_turn(hearing):
            self._end_reply(interrupted=True)
            self._add_turn("user", hearing.text)
            self._owed, self._waiting_since = True, _clock() - (self._time - hearing.voiced_at)
            if answer and draft:
                self._reply, draft = draft, None
        self._stop(draft)
        self._held = False

    def _compose(self, hearing: Hearing | None) -> Reply:
        """An answer to the user's last turn, or to what is being heard."""
        context, reply = self._context, Reply()
        if hearing:
            context = replace(context, turns=(*context.turns, ("user", hearing.text)))
            reply.marks |= hearing.marks
        if self._delegates and self._delegates(_request(context)):
            reply.filler = True
            reply.add_text(FILLER)
        else:
            self._start(reply.write(self._chat.reply(self._fit(context))), reply)
        return self._voiced(reply)

    def _report(self) -> Reply | None:
        if not self._results:
            return None
        result, reply = self._results.popleft(), Reply()
        if result.request != _request(self._context):
            reply.add_text(LATE)
        reply.add_text(result.text or FAILED)
        return self._voiced(reply)

    def _voiced(self, reply: Reply) -> Reply:
        self._start(reply.voice(self._stages.synthesise), reply)
        return reply

    def _begun(self, reply: Reply) -> None:
        if self._owed and self._waiting_since:
            stages: dict[str, float] = {}
            last = self._waiting_since
            for stage in "pause", "recognition", "first_token", "first_phrase", "synthesis":
                if stage in reply.marks:
                    stages[stage] = max(reply.marks[stage] - last, 0)
                    last += stages[stage]
            stages["end_of_turn"] = _clock() - last
            self._emit(Budget("filler" if reply.filler else "reply", stages))
        if reply.filler:
            self._emit(Delegation(_request(self._context)))
        self._owed = False

    def _end_reply(self, *, interrupted: bool) -> None:
        reply, self._reply, self._held = self._reply, None, False
        self._stop(reply)
        if reply and reply.said:
            self._emit(replace(reply.said, done=True, interrupted=interrupted))
            if not interrupted:
                self._spoke_until = reply.said.end
            if reply.said.words:
                self._add_turn("assistant", reply.said.text)
            if not interrupted:
                self._start(self.prefill(self._context), self._chat)
        elif reply and not interrupted:  # The model had nothing to say.
            self._owed = False

    def _add_turn(self, speaker: Speaker, text: str) -> None:
        self._set_context(replace(self._context, turns=(*self._context.turns, (speaker, text))))

    def _set_context(self, context: Context) -> None:
        self._context, self.fill = context, self._chat.fill(context.as_chat())

    def _fit(self, context: Context) -> Messages:
        """If a compaction is late, the oldest turns are left out."""
        while len(context.turns) > 1 and self._chat.fill(context.as_chat()) > 1:
            context = replace(context, turns=context.turns[1:])
        return context.as_chat()

    def _start(self, work: Awaitable[None], owner: object) -> None:
        task = asyncio.ensure_future(work)
        self._tasks[task] = owner
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Future[None]) -> None:
        owner = self._tasks.pop(task)
        if task.cancelled() or not (error := task.exception()):
            return
        log.error("a stage of the cascade failed", exc_info=error)
        if self._active and owner is self._reply:
            self._end_reply(interrupted=True)
            self._owed = False
        elif owner is self._draft:
            self._discard_draft()

    def _discard_draft(self) -> None:
        self._stop(self._draft)
        self._draft = None

    def _stop(self, owner: object) -> None:
        for task in [task for task, each in self._tasks.items() if each is owner]:
            task.cancel()


def _request(context: Context) -> str:
    """The user's last turn, which may have come in several utterances."""
    return next((m["content"] for m in reversed(context.as_chat()) if m["role"] == "user"), "")


def _clock() -> float:
    return asyncio.get_running_loop().time()
