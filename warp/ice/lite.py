"""The lite agent (RFC 8445 §2.5): it answers checks.

A pair is valid as soon as a check arrives on it, so a server can answer a ClientHello in the
same round trip. It does not wait for nomination, which Chromium can delay by over a second.

It sends a check only as a challenge:

- when the amplification limit holds back a DTLS flight;
- ahead of early data to libwebrtc, whose answer carries its Finished;
- to a peer that has stopped checking. RFC 8445 §11 lets it keep a call alive with indications, but
  anyone can forge those, so consent (RFC 7675) is its answer. Some devices also hang up unless they
  are checked.
"""

import math

from warp.ice.agent import Agent, Embed
from warp.ice.pair import Pair
from warp.parameters import Candidate
from warp.reason import Reason
from warp.stun import Attribute, Class, Message
from warp.wire import Address, Datagram

_MAX_CHALLENGES = 16
_SLOWEST_PACE = 0.1
_SLOWEST_PATH = 7000
"""Seconds, and bytes a second. A longer gap between a connecting peer's checks than either would
explain means that one was lost. Having no checks of its own, this is how a lite agent sees loss."""
_PATIENCE = 1.5
"""Consent intervals without a check from the peer, after which it is taken to send none."""


class LiteAgent(Agent):
    """For a server with a public address. It learns all its pairs from checks."""

    _challenges: tuple[tuple[bytes, Pair], ...] = ()
    _last_request = math.inf
    _due = math.inf
    """When the selected pair is next challenged, unless the peer checks first."""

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
        if not pair.proven and pair.nominated:
            # The peer may send nothing more, so its credit must last for a timed retry.
            if pair.checked >= pair.heard:
                return None
            self._due = now + self._rtt.timeout
        return self._check(pair, now, embed)

    def poll_transmit(self, now: float, embed: Embed | None = None) -> Datagram | None:
        if self._replies and (reply := super().poll_transmit(now, embed)):
            return reply
        if now < self._due or self._stopped:
            return None
        self._due = now + self._config.consent_interval
        return self._check(self.selected, now, embed) if self.selected and self.remote else None

    def next_deadline(self) -> float | None:
        expiry = super().next_deadline()
        return None if expiry is None else min(expiry, self._due)

    def _check(self, pair: Pair, now: float, embed: Embed | None) -> Datagram | None:
        assert self.remote
        request = self._request(pair, tie_breaker=bytes(8))
        if embed:
            embed(request, pair, 0, now)
        if not pair.spend(request.size):
            return None
        pair.checked = now
        self._challenges = (*self._challenges, (request.transaction, pair))[-_MAX_CHALLENGES:]
        payload = request.encode(self.remote.password.encode())
        return Datagram(now, pair.local, pair.remote, payload)

    def _on_request(
        self, request: Message, size: int, remote: Address, local: Address, now: float
    ) -> Pair | None:
        if pair := super()._on_request(request, size, remote, local, now):
            pair.lossy |= now - self._last_request > max(_SLOWEST_PACE, size / _SLOWEST_PATH)
            self._last_request = now
        return pair

    def _on_response(
        self, message: Message, remote: Address, local: Address, now: float
    ) -> Pair | None:
        pair = self.pairs.get((local, remote))
        if pair is None or (message.transaction, pair) not in self._challenges:
            return None
        # Even a refusal shows that the challenge arrived, since its id cannot be guessed.
        pair.proven = True
        assert self.remote
        if not message.verify(self.remote.password.encode()):
            return None
        # Only the first answer to the latest challenge is consent; others may have been saved up.
        latest = message.transaction == self._challenges[-1][0] and pair.answered < pair.checked
        if latest and message.kind is Class.SUCCESS:
            pair.heard = pair.answered = now
        return pair

    def _consent_given(self, pair: Pair) -> float:
        return pair.heard

    def _on_check(self, pair: Pair, nominates: bool, now: float) -> None:
        pair.valid = True
        if nominates:
            self._on_nomination(pair, now)
        elif self.selected is None:
            self.selected = pair
        if pair is self.selected:
            self._due = now + _PATIENCE * self._config.consent_interval

    def _in_conflict(self, request: Message) -> bool:
        return Attribute.ICE_CONTROLLED in request.attributes

    def _explain_silence(self) -> Reason:
        seconds = self._config.connect_timeout
        return Reason("ice-no-response", f"no check arrived from the peer in {seconds:g} s")
