"""An event loop whose clock jumps to the next timer whenever nothing else is ready.

    @virtual
    async def test_a_call_of_an_hour(): ...

Sockets are real, on loopback, and every party must live on this one loop: time does not wait for a
thread or a process. Work for an executor is done on the spot, and takes no time, as does all else.
"""

import asyncio
import functools
import select
import selectors
import time
from contextlib import contextmanager
from unittest import mock

_EPOCH = 1_800_000_000
_LONG_JUMP = 0.1


class _Selector(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        ready = super().select(0)
        if not ready and (timeout is None or timeout > _LONG_JUMP):
            # A busy kernel may not have delivered yet what was sent on loopback.
            select.select([self], [], [], 2 if timeout is None else 50e-6)
            ready = super().select(0)
        if not ready:
            assert timeout is not None, "every task waits, and no timer is set"
            self.now += timeout
        return ready


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def spend(self, seconds):
        """Let time pass in which the loop does nothing, as in a long computation or a stall."""
        self._clock.now += seconds

    def run_in_executor(self, executor, func, *args):
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future


@contextmanager
def runner(loop_factory=VirtualLoop):
    """An `asyncio.Runner` under which `time.time` and `time.monotonic` follow the loop. An
    exception that reaches the loop's handler is raised at the end."""
    errors = []
    with asyncio.Runner(loop_factory=loop_factory) as running:
        loop = running.get_loop()
        loop.set_exception_handler(lambda _, context: errors.append(context))
        with mock.patch.multiple(time, time=lambda: _EPOCH + loop.time(), monotonic=loop.time):
            yield running
    if errors:
        raise errors[0].get("exception") or AssertionError(errors[0]["message"])


def virtual(test):
    """Run an async test on a `VirtualLoop`. It may take any fixture that is not async."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        with runner() as running:
            return running.run(test(*args, **kwargs))

    return run
