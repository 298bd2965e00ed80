"""ClientHello datagrams recorded from Chromium 156 and aiortc 1.17.2, in hellos.json."""

import json
from pathlib import Path

import pytest

from tests.dtls.link import connection, drain, feed

HELLOS = json.loads(Path(__file__).with_name("hellos.json").read_text())
EXPECTED = {
    "aiortc-1.2": ("1.2", "X25519", 1),
    "aiortc": ("1.3", "X25519MLKEM768", 2),
    "chromium-sped-x25519": ("1.3", "X25519", 1),
    "chromium-sped": ("1.3", "X25519MLKEM768", 2),
    "chromium": ("1.3", "X25519MLKEM768", 2),
}


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("name", HELLOS)
def test_a_real_hello_is_answered_without_a_retry(name, order):
    server = connection(False)
    feed(server, map(bytes.fromhex, order(HELLOS[name])))
    assert (server.version, server.group, len(drain(server))) == EXPECTED[name]
    if server.version == "1.3":
        assert server.early_writable and server.srtp_keys().profile == 7
