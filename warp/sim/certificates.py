"""Certificates whose bytes vary from run to run, but whose sizes never do.

An ECDSA signature is 70, 71 or 72 bytes long. One byte can decide whether a datagram fits the
amplification limit, and with that a seed would not fix the timeline.
"""

from functools import cache
from typing import cast

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from warp.dtls import Certificate

_SIGNATURE_SIZE = 71


@ec.EllipticCurvePrivateKey.register
class _SteadyKey:
    def __init__(self, key: ec.EllipticCurvePrivateKey) -> None:
        self._key = key

    def sign(self, data: bytes, algorithm: ec.ECDSA) -> bytes:
        while len(signature := self._key.sign(data, algorithm)) != _SIGNATURE_SIZE:
            pass
        return signature


@cache
def certificate(name: str) -> Certificate:
    """One for each role, shared by all runs, as a real server and browser keep theirs."""
    key = ec.generate_private_key(ec.SECP256R1())
    while True:
        made = Certificate.generate(key)
        if len(x509.load_der_x509_certificate(made.der).signature) == _SIGNATURE_SIZE:
            made.private_key = cast(ec.EllipticCurvePrivateKey, _SteadyKey(key))
            return made
