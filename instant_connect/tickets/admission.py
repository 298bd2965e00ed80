"""Decides, from a client's first check, whether a call starts. Sans-IO, and for any stack.

A client races its ticket against ordinary signalling, and this is the referee. An ordinary call
is only *expected* once it is answered; like a ticket, it starts at its first authentic check. Of
a ticket and the ordinary call that names it as its rival, the first to be admitted shuts out the
other, so one call reaches the application whichever path wins.

Everything is checked before anything is kept, so a forged check leaves only a count. Times are
Unix times, since tickets outlive the process.
"""

import hmac
import math
from collections import Counter
from dataclasses import dataclass
from typing import Generic, TypeVar

from instant_connect.tickets.ticket import Issuer, Refused, Ticket
from warp.aio.occupancy import Occupancy
from warp.parameters import IceCredentials
from warp.stun import BINDING, Class, Message

__all__ = ["Admission", "Capacity", "Expected", "Refused"]

T = TypeVar("T")

_BUCKET = 16
"""Spent tickets are forgotten in groups that expire within this many seconds of each other."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Capacity:
    calls: int = 10_000
    """Calls of both kinds that have started and not ended."""
    half_open: int = 256
    """Calls from tickets whose client is not yet verified."""
    half_open_timeout: float = 10.0
    expected: int = 4096
    """Ordinary calls that are answered and have not started."""
    expected_timeout: float = 30.0
    spent: int = 1_000_000
    """Used tickets that have not expired. At the limit, tickets are refused."""


@dataclass(frozen=True, slots=True)
class Expected(Generic[T]):
    """An ordinary call that waits for its first check."""

    ice: IceCredentials
    client_ufrag: str
    value: T
    """Whatever the server needs to start it."""
    deadline: float
    rival: Ticket | None


class Admission(Generic[T]):
    """Give `admit` each check whose ufrag names no live call. Of each call that it admits, report
    `verified` and `ended`; and end those that `overdue` names. A call's name is its ufrag."""

    def __init__(self, issuer: Issuer, capacity: Capacity | None = None) -> None:
        self.issuer = issuer
        self.capacity = capacity or Capacity()
        self.accepts_tickets = True
        """Clear it to drain. Calls that are already expected still start."""
        self.outcomes: Counter[str] = Counter()
        """Checks that named no live or expected call: `admitted`, or the code of the refusal."""
        self._occupancy = Occupancy()
        self._expected: dict[str, Expected[T]] = {}
        self._fallbacks: dict[str, str] = {}
        """From a ticket to the latest expected call that races it."""
        self._spent: dict[int, set[bytes]] = {}
        self._spent_count = 0
        self._now = -math.inf
        self._steady = -math.inf
        """The time for deadlines: it goes on from where it was when the clock is set back."""
        self._setback = 0.0

    @property
    def sizes(self) -> dict[str, int]:
        """All the state there is, by the names of `Capacity`."""
        return {
            "calls": len(self._occupancy.calls),
            "half_open": len(self._occupancy.half_open),
            "expected": len(self._expected),
            "spent": self._spent_count,
        }

    def admit(self, check: Message, now: float) -> Ticket | Expected[T] | None:
        """The call that `check` starts. If None, drop the check and send nothing."""
        ufrags = check.ufrags
        if ufrags is None or check.kind is not Class.REQUEST or check.method != BINDING:
            return None
        now = self._advance(now)
        if expected := self._expected.get(ufrags[0]):
            return self._admit_expected(expected, check, ufrags[1])
        try:
            ticket = self._admit_ticket(check, *ufrags, now)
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
        ticket = self.issuer.open(ufrag, client_ufrag, self._advance(now))
        # Without this, whoever saw a ticket on the wire could spend it.
        known = ticket.identity.ice.password.encode()
        if not hmac.compare_digest(password.encode(errors="replace"), known):
            raise Refused("unauthenticated")
        # A client whose ticket's call is verified knew so before it could get this answer. So if
        # it uses the answer, it is making another call.
        if self._is_spent(ticket) and ufrag not in self._occupancy.half_open:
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
    ) -> None:
        """Note an ordinary answer with the credentials `ice`. Raises `Refused("capacity")`."""
        self._advance(now)
        capacity = self.capacity
        if len(self._expected) >= capacity.expected or len(self._occupancy.calls) >= capacity.calls:
            raise Refused("capacity")
        if rival:
            self.cancel(self._fallbacks.get(rival.identity.ice.ufrag, ""))
            self._fallbacks[rival.identity.ice.ufrag] = ice.ufrag
        deadline = self._steady + capacity.expected_timeout
        self._expected[ice.ufrag] = Expected(ice, client_ufrag, value, deadline, rival)

    def cancel(self, ufrag: str) -> bool:
        """Stop expecting an ordinary call. Returns whether it was expected."""
        expected = self._expected.pop(ufrag, None)
        if expected and expected.rival:
            del self._fallbacks[expected.rival.identity.ice.ufrag]
        return expected is not None

    def verified(self, ufrag: str) -> None:
        """The client of an admitted call has proved its certificate, which settles any race."""
        self._occupancy.verified(ufrag)
        self.cancel(self._fallbacks.get(ufrag, ""))

    def ended(self, ufrag: str, *, failed: bool = True) -> None:
        """If a ticket's call fails unverified, its fallback may start after all. Not so if one side
        chose to hang up."""
        self._occupancy.ended(ufrag)
        if not failed:
            self.cancel(self._fallbacks.get(ufrag, ""))

    def overdue(self, now: float) -> list[str]:
        """The half-open calls that have had their time. Ask about once a second."""
        now = self._advance(now)
        for bucket in [bucket for bucket in self._spent if (bucket + 1) * _BUCKET <= now]:
            self._spent_count -= len(self._spent.pop(bucket))
        return self._occupancy.overdue(self._steady)

    def _advance(self, now: float) -> float:
        """Time never runs backwards here, or a forgotten ticket could come back to life."""
        self._setback = max(self._setback, self._steady - now)
        self._steady = now + self._setback
        self._now = now = max(self._now, now)
        while self._expected:
            oldest = next(iter(self._expected.values()))
            if oldest.deadline > self._steady:
                break
            self.cancel(oldest.ice.ufrag)
        return now

    def _admit_ticket(self, check: Message, ufrag: str, client_ufrag: str, now: float) -> Ticket:
        ticket = self.issuer.open(ufrag, client_ufrag, now)
        if not check.verify(ticket.identity.ice.password.encode()):
            raise Refused("unauthenticated")
        if self._is_spent(ticket):
            raise Refused("used")
        if not self.accepts_tickets:
            raise Refused("disabled")
        capacity = self.capacity
        full = self._occupancy.limit_reached(capacity.calls, capacity.half_open)
        if full or self._spent_count >= capacity.spent:
            raise Refused("capacity")
        self._spend(ticket)
        self._occupancy.enter(ufrag, deadline=self._steady + capacity.half_open_timeout)
        return ticket

    def _admit_expected(
        self, expected: Expected[T], check: Message, client_ufrag: str
    ) -> Expected[T] | None:
        rival = expected.rival
        if (
            client_ufrag != expected.client_ufrag
            or not check.verify(expected.ice.password.encode())
            or len(self._occupancy.calls) >= self.capacity.calls
            or (rival and rival.identity.ice.ufrag in self._occupancy.calls)
        ):
            return None
        # At the limit every ticket is refused, so the ledger need not grow past it for long.
        if rival and self._spent_count < self.capacity.spent + self.capacity.expected:
            self._spend(rival)
        self.cancel(expected.ice.ufrag)
        self._occupancy.enter(expected.ice.ufrag, deadline=None)
        return expected

    def _is_spent(self, ticket: Ticket) -> bool:
        return ticket.id in self._spent.get(ticket.terms.expires // _BUCKET, ())

    def _spend(self, ticket: Ticket) -> None:
        if not self._is_spent(ticket):
            self._spent.setdefault(ticket.terms.expires // _BUCKET, set()).add(ticket.id)
            self._spent_count += 1
