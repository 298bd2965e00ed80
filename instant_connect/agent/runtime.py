"""The application: a conversation for each call, and what outlasts a call."""

import asyncio
import hashlib
import hmac
from collections.abc import Callable
from dataclasses import dataclass

from instant_connect.agent.conversation import Call, Conversation
from instant_connect.agent.delegate import Delegate
from instant_connect.agent.metrics import AgentMetrics
from instant_connect.agent.model import DuplexModel, Emit
from instant_connect.agent.state import State
from instant_connect.agent.transcript import Message
from warp.reason import Reason

INSTRUCTIONS = "You are a friendly voice assistant. Answer in one or two short sentences."
RESUMABLE = 600.0
"""Seconds after a call's end for which another may go on with its conversation."""
MAX_RESUMABLE = 1000

_RESUMED = Reason("resumed", "another call has the conversation", error=False)


@dataclass(frozen=True, slots=True)
class _Ended:
    state: State
    context: bytes
    expiry: asyncio.TimerHandle


class Agent:
    """An application for a `Server` or a `Backend`. `model` makes an instance, for a new call or to
    replace a full one. `record` gets the call's id and each final message, but not from a shadow.
    """

    def __init__(
        self,
        model: Callable[[Emit], DuplexModel],
        *,
        instructions: str = INSTRUCTIONS,
        delegate: Delegate | None = None,
        record: Callable[[str, Message], object] | None = None,
    ) -> None:
        self.model = model
        self.instructions = instructions
        self.delegate = delegate
        self.record = record
        self.metrics = AgentMetrics()
        """Its `registry` can be registered in a server's."""
        self.conversations: set[Conversation] = set()
        """Internal."""
        self._ended: dict[bytes, _Ended] = {}

    async def __call__(self, call: Call) -> None:
        conversation = Conversation(self, call)
        self.conversations.add(conversation)
        try:
            await conversation.run()
        finally:
            self.conversations.discard(conversation)

    async def hand_over(self, backend: str) -> None:
        """Move each call of a `Backend` to that name in the fleet file, at its next pause."""
        await asyncio.gather(*(each.hand_over(backend) for each in self.conversations))

    def keep(self, state: State, context: bytes) -> None:
        """Internal: a call has ended."""
        if len(self._ended) >= MAX_RESUMABLE:
            self._forget(next(iter(self._ended)))
        key = _digest(state.token)
        expiry = asyncio.get_running_loop().call_later(RESUMABLE, self._forget, key)
        self._ended[key] = _Ended(state, context, expiry)

    def claim(self, token: str, claimant: Conversation) -> State | None:
        """Internal: a conversation, once, for a call that was granted the same as its last. That
        one may still be up, as a server is the last to learn that a client has gone."""
        key, context = _digest(token), claimant.call.context
        for other in self.conversations - {claimant}:
            if _digest(other.token) == key and hmac.compare_digest(other.call.context, context):
                other.end()
                other.call.abort(_RESUMED)
        ended = self._ended.get(key)
        if not (ended and hmac.compare_digest(ended.context, context)):
            return None
        self._forget(key)
        return ended.state

    def _forget(self, key: bytes) -> None:
        if ended := self._ended.pop(key, None):
            ended.expiry.cancel()


def _digest(token: str) -> bytes:
    """Tokens are compared by their hashes, so that the time taken tells nothing of them."""
    return hashlib.sha256(token.encode(errors="replace")).digest()
