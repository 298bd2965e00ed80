"""Encodes PCM and sends it at the pace at which it is heard. Sans-IO.

Sound is encoded only as it leaves, so a queue of any length costs nothing ahead of time, and all of
it can be taken back. A *talkspurt* (RFC 3551 §4.1) starts when there is something to say, and ends
with two frames of silence, which push the last sound out of the encoder. Between talkspurts nothing
is sent.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

from warp.audio.codecs import Encoder, is_supported, make_encoder
from warp.audio.jitter import FRAME
from warp.audio.pcm import Format, Resampler
from warp.parameters import Codec

MAX_CATCH_UP = 0.1
"""Up to this late, frames go back to back. Past it the schedule moves, since a longer burst would
only lengthen the peer's jitter buffer."""
MAX_LIVE = 1.0
"""Seconds of live sound that may wait."""

_TAIL = 2
_CHUNK = 0.25
"""A piece shorter than this is taken for part of a stream, with more on its way."""
_RETRY = 0.005, 0.1
"""How soon a track that refused a frame is tried again: at first, and after `_SET_UP`."""
_SET_UP = 5.0
_STANDING = 25
"""Live sound that has been in the queue for so many frames in a row is delay, and no reserve."""
_EPSILON = 1e-6


class Send(Protocol):
    def __call__(self, payload: bytes, *, samples: int, marker: bool, early: bool) -> bool: ...


class Playback:
    """One piece of sound. `await` gives True once it has all been sent, or False if it is cut."""

    __slots__ = (
        "_early",
        "_format",
        "_live",
        "_pcm",
        "_waiters",
        "_whole",
        "done",
        "duration",
        "played",
    )

    def __init__(self, pcm: bytes, format: Format, early: bool, live: bool) -> None:
        self.duration = format.seconds(len(pcm))
        """Seconds."""
        self.played = 0.0
        """Seconds of it that have been sent."""
        self.done = False
        self._pcm = memoryview(pcm)
        """What has yet to go to the encoder."""
        self._format, self._early, self._live = format, early, live
        self._whole = False
        self._waiters: list[asyncio.Future[None]] = []

    def __await__(self) -> Generator[Any, None, bool]:
        if not self.done:
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            yield from waiter
        return self._whole

    def _finish(self, whole: bool) -> None:
        self.done, self._whole, self._pcm = True, whole, memoryview(b"")
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._waiters.clear()


