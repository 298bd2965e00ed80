"""Offers take turns, so that a flood of them holds up no call in progress.

Answering one takes about a millisecond, and an event loop runs every request that is ready before
it looks at its UDP sockets again. Here one is answered at a time, and the loop is then left alone
for as long as that took. What has waited too long is refused.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from warp.aio._net.clock import clock_of

MAX_WAIT = 2.0
MAX_BYTES = 32 << 20
"""Of waiting offers, for each of the two queues."""

_LEAST_SIZE = 8192
_MAX_PAUSE = 0.005

T = TypeVar("T")


class QueueFull(Exception):
    """The work was not done: too much was waiting."""


class _Waiting(NamedTuple):
    work: Callable[[], Any]
    result: asyncio.Future[Any]
    deadline: float
    size: int


class OfferQueue:
    """Runs one piece of work at a time, with pauses for the calls in progress."""

    def __init__(self) -> None:
        self._queues: dict[bool, deque[_Waiting]] = {True: deque(), False: deque()}
        self._sizes = {True: 0, False: 0}
        self._busy = False
        """A turn is planned."""
        self._pause_ends = -math.inf

    async def run(self, work: Callable[[], T], *, urgent: bool = False, size: int = 0) -> T:
        """Do `work` in its turn, or raise `QueueFull`. What is `urgent` goes first."""
        loop = asyncio.get_running_loop()
        if not self._busy and clock_of(loop).now() >= self._pause_ends:
            return self._do(work, loop)
        size = max(size, _LEAST_SIZE)
        if self._sizes[urgent] + size > MAX_BYTES:
            raise QueueFull
        result: asyncio.Future[T] = loop.create_future()
        self._queues[urgent].append(_Waiting(work, result, loop.time() + MAX_WAIT, size))
        self._sizes[urgent] += size
        if not self._busy:
            self._end_pause(loop)
        return await result

    def _do(self, work: Callable[[], T], loop: asyncio.AbstractEventLoop) -> T:
        now = clock_of(loop).now
        self._busy, began = True, now()
        try:
            return work()
        finally:
            ended = now()
            self._pause_ends = ended + min(ended - began, _MAX_PAUSE)
            loop.call_soon(self._end_pause, loop)

    def _end_pause(self, loop: asyncio.AbstractEventLoop) -> None:
        """A timer is set only if something waits, so that it does not wake an idle server."""
        self._busy = any(self._queues.values())
        if self._busy:
            loop.call_later(self._pause_ends - clock_of(loop).now(), self._next, loop)

    def _next(self, loop: asyncio.AbstractEventLoop) -> None:
        """A refusal takes a turn too, since its client may ask again at once."""
        waiting = [urgent for urgent, queue in self._queues.items() if queue]
        if not waiting:
            self._busy = False
            return
        overdue = [urgent for urgent in waiting if self._queues[urgent][0].deadline < loop.time()]
        urgent = (overdue or waiting)[0]
        work, result, _, size = self._queues[urgent].popleft()
        self._sizes[urgent] -= size
        if overdue or result.done():
            loop.call_soon(self._next, loop)
            if not result.done():
                result.set_exception(QueueFull())
            return
        try:
            result.set_result(self._do(work, loop))
        except Exception as error:
            result.set_exception(error)
