"""Decides, from a client's first check, whether a call starts. Sans-IO, and for any stack.

A client tries its ticket and an ordinary offer at once, and only one may win. An ordinary call
is only *expected* once it is answered; like a ticket, it starts at its first authentic check. Of
a ticket and the ordinary call that names it as its rival, the first to be admitted shuts out the
other, so one call reaches the application whichever path wins.

An answer is a promise, so an expected call holds its place in `Capacity.calls`. A ticket and its
rival share one place.

Early data settles a race at once, and for good: the fallback would bring the same messages again.

Everything is checked before anything is kept, so a forged check leaves only a count. Times are
Unix times, since tickets outlive the process.
"""

import hmac
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from instant_connect.tickets.spent import Spent
from instant_connect.tickets.ticket import Issuer, Refused, Ticket
from warp._admission.call_counter import CallCounter
from warp.parameters import IceCredentials
from warp.stun import BINDING, Class, Message

__all__ = ["Admission", "Capacity", "Expected"]

T = TypeVar("T")

_DELIVERED_FOR = 120.0
"""Seconds for which a ticket's early data is remembered. Its rival offer left at the same time."""
_MAX_STEP = 10.0
"""Of a longer gap between two readings of the clock, only this much is sure to have passed."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Capacity:
    """The limits of one server."""

    calls: int = 10_000
    """Calls of both kinds that have started, or are answered, and have not ended."""
    half_open: int = 256
    """Calls from tickets whose client is not yet verified."""
    half_open_timeout: float = 10.0
    """Seconds that such a call has to verify its client."""
    expected: int = 4096
    """Ordinary calls that are answered and have not started."""
    expected_timeout: float = 30.0
    """Seconds for which an answer waits for its first packet."""
    spent: int = 1_000_000
    """Used tickets that have not expired. At the limit, tickets are refused."""


@dataclass(frozen=True, slots=True)
class Expected(Generic[T]):
    """An ordinary call that waits for its first check."""

    ice: IceCredentials
    """The server's credentials, from the answer."""
    client_ufrag: str
    """The ufrag in the offer."""
    value: T
    """Whatever the server needs to start it."""
    deadline: float
    """When it stops being expected."""
    rival: Ticket | None
    """The ticket that it races, if any."""


