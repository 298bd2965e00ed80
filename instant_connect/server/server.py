"""A server on one UDP port: it answers offers, issues tickets, and runs an application per call.

It has no HTTP routes; `routes/` puts them in front of it. Ordinary calls
and tickets alike reach the application at their first authentic check, so an answer that is never
used costs the application nothing.
"""

import asyncio
import dataclasses
import logging
import os
import secrets
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self

from instant_connect.http.instance import mark
from instant_connect.server.calls import CallFactory, Negotiated, ServerCall
from instant_connect.server.held_checks import HeldChecks
from instant_connect.server.metrics import Metrics
from instant_connect.server.peers import Peers
from instant_connect.server.pending_hello import PendingHellos
from instant_connect.server.restarts import IceSession
from instant_connect.tickets.admission import Admission, Capacity, Expected
from instant_connect.tickets.keys import KeyFile, KeyFileError, Keys
from instant_connect.tickets.psk import Psks
from instant_connect.tickets.route import Route, add_hint
from instant_connect.tickets.ticket import DEFAULT_LIFETIME, Issuer, Refused, Ticket
from warp import aio, sdp
from warp._admission import shortage
from warp.aio.group import CallGroup
from warp.config import Config
from warp.dtls import Psk
from warp.negotiation import NegotiationError
from warp.parameters import Candidate, Description, IceCredentials, Identity
from warp.session import Session
from warp.stun import Message
from warp.wire import Address, format_address

__all__ = ["Answer", "Grant", "Server"]

if TYPE_CHECKING:  # A default lets `Server` alone mean `Server[ServerCall]`.
    from typing_extensions import TypeVar

    C = TypeVar("C", default=ServerCall)
else:
    from typing import TypeVar

    C = TypeVar("C")

CHANNEL_IDS = range(65535)

_TICK = 1.0
_WARNING_INTERVAL = 60.0
_DISABLING = ("descriptors", "memory")
"""The shortages with which a server takes no call."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, slots=True)
class Grant:
    """The permissions and settings that an authorisation hook grants to one offer."""

    context: bytes = b""
    """The bytes that the handler gets as `call.context`. A ticket holds them encrypted, and 16
    bytes leave room for a browser's offer."""
    config: Config | None = None
    """A configuration that replaces the server's. A ticket's call gets the one that its click
    was granted, with the SPED, SNAP and DTLS role that the ticket was issued with."""
    candidates: Sequence[Candidate] | None = None
    """Candidates that replace those of the port."""
    tickets: bool = True
    """Whether this request may have a ticket."""
    zero_rtt: bool = True
    """Whether a ticket's PSK allows early data, on a server with `zero_rtt`."""


@dataclass(frozen=True, slots=True)
class Answer:
    """The result of `Server.answer` or `Server.issue`, which signalling sends to the client."""

    sdp: str
    """The answer's text."""
    call_id: str
    """The key in `Server.calls` once the call starts. Whoever knows it may hang up."""
    race: str | None = None
    """The status of the ticket that the offer named, which is `racing` if it is still usable."""
    psk: Psk | None = None
    """The ticket's PSK, if the client asked for one. It is a secret, because whoever has it and
    the answer can make the call."""


