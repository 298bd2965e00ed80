"""The DTLS 1.2 client, from the ServerHello on (RFC 6347 §4.2.4).

ClientHello              -->
                         <--  [HelloVerifyRequest]
[ClientHello]            -->
                         <--  ServerHello, Certificate, ServerKeyExchange,
                              [CertificateRequest], ServerHelloDone
[Certificate], ClientKeyExchange, [CertificateVerify], ChangeCipherSpec, Finished  -->
                         <--  ChangeCipherSpec, Finished
"""

from warp.dtls.alerts import illegal, incompatible
from warp.dtls.common12 import CERTIFICATE_TYPES, Handshake12, check_hello
from warp.dtls.extensions import Extension
from warp.dtls.handshake import Handshake, Steps, check_extensions, expect
from warp.dtls.messages import (
    Certificate12,
    CertificateRequest12,
    ClientHello,
    ClientKeyExchange,
    ServerHello,
    ServerHelloDone,
    ServerKeyExchange,
    ecdh_parameters,
)
from warp.dtls.proofs import ByCertificate, Verified, verify_signature
from warp.dtls.suites import Suite

_IN_HELLO = {
    Extension.EC_POINT_FORMATS,
    Extension.EXTENDED_MASTER_SECRET,
    Extension.RENEGOTIATION_INFO,
    Extension.SUPPORTED_GROUPS,  # Not meant for a ServerHello, but some servers echo it.
    Extension.USE_SRTP,
}


def run(
    handshake: Handshake, suite: Suite, hello: ClientHello, answer: ServerHello
) -> Steps[Verified]:
    check_extensions(answer.extensions, hello.extensions, _IN_HELLO)
    check_hello(handshake, answer.extensions)
    handshake.accept_srtp(answer.extensions)
    pinned = handshake.pin((yield from expect(Certificate12)).chain)
    if pinned.kind.type != suite.key_type:
        raise illegal(f"the server chose {suite.name}, but has an {pinned.kind.type} key")
    exchange = yield from expect(ServerKeyExchange)
    signed = hello.random + answer.random + ecdh_parameters(exchange.group, exchange.public)
    signature = verify_signature(pinned, exchange.signed, signed, "1.2")
    group = handshake.accept_group(exchange.group, hello, "1.2")

    message = yield from expect(CertificateRequest12, ServerHelloDone)
    request = message if isinstance(message, CertificateRequest12) else None
    if request:
        yield from expect(ServerHelloDone)
        key_type = handshake.require_certificate().kind.type
        if CERTIFICATE_TYPES[key_type] not in request.key_types:
            raise incompatible(f"the server does not accept an {key_type} certificate")
        handshake.send(Certificate12((handshake.require_certificate().der,)))
    public, shared_secret = handshake.answer_share(group, exchange.public)
    handshake.send(ClientKeyExchange(public))
    keyed = Handshake12(handshake, suite, shared_secret, answer.random)
    if request:
        handshake.send(handshake.sign(request.schemes, handshake.transcript.encode12(), "1.2"))
    keyed.send_finished()
    return ByCertificate(signature, (yield from keyed.await_finished()))
