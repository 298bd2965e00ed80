"""Against OpenSSL, through pyOpenSSL's memory buffers, in both roles."""

import contextlib

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from tests import needs
from tests.dtls.link import VERSIONS, certificate, connection, drain, feed
from warp.dtls import DtlsConfig
from warp.dtls.groups import GROUPS_BY_NAME
from warp.dtls.messages import RETRY_RANDOM, MessageType
from warp.dtls.records import split_records
from warp.dtls.suites import DTLS_1_2, SUITES_BY_NAME

SSL = needs.module("OpenSSL.SSL")

roles = pytest.mark.parametrize("is_client", [True, False], ids=["client", "server"])
versions = pytest.mark.parametrize("version", VERSIONS)
PROFILES = {
    1: b"SRTP_AES128_CM_SHA1_80",
    2: b"SRTP_AES128_CM_SHA1_32",
    7: b"SRTP_AEAD_AES_128_GCM",
    8: b"SRTP_AEAD_AES_256_GCM",
}


class Call:
    """`is_client` is our role. `prepare` gets OpenSSL's context."""

    def __init__(
        self, is_client, config=None, *, keys="P-256", prepare=None, mtu=1200, theirs=None, **psk
    ):
        theirs = theirs or certificate(keys)
        self.our_log, self.their_log, self.heard, self.received = [], [], [], []
        self.certificate = theirs if keys.startswith("RSA") else certificate(keys, "ours")
        self.ours = connection(
            is_client,
            config,
            certificate=self.certificate,
            fingerprints=[theirs.fingerprint()],
            keylog=self.our_log.append,
            mtu=mtu,
            **psk,
        )
        context = SSL.Context(SSL.DTLS_METHOD)
        if theirs is not certificate(keys):  # A device's, which may be weak.
            context.set_cipher_list(b"DEFAULT:@SECLEVEL=0")
        context.use_certificate(x509.load_der_x509_certificate(theirs.der))
        context.use_privatekey(theirs.private_key)
        context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT, lambda *_: True)
        context.set_tlsext_use_srtp(b":".join(PROFILES.values()))
        context.set_keylog_callback(lambda _, line: self.their_log.append(line.decode()))
        context.set_options(SSL.OP_NO_QUERY_MTU)
        if prepare:
            prepare(context)
        self.theirs = SSL.Connection(context)
        self.theirs.set_ciphertext_mtu(max(mtu, 300))
        (self.theirs.set_accept_state if is_client else self.theirs.set_connect_state)()

    def pump(self, rounds=6):
        for _ in range(rounds):
            for datagram in [*drain(self.ours), None]:
                if datagram:
                    self.theirs.bio_write(datagram)
                with contextlib.suppress(SSL.WantReadError):
                    while True:
                        self.received.append(self.theirs.recv(2**14))
            self.take()
        return self

    def take(self):
        """The buffer joins datagrams, so its records are fed one by one."""
        try:
            output = self.theirs.bio_read(2**16)
        except SSL.WantReadError:
            return []
        datagrams = [record.header + record.body for record in split_records(output)]
        self.heard += datagrams
        return feed(self.ours, datagrams)

    def assert_works(self, version):
        ours, theirs = self.pump().ours, self.theirs
        assert ours.connected and not ours.flight_pending, ours.reason
        assert ours.version == version
        assert theirs.get_protocol_version_name() == f"DTLSv{version}"
        assert theirs.DTLSv1_get_timeout() is None, "OpenSSL still waits for something"
        for context in None, b"context":
            exported = theirs.export_keying_material(b"EXPERIMENTAL-x", 77, context)
            assert ours.export_keying_material("EXPERIMENTAL-x", 77, context) == exported
        assert self.our_log and set(self.our_log) <= set(self.their_log)
        theirs.bio_write(ours.protect(b"ping"))
        assert theirs.recv(100) == b"ping"
        theirs.send(b"pong")
        assert self.take() == [b"pong"]


def only_12(context):
    context.set_max_proto_version(DTLS_1_2)


@roles
@pytest.mark.parametrize("group", GROUPS_BY_NAME)
@pytest.mark.parametrize("suite", SUITES_BY_NAME.values(), ids=SUITES_BY_NAME)
def test_every_suite_and_group(is_client, suite, group):
    # In DTLS 1.2 the list of groups also limits the curve of the server's certificate.
    groups = tuple(dict.fromkeys([group, "P-256"])) if suite.key_type else (group,)
    config = DtlsConfig(suites=(suite.name,), groups=groups, key_shares=(group,))
    call = Call(is_client, config, keys="RSA-2048" if suite.key_type == "RSA" else "P-256")
    call.assert_works(suite.version)
    assert call.ours.suite == suite.name
    assert call.ours.group == ("P-256" if suite.key_type and "KEM" in group else group)
    assert call.ours.post_quantum == ("KEM" in call.ours.group)


@roles
@versions
@pytest.mark.parametrize("keys", ["P-256", "P-384", "RSA-2048"])
def test_every_key_type(is_client, version, keys):
    call = Call(is_client, DtlsConfig(versions=(version,)), keys=keys)
    call.assert_works(version)
    seen = call.theirs.get_peer_certificate(as_cryptography=True)
    assert seen == x509.load_der_x509_certificate(call.certificate.der)
    assert call.ours.peer_certificate == x509.load_der_x509_certificate(certificate(keys).der)


