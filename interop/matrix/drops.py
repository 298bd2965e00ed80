"""Scripted losses: recognises a step of the set-up without keys, and drops it once."""

import contextlib
from typing import Literal

from interop.net.network import CLIENT_IP
from warp import stun
from warp.dtls import records
from warp.dtls.fragments import split_fragments
from warp.dtls.messages import MessageType
from warp.wire import Datagram, DecodeError, Kind, classify

Target = Literal[
    "check",
    "response",
    "client-hello",
    "server-hello",
    "client-finished",
    "last-flight",
    "first-data",
]

_BURST = 0.01
"""DTLS that follows a dropped datagram within this many seconds is the rest of its flight."""
_HANDSHAKE_EPOCH = 2


def read_stun(payload: bytes) -> stun.Message | None:
    with contextlib.suppress(DecodeError):
        return stun.Message.decode(payload) if classify(payload) is Kind.STUN else None
    return None


def _contents(dtls: bytes) -> set[str]:
    found = set()
    with contextlib.suppress(DecodeError):
        for record in records.split_records(dtls):
            if record.content_type is None:  # DTLS 1.3 shows only the epoch.
                found.add("finished" if record.epoch == _HANDSHAKE_EPOCH else "protected")
            elif record.content_type == records.APPLICATION_DATA:
                found.add("protected")
            elif record.content_type == records.HANDSHAKE and record.epoch:
                found.add("finished-1.2")
            elif record.content_type == records.HANDSHAKE:
                types = {fragment.type for fragment in split_fragments(record.body)}
                found |= {"client-hello"} if MessageType.CLIENT_HELLO in types else set()
                found |= {"server-hello"} if MessageType.SERVER_HELLO in types else set()
                found |= {"key-exchange"} if MessageType.CLIENT_KEY_EXCHANGE in types else set()
    return found


class Dropper:
    """A `Link.drop` for one call."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._first: Datagram | None = None
        self._dtls_client: str | None = None
        self._client_finished = False

    def __call__(self, _: int, datagram: Datagram) -> bool:
        message = read_stun(datagram.payload)
        dtls = datagram.payload if classify(datagram.payload) is Kind.DTLS else b""
        if message:
            dtls = message.attributes.get(stun.Attribute.DTLS_IN_STUN_DATA, b"")
        if first := self._first:
            same_burst = datagram.source == first.source and datagram.time - first.time < _BURST
            return same_burst and bool(dtls)
        if self._target in self._steps(datagram.source[0], message, _contents(dtls)):
            self._first = datagram
        return self._first is not None

    def _steps(self, sender: str, message: stun.Message | None, contents: set[str]) -> set[str]:
        """The steps that this datagram belongs to."""
        steps = contents & {"client-hello", "server-hello"}
        if message and message.kind is stun.Class.REQUEST and sender == CLIENT_IP:
            steps.add("check")
        if message and message.kind is stun.Class.SUCCESS and sender != CLIENT_IP:
            steps.add("response")
        if "client-hello" in contents:
            self._dtls_client = sender
        if sender == self._dtls_client:
            # In DTLS 1.3 this may also be an ACK of the server's flight: they look alike.
            if contents & {"finished", "key-exchange"}:
                self._client_finished = True
                steps.add("client-finished")
        elif self._client_finished and contents & {"protected", "finished-1.2"}:
            steps.add("last-flight")
        if "protected" in contents and sender == CLIENT_IP and self._client_finished:
            steps.add("first-data")
        return steps
