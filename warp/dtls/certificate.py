"""This side's certificate and key. Peers know it by its fingerprint (RFC 8122), not by a CA."""

import datetime
import hashlib
from typing import Self, cast

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from warp.dtls.signatures import PrivateKey, key_kind
from warp.parameters import Fingerprint
from warp.wire import Reader

FINGERPRINT_ALGORITHMS = ("sha-512", "sha-384", "sha-256", "sha-224", "sha-1")
"""Strongest first. RFC 8122 §5 forbids MD2 and MD5."""

SHORT_FINGERPRINT = "sha-256-128"
"""SHA-256 cut to 16 bytes (RFC 6920 §9.4), for a pin that has to fit in little room. It takes a
second preimage to match it. SDP has no such algorithm."""

_VERSION_TAG = 0xA0
_RSA_ENCRYPTION = bytes.fromhex("2a864886f70d010101")  # 1.2.840.113549.1.1.1
_EC_PUBLIC_KEY = bytes.fromhex("2a8648ce3d0201")  # 1.2.840.10045.2.1
_NAME = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "WebRTC")])


def fingerprint(der: bytes, algorithm: str = "sha-256") -> Fingerprint:
    """The hash of a DER certificate. Raises `ValueError` for an unknown algorithm."""
    algorithm = algorithm.lower()
    if algorithm == SHORT_FINGERPRINT:
        return Fingerprint(algorithm, hashlib.sha256(der).digest()[:16])
    if algorithm not in FINGERPRINT_ALGORITHMS:
        raise ValueError(f"a fingerprint's hash is one of {', '.join(FINGERPRINT_ALGORITHMS)}")
    return Fingerprint(algorithm, hashlib.new(algorithm.replace("-", ""), der).digest())


def subject_public_key_info(der: bytes) -> bytes:
    """The one field of a certificate (RFC 5280 §4.1) that matters once its fingerprint has matched.

    The others are stepped over unread: `cryptography` refuses many that devices write.
    """
    fields = Reader(_element(Reader(_element(Reader(der))[1]))[1])  # Of the TBSCertificate.
    if _element(fields)[0] == _VERSION_TAG:
        _element(fields)
    for _ in "signature", "issuer", "validity", "subject":
        _element(fields)
    start = fields.offset
    _element(fields)
    end, fields.offset = fields.offset, start
    return fields.take(end - start)


def check_key_algorithm(key_info: bytes) -> None:
    """Raises `ValueError` for a SubjectPublicKeyInfo that restricts its key to other signatures.

    `cryptography` loads an RSASSA-PSS key as a plain RSA key, but our schemes need rsaEncryption
    (RFC 8446 §4.2.3).
    """
    algorithm = Reader(_element(Reader(_element(Reader(key_info))[1]))[1])
    if _element(algorithm)[1] not in (_RSA_ENCRYPTION, _EC_PUBLIC_KEY):
        raise ValueError("the key's algorithm is neither id-ecPublicKey nor rsaEncryption")


def _element(reader: Reader) -> tuple[int, bytes]:
    """An ASN.1 tag and its content (X.690 §8.1)."""
    tag, length = reader.take(2)
    return tag, reader.vector(length & 0x7F) if length & 0x80 else reader.take(length)


class Certificate:
    """An X.509 certificate with its ECDSA or RSA key. Any number of connections can share one."""

    __slots__ = ("der", "kind", "private_key")

    def __init__(self, certificate: x509.Certificate, private_key: PrivateKey) -> None:
        public_key = private_key.public_key()
        self.kind = key_kind(public_key)
        """The key's type and curve."""
        try:
            certified = certificate.public_key()
        except UnsupportedAlgorithm as error:
            raise ValueError(f"the certificate's key cannot be used: {error}") from error
        if certified != public_key:
            raise ValueError("the private key does not belong to the certificate")
        self.der = certificate.public_bytes(serialization.Encoding.DER)
        """The certificate as it is sent to the peer."""
        check_key_algorithm(subject_public_key_info(self.der))
        self.private_key = private_key
        """The key that signs each handshake."""

    @classmethod
    def generate(cls, private_key: PrivateKey | None = None) -> Self:
        """A self-signed certificate, by default for a new ECDSA P-256 key."""
        key = private_key or ec.generate_private_key(ec.SECP256R1())
        today = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            issuer_name=_NAME,
            subject_name=_NAME,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number() >> 96 | 1 << 62,
            not_valid_before=today.replace(tzinfo=None) - datetime.timedelta(days=1),
            not_valid_after=today.replace(tzinfo=None) + datetime.timedelta(days=365),
        )
        return cls(builder.sign(key, hashes.SHA256()), key)

    @classmethod
    def from_pem(cls, pem: bytes) -> Self:
        """Read an unencrypted private key and its certificate, in either order."""
        try:
            certificate = x509.load_pem_x509_certificate(pem)
        except (ValueError, x509.InvalidVersion) as error:
            raise ValueError("the PEM text has no readable CERTIFICATE") from error
        try:
            key = serialization.load_pem_private_key(pem, password=None)
        except TypeError as error:
            raise ValueError("the PEM text's private key is encrypted") from error
        except (ValueError, UnsupportedAlgorithm) as error:
            raise ValueError("the PEM text has no readable PRIVATE KEY") from error
        return cls(certificate, cast(PrivateKey, key))  # The constructor checks its kind.

    def to_pem(self) -> bytes:
        """The private key, unencrypted, and then the certificate."""
        pem = serialization.Encoding.PEM
        key = self.private_key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return key + x509.load_der_x509_certificate(self.der).public_bytes(pem)

    def fingerprint(self, algorithm: str = "sha-256") -> Fingerprint:
        """The hash of the certificate, as `a=fingerprint` announces it."""
        return fingerprint(self.der, algorithm)
