"""What the harness does with a process that keeps the contract badly."""

import shlex

import pytest

from interop.contract import PeerError, Status, Unsupported
from interop.missing import Missing
from interop.peers import process
from interop.peers.process import start_process
from tests.interop import fixtures

HELLO = '{"contract": 1, "version": "7", "features": ["channels"]}'


@pytest.fixture(scope="module")
def host():
    with fixtures.network() as network:
        yield network.client


def says(*lines):
    """A command that prints the first line, and each further one after a request."""
    return ["sh", "-c", "".join(f"echo {shlex.quote(line)}; read _; " for line in lines)]


@pytest.mark.parametrize(
    ("hello", "complaint"),
    [
        ("Listening on :80", "not a JSON object .logs go to standard error"),
        ("[1]", "not a JSON object"),
        ("[" * 100_000, "not a JSON object"),
        ('{"contract": 2, "features": []}', "contract 2, not 1"),
        ('{"contract": 1}', "no list of features"),
    ],
    ids=lambda text: text[:20],
)
async def test_a_bad_hello_is_explained(host, hello, complaint):
    with pytest.raises(PeerError, match=complaint):
        async with start_process(says(hello), host):
            pass


async def test_a_crash_is_reported_with_its_last_words(host):
    with pytest.raises(PeerError, match="exited before its hello: no such flag"):
        async with start_process(["sh", "-c", "echo no such flag >&2"], host):
            pass


async def test_a_command_that_does_not_exist_is_missing(host):
    with pytest.raises(Missing, match="cannot run /no/such/peer"):
        async with start_process(["/no/such/peer"], host):
            pass


async def test_unsupported_needs_a_reason(host):
    replies = '{"unsupported": "no IPv4"}', '{"unsupported": " "}', '{"error": "oops"}'
    async with start_process(says(f"\n{HELLO}\r", *replies), host) as peer:
        assert (peer.hello.version, peer.hello.features) == ("7", {"channels"})
        with pytest.raises(Unsupported, match="no IPv4"):
            await peer.request("open")
        with pytest.raises(PeerError, match="gave no reason"):
            await peer.request("open")
        with pytest.raises(PeerError, match="open: oops"):
            await peer.request("open")


async def test_silence_and_endless_lines_are_cut_off(host, monkeypatch):
    monkeypatch.setattr(process, "REPLY_TIMEOUT", 0.05)
    async with start_process(["sh", "-c", f"echo '{HELLO}'; cat >/dev/null"], host) as peer:
        with pytest.raises(PeerError, match="no sign of a reply to poll"):
            await peer.request("poll")
    with pytest.raises(PeerError, match="longer than"):
        async with start_process(["head", "-c", str(process.MAX_LINE + 9), "/dev/zero"], host):
            pass


async def test_each_call_gets_its_own_part_of_the_log(host):
    script = f"echo one >&2; echo '{HELLO}'; read _; echo two >&2; echo {{}}"
    async with start_process(["sh", "-c", script], host) as peer:
        assert peer.take_log() == "one\n"
        await peer.request("open")
        assert peer.take_log() == "two\n"


@pytest.mark.parametrize(
    "reply",
    [
        {},
        {"state": "up"},
        {"state": "connected", "messages": 3},
        {"state": "connected", "messages": [{"binary": "a"}]},
        {"state": "connected", "audio": float("inf")},
    ],
)
def test_a_malformed_poll_is_the_peers_error(reply):
    with pytest.raises(PeerError, match="malformed"):
        Status().update(reply)
