"""External PSKs and early data against OpenSSL, in both roles.

pyOpenSSL does not wrap these calls, so they go through `cryptography`'s binding.
"""

import contextlib

import pytest
from cryptography.hazmat.bindings.openssl.binding import Binding

from tests import needs
from tests.dtls.link import drain
from tests.dtls.test_openssl import Call, roles
from warp.dtls import DtlsConfig, EarlyData, Psk
from warp.dtls.certificate import _element
from warp.dtls.suites import DTLS_1_3, SUITES_BY_NAME
from warp.wire import Reader, vector

SSL = needs.module("OpenSSL.SSL")
ffi, lib = Binding.ffi, Binding.lib

KEY = bytes(range(32))
EARLY = Psk(b"device 7", KEY, max_early_data=1000)
suites = pytest.mark.parametrize(
    "suite", [name for name, suite in SUITES_BY_NAME.items() if suite.version == "1.3"]
)


class PskCall(Call):
    """OpenSSL holds `their_psk`, by default the same as ours."""

    def __init__(self, is_client, psk, config=None, *, their_psk=None, accept=True):
        self.psk = their_psk or psk
        self._identity = ffi.new("unsigned char[]", self.psk.identity)
        server = {"find_psk": {psk.identity: psk}.get, "accept_early_data": lambda *_: accept}

        def prepare(context):
            if is_client:
                self._callback = ffi.callback(
                    "int(SSL *, unsigned char *, size_t, SSL_SESSION **)", self._find
                )
                lib.SSL_CTX_set_psk_find_session_callback(context._context, self._callback)
                lib.SSL_CTX_set_max_early_data(context._context, self.psk.max_early_data)
                context.set_session_id(b"test")
                context.set_verify(SSL.VERIFY_NONE)
            else:
                self._callback = ffi.callback(
                    "int(SSL *, EVP_MD *, unsigned char **, size_t *, SSL_SESSION **)", self._use
                )
                lib.SSL_CTX_set_psk_use_session_callback(context._context, self._callback)
            context.set_tls13_ciphersuites(self.psk.suite.encode())

        options = {"psk": psk} if is_client else server
        super().__init__(is_client, config, prepare=prepare, **options)

    def _session(self, ssl):
        session, psk = lib.Cryptography_SSL_SESSION_new(), self.psk
        cipher = lib.SSL_CIPHER_find(ssl, SUITES_BY_NAME[psk.suite].id.to_bytes(2))
        assert lib.SSL_SESSION_set1_master_key(session, psk.key, len(psk.key))
        assert lib.SSL_SESSION_set_cipher(session, cipher)
        assert lib.SSL_SESSION_set_protocol_version(session, DTLS_1_3)
        return with_early_data(session, psk.max_early_data)

    def _find(self, ssl, identity, size, session):
        known = ffi.buffer(identity, size)[:] == self.psk.identity
        session[0] = self._session(ssl) if known else ffi.NULL
        return 1

    def _use(self, ssl, _digest, identity, size, session):
        identity[0], size[0] = self._identity, len(self.psk.identity)
        session[0] = self._session(ssl)
        return 1

    def write_early(self, data):
        assert lib.SSL_write_early_data(self.theirs._ssl, data, len(data), ffi.new("size_t *")) == 1

    def read_early(self):
        """What OpenSSL's server has of the client's early data."""
        buffer, size, found = ffi.new("char[]", 2**14), ffi.new("size_t *"), []
        while lib.SSL_read_early_data(self.theirs._ssl, buffer, 2**14, size) == 1:
            found.append(ffi.buffer(buffer, size[0])[:])
        return found


