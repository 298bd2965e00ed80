"""Signature schemes (RFC 8446 §4.2.3), and which keys may use them in which version."""

from dataclasses import dataclass
from functools import cached_property

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

from warp.dtls.suites import KeyType, Version

PublicKey = ec.EllipticCurvePublicKey | rsa.RSAPublicKey
PrivateKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey

RSA_BITS = range(2048, 8193)
PEER_RSA_BITS = range(1024, 8193)
"""Unless `DtlsConfig.strict`."""
CURVES = ("secp256r1", "secp384r1", "secp521r1")
PEER_CURVES = (*CURVES, "secp224r1")
"""Unless `DtlsConfig.strict`. FFmpeg with GnuTLS makes such keys; only DTLS 1.2 can use one."""


@dataclass(frozen=True, slots=True)
class KeyKind:
    type: KeyType
    curve: str | None = None


def key_kind(key: object, *, strict: bool = True) -> KeyKind:
    """Raises `ValueError` unless `key` is a public key that can be used here."""
    curves, rsa_bits = (CURVES, RSA_BITS) if strict else (PEER_CURVES, PEER_RSA_BITS)
    if isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in curves:
        return KeyKind("ECDSA", key.curve.name)
    if isinstance(key, rsa.RSAPublicKey) and key.key_size in rsa_bits:
        return KeyKind("RSA")
    raise ValueError(
        "the key is neither ECDSA on P-256, P-384 or P-521, "
        f"nor RSA of {rsa_bits[0]} to {rsa_bits[-1]} bits"
    )


@dataclass(frozen=True)
class Scheme:
    id: int
    hash: hashes.HashAlgorithm
    curve: str | None = None
    """Set for ECDSA."""
    pss: bool = False

    def fits(self, kind: KeyKind, version: Version) -> bool:
        """DTLS 1.3 ties ECDSA's hash to the curve, and has no PKCS #1 v1.5 signatures."""
        if kind.type == "RSA":
            return self.curve is None and (self.pss or version == "1.2")
        return self.curve == kind.curve or (self.curve is not None and version == "1.2")

    def sign(self, key: PrivateKey, data: bytes) -> bytes:
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key.sign(data, self._ecdsa)
        return key.sign(data, self._padding(), self.hash)

    def verifies(self, key: PublicKey, signature: bytes, data: bytes) -> bool:
        try:
            if isinstance(key, ec.EllipticCurvePublicKey):
                key.verify(signature, data, self._ecdsa)
            else:
                key.verify(signature, data, self._padding(), self.hash)
        except InvalidSignature:
            return False
        return True

    @cached_property
    def _ecdsa(self) -> ec.ECDSA:
        return ec.ECDSA(self.hash)

    def _padding(self) -> padding.AsymmetricPadding:
        if self.pss:
            return padding.PSS(padding.MGF1(self.hash), self.hash.digest_size)
        return padding.PKCS1v15()


SCHEMES = {
    scheme.id: scheme
    for scheme in (
        Scheme(0x0403, hashes.SHA256(), "secp256r1"),
        Scheme(0x0503, hashes.SHA384(), "secp384r1"),
        Scheme(0x0603, hashes.SHA512(), "secp521r1"),
        Scheme(0x0804, hashes.SHA256(), pss=True),
        Scheme(0x0805, hashes.SHA384(), pss=True),
        Scheme(0x0806, hashes.SHA512(), pss=True),
        Scheme(0x0401, hashes.SHA256()),
        Scheme(0x0501, hashes.SHA384()),
        Scheme(0x0601, hashes.SHA512()),
    )
}
"""In order of preference."""