@roles
def test_p521_keys(is_client):
    Call(is_client, keys="P-521").assert_works("1.3")


@roles
@pytest.mark.parametrize(
    "scheme", ["RSA+SHA256", "RSA+SHA384", "RSA+SHA512", "RSA-PSS+SHA384", "RSA-PSS+SHA512"]
)
def test_every_rsa_scheme(is_client, scheme):
    def prepare(context):
        only_12(context)
        assert SSL._lib.SSL_CTX_set1_sigalgs_list(context._context, scheme.encode())

    Call(is_client, keys="RSA-2048", prepare=prepare).assert_works("1.2")


@roles
def test_defaults_agree_without_a_retry(is_client):
    call = Call(is_client)
    call.assert_works("1.3")
    hellos = [each for each in call.heard if each[0] == 22]
    assert {each[17:19] for each in hellos} == {b"\0\0"}
    assert call.ours.group == ("X25519" if is_client else "X25519MLKEM768")


@roles
def test_falls_back_to_12(is_client):
    Call(is_client, prepare=only_12).assert_works("1.2")


def test_client_follows_a_hello_retry_request():
    call = Call(True, prepare=lambda context: context.set_tmp_ecdh(ec.SECP256R1()))
    call.assert_works("1.3")
    assert RETRY_RANDOM in call.heard[0]
    assert call.ours.group == "P-256"


def test_client_follows_a_hello_verify_request():
    def prepare(context):
        only_12(context)
        context.set_options(SSL.OP_COOKIE_EXCHANGE)
        context.set_cookie_generate_callback(lambda _: b"biscuit")
        context.set_cookie_verify_callback(lambda _, cookie: cookie == b"biscuit")

    call = Call(True, prepare=prepare)
    call.assert_works("1.2")
    assert call.heard[0][13] == MessageType.HELLO_VERIFY_REQUEST


@versions
def test_server_need_not_ask_for_a_certificate(version):
    config = DtlsConfig(versions=(version,))
    Call(True, config, prepare=lambda c: c.set_verify(SSL.VERIFY_NONE)).assert_works(version)


@roles
@versions
def test_small_mtu(is_client, version):
    Call(is_client, DtlsConfig(versions=(version,)), mtu=200).assert_works(version)


@roles
@versions
def test_a_flight_that_is_cut_anew(is_client, version):
    """OpenSSL has only the last datagram of each flight when the smaller ones come."""
    config = DtlsConfig(versions=(version,), key_shares=("X25519MLKEM768",))
    call = Call(is_client, config, keys="RSA-2048", mtu=600)
    for mtu in 500, 400, 300:
        flight = drain(call.ours)
        if flight:
            call.theirs.bio_write(flight[-1])
        call.ours.lower_mtu(mtu)
        call.pump(1)
    call.assert_works(version)


@roles
@versions
@pytest.mark.parametrize("profile", PROFILES)
def test_srtp_keys(is_client, version, profile):
    call = Call(is_client, DtlsConfig(versions=(version,), srtp_profiles=(profile,))).pump()
    assert call.theirs.get_selected_srtp_profile() == PROFILES[profile]
    key, salt = {1: (16, 14), 2: (16, 14), 7: (16, 12), 8: (32, 12)}[profile]
    block = call.theirs.export_keying_material(b"EXTRACTOR-dtls_srtp", 2 * (key + salt))
    client = block[:key] + block[2 * key : 2 * key + salt]
    server = block[key : 2 * key] + block[2 * key + salt :]
    keys = call.ours.srtp_keys()
    assert keys.profile == profile
    assert (keys.local, keys.remote) == ((client, server) if is_client else (server, client))


def test_early_server_data_is_read():
    call = Call(False)
    with pytest.raises(SSL.WantReadError):
        call.theirs.do_handshake()
    call.take()
    assert call.ours.early_writable and not call.ours.connected
    for datagram in [*drain(call.ours), call.ours.protect(b"early", early=True)]:
        call.theirs.bio_write(datagram)
        with contextlib.suppress(SSL.WantReadError):
            call.received.append(call.theirs.recv(100))
    assert call.pump().received == [b"early"]


@roles
def test_key_updates(is_client):
    call = Call(is_client).pump()
    for epoch in range(4, 10):
        call.ours.update_keys(0)
        call.pump()
        call.theirs.send(b"prompt")  # OpenSSL answers a request with its next write.
        call.assert_works("1.3")
        assert call.ours.protect(b"")[0] & 3 == call.heard[-1][0] & 3 == epoch & 3


@roles
@versions
def test_close_notify_both_ways(is_client, version):
    config = DtlsConfig(versions=(version,))
    call = Call(is_client, config).pump()
    call.theirs.shutdown()
    call.take()
    assert (call.ours.reason.code, call.ours.reason.error) == ("peer-closed", False)

    call = Call(is_client, config).pump()
    call.ours.close()
    with pytest.raises(SSL.ZeroReturnError):
        call.pump()


@roles
@versions
def test_openssl_reads_our_alert(is_client, version):
    call = Call(is_client)
    call.ours = connection(is_client, DtlsConfig(versions=(version,)))
    with pytest.raises(SSL.Error, match="bad certificate"):
        call.pump()
    assert call.ours.reason.code == "fingerprint-mismatch"
