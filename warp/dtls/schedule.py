"""Key schedules: DTLS 1.3's (RFC 8446 §7.1, RFC 9147 §5.9) and DTLS 1.2's (RFC 5246 §5, §6.3)."""

import functools
import hashlib
import hmac
from typing import NamedTuple

from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

from warp.dtls.suites import Suite
from warp.wire import vector


def digest(suite: Suite, data: bytes) -> bytes:
    return hashlib.new(suite.hash.name, data).digest()


def expand_label(
    suite: Suite, secret: bytes, label: bytes, context: bytes = b"", length: int | None = None
) -> bytes:
    """HKDF-Expand-Label. The length is by default the hash's."""
    length = suite.hash.digest_size if length is None else length
    info = b"%b%cdtls13%b%c%b" % (length.to_bytes(2), 6 + len(label), label, len(context), context)
    return HKDFExpand(suite.hash, length, info).derive(secret)


class Secrets(NamedTuple):
    """The traffic secrets of one DTLS 1.3 epoch."""

    client: bytes
    server: bytes


class Schedule13:
    """From the key exchange's shared secret on. There is never a pre-shared key."""

    __slots__ = ("_handshake_secret", "_suite", "handshake")

    def __init__(self, suite: Suite, shared_secret: bytes, hello_hash: bytes) -> None:
        self._suite = suite
        self._handshake_secret = secret = HKDF.extract(suite.hash, _salt(suite), shared_secret)
        self.handshake = Secrets(
            expand_label(suite, secret, b"c hs traffic", hello_hash),
            expand_label(suite, secret, b"s hs traffic", hello_hash),
        )

    def application(self, finished_hash: bytes) -> tuple[Secrets, "Exporter13"]:
        """`finished_hash` covers the transcript up to the server's Finished."""
        suite = self._suite
        master = HKDF.extract(suite.hash, _derive(suite, self._handshake_secret), _zeros(suite))
        secrets = Secrets(
            expand_label(suite, master, b"c ap traffic", finished_hash),
            expand_label(suite, master, b"s ap traffic", finished_hash),
        )
        return secrets, Exporter13(suite, expand_label(suite, master, b"exp master", finished_hash))


def finished13(suite: Suite, traffic_secret: bytes, transcript_hash: bytes) -> bytes:
    key = expand_label(suite, traffic_secret, b"finished")
    return hmac.digest(key, transcript_hash, suite.hash.name)


class Exporter13:
    """RFC 8446 §7.5."""

    __slots__ = ("_suite", "secret")

    def __init__(self, suite: Suite, secret: bytes) -> None:
        self._suite = suite
        self.secret = secret

    def export(self, label: bytes, length: int, context: bytes | None) -> bytes:
        secret = _derive(self._suite, self.secret, label)
        context_hash = digest(self._suite, context or b"")
        return expand_label(self._suite, secret, b"exporter", context_hash, length)


def _zeros(suite: Suite) -> bytes:
    return bytes(suite.hash.digest_size)


def _derive(suite: Suite, secret: bytes, label: bytes = b"derived") -> bytes:
    return expand_label(suite, secret, label, digest(suite, b""))


_salts: dict[int, bytes] = {}


def _salt(suite: Suite) -> bytes:
    """Without a pre-shared key, the schedule's first stage depends on the suite alone."""
    if suite.id not in _salts:
        _salts[suite.id] = _derive(suite, HKDF.extract(suite.hash, None, _zeros(suite)))
    return _salts[suite.id]


def prf(suite: Suite, secret: bytes, label: bytes, seed: bytes, length: int) -> bytes:
    """TLS 1.2's expansion of HMAC, which `cryptography` does not offer."""
    mac = functools.partial(hmac.digest, secret, digest=suite.hash.name)
    seed = link = label + seed
    output = b""
    while len(output) < length:
        link = mac(link)
        output += mac(link + seed)
    return output[:length]


def extended_master_secret(suite: Suite, shared_secret: bytes, session_hash: bytes) -> bytes:
    """RFC 7627 §4."""
    return prf(suite, shared_secret, b"extended master secret", session_hash, 48)


class Keys12(NamedTuple):
    key: bytes
    iv: bytes


class Schedule12:
    """From the master secret on."""

    __slots__ = ("_client_random", "_master", "_server_random", "_suite")

    def __init__(
        self, suite: Suite, master_secret: bytes, client_random: bytes, server_random: bytes
    ) -> None:
        self._suite = suite
        self._master = master_secret
        self._client_random = client_random
        self._server_random = server_random

    def keys(self) -> tuple[Keys12, Keys12]:
        """What the client writes with, and what the server does."""
        key, iv = self._suite.key_size, 12 if self._suite.chacha else 4
        seed = self._server_random + self._client_random
        block = prf(self._suite, self._master, b"key expansion", seed, 2 * (key + iv))
        keys, ivs = block[: 2 * key], block[2 * key :]
        return Keys12(keys[:key], ivs[:iv]), Keys12(keys[key:], ivs[iv:])

    def finished(self, transcript_hash: bytes, *, client: bool) -> bytes:
        label = b"client finished" if client else b"server finished"
        return prf(self._suite, self._master, label, transcript_hash, 12)

    def export(self, label: bytes, length: int, context: bytes | None) -> bytes:
        """RFC 5705 §4."""
        seed = self._client_random + self._server_random
        if context is not None:
            seed += vector(2, context)
        return prf(self._suite, self._master, label, seed, length)
