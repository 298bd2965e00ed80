"""The protocol versions, cipher suites and SRTP profiles that this DTLS speaks."""

from dataclasses import dataclass
from typing import Literal

from cryptography.hazmat.primitives import hashes

Version = Literal["1.3", "1.2"]
KeyType = Literal["ECDSA", "RSA"]

DTLS_1_0 = 0xFEFF
DTLS_1_2 = 0xFEFD
DTLS_1_3 = 0xFEFC
VERSIONS: dict[Version, int] = {"1.3": DTLS_1_3, "1.2": DTLS_1_2}
"""Newest first. On the wire, a newer version has a smaller number."""


@dataclass(frozen=True, slots=True, eq=False)
class Suite:
    id: int
    name: str
    version: Version
    key_size: int
    hash: hashes.HashAlgorithm
    chacha: bool
    """ChaCha20-Poly1305; otherwise AES-GCM."""
    key_type: KeyType | None
    """The server's kind of key, which only DTLS 1.2 ties to the suite."""


def _suite(suite_id: int, name: str, key_type: KeyType | None = None) -> Suite:
    """The IANA name says which cipher and hash it has."""
    key_size = 16 if "AES_128" in name else 32
    algorithm = hashes.SHA384() if name.endswith("SHA384") else hashes.SHA256()
    version: Version = "1.2" if key_type else "1.3"
    return Suite(suite_id, name, version, key_size, algorithm, "CHACHA20" in name, key_type)


_SUITES = (
    _suite(0x1301, "TLS_AES_128_GCM_SHA256"),
    _suite(0x1302, "TLS_AES_256_GCM_SHA384"),
    _suite(0x1303, "TLS_CHACHA20_POLY1305_SHA256"),
    _suite(0xC02B, "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256", "ECDSA"),
    _suite(0xC02F, "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", "RSA"),
    _suite(0xC02C, "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384", "ECDSA"),
    _suite(0xC030, "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384", "RSA"),
    _suite(0xCCA9, "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256", "ECDSA"),
    _suite(0xCCA8, "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256", "RSA"),
)
SUITES = {suite.id: suite for suite in _SUITES}
SUITES_BY_NAME = {suite.name: suite for suite in _SUITES}

SRTP_PROFILES = {
    0x0001: (16, 14),  # SRTP_AES128_CM_HMAC_SHA1_80 (RFC 5764 §4.1.2)
    0x0002: (16, 14),  # SRTP_AES128_CM_HMAC_SHA1_32
    0x0007: (16, 12),  # SRTP_AEAD_AES_128_GCM (RFC 7714 §14.2)
    0x0008: (32, 12),  # SRTP_AEAD_AES_256_GCM
}
"""The sizes of the master key and the master salt, by IANA id."""