def with_early_data(session, limit):
    """The binding has no setter for the limit, so it goes in through the session's DER form."""
    if not limit:
        return session
    buffer = ffi.new("unsigned char[]", 1024)
    size = lib.i2d_SSL_SESSION(session, ffi.new("unsigned char **", buffer))
    lib.SSL_SESSION_free(session)
    reader, elements = Reader(_element(Reader(ffi.buffer(buffer, size)[:]))[1]), []
    while reader:
        elements.append(_element(reader))
    elements.append((0xAF, b"\2\2" + limit.to_bytes(2)))
    elements.sort(key=lambda element: max(element[0], 0x7F))  # The optional ones, by their tags.
    fields = b"".join(bytes([tag]) + vector(1, content) for tag, content in elements)
    der = ffi.new("unsigned char[]", b"\x30\x82" + len(fields).to_bytes(2) + fields)
    session = lib.d2i_SSL_SESSION(ffi.NULL, ffi.new("unsigned char **", der), len(der) - 1)
    assert session and lib.SSL_SESSION_get_max_early_data(session) == limit
    return session


@roles
@suites
@pytest.mark.parametrize("group", ["X25519", "X25519MLKEM768"])
def test_a_psk(is_client, suite, group):
    psk = Psk(b"device 7", KEY, suite=suite)
    call = PskCall(is_client, psk, DtlsConfig(groups=(group,), key_shares=(group,)))
    call.assert_works("1.3")
    assert (call.ours.psk_identity, call.ours.peer_der) == (psk.identity, None)
    assert (call.ours.suite, call.ours.group) == (suite, group) and call.ours.srtp_keys()


@roles
def test_a_psk_after_a_retry(is_client):
    call = PskCall(is_client, Psk(b"id", KEY), DtlsConfig(groups=("P-256",), key_shares=()))
    call.assert_works("1.3")
    assert call.ours.psk_identity == b"id"


@roles
def test_an_unknown_identity_falls_back_to_certificates(is_client):
    call = PskCall(is_client, Psk(b"ours", KEY), their_psk=Psk(b"theirs", KEY))
    call.assert_works("1.3")
    assert call.ours.psk_identity is None and call.ours.peer_der


@roles
def test_another_key_fails(is_client):
    call = PskCall(is_client, Psk(b"id", KEY), their_psk=Psk(b"id", bytes(32)))
    with contextlib.suppress(SSL.Error):
        call.pump()
    assert not call.ours.connected and call.ours.psk_identity is None
    assert is_client or call.ours.reason.code == "dtls-bad-binder"


@suites
def test_openssl_reads_our_early_data(suite):
    call = PskCall(True, Psk(b"id", KEY, 1000, suite))
    for datagram in *drain(call.ours), *(call.ours.protect(x, early=True) for x in (b"a", b"b")):
        call.theirs.bio_write(datagram)
    assert call.read_early() == [b"a", b"b"]
    call.write_early(b"reply")
    assert call.take() == [b"reply"]
    for datagram in drain(call.ours):
        call.theirs.bio_write(datagram)
    assert call.read_early() == []
    call.assert_works("1.3")
    assert call.ours.early_data_accepted
    assert any(line.startswith("CLIENT_EARLY_TRAFFIC_SECRET") for line in call.our_log)


def test_openssl_declines_our_early_data():
    call = PskCall(True, EARLY)
    for datagram in *drain(call.ours), call.ours.protect(b"a", early=True):
        call.theirs.bio_write(datagram)
    assert call.our_log.pop().startswith("CLIENT_EARLY")  # OpenSSL never derives it.
    call.assert_works("1.3")
    assert call.received == [] and not call.ours.early_data_accepted and call.ours.psk_identity


@suites
@pytest.mark.parametrize("accept", [True, False])
def test_we_read_or_decline_openssls_early_data(suite, accept):
    config = DtlsConfig(suites=(suite,))
    call = PskCall(False, Psk(b"id", KEY, 1000, suite), config, accept=accept)
    call.write_early(b"a")
    call.write_early(b"b")
    payloads = call.take()
    assert payloads == [b"a", b"b"] * accept and all(type(x) is EarlyData for x in payloads)
    assert call.ours.early_data_accepted == accept and not call.ours.connected
    for datagram in drain(call.ours):
        call.theirs.bio_write(datagram)
    with contextlib.suppress(SSL.WantReadError):
        call.theirs.do_handshake()
    call.assert_works("1.3")
