"""Instant Connect in the simulator, with real tickets and the real admission."""

import dataclasses
from functools import cache

from instant_connect.tickets.admission import Admission
from instant_connect.tickets.keys import Keys
from instant_connect.tickets.psk import Psks
from instant_connect.tickets.ticket import Issuer, Ticket
from warp.events import Closed, Connected, SessionEvent
from warp.ice import make_candidate
from warp.parameters import Description
from warp.session import Session
from warp.sim.call import CHANNEL_ID, SERVER, CallSimulation, Run, Scenario
from warp.sim.certificates import certificate
from warp.sim.nat import Nat
from warp.stun import Message
from warp.wire import Address

__all__ = ["InstantSimulation", "run_instant"]


@cache
def _keys() -> Keys:
    keys = Keys.generate(0)
    key = dataclasses.replace(keys.current, certificate=certificate("server"))
    return dataclasses.replace(keys, tickets=(key,))


class InstantSimulation(CallSimulation):
    """The server has no session until the client's first check brings the ticket back."""

    def __init__(
        self,
        scenario: Scenario | None = None,
        seed: int = 0,
        *,
        client_nat: Nat | None = None,
        record: bool = True,
    ) -> None:
        scenario = dataclasses.replace(scenario or Scenario(), instant=True)
        super().__init__(scenario, seed, client_nat=client_nat, record=record)
        self.admission: Admission[None] = Admission(Issuer(_keys(), entropy=self.network.entropy))
        # With its own entropy, so that a seed's timeline does not depend on it.
        self._psks = Psks(self.admission, lambda: self.network.now, early_data=True, entropy=bytes)
        self.server_host.endpoint.admit = self._admit

    def answer(self, offer: Description) -> Description:
        answer, ticket = self.admission.issuer.issue(
            offer,
            self.network.now,
            candidates=[make_candidate(SERVER)],
            config=self.scenario.server,
            channel_id=None if self.scenario.dcep else CHANNEL_ID,
        )
        if self.scenario.zero_rtt and (psk := self._psks.issue(ticket, self.scenario.server)):
            self.client.transport.offer_psk(psk)
        return answer

    def on_event(self, session: Session, event: SessionEvent) -> None:
        if session is self.server and isinstance(event, Connected):
            self.admission.verified(session.ufrags[0])
        elif session is self.server and isinstance(event, Closed):
            self.admission.ended(session.ufrags[0])
        super().on_event(session, event)

    def _admit(self, check: Message, remote: Address, local: Address, now: float) -> None:
        ticket = self.admission.admit(check, now)
        if isinstance(ticket, Ticket):
            session = self.server_host.new_session(
                ticket.configure(self.scenario.server),
                certificate=ticket.certificate,
                identity=ticket.identity,
            )
            self._psks.serve(ticket, session.transport)
            session.accept_offer(ticket.offer, now)
            self.serve(session)


def run_instant(scenario: Scenario | None = None, seed: int = 0, *, linger: float = 0) -> Run:
    """Simulate one call that starts from a ticket. The server must be ICE-lite."""
    return InstantSimulation(scenario, seed).connect(linger=linger)


def warm_up() -> None:
    """Rehearse a call, so that a new process's first caller does not wait for libraries to load."""
    for zero_rtt in False, True:
        run_instant(Scenario(audio=True, zero_rtt=zero_rtt))
