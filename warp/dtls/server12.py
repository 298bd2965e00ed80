"""The DTLS 1.2 server, from the ClientHello on. `client12` has the diagram.

It sends no HelloVerifyRequest: ICE has already shown that the client can receive at its address.
"""

from warp.dtls.alerts import illegal
from warp.dtls.common12 import CERTIFICATE_TYPES, Handshake12, check_hello
from warp.dtls.extensions import NO_RENEGOTIATION, UNCOMPRESSED_POINTS, Extension, Extensions
from warp.dtls.groups import GROUPS_BY_NAME
from warp.dtls.handshake import DOWNGRADE, Handshake, Steps, expect, finish_share
from warp.dtls.messages import (
    Certificate12,
    CertificateRequest12,
    CertificateVerify,
    ClientHello,
    ClientKeyExchange,
    ServerHello,
    ServerHelloDone,
    ServerKeyExchange,
    ecdh_parameters,
)
from warp.dtls.proofs import ByCertificate, Verified, verify_signature
from warp.dtls.signatures import SCHEMES

_RENEGOTIATION_SCSV = 0x00FF
_REQUEST = CertificateRequest12(bytes(CERTIFICATE_TYPES.values()), tuple(SCHEMES))


def run(handshake: Handshake, hello: ClientHello, *, downgraded: bool) -> Steps[Verified]:
    """`downgraded` says that this side would have taken DTLS 1.3."""
    suite = handshake.choose_suite(hello, "1.2")
    check_hello(handshake, hello.extensions)
    if 0 not in hello.compression:
        raise illegal("the client insists on compression")
    # A client that lists no groups leaves the choice to us (RFC 8422 §4).
    group = handshake.choose_group(hello.groups or [GROUPS_BY_NAME["P-256"].id], "1.2")
    handshake.negotiated.group = group
    random = handshake.entropy(24) + DOWNGRADE if downgraded else handshake.entropy(32)
    share = group.offer(handshake.entropy)
    signed = hello.random + random + ecdh_parameters(group.id, share.public)
    proof = handshake.sign(hello.schemes, signed, "1.2")
    handshake.send(ServerHello(random, suite.id, _extensions(hello) | handshake.choose_srtp(hello)))
    handshake.send(Certificate12((handshake.require_certificate().der,)))
    handshake.send(ServerKeyExchange(group.id, share.public, proof))
    handshake.send(_REQUEST)
    handshake.send(ServerHelloDone())

    pinned = handshake.pin((yield from expect(Certificate12)).chain)
    exchange = yield from expect(ClientKeyExchange)
    keyed = Handshake12(handshake, suite, finish_share(share, exchange.public), random)
    signed = handshake.transcript.encode12()
    signature = verify_signature(pinned, (yield from expect(CertificateVerify)), signed, "1.2")
    finished = yield from keyed.await_finished()
    keyed.send_finished()
    return ByCertificate(signature, finished)


def _extensions(hello: ClientHello) -> Extensions:
    extensions: Extensions = {}
    if Extension.EXTENDED_MASTER_SECRET in hello.extensions:
        extensions[Extension.EXTENDED_MASTER_SECRET] = b""
    if Extension.RENEGOTIATION_INFO in hello.extensions or _RENEGOTIATION_SCSV in hello.suites:
        extensions[Extension.RENEGOTIATION_INFO] = NO_RENEGOTIATION  # RFC 5746 §3.6
    if Extension.EC_POINT_FORMATS in hello.extensions:
        extensions[Extension.EC_POINT_FORMATS] = UNCOMPRESSED_POINTS
    return extensions
