"""A server: many calls on one UDP port. Signalling is the caller's."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

from warp import sdp
from warp.aio.call import Call
from warp.aio.inbox import Inbox
from warp.aio.keylog import keylog_from_environment
from warp.aio.port import Port
from warp.aio.streams import CallEnded
from warp.config import Config
from warp.dtls import Certificate
from warp.session import Session
from warp.wire import Address

_log = logging.getLogger("warp")


class Overloaded(RuntimeError):
    """The listener has as many calls, or half-open calls, as it may."""


class Listener:
    """`async for` gives each call as soon as it is answered, in time for it to send early data."""

    def __init__(
        self,
        port: Port,
        config: Config | None = None,
        certificate: Certificate | None = None,
        *,
        max_calls: int = 10_000,
        max_half_open: int = 1_000,
    ) -> None:
        self.port = port
        self.config = config or Config.server()
        self.certificate = certificate or Certificate.generate()
        self.calls: dict[str, Call] = {}
        """The calls that have not ended, by id."""
        self._max_calls = max_calls
        self._max_half_open = max_half_open
        self._half_open: set[Call] = set()
        self._keylog = keylog_from_environment()
        self._new: Inbox[Call] = Inbox()

    def answer(self, offer: str, *, channel_id: int | None = None) -> tuple[str, Call]:
        """Start a call, with a pre-negotiated channel if `channel_id` is given.

        Raises `ValueError` for an offer that cannot be answered, and `Overloaded`.
        """
        self._check_capacity()
        description = sdp.parse(offer)
        session = Session(self.config, certificate=self.certificate, keylog=self._keylog)
        call = Call(self.port, session)
        try:
            answer = call.accept_offer(description)
            if channel_id is not None:
                call.open_channel(id=channel_id)
        except BaseException:
            self.port.detach(session)
            raise
        self.calls[call.id] = call
        self._half_open.add(call)
        call.add_close_callback(self._forget)
        self._new.put(call)
        return answer, call

    async def serve(self, application: Callable[[Call], Awaitable[object]]) -> None:
        """Run `application` for each call, in a task of its own; hang up when it returns."""
        async with asyncio.TaskGroup() as group:
            async for call in self:
                group.create_task(_run(application, call))

    def __aiter__(self) -> AsyncIterator[Call]:
        return self._new

    def _check_capacity(self) -> None:
        if len(self.calls) >= self._max_calls:
            raise Overloaded(f"the limit of {self._max_calls} calls is reached")
        if len(self._half_open) >= self._max_half_open:
            self._half_open = {c for c in self._half_open if not c.session.transport.connected}
        if len(self._half_open) >= self._max_half_open:
            raise Overloaded(f"the limit of {self._max_half_open} half-open calls is reached")

    def _forget(self, call: Call) -> None:
        del self.calls[call.id]
        self._half_open.discard(call)
        self._new.discard(call)


async def _run(application: Callable[[Call], Awaitable[object]], call: Call) -> None:
    try:
        async with call:
            await application(call)
    except* CallEnded:
        pass
    except* Exception:
        _log.exception("the application failed")


@asynccontextmanager
async def listen(
    host: str | Sequence[str] = "127.0.0.1",
    port: int = 0,
    *,
    config: Config | None = None,
    certificate: Certificate | None = None,
    advertise: Sequence[str | Address] | None = None,
    max_calls: int = 10_000,
    max_half_open: int = 1_000,
) -> AsyncIterator[Listener]:
    """Open a UDP port for calls. The default configuration is ICE-lite and passive."""
    hosts = [host] if isinstance(host, str) else host
    async with await Port.open(hosts, port, advertise=advertise) as opened:
        listener = Listener(
            opened, config, certificate, max_calls=max_calls, max_half_open=max_half_open
        )
        try:
            yield listener
        finally:
            listener._new.end()
