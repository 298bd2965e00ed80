"""A candidate pair: one path between two addresses, and what is known of it."""

import math
from dataclasses import dataclass
from typing import Literal

from warp.wire import Address, TcpAddress

AMPLIFICATION = 3
"""An unproven address gets at most this many times the bytes that came from it (RFC 9147 §5.1)."""


@dataclass(slots=True, eq=False)
class Pair:
    local: Address
    remote: Address
    local_priority: int = 0
    remote_priority: int = 0
    signalled: bool = False
    """The peer named this address in its description; otherwise it is peer-reflexive."""
    valid: bool = False
    nominated: bool = False
    proven: bool = False
    """Someone at the remote address has shown that they receive what is sent there."""
    credit: int = 0
    """Bytes that may still be sent while the address is not proven."""
    heard: float = -math.inf
    """When something fresh and authenticated last arrived."""
    requests: int = 0

    # A full agent's own checks.
    due: float | None = None
    urgent: bool = False
    """The next check waits only for the pacing floor."""
    continued: bool = False
    """The next check carries the rest of a flight, and so is no new attempt."""
    attempts: int = 0
    """Checks since the last answer."""
    checked: float = -math.inf
    answered: float = -math.inf
    confirmed: float = -math.inf
    """When the latest check to be answered was sent; earlier ones are no longer in flight."""
    lossy: bool = False
    """A check was answered while an earlier one was not."""
    least_rtt: float = math.inf
    queue: float = 0.0
    """By how much the latest round trip exceeded the shortest."""

    @property
    def protocol(self) -> Literal["udp", "tcp"]:
        return "tcp" if isinstance(self.local, TcpAddress) else "udp"

    def priority(self, controlling: bool) -> int:
        """RFC 8445 §6.1.2.3."""
        g, d = self.local_priority, self.remote_priority
        if not controlling:
            g, d = d, g
        return (min(g, d) << 32) + 2 * max(g, d) + (g > d)

    def earn(self, size: int) -> None:
        """Note that a datagram of `size` bytes came from the remote address."""
        if not self.proven:
            self.credit += AMPLIFICATION * size

    def affords(self, size: int) -> bool:
        return self.proven or size <= self.credit

    def spend(self, size: int) -> bool:
        """Charge for a datagram, if it may be sent."""
        if self.proven:
            return True
        if size > self.credit:
            return False
        self.credit -= size
        return True
