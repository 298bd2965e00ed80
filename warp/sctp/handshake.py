"""The four-way handshake, for peers without SNAP (RFC 9260 §5).

Both sides send INIT, and we keep one tag throughout, so every collision of §5.2.4 ends in one
association. DTLS admits one peer only: its INIT can be remembered, and the cookie is just a nonce.
"""

import dataclasses
import hmac

from warp.sctp.chunks import Cause, Init, with_cause
from warp.sctp.packet import Chunk, ChunkType, Parameter, encode_parameters
from warp.wire import Entropy

MAX_REPORT = 256
"""Bytes of what we did not understand that are quoted back to the peer."""


class Handshake:
    __slots__ = ("_cookie", "_entropy", "_offered", "echo", "local", "successor")

    def __init__(self, local: Init, entropy: Entropy) -> None:
        self.local = local
        self.echo = b""
        """The COOKIE-ECHO that we owe, once an INIT-ACK has come."""
        self.successor: Handshake | None = None
        """The handshake of a peer that seems to have restarted."""
        self._entropy = entropy
        self._cookie = b""
        self._offered: Init | None = None

    @property
    def asked(self) -> bool:
        """Whether the peer has sent an INIT."""
        return self._offered is not None

    def on_init(self, peer: Init) -> Chunk:
        """Returns the INIT-ACK, which repeats our own INIT (§5.2.1)."""
        if peer != self._offered:
            self._offered, self._cookie = peer, self._entropy(16)
        return dataclasses.replace(self.local, cookie=self._cookie).chunk(_report(peer))

    def on_restart(self, peer: Init) -> Chunk:
        """The INIT may be an old one, so nothing changes until its cookie returns (§5.2.2)."""
        if self.successor is None:
            tag = int.from_bytes(self._entropy(4)) or 1
            self.successor = Handshake(dataclasses.replace(self.local, tag=tag), self._entropy)
        return self.successor.on_init(peer)

    def on_init_ack(self, peer: Init) -> None:
        self.echo = Chunk(ChunkType.COOKIE_ECHO, 0, peer.cookie or b"").encode()
        if report := _report(peer):
            detail = encode_parameters(report)
            self.echo += with_cause(ChunkType.ERROR, Cause.UNRECOGNISED_PARAMETERS, detail).encode()

    def on_cookie(self, cookie: bytes) -> Init | None:
        """The INIT that this cookie answered, if it is ours."""
        return self._offered if hmac.compare_digest(cookie, self._cookie) else None


def _report(peer: Init) -> tuple[Parameter, ...]:
    size = sum(12 + len(value) for _, value in peer.unknown)
    return peer.unknown if size <= MAX_REPORT else ()
