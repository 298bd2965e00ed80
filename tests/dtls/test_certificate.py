"""Certificates as people make and save them."""

import hashlib
import ssl

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.dtls.link import certificate
from warp.dtls import Certificate

PEM = serialization.Encoding.PEM


def halves(pem):
    split = pem.index(b"-----BEGIN CERTIFICATE")
    return pem[:split], pem[split:]


@pytest.mark.parametrize("kind", ["P-256", "RSA-2048"])
def test_pem_as_people_save_it(kind):
    original = certificate(kind)
    pem = original.to_pem()
    key, public = halves(pem)
    traditional = original.private_key.private_bytes(
        PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    chain = pem + halves(certificate("P-384").to_pem())[1]
    titled = b"\xef\xbb\xbfMy server\n\n" + pem
    for text in public + key, traditional + public, pem.replace(b"\n", b"\r\n"), titled, chain:
        assert Certificate.from_pem(text).to_pem() == pem


def test_bad_pem_is_named():
    key, public = halves(certificate().to_pem())
    encrypted = certificate().private_key.private_bytes(
        PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"word")
    )
    for text, words in {
        key: "no readable CERTIFICATE",
        public: "no readable PRIVATE KEY",
        encrypted + public: "encrypted",
        halves(certificate("P-384").to_pem())[0] + public: "does not belong",
    }.items():
        with pytest.raises(ValueError, match=words):
            Certificate.from_pem(text)


def test_an_unusable_key_is_refused():
    with pytest.raises(ValueError, match="neither ECDSA on P-256"):
        Certificate.generate(ec.generate_private_key(ec.SECP256K1()))


def test_fingerprint():
    made = Certificate.generate()
    assert (
        str(made.fingerprint()) == "sha-256 " + hashlib.sha256(made.der).digest().hex(":").upper()
    )
    with pytest.raises(ValueError, match="sha-256"):
        made.fingerprint("md5")


def test_a_certificate_on_an_unknown_curve_is_a_value_error():
    certificate = Certificate.generate()
    p256 = bytes.fromhex("2a8648ce3d030107")
    altered = ssl.DER_cert_to_PEM_cert(certificate.der.replace(p256, p256[:-1] + b"\x0b"))
    key = certificate.to_pem().partition(b"-----BEGIN CERTIFICATE")[0]
    with pytest.raises(ValueError, match="key cannot be used"):
        Certificate.from_pem(key + altered.encode())
