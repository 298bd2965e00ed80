"""What lite and full agents share: answering checks, and following the peer between paths.

An agent serves one pair of credentials; an ICE restart makes a new agent.

A check is authenticated but can be replayed, from any address, by whoever saw it. So a check
that was seen before creates no pair, nominates nothing and renews no consent.
"""

import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable

from warp.ice.candidates import reflexive_priority
from warp.ice.config import IceConfig
from warp.ice.pair import Pair
from warp.parameters import Candidate, IceCredentials
from warp.reason import Reason
from warp.rtt import RttEstimator
from warp.stun import BINDING, Attribute, Class, Message, error_value
from warp.wire import Address, Datagram, Entropy

Embed = Callable[[Message, Pair, int, float], bool]
"""Adds attributes to a check or response that is about to leave on a pair.

The arguments are the message, the pair, the size to which the message may grow, and the time.
It returns whether it has more to send, so that a further check should follow at once.
"""

_MAX_REPLIES = 32
_DIGEST_SIZE = 6
_REMEMBERED = 16_384 * _DIGEST_SIZE
"""Bytes of hashed transaction ids kept of the first checks, and again of the latest. Together
that is 45 hours of checks 5 s apart; one that is forgotten can be replayed."""
_SILENCE = 1.0
"""After this many seconds with nothing on the selected path, the peer may have left it."""
_UNDERSTOOD = frozenset({Attribute.USERNAME, Attribute.PRIORITY, Attribute.USE_CANDIDATE})