class Player:
    """`add` pieces, and `run` after that and at `due`."""

    def __init__(self, send: Send, codecs: Callable[[], Sequence[Codec]]) -> None:
        self.due: float | None = None
        self.queued = 0.0
        self.played = 0.0
        self._send, self._codecs = send, codecs
        self._waiting: deque[Playback] = deque()
        """Pieces that have PCM left."""
        self._playing: deque[Playback] = deque()
        """Pieces of which some PCM was taken, and not all is sent."""
        self._pcm = bytearray()
        """Taken, in the encoder's format."""
        self._encoder: Encoder | None = None
        self._encodes: tuple[Codec, Format] | None = None
        self._resampler: Resampler | None = None
        self._frame: tuple[bytes, float] | None = None
        """A frame that the track has yet to take, and the seconds of sound in it."""
        self._slot: float | None = None
        """When the talkspurt's next frame should leave."""
        self._marker = self._early = self._streaming = False
        self._tail = 0
        self._spoken = 0.0
        self._refused_since: float | None = None
        self._standing: list[float] = []

    @property
    def last(self) -> Playback | None:
        pieces = self._waiting or self._playing
        return pieces[-1] if pieces else None

    def add(self, piece: Playback) -> None:
        if piece._live:
            self._drop_live(self.queued - MAX_LIVE)
        self._waiting.append(piece)
        self.queued += piece.duration

    def clear(self) -> float:
        """Returns the seconds that the talkspurt had played, if it is cut."""
        pieces = dict.fromkeys([*self._playing, *self._waiting])
        spoken = self._spoken if pieces else 0.0
        self._playing.clear()
        self._waiting.clear()
        self._pcm.clear()
        self._frame = self._resampler = None
        self.queued = self._spoken = 0.0
        if self._marker:  # It never began, so there is nothing to end.
            self._slot = self.due = self._refused_since = self._encodes = None
        for piece in pieces:
            piece._finish(whole=False)
        return spoken

    def run(self, now: float) -> None:
        if self._slot is None:
            if not self._waiting:
                return
            self._slot, self._marker, self._spoken = now, True, 0.0
        elif now - self._slot > MAX_CATCH_UP or self._refused_since is not None:
            self._slot, self._marker = now, True
        self.due = self._slot
        while self.due is not None and self.due <= now:
            self.due = self._play(self.due, now)

    def _play(self, slot: float, now: float) -> float | None:
        """Sends the frame of this slot if it can. Returns when to go on."""
        if self._frame is None:
            if self._marker and not self._choose_encoder():
                return self._retry(now)
            assert self._encoder
            size = self._encoder.format.size(FRAME)
            self._take(size)
            # A source in real time may be a moment late, which is no reason to break its sound.
            patient = self._streaming and (self._marker or self._tail == _TAIL)
            if len(self._pcm) < size and patient and now < slot + FRAME and not self._refused_since:
                return slot + FRAME
            self._frame = self._encode(self._encoder, size)
        assert self._encodes
        payload, seconds = self._frame
        samples = round(FRAME * self._encodes[0].clock_rate)
        if not self._send(payload, samples=samples, marker=self._marker, early=self._early):
            return self._retry(now)
        self._frame, self._marker, self._refused_since = None, False, None
        self._tail = _TAIL if seconds else self._tail - 1
        self._count(seconds)
        self._slot = slot + FRAME if self._tail > 0 or self._waiting else None
        return self._slot

    def _retry(self, now: float) -> float:
        if self._refused_since is None:
            self._refused_since = now
        return now + _RETRY[now - self._refused_since > _SET_UP]

    def _choose_encoder(self) -> bool:
        """At the rate of the talkspurt's first piece, so that most sound is not resampled."""
        codec = next(iter(self._codecs()), None)
        if codec is None or not is_supported(codec):
            return False
        if self._playing or not self._waiting:
            return self._encoder is not None
        if (wanted := (codec, self._waiting[0]._format)) != self._encodes:
            self._encodes, self._encoder, self._resampler = wanted, make_encoder(*wanted), None
        return True

    def _take(self, size: int) -> None:
        assert self._encoder
        while len(self._pcm) < size and self._waiting:
            piece, resampler = self._waiting[0], self._resampler
            if not (self._playing and self._playing[-1] is piece):
                self._playing.append(piece)
                self._streaming = piece.duration < _CHUNK
            if resampler is None or resampler.source != piece._format:
                self._pcm += resampler.flush() if resampler else b""
                resampler = self._resampler = Resampler(piece._format, self._encoder.format)
            step = piece._format.size(FRAME)
            self._pcm += resampler.convert(bytes(piece._pcm[:step]))
            piece._pcm = piece._pcm[step:]
            if not piece._pcm:
                self._waiting.popleft()

    def _encode(self, encoder: Encoder, size: int) -> tuple[bytes, float]:
        if len(self._pcm) < size and self._resampler:
            self._pcm += self._resampler.flush()
        pcm = bytes(self._pcm[:size])
        del self._pcm[:size]
        if self._playing:
            self._early = all(piece._early for piece in self._playing)
        return encoder.encode(pcm.ljust(size, b"\0")), encoder.format.seconds(len(pcm))

    def _count(self, seconds: float) -> None:
        """Credits the pieces with a frame that has left. A padded one ends all that were in it."""
        live = bool(self._playing and self._playing[0]._live)
        padded = seconds < FRAME - _EPSILON
        while self._playing:
            piece = self._playing[0]
            left = piece.duration - piece.played
            ends = not piece._pcm and (padded or left <= seconds + _EPSILON)
            part = left if ends else min(left, seconds)
            piece.played = piece.duration if ends else piece.played + part
            self.played += part
            self._spoken += part
            self.queued -= part
            seconds = max(seconds - part, 0.0)
            if not ends:
                break
            self._playing.popleft()._finish(whole=True)
        if not (self._playing or self._waiting):
            self.queued = 0.0
        if not live or self.queued < FRAME - _EPSILON:
            self._standing.clear()
            return
        self._standing.append(self.queued)
        if len(self._standing) == _STANDING:
            self._drop_live(min(self._standing))
            self._standing.clear()

    def _drop_live(self, seconds: float) -> None:
        """Drops the oldest live pieces that have not begun, up to so much sound."""
        begun = bool(self._playing and self._waiting and self._playing[-1] is self._waiting[0])
        while len(self._waiting) > begun:
            piece = self._waiting[begun]
            if not piece._live or piece.duration > seconds + _EPSILON:
                return
            del self._waiting[begun]
            seconds -= piece.duration
            self.queued -= piece.duration
            piece._finish(whole=False)
