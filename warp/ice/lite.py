"""The lite agent (RFC 8445 §2.5): it answers checks and sends none.

A pair is valid as soon as a check arrives on it, so a server can answer a ClientHello in the
same round trip. It does not wait for nomination, which Chromium can delay by over a second.
"""

from warp.ice.agent import Agent
from warp.ice.pair import Pair
from warp.parameters import Candidate
from warp.reason import Reason
from warp.stun import Attribute, Message


class LiteAgent(Agent):
    """For a server with a public address. It learns all its pairs from checks."""

    def add_local_candidate(self, candidate: Candidate, now: float) -> None:
        """A lite agent forms no pairs of its own."""

    def add_remote_candidate(self, candidate: Candidate, now: float) -> None:
        """A lite agent forms no pairs of its own."""

    def on_traffic(self, pair: Pair, now: float) -> None:
        # With no checks of its own, this is the only proof that a lite agent gets: the sender
        # has keys that it could derive only from what we sent.
        pair.proven = True
        pair.heard = now
        self.selected = pair

    def _consent_given(self, pair: Pair) -> float:
        return pair.heard

    def _on_check(self, pair: Pair, nominates: bool, now: float) -> None:
        pair.valid = True
        if nominates:
            self._on_nomination(pair, now)
        elif self.selected is None:
            self.selected = pair

    def _in_conflict(self, request: Message) -> bool:
        return Attribute.ICE_CONTROLLED in request.attributes

    def _explain_silence(self) -> Reason:
        seconds = self._config.connect_timeout
        return Reason("ice-no-response", f"no check arrived from the peer in {seconds:g} s")
