"""What a `Server` needs of a call, whichever class an application gets; and its own class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from warp import aio
from warp.parameters import Description
from warp.reason import Reason
from warp.session import Features, Session

__all__ = ["CallFactory", "Negotiated", "ServerCall", "StartedCall"]


@dataclass(kw_only=True)
class Negotiated:
    """A call that is answered, and not yet on the port."""

    session: Session
    """It has made the answer, and applies it when the call starts."""
    offer: Description
    answer: Description
    answered: float
    call_id: str
    channel_id: int | None
    context: bytes
    keylog: Callable[[str], None] | None
    factory: "CallFactory | None" = None
    """Makes this call, in place of the server's own factory."""


class StartedCall(Protocol):
    """What a server and its metrics read of a call."""

    id: str
    instant: bool
    started: float

    def add_connected_callback(self, callback: Callable[[Any], object]) -> None: ...
    def add_close_callback(self, callback: Callable[[Any], object]) -> None: ...
    @property
    def reason(self) -> Reason | None: ...
    @property
    def features(self) -> Features: ...
    @property
    def milestones(self) -> Mapping[str, float]: ...


CallFactory = Callable[[aio.Port, Negotiated, bool], StartedCall]
"""Puts a call on the port, ready for the check that admitted it. True says that it had a ticket."""


class ServerCall(aio.Call):
    """A call of a `Server`, which the handler gets before the client is verified."""

    def __init__(self, port: aio.Port, negotiated: Negotiated, instant: bool) -> None:
        super().__init__(port, negotiated.session)
        self.id = negotiated.call_id
        self.instant = instant
        self.context = negotiated.context
        self.started = port.now()
        """When its first packet came, on the event loop's clock."""
        if (agreement := self.session.agreement) and agreement.data:
            self._open_data(negotiated.channel_id)

    @property
    def milestones(self) -> Mapping[str, float]:
        """When each step of the set-up happened, on the event loop's clock."""
        return self.session.milestones

    def _open_data(self, channel_id: int | None) -> None:
        """Runs at the start of a call that has a data section."""
        if channel_id is not None:
            self.open_channel(id=channel_id)
