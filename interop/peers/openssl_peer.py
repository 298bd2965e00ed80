"""OpenSSL as a peer, for the DTLS cases: its DTLS over aioice, keying libsrtp.

It has no SCTP, so its calls carry only audio. A packet that authenticates proves that both sides
exported the same keys.
"""

import asyncio
import contextlib
import itertools
import struct
from datetime import UTC, datetime, timedelta

import aioice
import pylibsrtp
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from OpenSSL import SSL

from interop.contract import Options
from interop.peers.serve import FRAME_SECONDS, OPUS_SILENCE, Call, serve
from warp import sdp as sdp_codec
from warp.parameters import (
    Codec,
    Description,
    Fingerprint,
    IceCredentials,
    MediaSection,
    Setup,
    TransportParameters,
)
from warp.wire import Kind, classify

OPENSSL_VERSION = " ".join(SSL.OpenSSL_version(SSL.OPENSSL_VERSION).decode().split()[:2])

_FEATURES = ("audio", "dtls-1.3", "dtls-1.2-only", "post-quantum", "p256-only")
_DTLS_1_2 = 0xFEFD
_MTU = 1200
_SSRC = 0x0551_0551
_KEY, _SALT = 16, 14
"""The sizes for SRTP_AES128_CM_HMAC_SHA1_80 (RFC 5764 §4.1.2)."""


def restrict(context: SSL.Context, call: Call) -> SSL.Context:
    context.set_keylog_callback(lambda _, line: call.log_key(line.decode()))
    if "dtls-1.2-only" in call.options.use:
        context.set_max_proto_version(_DTLS_1_2)
    if "p256-only" in call.options.use:
        context.set_tmp_ecdh(ec.SECP256R1())
    return context


