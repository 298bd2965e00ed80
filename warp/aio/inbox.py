"""A queue that ends: what `async for` reads."""

import asyncio
from collections import deque
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class Signal:
    """Wakes every task that waits. Unlike `asyncio.Event`, it holds nothing while none does."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], None] | None = None

    async def wait(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        waiters = self._waiters = self._waiters or {}
        waiters[waiter] = None
        try:
            await waiter
        finally:
            del waiters[waiter]

    def notify(self) -> None:
        if waiters := self._waiters:
            self._waiters = None
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)


class Inbox(Generic[T]):
    """Iteration gives what is left after `end`, then stops. Past `limit` the oldest item goes."""

    __slots__ = ("_changed", "ended", "items")

    def __init__(self, limit: int | None = None) -> None:
        self.items: deque[T] = deque(maxlen=limit)
        self.ended = False
        self._changed = Signal()

    def put(self, item: T) -> None:
        self.items.append(item)
        self._changed.notify()

    def discard(self, item: T) -> None:
        if item in self.items:
            self.items.remove(item)

    def end(self) -> None:
        self.ended = True
        self._changed.notify()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self.items:
            if self.ended:
                raise StopAsyncIteration
            await self._changed.wait()
        return self.items.popleft()