class Admission(Generic[T]):
    """Decides which first packets start a call.

    Give `admit` each check whose ufrag names no live call. For each call that it admits, report
    `verified` and `ended`, and end the calls that `overdue` names. A call's name is its ufrag.
    """

    def __init__(self, issuer: Issuer, capacity: Capacity | None = None) -> None:
        self.issuer = issuer
        """Opens the tickets."""
        self.capacity = capacity or Capacity()
        """The limits. They may be replaced at any time."""
        self.accepts_tickets = True
        """Whether tickets start calls. Calls that are already expected start either way."""
        self.outcomes: Counter[str] = Counter()
        """Checks that named no live or expected call: `admitted`, or the code of the refusal."""
        self.unused_answers = 0
        """How many ordinary answers have expired without a first check."""
        self.spent = Spent()
        """The tickets that have been used."""
        self._counter = CallCounter()
        self._expected: dict[str, Expected[T]] = {}
        self._fallbacks: dict[str, str] = {}
        """From a ticket to the latest expected call that races it."""
        self._reserved: set[str] = set()
        """The expected calls that hold a place of their own."""
        self._half_open: dict[str, Ticket] = {}
        """The tickets of the half-open calls, whose racing offers need not open them again."""
        self._delivered: OrderedDict[str, float] = OrderedDict()
        """The tickets whose early data was taken lately, and until when to know it."""
        self._unrecorded = -math.inf
        """When the last ticket expires whose client went on without it, though `spent` lacks it:
        there was no room, or it had expired by a clock that may yet be set back."""
        self._steady = -math.inf
        """The time for deadlines: it goes on from where it was when the clock is set back."""
        self._setback = 0.0
        self._elapsed = 0.0
        """The time for `_delivered`: nor does it jump when the clock is set ahead."""

    @property
    def sizes(self) -> dict[str, int]:
        """All the state there is, by the names of `Capacity`."""
        return {
            "calls": len(self._counter.calls),
            "half_open": len(self._counter.half_open),
            "expected": len(self._expected),
            "spent": len(self.spent),
        }

    @property
    def full(self) -> str | None:
        """The limit that leaves no room for another ordinary call, in words."""
        if len(self._expected) >= self.capacity.expected:
            return f"{self.capacity.expected} answers wait for their first packet"
        return self._no_place()

    def admit(
        self, check: Message, now: float, screen: Callable[[Ticket], None] | None = None
    ) -> Ticket | Expected[T] | None:
        """The call that `check` starts. If None, drop the check and send nothing.

        `screen` sees a good ticket just before it is admitted. It may raise `Refused`, which
        leaves the ticket unused.
        """
        ufrags = check.ufrags
        if ufrags is None or check.kind is not Class.REQUEST or check.method != BINDING:
            return None
        self._advance(now)
        if expected := self._expected.get(ufrags[0]):
            return self._admit_expected(expected, check, ufrags[1])
        try:
            ticket = self._admit_ticket(check, *ufrags, now, screen)
        except Refused as refusal:
            self.outcomes[refusal.code] += 1
            return None
        self.outcomes["admitted"] += 1
        return ticket

    def rival(self, claim: str, now: float) -> Ticket:
        """The ticket that an `Instant-Ticket` header names, if it may yet start a call or has a
        half-open one. Otherwise there is no race, and `Refused` says why."""
        ufrag, _, rest = claim.strip().partition(":")
        client_ufrag, _, password = rest.partition(":")
        self._advance(now)
        if ufrag in self._delivered:  # Even if it has expired since, or its key has gone.
            raise Refused("delivered")
        ticket = self._half_open.get(ufrag)
        if ticket is None or ticket.client_ufrag != client_ufrag:
            ticket = self.issuer.open(ufrag, client_ufrag, -math.inf)
        if now >= ticket.terms.expires:
            self._unrecorded = max(self._unrecorded, ticket.terms.expires)
            raise Refused("expired")
        # Without this, whoever saw a ticket on the wire could spend it.
        known = ticket.identity.ice.password.encode()
        if not hmac.compare_digest(password.encode(errors="replace"), known):
            raise Refused("unauthenticated")
        # A client whose ticket's call is verified knew so before it could get this answer. So if
        # it uses the answer, it is making another call.
        if ticket in self.spent and ufrag not in self._counter.half_open:
            raise Refused("used")
        return ticket

    def expect(
        self,
        ice: IceCredentials,
        client_ufrag: str,
        value: T,
        now: float,
        *,
        rival: Ticket | None = None,
        named: str = "",
    ) -> None:
        """Note an ordinary answer with the credentials `ice`. Raises `Refused("capacity")`.

        `named` is the ufrag of the offer's ticket, if that is no rival because it was used.
        """
        named = rival.identity.ice.ufrag if rival else named
        self.require_room(now, named)
        if rival:
            self.cancel(self._fallbacks.get(named, ""))
            self._fallbacks[named] = ice.ufrag
        if named not in self._counter.calls:
            self._reserved.add(ice.ufrag)
        deadline = self._steady + self.capacity.expected_timeout
        self._expected[ice.ufrag] = Expected(ice, client_ufrag, value, deadline, rival)

    def fallback(self, ticket: Ticket) -> Expected[T] | None:
        """The expected call that races `ticket`, if its offer has been answered."""
        return self._expected.get(self._fallbacks.get(ticket.identity.ice.ufrag, ""))

    def require_room(self, now: float, named: str = "") -> None:
        """Raise as `expect` would for an offer with that ticket, before any work."""
        self._advance(now)
        placed = named in self._counter.calls or self._fallbacks.get(named) in self._reserved
        if len(self._expected) >= self.capacity.expected or (not placed and self._no_place()):
            raise Refused("capacity")

    def cancel(self, ufrag: str) -> bool:
        """Stop expecting an ordinary call. Returns whether it was expected."""
        expected = self._expected.pop(ufrag, None)
        self._reserved.discard(ufrag)
        if expected and expected.rival:
            del self._fallbacks[expected.rival.identity.ice.ufrag]
        return expected is not None

    def take_early_data(self, ticket: Ticket, now: float) -> bool:
        """Settle the race for an admitted ticket, unless its client may have gone on
        without it. It does so when told that the ticket has expired."""
        self._advance(now)
        if not self._unrecorded <= now < ticket.terms.expires:
            return False
        ufrag = ticket.identity.ice.ufrag
        self._delivered[ufrag] = self._elapsed + _DELIVERED_FOR
        self.cancel(self._fallbacks.get(ufrag, ""))
        return True

    def verified(self, ufrag: str) -> None:
        """The client of an admitted call has proved its certificate, which settles any race."""
        self._counter.verified(ufrag)
        self._half_open.pop(ufrag, None)
        self.cancel(self._fallbacks.get(ufrag, ""))

    def ended(self, ufrag: str, *, failed: bool = True) -> None:
        """If a ticket's call fails unverified, its fallback may start after all. Not so if one side
        chose to hang up."""
        self._counter.ended(ufrag)
        self._half_open.pop(ufrag, None)
        if fallback := self._fallbacks.get(ufrag):
            self._reserved.add(fallback)
            if not failed:
                self.cancel(fallback)

    def overdue(self, now: float) -> list[str]:
        """The half-open calls that have had their time. Ask about once a second."""
        self._advance(now)
        self.spent.forget_expired(now)
        while self._delivered and next(iter(self._delivered.values())) <= self._elapsed:
            self._delivered.popitem(last=False)
        return self._counter.overdue(self._steady)

    def spend(self, ticket: Ticket) -> None:
        """Count a ticket as used, though it started no call."""
        # At the limit every ticket is refused, so the ledger need not grow past it for long.
        if len(self.spent) < self.capacity.spent + self.capacity.expected:
            self.spent.add(ticket)
        else:
            self._unrecorded = max(self._unrecorded, ticket.terms.expires)

    def _no_place(self) -> str | None:
        limit = self.capacity.calls
        if len(self._counter.calls) + len(self._reserved) >= limit:
            return f"the limit of {limit} calls is reached"
        return self._counter.limit_reached(limit)

    def _advance(self, now: float) -> None:
        self._setback = max(self._setback, self._steady - now)
        self._elapsed += min(now + self._setback - self._steady, _MAX_STEP)
        self._steady = now + self._setback
        while self._expected:
            oldest = next(iter(self._expected.values()))
            if oldest.deadline > self._steady:
                break
            self.unused_answers += 1
            self.cancel(oldest.ice.ufrag)

    def _admit_ticket(
        self,
        check: Message,
        ufrag: str,
        client_ufrag: str,
        now: float,
        screen: Callable[[Ticket], None] | None,
    ) -> Ticket:
        ticket = self.issuer.open(ufrag, client_ufrag, now)
        if not check.verify(ticket.identity.ice.password.encode()):
            raise Refused("unauthenticated")
        if ticket in self.spent:
            raise Refused("used")
        if not self.accepts_tickets:
            raise Refused("disabled")
        capacity, fallback = self.capacity, self._fallbacks.get(ufrag, "")
        if (
            self._counter.limit_reached(capacity.calls, capacity.half_open)
            or (fallback not in self._reserved and self._no_place())
            or len(self.spent) >= capacity.spent
        ):
            raise Refused("capacity")
        if screen:
            screen(ticket)
        self.spent.add(ticket)
        self._reserved.discard(fallback)
        self._half_open[ufrag] = ticket
        self._counter.enter(ufrag, deadline=self._steady + capacity.half_open_timeout)
        return ticket

    def _admit_expected(
        self, expected: Expected[T], check: Message, client_ufrag: str
    ) -> Expected[T] | None:
        rival = expected.rival
        if (
            client_ufrag != expected.client_ufrag
            or not check.verify(expected.ice.password.encode())
            or (expected.ice.ufrag not in self._reserved and self._no_place())
            or (rival and rival.identity.ice.ufrag in self._counter.calls)
        ):
            return None
        if rival:
            self.spend(rival)
        self.cancel(expected.ice.ufrag)
        self._counter.enter(expected.ice.ufrag, deadline=None)
        return expected
