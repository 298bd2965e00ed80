"""The lite agent (RFC 8445 §2.5): it answers checks.

A pair is valid as soon as a check arrives on it, so a server can answer a ClientHello in the
same round trip. It does not wait for nomination, which Chromium can delay by over a second.

It sends a check only as a challenge: when the amplification limit holds back a DTLS flight, and
ahead of early data to libwebrtc, whose answer carries its Finished.
"""

from warp.ice.agent import Agent, Embed
from warp.ice.pair import Pair
from warp.parameters import Candidate
from warp.reason import Reason
from warp.stun import Attribute, Message
from warp.wire import Address, Datagram

_MAX_CHALLENGES = 4


class LiteAgent(Agent):
    """For a server with a public address. It learns all its pairs from checks."""

    _challenges: tuple[tuple[bytes, Pair], ...] = ()

    def add_local_candidate(self, candidate: Candidate, now: float) -> None:
        """A lite agent forms no pairs of its own."""

    def remove_local_candidate(self, candidate: Candidate, now: float) -> None:
        """A lite agent forms no pairs of its own."""

    def add_remote_candidate(self, candidate: Candidate, now: float) -> None:
        """A lite agent forms no pairs of its own."""

    def on_traffic(self, pair: Pair, now: float) -> None:
        # The usual proof for a lite agent: the sender has keys that came from what we sent.
        pair.proven = True
        pair.heard = now
        self.selected = pair

    def challenge(self, pair: Pair, now: float, embed: Embed) -> Datagram | None:
        if self._stopped or not self.remote or now - pair.checked < self._config.check_interval:
            return None
        request = self._request(pair, tie_breaker=bytes(8))
        embed(request, pair, 0, now)
        if not pair.spend(request.size):
            return None
        pair.checked = now
        self._challenges = (*self._challenges, (request.transaction, pair))[-_MAX_CHALLENGES:]
        payload = request.encode(self.remote.password.encode())
        return Datagram(now, pair.local, pair.remote, payload)

    def _on_response(
        self, message: Message, remote: Address, local: Address, now: float
    ) -> Pair | None:
        pair = self.pairs.get((local, remote))
        if pair is None or (message.transaction, pair) not in self._challenges:
            return None
        # Even a refusal shows that the challenge arrived, since its id cannot be guessed.
        pair.proven = True
        assert self.remote
        return pair if message.verify(self.remote.password.encode()) else None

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
