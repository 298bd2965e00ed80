"""The DTLS 1.3 server, from the first ClientHello on. `client13` has the diagram.

It asks for no cookie, since ICE has already shown that the client can receive at its address
(RFC 9147 §5.1). It can write as soon as it has sent its Finished, but reads nothing of the
application's until the client is verified, except the early data that it has agreed to take.
"""

from warp.dtls import early
from warp.dtls.alerts import Abort, Alert, illegal
from warp.dtls.common13 import Handshake13
from warp.dtls.extensions import Extension, Extensions, encode_ids
from warp.dtls.groups import Group
from warp.dtls.handshake import Handshake, Steps, expect
from warp.dtls.messages import (
    RETRY_RANDOM,
    Certificate13,
    CertificateRequest13,
    ClientHello,
    EncryptedExtensions,
    ServerHello,
)
from warp.dtls.proofs import Verified
from warp.dtls.signatures import SCHEMES
from warp.dtls.suites import DTLS_1_3, Suite
from warp.wire import vector

_REQUEST = CertificateRequest13({Extension.SIGNATURE_ALGORITHMS: encode_ids(SCHEMES)})


def run(handshake: Handshake, hello: ClientHello) -> Steps[Verified]:
    _check(hello)
    psk, suite = early.find(handshake, hello) or (None, None)
    if suite is None:
        _require(hello, Extension.SIGNATURE_ALGORITHMS)
        suite = handshake.choose_suite(hello, "1.3")
    handshake.negotiated.suite = suite
    shares = hello.key_shares
    groups = [group for group in handshake.config.groups_for("1.3") if group.id in shares]
    if groups:
        group = max(groups, key=lambda group: group.post_quantum)
    else:
        group = handshake.choose_group(hello.groups, "1.3")
        hello = yield from _retry(handshake, suite, group, hello)
        shares = hello.key_shares
    binder = early.check_binder(handshake, hello, psk) if psk else None
    handshake.negotiated.group = group
    public, shared_secret = handshake.answer_share(group, shares[group.id])
    answer = _server_hello(handshake.entropy(32), suite, group, vector(2, public))
    encrypted = handshake.choose_srtp(hello)
    if psk and binder:
        answer.extensions[Extension.PRE_SHARED_KEY] = binder.index.to_bytes(2)
        handshake.negotiated.psk_identity = psk.psk.identity
        if early.accept_early_data(handshake, hello, psk, binder):
            encrypted[Extension.EARLY_DATA] = b""
            handshake.negotiated.early_data_accepted = True
    handshake.send(answer)

    keyed = Handshake13(handshake, suite, shared_secret, psk)
    handshake.send(EncryptedExtensions(encrypted))
    if psk is None:
        handshake.send(_REQUEST)
        keyed.send_certificate(hello.schemes)
    keyed.send_finished()
    theirs, handshake.epochs.writer = keyed.application_keys()

    verified: Verified
    if psk:
        verified = yield from keyed.verify_by_psk()
    else:
        verified = yield from keyed.verify_by_certificate((yield from expect(Certificate13)))
    handshake.epochs.read_with(theirs)
    return verified


def _check(hello: ClientHello) -> None:
    if hello.cookie or hello.compression != b"\0":  # RFC 9147 §5.3
        raise illegal("a DTLS 1.3 ClientHello has a legacy cookie or compression")
    _require(hello, Extension.SUPPORTED_GROUPS)
    _require(hello, Extension.KEY_SHARE)


def _require(hello: ClientHello, extension: Extension) -> None:
    """RFC 8446 §9.2."""
    if extension not in hello.extensions:
        raise Abort(Alert.MISSING_EXTENSION, f"the ClientHello lacks {extension.name.lower()}")


def _server_hello(random: bytes, suite: Suite, group: Group, share: bytes) -> ServerHello:
    """The client's session id is never echoed (RFC 9147 §5, erratum 8066)."""
    extensions: Extensions = {
        Extension.SUPPORTED_VERSIONS: DTLS_1_3.to_bytes(2),
        Extension.KEY_SHARE: group.id.to_bytes(2) + share,
    }
    return ServerHello(random, suite.id, extensions)


def _retry(
    handshake: Handshake, suite: Suite, group: Group, first: ClientHello
) -> Steps[ClientHello]:
    """Ask for a share of `group` (RFC 8446 §4.1.4)."""
    handshake.transcript.collapse_first_hello(suite)
    handshake.send(_server_hello(RETRY_RANDOM, suite, group, b""))
    second = yield from expect(ClientHello)
    _check(second)
    if list(second.key_shares) != [group.id]:
        raise illegal(f"the second ClientHello lacks the {group.name} share, or has others")
    if Extension.EARLY_DATA in second.extensions:  # RFC 8446 §4.2.10
        raise illegal("the second ClientHello offers early data")
    if _offer(second) != _offer(first):
        raise illegal("the second ClientHello offers something else than the first")
    return second


def _offer(hello: ClientHello) -> tuple[object, ...]:
    return hello.random, hello.session_id, hello.suites, hello.versions, hello.groups