def _self_signed(key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    name, now = x509.Name.from_rfc4514_string("CN=openssl"), datetime.now(UTC)
    day = timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    return builder.sign(key, hashes.SHA256())


def _fingerprint(certificate: x509.Certificate) -> Fingerprint:
    return Fingerprint("sha-256", certificate.fingerprint(hashes.SHA256()))


def _datagrams(records: bytes) -> list[bytes]:
    """A memory BIO runs datagrams together: cut them apart at the ends of records."""
    datagrams = [b""]
    while records:
        first = records[0]
        if first & 0xE0 == 0x20:  # RFC 9147 §4: flags for a long sequence number and a length.
            header = (5 if first & 0x08 else 4) if first & 0x04 else len(records)
        else:
            header = 13
        size = header + int.from_bytes(records[header - 2 : header])
        if len(datagrams[-1]) + size > _MTU:
            datagrams.append(b"")
        datagrams[-1] += records[:size]
        records = records[size:]
    return [datagram for datagram in datagrams if datagram]


class OpensslCall(Call):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        key = ec.generate_private_key(ec.SECP256R1())
        self._certificate = _self_signed(key)
        context = SSL.Context(SSL.DTLS_METHOD)
        context.set_options(SSL.OP_NO_QUERY_MTU)
        context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT, lambda *_: True)
        context.use_certificate(self._certificate)
        context.use_privatekey(key)
        context.set_tlsext_use_srtp(b"SRTP_AES128_CM_SHA1_80")
        self._dtls = SSL.Connection(restrict(context, self))
        self._dtls.set_ciphertext_mtu(_MTU)
        self._ice = aioice.Connection(ice_controlling=options.role == "offerer", use_ipv6=False)
        self._srtp: pylibsrtp.Session | None = None

    async def offer(self, restart: bool) -> str:
        return await self._describe("actpass", "0", 111)

    async def answer(self, sdp: str) -> str:
        offer = sdp_codec.parse(sdp)
        active = offer.transport.setup != "active"
        answer = await self._describe("active" if active else "passive", *_opus(offer))
        self.spawn(self._run(offer, active))
        return answer

    async def accept(self, sdp: str) -> None:
        answer = sdp_codec.parse(sdp)
        self.spawn(self._run(answer, answer.transport.setup == "passive"))

    async def close(self) -> None:
        await super().close()
        await self._ice.close()

    async def _describe(self, setup: Setup, mid: str, payload_type: int) -> str:
        ice = self._ice
        await ice.gather_candidates()
        lines = (f"candidate:{candidate.to_sdp()}" for candidate in ice.local_candidates)
        transport = TransportParameters(
            IceCredentials(ice.local_username, ice.local_password),
            (_fingerprint(self._certificate),),
            setup,
            candidates=tuple(map(sdp_codec.parse_candidate, lines)),
            end_of_candidates=True,
        )
        opus = Codec(payload_type, "opus", 48000, 2)
        audio = MediaSection(mid, "audio", (opus,), ssrcs=(_SSRC,), cname="openssl")
        return sdp_codec.write(Description(transport, (audio,)))

    async def _connect_ice(self, remote: TransportParameters) -> None:
        ice = self._ice
        ice.remote_username, ice.remote_password = remote.ice.ufrag, remote.ice.password
        ice.remote_is_lite = remote.lite
        ice.ice_controlling |= remote.lite
        for candidate in remote.candidates:
            line = sdp_codec.write_candidate(candidate).partition("candidate:")[2]
            await ice.add_remote_candidate(aioice.Candidate.from_sdp(line))
        await ice.connect()

    async def _run(self, remote: Description, active: bool) -> None:
        await self._connect_ice(remote.transport)
        dtls = self._dtls
        dtls.set_connect_state() if active else dtls.set_accept_state()
        while True:
            if self._srtp:
                with contextlib.suppress(SSL.WantReadError):
                    dtls.recv(_MTU)
            else:
                with contextlib.suppress(SSL.WantReadError):
                    dtls.do_handshake()
                    self._on_handshake(remote, active)
            with contextlib.suppress(SSL.WantReadError):
                for datagram in _datagrams(dtls.bio_read(2**16)):
                    await self._ice.send(datagram)
            try:
                self._receive(await asyncio.wait_for(self._ice.recv(), dtls.DTLSv1_get_timeout()))
            except TimeoutError:
                dtls.DTLSv1_handle_timeout()

    def _receive(self, datagram: bytes) -> None:
        kind = classify(datagram)
        if kind is Kind.DTLS:
            self._dtls.bio_write(datagram)
        elif kind is Kind.RTP and self._srtp:
            self._srtp.unprotect(datagram)
            self.status.audio += 1

    def _on_handshake(self, remote: Description, active: bool) -> None:
        certificate = self._dtls.get_peer_certificate(as_cryptography=True)
        if not certificate or _fingerprint(certificate) not in remote.transport.fingerprints:
            raise ValueError("the certificate does not match the fingerprint")
        material = self._dtls.export_keying_material(b"EXTRACTOR-dtls_srtp", 2 * (_KEY + _SALT))
        keys = struct.unpack(f"{_KEY}s{_KEY}s{_SALT}s{_SALT}s", material)
        client, server = keys[0] + keys[2], keys[1] + keys[3]
        ours, theirs = (client, server) if active else (server, client)
        policy = pylibsrtp.Policy
        self._srtp = pylibsrtp.Session(policy(theirs, policy.SSRC_ANY_INBOUND))
        sender = pylibsrtp.Session(policy(ours, policy.SSRC_ANY_OUTBOUND))
        self.spawn(self._speak(sender, _opus(remote)[1]))
        self.status.state = "connected"

    async def _speak(self, srtp: pylibsrtp.Session, payload_type: int) -> None:
        for number in itertools.count():
            await asyncio.sleep(FRAME_SECONDS)
            header = struct.pack("!BBHII", 0x80, payload_type, number, number * 960, _SSRC)
            await self._ice.send(srtp.protect(header + OPUS_SILENCE))


def _opus(description: Description) -> tuple[str, int]:
    """The mid of the only section, and its payload type for Opus."""
    (audio,) = description.sections
    assert isinstance(audio, MediaSection)
    return audio.mid, next(c.payload_type for c in audio.codecs if c.name.lower() == "opus")


if __name__ == "__main__":
    serve(OPENSSL_VERSION.removeprefix("OpenSSL "), _FEATURES, OpensslCall)