class Server(Generic[C]):
    """Runs an application for each call on a port.

    Use it as an async context manager. The port stays its caller's to close.
    """

    def __init__(
        self,
        port: aio.Port,
        application: Callable[[C], Awaitable[object]],
        *,
        keys: Keys | KeyFile | None = None,
        config: Config | None = None,
        route: Route | None = None,
        capacity: Capacity | None = None,
        lifetime: int = DEFAULT_LIFETIME,
        survive_restart: bool = False,
        zero_rtt: bool = False,
        confirm_tickets: bool | None = None,
        accept_ticket: Callable[[Ticket], bool] | None = None,
        keylog: Callable[[str], None] | None = None,
        clock: Callable[[], float] = time.time,
        _factory: CallFactory = ServerCall,
    ) -> None:
        """`application` runs once for each call, in a task of its own; when it returns, the call
        is hung up. A `KeyFile` is created if it is missing, and followed when it changes.

        Tickets die with this server, so that none is used twice. With `survive_restart` and the
        same `keys`, a later server honours them, the used ones included.

        `accept_ticket` is asked as each ticket is used. Only True lets it start a call.

        With `zero_rtt`, a client's first messages reach the application before the client is
        verified, as `warp.EarlyMessage`. Leave it off if other processes have the same keys and
        `route`, since none of them could then keep a message from being delivered twice."""
        self.port = port
        """The port that carries the calls."""
        self.config = _lite(config or Config.server())
        """The configuration of later calls. It may be replaced at any time."""
        self.ticket_config: Callable[[Ticket], Config] = lambda ticket: self.config
        """Chooses the configuration of a call that a ticket starts."""
        self.keylog = keylog
        """Gets the DTLS secrets of later calls. A server never reads `SSLKEYLOGFILE`."""
        self.confirm_tickets = confirm_tickets
        """Whether a ticket's call waits for the offer of the same click. The call then has that
        offer's `context`. None turns into True when the routes get an `authorise` hook, or a
        ticket is issued with a context."""
        self.draining = False
        """Whether it refuses new offers."""
        self.health_checks: list[Callable[[], str | None]] = []
        """Functions that return None, or a problem for `/healthz` to report."""
        self._peers: Peers | None = None
        self._accept_ticket = accept_ticket
        self._key_file = keys if isinstance(keys, KeyFile) else None
        if isinstance(keys, KeyFile):
            keys = keys.load_or_create(clock())
        self.issuer = Issuer(
            keys or Keys.generate(clock()),
            route=route,
            lifetime=lifetime,
            audience=b"" if survive_restart else os.urandom(16),
        )
        """Seals and opens the tickets."""
        self.admission: Admission[Negotiated] = Admission(self.issuer, capacity)
        """Decides which first packets start a call."""
        self._psks = Psks(self.admission, clock, early_data=zero_rtt)
        self.metrics = Metrics(self.admission, self._psks.outcomes)
        """The Prometheus metrics. An application may add its own to `metrics.registry`."""
        self._group: CallGroup[Any] = CallGroup(self.admission)
        self.calls: dict[str, C] = self._group.calls
        """The calls that have not ended, by id."""
        self._factory = _factory
        self._application = application
        self._clock = clock
        # The admission holds these, and lets them go when their time is up.
        self._expected: weakref.WeakValueDictionary[str, Negotiated] = weakref.WeakValueDictionary()
        self._ice: dict[str, IceSession] = {}
        self._instance = secrets.token_hex(6)
        self._pending_hellos = PendingHellos(port, self.admission, clock())
        self._held_checks = HeldChecks(port, self.admission.capacity.half_open)
        self._latest_candidates: Sequence[Candidate] = ()
        self._unused_reported = 0
        self._next_warning = 0.0
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)
        port.endpoint.admit = self._admit

    @property
    def zero_rtt(self) -> bool:
        """Whether early data is taken. It may be set at any time."""
        return self._psks.early_data

    @zero_rtt.setter
    def zero_rtt(self, on: bool) -> None:
        self._psks.early_data = on

    def answer(
        self,
        offer: str | Description,
        *,
        channel_id: int | None = None,
        grant: Grant | None = None,
        ticket: str | None = None,
        _factory: CallFactory | None = None,
    ) -> Answer:
        """Answer an ordinary offer. `ticket` is the `Instant-Ticket` header of a racing client.

        Raises `ValueError` for a bad offer, and `Refused` for `capacity` or `draining`; or for
        `delivered`, if that ticket's early data was taken, so that the offer must start no call.
        """
        keys, now = self.issuer.keys, self._clock()
        rival, race = self._rival(ticket, now)
        if race == "delivered":
            raise Refused(race)
        named = (ticket or "").strip().partition(":")[0] if race in ("racing", "used") else ""
        if not self.draining:
            self.admission.require_room(now, named)
        offer, grant = self._check(offer, channel_id), grant or Grant()
        identity = Identity.generate(os.urandom)
        ice = self._hinted(identity.ice)
        session = Session(
            _lite(grant.config or self.config),
            certificate=keys.current.certificate,
            identity=dataclasses.replace(identity, ice=ice),
            keylog=self.keylog,
        )
        answer = session._answer(offer, self.port.now())
        transport = dataclasses.replace(
            answer.transport, candidates=self._candidates(grant), end_of_candidates=True
        )
        call_id = self._call_id(secrets.token_hex(12))
        negotiated = Negotiated(
            session=session,
            offer=offer,
            answer=answer,
            answered=self.port.now(),
            call_id=call_id,
            channel_id=channel_id,
            context=grant.context,
            keylog=self.keylog,
            factory=_factory,
        )
        client_ufrag = offer.transport.ice.ufrag
        self.admission.expect(ice, client_ufrag, negotiated, now, rival=rival, named=named)
        self._expected[call_id] = negotiated
        self._latest_candidates = transport.candidates
        if rival:
            self._held_checks.release(rival)
        return Answer(self._write(dataclasses.replace(answer, transport=transport)), call_id, race)

    def issue(
        self,
        offer: str | Description,
        *,
        channel_id: int | None = None,
        grant: Grant | None = None,
        psk: bool = False,
        max_username: int | None = None,
    ) -> Answer:
        """Answer an offer with a ticket, without storing anything. The client may have asked for
        a `psk`, and may have a limit on STUN's USERNAME.

        Raises like `answer`; also `DoesNotFit`, and `Refused` for `disabled`.
        """
        offer, grant = self._check(offer, channel_id), grant or Grant()
        if not (grant.tickets and self.admission.accepts_tickets):
            raise Refused("disabled")
        if grant.context:
            self._expect_logins()
        lifetime = self.issuer.lifetime
        expires = self.admission.spent.usable_expiry(int(self._clock()) + lifetime)
        config = grant.config or self.config
        answer, ticket = self.issuer.issue(
            offer,
            expires - lifetime,
            candidates=self._candidates(grant),
            config=config,
            channel_id=channel_id,
            context=grant.context,
            max_username=max_username,
        )
        self.metrics.issued.inc()
        secret = self._psks.issue(ticket, config, early_data=grant.zero_rtt) if psk else None
        return Answer(self._write(answer), self._call_id(ticket.call_id), psk=secret)

    def health(self) -> tuple[bool, str]:
        """Return whether the server is healthy, and the text that `/healthz` gives.

        A full server is still healthy, since its calls need their signalling.
        """
        short = shortage.current()
        faults = [
            "draining" if self.draining else None,
            "the UDP port is closed" if self.port.closed else None,
            *(short.pop(kind, None) for kind in _DISABLING),
            *(check() for check in self.health_checks),
        ]
        if any(faults):
            return False, "; ".join(filter(None, faults))
        notes = [f"full: {full}"] if (full := self.admission.full) else []
        return True, "; ".join([*notes, *short.values()]) or "ok"

    def hang_up(self, call_id: str) -> bool:
        """End a call, or withdraw an ordinary answer. Returns whether there was either."""
        if call := self._group.calls.get(call_id):
            call.abort()
            return True
        negotiated = self._expected.pop(call_id, None)
        return negotiated is not None and self.admission.cancel(negotiated.session.ufrags[0])

    async def drain(self, timeout: float | None = None) -> bool:
        """Refuse offers and tickets, and wait until the calls have ended and their applications
        have returned. Returns False if `timeout` seconds pass first."""
        self.draining = True
        self.admission.accepts_tickets = False
        return await self._group.drain(timeout, lambda: self.admission.sizes["expected"])

    async def close(self) -> None:
        """End every call, with an error if its application is still running. Applications are
        cancelled once 5 s pass in which none returns or reads a message."""
        self.draining = True
        self.port.endpoint.admit = None
        self._timer.cancel()
        self._pending_hellos.close()
        self._held_checks.close()
        await self._group.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _expect_logins(self) -> None:
        if self.confirm_tickets is None:
            self.confirm_tickets = True

    def _ice_session(self, call_id: str) -> IceSession | None:
        """The ICE credentials of a call, or of an ordinary answer that is expected."""
        if call_id not in self._ice and (negotiated := self._expected.get(call_id)):
            return IceSession.of(negotiated.offer, negotiated.answer)
        return self._ice.get(call_id)

    def _restart_ice(self, call_id: str, client: IceCredentials, grant: Grant) -> IceSession:
        """Give a call new credentials and candidates, unless `client` has had its own already.

        Raises `LookupError` if there is no such call.
        """
        session = self._ice[call_id]
        if client.ufrag != session.remote.ice.ufrag:
            session.restart(self.port, self._hinted(IceCredentials.generate(os.urandom)), client)
        session.local = dataclasses.replace(
            session.local, candidates=self._candidates(grant), end_of_candidates=True
        )
        return session

    def _check(self, offer: str | Description, channel_id: int | None) -> Description:
        if self.draining:
            raise Refused("draining")
        if channel_id is not None and channel_id not in CHANNEL_IDS:
            raise ValueError(f"a channel's id must be from 0 to {CHANNEL_IDS[-1]}")
        offer = sdp.parse(offer) if isinstance(offer, str) else offer
        if not offer.live:
            raise NegotiationError("every section of the offer is rejected")
        return offer

    def _write(self, answer: Description) -> str:
        return mark(sdp.write(answer), self._instance)

    def _hinted(self, ice: IceCredentials) -> IceCredentials:
        ufrag = add_hint(self.issuer.keys.route_keys[0], self.issuer.route, ice.ufrag)
        return IceCredentials(ufrag, ice.password)

    def _candidates(self, grant: Grant) -> tuple[Candidate, ...]:
        return tuple(self.port.candidates if grant.candidates is None else grant.candidates)

    def _call_id(self, secret: str) -> str:
        """It starts with the route, so that a fleet's signalling can find the call's process."""
        return f"{self.issuer.route}.{secret}"

    def _rival(self, claim: str | None, now: float) -> tuple[Ticket | None, str | None]:
        if claim is None:
            return None, None
        try:
            rival, race = self.admission.rival(claim, now), "racing"
        except Refused as refusal:
            rival, race = None, refusal.code
        self.metrics.races.labels(race).inc()
        return rival, race

    def _admit(self, check: Message, remote: Address, local: Address, now: float) -> None:
        screen = partial(self._screen, check, remote, local)
        admitted = self.admission.admit(check, self._clock(), screen)
        if admitted is None:
            return
        try:
            if isinstance(admitted, Expected):
                if admitted.rival is not None:
                    self.metrics.fallbacks.inc()
                negotiated = admitted.value
            else:
                negotiated = self._rebuild(admitted, now)
            negotiated.session._apply(negotiated.answer, negotiated.answered)
        except Exception:
            _log.exception("a call was admitted, but could not be started")
            self.admission.ended(check.ufrags[0] if check.ufrags else "")
        else:
            self._start(negotiated, instant=isinstance(admitted, Ticket))

    def _screen(self, check: Message, remote: Address, local: Address, ticket: Ticket) -> None:
        """Raise `Refused` if a good ticket may not start its call, or may not yet."""
        if self.confirm_tickets and not self.admission.fallback(ticket):
            self._held_checks.hold(ticket, check, remote, local)
            raise Refused("unconfirmed")
        if self._pending_hellos.must_wait(ticket, check):
            raise Refused("probation")
        try:
            accepted = self._accept_ticket is None or self._accept_ticket(ticket) is True
        except Exception:
            _log.exception("accept_ticket failed, so the ticket is refused")
            accepted = False
        if not accepted:
            self.admission.spend(ticket)
            raise Refused("rejected")

    def _rebuild(self, ticket: Ticket, now: float) -> Negotiated:
        config, click = self.ticket_config(ticket), self.admission.fallback(ticket)
        if (
            click
            and self.confirm_tickets
            and click.value.session.transport.config is not self.config
        ):
            config = click.value.session.transport.config  # The hook granted it.
        session = Session(
            ticket.configure(config),
            certificate=ticket.certificate,
            identity=ticket.identity,
            keylog=self.keylog,
        )
        self._psks.serve(ticket, session.transport)
        offer = ticket.offer
        return Negotiated(
            session=session,
            offer=offer,
            answer=session._answer(offer, now),
            answered=now,
            call_id=self._call_id(ticket.call_id),
            channel_id=ticket.terms.channel_id,
            context=click.value.context if click else ticket.terms.context,
            keylog=self.keylog,
        )

    def _start(self, negotiated: Negotiated, *, instant: bool) -> None:
        call = (negotiated.factory or self._factory)(self.port, negotiated, instant)
        self._group.add(call, negotiated.answer.transport.ice.ufrag)
        self._ice[call.id] = IceSession.of(negotiated.offer, negotiated.answer)
        call.add_close_callback(lambda ended: self._ice.pop(ended.id))
        self.metrics.follow(call)
        self._group.start(call, self._application)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)
        self._group.end_overdue(self._clock())
        self._report_unused_answers()
        try:
            if self._key_file and (keys := self._key_file.reload()):
                self.issuer.keys = keys
                _log.info("new keys: tickets are now sealed with key %d", keys.current.id)
        except KeyFileError as error:
            _log.warning("%s; keeping the keys that were loaded", error)

    def _report_unused_answers(self) -> None:
        """A server that advertises the wrong address shows no other symptom."""
        count = self.admission.unused_answers - self._unused_reported
        if count and self.port.now() >= self._next_warning:
            self._unused_reported += count
            self._next_warning = self.port.now() + _WARNING_INTERVAL
            addresses = (
                f"{c.protocol} {format_address(c.address)}" for c in self._latest_candidates
            )
            _log.warning(
                "no packet came for %d answer(s). If no call connects, check the firewall and the "
                "advertised addresses: %s",
                count,
                ", ".join(addresses) or "there are none",
            )


def _lite(config: Config) -> Config:
    if not config.ice.lite:
        raise ValueError("the server must be ICE-lite: start from Config.server()")
    return config
