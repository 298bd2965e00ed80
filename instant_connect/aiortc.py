"""Instant Connect for a server whose application is written for aiortc.

It is a `Server`, so `signalling_app`, key files, the clients and the race between a ticket and
ordinary signalling are the same. The application gets an `RTCPeerConnection` for each call.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, cast

from instant_connect.server import _FAILED, Application, Server, ServerCall, _Prepared
from warp import aio
from warp.config import Config
from warp.events import Closed, TransportEvent
from warp.integrations.aiortc import Answered, RTCPeerConnection
from warp.reason import Reason
from warp.session import Features
from warp.transport import HANG_UP

if TYPE_CHECKING:  # So that without aiortc it is `warp.integrations.aiortc` that says what to do.
    from aiortc import RTCDataChannel

__all__ = ["AiortcServer", "PeerCall"]

_log = logging.getLogger(__name__)


class PeerCall:
    """A call as `setup` gets it: at the first packet, before the client is verified."""

    def __init__(self, answered: Answered, prepared: _Prepared, instant: bool, now: float) -> None:
        self.pc: RTCPeerConnection = answered.pc
        self.channel: RTCDataChannel | None = None
        """The pre-negotiated channel, if the client asked for one with `dcid`."""
        self.id = prepared.call_id
        self.instant = instant
        """Whether a ticket started it."""
        self.context = prepared.context
        self.started = now
        self._answered = answered
        self._ended = asyncio.Event()
        self._setting_up: asyncio.Timeout | None = None
        """Cancels a `setup` that outlives its call, which the server's limits no longer count."""
        self._on_verified: Callable[[], object] = lambda: None
        self._callbacks: list[Callable[[PeerCall], object]] = []
        answered.link.observer = self._observe
        # All that a `Server` reads of a call's session.
        self.session, self.transport = self, answered.link
        self.milestones = answered.link.milestones

    @property
    def features(self) -> Features:
        return self.pc.features

    @property
    def reason(self) -> Reason | None:
        return self.transport.reason

    def abort(self, reason: Reason = HANG_UP) -> None:
        self.transport.hang_up(reason)

    def add_close_callback(self, callback: Callable[["PeerCall"], object]) -> None:
        self._callbacks.append(callback)

    def _observe(self, event: TransportEvent) -> None:
        if not isinstance(event, Closed):
            self._on_verified()
            return
        self._ended.set()
        if self._setting_up:
            self._setting_up.reschedule(0)
        while self._callbacks:
            self._callbacks.pop(0)(self)


class AiortcServer(Server):
    """Takes `Server`'s options. Its `early_data` is off unless asked for."""

    def __init__(
        self,
        port: aio.Port,
        setup: Callable[[PeerCall], Awaitable[object]],
        *,
        early_data: bool = False,
        config: Config | None = None,
        **options: Any,
    ) -> None:
        """`setup` runs once for each call, where an aiortc server would handle the offer: it adds
        handlers, tracks and channels to `call.pc`, and returns. Then the offer is applied. The
        connection is closed when the call ends."""
        super().__init__(port, cast(Application, setup), config=config, **options)
        self._setup = setup
        self._early_data = early_data

    def _make_call(self, prepared: _Prepared, *, instant: bool) -> ServerCall:
        transport = prepared.session.transport
        answered = Answered(
            self.port,
            prepared.offer,
            prepared.answer,
            certificate=transport.certificate,
            config=transport.config.replace(early_data=self._early_data),
            keylog=self.keylog,
        )
        return cast(ServerCall, PeerCall(answered, prepared, instant, self.port.now()))

    async def _run(self, call: ServerCall, channel_id: int | None) -> None:
        peer = cast(PeerCall, call)
        try:
            if peer.reason:
                return
            if channel_id is not None and peer._answered.has_data:
                peer.channel = peer.pc.createDataChannel("", negotiated=True, id=channel_id)
            async with asyncio.timeout(None) as peer._setting_up:
                await self._setup(peer)
            peer._setting_up = None
            if not (peer.reason or peer.pc.signalingState == "closed"):
                await peer._answered.negotiate()
                await peer._ended.wait()
        except Exception:
            peer._setting_up = None
            if not peer.reason:
                _log.exception("the application failed")
            peer.abort(_FAILED)
        finally:
            peer._setting_up = None
            peer.abort()
            # aiortc's close() must not be cut short, or its decoders' threads would live on.
            closing = asyncio.ensure_future(peer.pc.close())
            try:
                await asyncio.shield(closing)
            finally:
                await closing
