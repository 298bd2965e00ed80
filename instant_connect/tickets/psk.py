"""The secret that can go with a ticket, and who may take early data under it.

    identity = version (1) | ticket id (12) | [instance (8)]
    key      = Expand(ticket key, "instant 1 psk" | identity, 32)

The ticket itself does not change, and nothing is stored: any process with the ticket's key can
derive the PSK from the identity in a hello. Early data is another matter, since a process knows
only which tickets it has spent itself. So an identity that allows early data names the *instance*
that issued it, a random value that dies with the process, and only that one accepts it
(RFC 8446 §8.1). The key covers the instance, so a client cannot name another.
"""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

from instant_connect.tickets.admission import Admission
from instant_connect.tickets.ticket import Ticket
from warp.config import Config
from warp.dtls import Psk
from warp.transport import Transport
from warp.wire import Entropy

VERSION = 1
MAX_EARLY_DATA = 4096
"""Bytes of SCTP packets. That is about five checks."""
OUTCOMES = ("accepted", "disabled", "other-process", "unrefereed")

_INSTANCE_SIZE = 8


def can_use_psk(config: Config) -> bool:
    """Whether a side with `config` has DTLS 1.3, with the suite of a ticket's PSK."""
    return "1.3" in config.dtls.usable_versions() and "TLS_AES_128_GCM_SHA256" in config.dtls.suites


def derive_psk(ticket: Ticket, instance: bytes) -> Psk:
    """Without an `instance` the PSK allows no early data."""
    identity = bytes([VERSION]) + ticket.id + instance
    key = ticket.expand(b"instant 1 psk" + identity, 32)
    return Psk(identity, key, MAX_EARLY_DATA if instance else 0)


class Psks:
    """Issues the PSKs of one process's tickets, and decides on their early data. Sans-IO."""

    def __init__(
        self,
        admission: Admission[Any],
        clock: Callable[[], float],
        *,
        early_data: bool = False,
        entropy: Entropy = os.urandom,
    ) -> None:
        self.early_data = early_data
        """Whether new PSKs allow early data, and whether it is accepted."""
        self.outcomes: Counter[str] = Counter(dict.fromkeys(OUTCOMES, 0))
        """What became of the hellos that came with early data."""
        self._admission = admission
        self._clock = clock
        self._instance = entropy(_INSTANCE_SIZE)
        self._pid = os.getpid()

    def issue(self, ticket: Ticket, config: Config, *, early_data: bool = True) -> Psk | None:
        """None if the ticket's call, under `config`, could not use one."""
        if ticket.terms.server_active or not can_use_psk(config):
            return None
        allowed = early_data and self.early_data and ticket.terms.snap
        return derive_psk(ticket, self._instance if allowed else b"")

    def serve(self, ticket: Ticket, transport: Transport) -> None:
        """Let the call of a ticket that has just been admitted take its PSK."""
        prefix, keys = bytes([VERSION]) + ticket.id, self._admission.issuer.keys

        def find(identity: bytes) -> Psk | None:
            instance = identity.removeprefix(prefix)
            known = identity.startswith(prefix) and len(instance) in (0, _INSTANCE_SIZE)
            return derive_psk(ticket, instance) if known else None

        def accept(psk: Psk, _binder: bytes) -> bool:
            """Admission has spent the ticket, so this is its only hello in this process."""
            admission = self._admission
            if not self.early_data:
                outcome = "disabled"
            elif psk.identity != prefix + self._instance or os.getpid() != self._pid:
                outcome = "other-process"
            elif admission.issuer.keys is keys and admission.take_early_data(ticket, self._clock()):
                outcome = "accepted"
            else:
                outcome = "unrefereed"
            self.outcomes[outcome] += 1
            return outcome == "accepted"

        transport.accept_psk(find, accept)
