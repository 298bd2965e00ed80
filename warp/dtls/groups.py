"""Key exchange groups, each seen as a KEM: one side offers, the other answers, the first finishes.

All raise `ValueError` for a public value that is malformed or of low order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric import ec, mlkem, x25519
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from warp.wire import Entropy

_X25519_SIZE = 32


class Share(NamedTuple):
    public: bytes
    finish: Callable[[bytes], bytes]
    """From the peer's public value to the shared secret."""


@dataclass(frozen=True, slots=True)
class Group:
    id: int
    name: str
    offer: Callable[[Entropy], Share]
    post_quantum: bool = False
    """Such a group exists only in DTLS 1.3."""

    def answer(self, offered: bytes, entropy: Entropy) -> tuple[bytes, bytes]:
        """The public value to send back, and the shared secret."""
        if self.post_quantum:
            return _answer_hybrid(offered, entropy)
        share = self.offer(entropy)
        return share.public, share.finish(offered)


def _offer_x25519(entropy: Entropy) -> Share:
    key = x25519.X25519PrivateKey.from_private_bytes(entropy(_X25519_SIZE))
    return Share(
        key.public_key().public_bytes_raw(),
        lambda public: key.exchange(x25519.X25519PublicKey.from_public_bytes(public)),
    )


def _offer_nist(curve: ec.EllipticCurve, entropy: Entropy) -> Share:
    # FIPS 186-5 §A.2.1: 64 extra bits make the bias of the reduction negligible.
    scalar = int.from_bytes(entropy(curve.key_size // 8 + 8)) % (curve.group_order - 1) + 1
    key = ec.derive_private_key(scalar, curve)

    def finish(public: bytes) -> bytes:
        if not public.startswith(b"\x04"):
            raise ValueError("the point is not in uncompressed form")  # RFC 8446 §4.2.8.2
        return key.exchange(ec.ECDH(), ec.EllipticCurvePublicKey.from_encoded_point(curve, public))

    return Share(
        key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint), finish
    )


def _offer_hybrid(entropy: Entropy) -> Share:
    """In both public values and in the secret, ML-KEM comes first (draft-ietf-tls-ecdhe-mlkem)."""
    key = mlkem.MLKEM768PrivateKey.from_seed_bytes(entropy(64))
    classic = _offer_x25519(entropy)

    def finish(public: bytes) -> bytes:
        return key.decapsulate(public[:-_X25519_SIZE]) + classic.finish(public[-_X25519_SIZE:])

    return Share(key.public_key().public_bytes_raw() + classic.public, finish)


def _answer_hybrid(offered: bytes, entropy: Entropy) -> tuple[bytes, bytes]:
    key = mlkem.MLKEM768PublicKey.from_public_bytes(offered[:-_X25519_SIZE])
    secret, ciphertext = key.encapsulate()
    classic = _offer_x25519(entropy)
    return ciphertext + classic.public, secret + classic.finish(offered[-_X25519_SIZE:])


_GROUPS = (
    Group(0x001D, "X25519", _offer_x25519),
    Group(0x11EC, "X25519MLKEM768", _offer_hybrid, post_quantum=True),
    Group(0x0017, "P-256", partial(_offer_nist, ec.SECP256R1())),
    Group(0x0018, "P-384", partial(_offer_nist, ec.SECP384R1())),
)
GROUPS = {group.id: group for group in _GROUPS}
GROUPS_BY_NAME = {group.name: group for group in _GROUPS}
