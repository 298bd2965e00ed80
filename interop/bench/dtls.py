"""The DTLS layer alone, both ends in memory, beside OpenSSL driven through pyOpenSSL.

Both use DTLS 1.3, P-256, AES-128-GCM and mutual ECDSA certificates: pyOpenSSL can pin no other
group. Times are CPU time, the best of several rounds. Memory is resident size, read from /proc.
"""

import contextlib
import mmap
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from OpenSSL import SSL

from interop.bench import Result, Unavailable
from warp.dtls import Certificate, Connection, DtlsConfig

_PAYLOAD = bytes(1150)
_STATM = Path("/proc/self/statm")
_VARIANTS = {
    "DTLS 1.3, X25519": DtlsConfig(),
    "DTLS 1.3, X25519MLKEM768": DtlsConfig(key_shares=("X25519MLKEM768",)),
    "DTLS 1.2, X25519": DtlsConfig(versions=("1.2",)),
}


def run(quick: bool) -> Result:
    if not _STATM.exists():
        raise Unavailable(f"it reads {_STATM}")
    count = 20 if quick else 100
    certificate = Certificate.generate()
    ours = partial(_connect, certificate, DtlsConfig(groups=("P-256",)))
    theirs = partial(_connect_openssl, _context(certificate))
    kept: list[object] = []  # Nothing is freed, lest one side reuse the other's pages.
    memory = {"ours": _kibibytes(ours, kept), "OpenSSL": _kibibytes(theirs, kept)}
    (client, server), (their_client, their_server) = ours(), theirs()

    def their_record() -> bytes:
        their_client.send(_PAYLOAD)
        their_server.bio_write(their_client.bio_read(1500))
        return their_server.recv(1500)

    def our_record() -> bytes:
        return server.receive(client.protect(_PAYLOAD), 0)[0]

    details = {
        "ms a handshake": {
            name: 1e3 * _seconds(partial(_connect, certificate, config), count)
            for name, config in _VARIANTS.items()
        },
        "µs to protect and receive 1,150 bytes": {
            "ours": 1e6 * _seconds(our_record, 100 * count),
            "OpenSSL": 1e6 * _seconds(their_record, 100 * count),
        },
        "KiB an idle end": memory,
    }
    times = 1e3 * _seconds(ours, count), 1e3 * _seconds(theirs, count)
    return Result("ms of CPU a handshake, both ends", *times, "OpenSSL", False, details)


def _seconds(work: Callable[[], object], count: int) -> float:
    rounds = []
    for _ in range(9):
        start = time.process_time()
        for _ in range(count):
            work()
        rounds.append((time.process_time() - start) / count)
    return min(rounds)


def _kibibytes(connect: Callable[[], object], kept: list[object], pairs: int = 500) -> float:
    """The first batch uses up whatever memory was free."""
    resident = []
    for _ in range(2):
        kept.extend(connect() for _ in range(pairs))
        resident.append(int(_STATM.read_text().split()[1]) * mmap.PAGESIZE)
    return (resident[1] - resident[0]) / (2 * pairs) / 1024


def _connect(certificate: Certificate, config: DtlsConfig) -> tuple[Connection, Connection]:
    pins = [certificate.fingerprint()]
    client, server = (
        Connection(is_client=role, certificate=certificate, fingerprints=pins, config=config)
        for role in (True, False)
    )
    for sender, receiver in [(client, server), (server, client)] * 2:
        while transmission := sender.poll_transmit(0):
            for datagram in transmission.datagrams:
                receiver.receive(datagram, 0)
    assert client.connected and server.connected
    return client, server


def _context(certificate: Certificate) -> SSL.Context:
    context = SSL.Context(SSL.DTLS_METHOD)
    context.use_certificate(x509.load_der_x509_certificate(certificate.der))
    context.use_privatekey(certificate.private_key)
    context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT, lambda *_: True)
    context.set_tmp_ecdh(ec.SECP256R1())
    context.set_tls13_ciphersuites(b"TLS_AES_128_GCM_SHA256")
    context.set_tlsext_use_srtp(b"SRTP_AEAD_AES_128_GCM")
    context.set_options(SSL.OP_NO_QUERY_MTU | SSL.OP_NO_TICKET)
    context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    return context


def _connect_openssl(context: SSL.Context) -> tuple[SSL.Connection, SSL.Connection]:
    client, server = SSL.Connection(context), SSL.Connection(context)
    client.set_connect_state()
    server.set_accept_state()
    client.set_ciphertext_mtu(1200)
    server.set_ciphertext_mtu(1200)
    for sender, receiver in [(client, server), (server, client)] * 3:
        with contextlib.suppress(SSL.WantReadError):
            sender.recv(1)
        with contextlib.suppress(SSL.WantReadError):
            receiver.bio_write(sender.bio_read(2**14))
    assert server.get_peer_finished() and server.get_protocol_version_name() == "DTLSv1.3"
    return client, server