class Agent(ABC):
    """Call `receive`, then `poll_transmit` until it gives None, then wait for `next_deadline`."""

    def __init__(
        self,
        credentials: IceCredentials,
        config: IceConfig,
        *,
        mtu: int = 1200,
        rtt: RttEstimator | None = None,
        entropy: Entropy = os.urandom,
    ) -> None:
        self.credentials = credentials
        self.remote: IceCredentials | None = None
        self.controlling = False
        self.pairs: dict[tuple[Address, Address], Pair] = {}
        """By local and remote address."""
        self.selected: Pair | None = None
        """Where data goes: the first valid pair at once, a nominated one later (§12.1)."""
        self.failure: Reason | None = None
        self.eager = False
        """Keep checking the selected pair. A lite peer that cannot yet trust our address may be
        waiting for the bytes that let it send its flight (as in RFC 9000 §8.1)."""
        self.aggressive = False
        """When controlling, nominate the best pair in its first checks (RFC 5245 §8.1.1.2). Most
        stacks start DTLS only on a nominated pair, so without SPED this saves a round trip."""
        self._config = config
        self._mtu = mtu
        self._rtt = rtt or RttEstimator()
        self._entropy = entropy
        self._key = credentials.password.encode()
        self._started = math.inf
        self._stopped = False
        self._replies: list[tuple[Message, Pair, bytes | None]] = []
        self._transactions = bytearray()
        self._auth_failures = 0

    def start(self, remote: IceCredentials, *, controlling: bool, now: float) -> None:
        """Checks that come before this are answered all the same (§7.3)."""
        self.remote = remote
        self.controlling = controlling
        self._started = now

    def stop(self) -> None:
        """Send no more checks and keep no timer. Checks are still answered."""
        self._stopped = True

    @abstractmethod
    def add_local_candidate(self, candidate: Candidate, now: float) -> None: ...

    @abstractmethod
    def remove_local_candidate(self, candidate: Candidate, now: float) -> None: ...

    @abstractmethod
    def add_remote_candidate(self, candidate: Candidate, now: float) -> None: ...

    def receive(
        self, message: Message, size: int, remote: Address, local: Address, now: float
    ) -> Pair | None:
        """Take a STUN message of `size` bytes. Returns its pair if it was authentic and usable."""
        if message.method != BINDING or message.kind is Class.INDICATION:
            return None
        if message.kind is Class.REQUEST:
            return self._on_request(message, size, remote, local, now)
        return self._on_response(message, remote, local, now)

    def on_traffic(self, pair: Pair, now: float) -> None:
        """Fresh, authenticated DTLS or SRTP came on `pair`, so the peer is really using it."""
        pair.heard = now
        if pair is not self.selected and (not self.controlling or self._abandoned(now)):
            self.follow(pair, now)

    def follow(self, pair: Pair, now: float) -> None:
        """Send on `pair` from now on, if it is valid."""
        if pair.valid:
            self.selected = pair

    def challenge(self, pair: Pair, now: float, embed: Embed) -> Datagram | None:
        """A check that would prove `pair`'s address, from an agent that otherwise sends none."""
        return None

    def poll_transmit(self, now: float, embed: Embed | None = None) -> Datagram | None:
        while self._replies:
            message, pair, key = self._replies.pop(0)
            if embed and message.kind is Class.SUCCESS:
                embed(message, pair, self._mtu if pair.proven else min(self._mtu, pair.credit), now)
            payload = message.encode(key)
            if pair.spend(len(payload)):
                return Datagram(now, pair.local, pair.remote, payload)
        return None

    def next_deadline(self) -> float | None:
        expiry = self._expiry()
        return None if self.failure or self._stopped or expiry == math.inf else expiry

    def handle_timeout(self, now: float) -> None:
        if self.failure is None and not self._stopped and now >= self._expiry():
            self.failure = self._explain_expiry()

    @abstractmethod
    def _consent_given(self, pair: Pair) -> float:
        """When the peer last showed that it wants traffic on `pair`."""

    @abstractmethod
    def _on_check(self, pair: Pair, nominates: bool, now: float) -> None:
        """React to a fresh, authentic check."""

    @abstractmethod
    def _in_conflict(self, request: Message) -> bool:
        """Whether the peer claims our role and must give it up (§7.3.1.1)."""

    def _on_response(
        self, message: Message, remote: Address, local: Address, now: float
    ) -> Pair | None:
        return None

    def _on_request(
        self, request: Message, size: int, remote: Address, local: Address, now: float
    ) -> Pair | None:
        ufrags = request.ufrags
        if ufrags is None or ufrags[0] != self.credentials.ufrag:
            return None
        # Not kept, and so no state, unless the check turns out to be good.
        pair = self.pairs.get((local, remote)) or Pair(local, remote)
        if not request.verify(self._key) or (self.remote and ufrags[1] != self.remote.ufrag):
            self._auth_failures += 1
            self._refuse(request, size, Pair(local, remote), 401, "Unauthenticated", key=None)
            return None
        if unknown := [n for n in request.attributes if n < 0x8000 and n not in _UNDERSTOOD]:
            reply = self._refuse(request, size, pair, 420, "Unknown Attribute", self._key)
            reply.attributes[Attribute.UNKNOWN_ATTRIBUTES] = unknown[0].to_bytes(2)
            return None
        transaction = hashlib.blake2s(request.transaction, digest_size=_DIGEST_SIZE).digest()
        fresh = transaction not in self._transactions
        if not fresh and (local, remote) not in self.pairs:
            return None
        if fresh and self.remote and self._in_conflict(request):
            self._refuse(request, size, pair, 487, "Role Conflict", self._key)
            return None
        if (local, remote) not in self.pairs:
            pair.remote_priority = int.from_bytes(
                request.attributes.get(Attribute.PRIORITY, b"")[:4]
            )
            pair.proven = pair.protocol == "tcp"  # TCP's own handshake has shown it.
            self._add_pair(pair)
        pair.earn(size)
        response = Message(Class.SUCCESS, request.transaction)
        response.set_address(remote)
        self._reply(response, pair, self._key)
        if fresh:
            self._remember(transaction)
            self._on_check(pair, Attribute.USE_CANDIDATE in request.attributes, now)
            pair.requests += 1
            pair.heard = now
        return pair

    def _request(self, pair: Pair, tie_breaker: bytes) -> Message:
        assert self.remote
        role = Attribute.ICE_CONTROLLING if self.controlling else Attribute.ICE_CONTROLLED
        priority = reflexive_priority(pair.local_priority, tcp=pair.protocol == "tcp")
        attributes: dict[int, bytes] = {
            Attribute.USERNAME: f"{self.remote.ufrag}:{self.credentials.ufrag}".encode(),
            Attribute.PRIORITY: priority.to_bytes(4),
            role: tie_breaker,
        }
        return Message(Class.REQUEST, self._entropy(12), attributes)

    def _on_nomination(self, pair: Pair, now: float) -> None:
        """Of several nominated pairs the best is used (§8.1.1), unless the peer has left it."""
        pair.nominated = True
        current = self.selected
        if (
            current is None
            or not current.nominated
            or pair.priority(self.controlling) > current.priority(self.controlling)
            or self._abandoned(now)
        ):
            self.follow(pair, now)

    def _abandoned(self, now: float) -> bool:
        return self.selected is None or now - self.selected.heard > _SILENCE

    def _add_pair(self, pair: Pair) -> None:
        """Keep `pair`; at the limit, in place of the one that has been silent the longest."""
        if len(self.pairs) >= self._config.max_pairs:
            spare = (p for p in self.pairs.values() if p is not self.selected)
            worst = min(spare, key=lambda p: (p.heard, p.priority(self.controlling)), default=None)
            if worst:
                del self.pairs[worst.local, worst.remote]
        self.pairs[pair.local, pair.remote] = pair

    def _remember(self, transaction: bytes) -> None:
        self._transactions += transaction
        if len(self._transactions) > 2 * _REMEMBERED:
            del self._transactions[_REMEMBERED : _REMEMBERED + len(transaction)]

    def _refuse(
        self, request: Message, size: int, pair: Pair, code: int, phrase: str, key: bytes | None
    ) -> Message:
        attributes: dict[int, bytes] = {Attribute.ERROR_CODE: error_value(code, phrase)}
        reply = Message(Class.ERROR, request.transaction, attributes)
        pair.earn(size)
        self._reply(reply, pair, key)
        return reply

    def _reply(self, message: Message, pair: Pair, key: bytes | None) -> None:
        # Forged checks may fill half the queue at most, so they cannot crowd out real ones.
        if len(self._replies) < (_MAX_REPLIES if key else _MAX_REPLIES // 2):
            self._replies.append((message, pair, key))

    def _expiry(self) -> float:
        if self.selected is None:
            return self._started + self._config.connect_timeout
        return self._consent_given(self.selected) + self._config.consent_timeout

    def _explain_expiry(self) -> Reason:
        if self.selected is not None:
            seconds = self._config.consent_timeout
            return Reason("consent-expired", f"the peer has been silent for {seconds:g} s")
        if self._auth_failures:
            return Reason(
                "ice-auth-failed",
                f"{self._auth_failures} checks failed authentication: wrong ICE ufrag or password",
            )
        return self._explain_silence()

    @abstractmethod
    def _explain_silence(self) -> Reason: ...
