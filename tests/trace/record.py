"""Records real browsers with tcpdump into pcaps/: `python -m tests.trace.record [NAME]...`

It needs root, both browsers, tcpdump and coturn. What a case expects follows from how it is set up,
and a recording is kept only if the browsers themselves report that outcome.
"""

import asyncio
import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from interop.browser import chromium, firefox
from interop.net import Network
from interop.net.network import SERVER_IP
from tests.needs import ROOT
from warp.sim import Link

RTT = 0.2
BROWSERS = {
    "stock": partial(chromium, warp=False),
    "warp": chromium,
    "firefox": firefox,
    "firefox-1.2": partial(firefox, dtls="1.2"),
}
OPEN = """
const pc = (window.pc = new RTCPeerConnection(args[0]));
const channel = pc.createDataChannel("t", { negotiated: true, id: 0 });
window.heard = false;
channel.onopen = () => channel.send("hello");
channel.onmessage = () => (window.heard = true);
"""
DESCRIBE = """
if (args[0]) await pc.setRemoteDescription({ type: "offer", sdp: args[0] });
await pc.setLocalDescription();
for (let i = 0; i < 200 && pc.iceGatheringState != "complete"; i++) {
  if (args[0] && pc.localDescription.sdp.includes(" udp ") && !args[1]) break;
  await new Promise((done) => setTimeout(done, 20));
}
return pc.localDescription.sdp;
"""
TURN = f"turnserver -n -a -u user:secret -r test -L {SERVER_IP} --no-tls --no-dtls --no-cli"
# A busy machine makes a browser slow, and Firefox drops a hello that comes early.
HEALTHY = {"outcome": "connected", "findings": [], "may_find": ["slow-peer", "flight-ignored"]}
CLASSIC = {**HEALTHY, "dtls_version": "1.3", "sped": False, "snap": False}
WARP = {**HEALTHY, "dtls_version": "1.3", "sped": True, "snap": True}


@dataclass
class Case:
    description: str
    sessions: list
    offerer: str = "stock"
    answerer: str = "stock"
    tcpdump: str = "-i path0"
    at: str = "client"
    config: dict = field(default_factory=dict)
    """The offerer's."""
    link: dict = field(default_factory=dict)
    edit_offer: Callable = str
    edit_answer: Callable = str
    ip: str = ""
    """Commands for `ip -batch` on both hosts."""
    one_host: bool = False
    bridge: bool = False
    seconds: float = 2.5
    findings: tuple = ()
    """About the capture as a whole."""


def relay(query="", password="secret"):
    server = {"urls": f"turn:{SERVER_IP}:3478{query}", "username": "user", "credential": password}
    return {"iceServers": [server], "iceTransportPolicy": "relay"}


def replacing(pattern, text=""):
    return partial(re.sub, pattern, text)


def failed(*codes, may=()):
    return [{"outcome": "failed", "findings": list(codes), "may_find": ["slow-peer", *may]}]


NO_UDP = replacing(r"(?i)a=candidate:\S+ \d+ udp .*\n")
NO_IPV4 = replacing(r"a=candidate:(\S+ ){4}[\d.]+ .*\n")
CASES = {
    "turn-udp": Case(
        "Chromium with WARP may use only a coturn relay, over UDP. Raw IP.",
        # The relay drops the answerer's checks, and the hello in them, until it has a permission.
        [{**WARP, "rtt_ms": 200, "may_find": ["slow-peer", "handshake-loss"]}],
        "warp",
        "warp",
        config=relay(),
    ),
    "turn-tcp": Case(
        "Firefox may use only a coturn relay, over TCP, and calls Chromium. Linux cooked v1.",
        [{**CLASSIC, "rtt_ms": 200}],
        "firefox",
        tcpdump="-i any -y LINUX_SLL",
        config=relay("?transport=tcp"),
    ),
    "turn-at-the-relay": Case(
        "A relayed call as coturn's own host sees it: each datagram on both legs.",
        [{**CLASSIC, "rtt_ms": 200}],
        tcpdump="-i any",
        at="server",
        config=relay(),
    ),
    "ice-tcp": Case(
        # The bridge leaves Nagle's algorithm on.
        "Chromium calls a passive TCP candidate, a bridge to another Chromium. Nanosecond times.",
        [{**CLASSIC, "rtt_ms": 200}],
        tcpdump="-i path0 --nano",
        edit_offer=NO_UDP,
        bridge=True,
        seconds=4,
    ),
    "ipv6-loopback": Case(
        "Two Chromiums with WARP on one host, with only their IPv6 candidates. Ethernet.",
        [WARP],
        "warp",
        "warp",
        "-i lo udp",
        edit_offer=NO_IPV4,
        edit_answer=NO_IPV4,
        ip="address add 2001:db8::1/64 dev path0 nodad\nroute add 2000::/3 dev path0",
        one_host=True,
    ),
    "ip-fragments": Case(
        "Two Chromiums on interfaces with an MTU of 600, so that IP fragments the flights.",
        [{**CLASSIC, "rtt_ms": 200}],
        ip="link set path0 mtu 600",
    ),
    "snaplen-128": Case(
        "Two Chromiums, captured with tcpdump -s 128.",
        [{**CLASSIC, "rtt_ms": 200, "findings": ["truncated-capture"]}],
        tcpdump="-i any -s 128",
    ),
    "fail-both-active": Case(
        "The answerer is the DTLS client, but signalling rewrote its a=setup to passive.",
        failed("dtls-role-conflict"),
        edit_answer=replacing("setup:active", "setup:passive"),
        seconds=5,
    ),
    "fail-both-passive": Case(
        "Signalling told each side that the other is the DTLS client.",
        failed("dtls-not-started"),
        edit_offer=replacing("setup:actpass", "setup:active"),
        edit_answer=replacing("setup:passive", "setup:active"),
        seconds=5,
    ),
    "fail-dtls-blocked": Case(
        "A firewall passes STUN and drops DTLS. Captured at the DTLS client.",
        # From there, a path that drops large datagrams would look the same.
        failed("handshake-stalled", may=["mtu-black-hole"]),
        at="server",
        link={"drop": lambda _, datagram: 20 <= datagram.payload[0] < 64},
        seconds=6,
    ),
    "fail-warp-mtu800": Case(
        "Two Chromiums with WARP on a path that drops datagrams over 800 bytes.",
        failed("mtu-black-hole"),
        "warp",
        "warp",
        at="server",
        link={"mtu": 800},
        seconds=5,
    ),
    "fail-warp-mtu900": Case(
        "Two Chromiums with WARP on a path that drops payloads over 900 bytes. At the offerer.",
        failed("mtu-black-hole", may=["handshake-stalled"]),
        "warp",
        "warp",
        link={"mtu": 900},
        seconds=5,
    ),
    "fail-firefox-dtls12-fingerprint": Case(
        "Firefox, limited to DTLS 1.2, is given a wrong fingerprint for Chromium.",
        failed("handshake-alert", may=["fingerprint-mismatch", "flight-ignored"]),
        "firefox-1.2",
        edit_answer=replacing(r"(sha-256 )..:..", r"\g<1>00:00"),
        seconds=4,
    ),
    "fail-warp-wrong-ufrag": Case(
        "Signalling gave the offerer a wrong ufrag for the answerer. Both have WARP.",
        failed("ice-auth-failed"),
        "warp",
        "warp",
        edit_answer=replacing(r"ice-ufrag:\S+", "ice-ufrag:oops"),
        seconds=4,
    ),
    "fail-turn-password": Case(
        "Chromium may use only a coturn relay, and has the wrong password for it.",
        [],
        config=relay(password="wrong"),
        findings=("turn-refused", "no-sessions"),
    ),
}


async def record(name, case, scratch):
    async with contextlib.AsyncExitStack() as stack:
        network = stack.enter_context(Network(Link(rtt=RTT, **case.link)))
        hosts = network.client, network.client if case.one_host else network.server
        for host in set(hosts):
            host.popen(["ip", "-batch", "-"], stdin=subprocess.PIPE).communicate(case.ip.encode())
        if case.config:
            files = [f"--{option}={scratch}/{option}" for option in ("pidfile", "db", "log-file")]
            network.server.popen([*TURN.split(), *files], stdout=subprocess.DEVNULL)
        a, b = [
            await stack.enter_async_context(BROWSERS[kind](host))
            for kind, host in zip((case.offerer, case.answerer), hosts, strict=True)
        ]
        tcpdump = getattr(network, case.at).popen(
            ["tcpdump", "-U", "--immediate-mode", "-w", "-", *_without_control(case.tcpdump)],
            stdout=stack.enter_context((scratch / "capture.pcap").open("wb")),
            stderr=subprocess.PIPE,
        )
        while (line := tcpdump.stderr.readline()) and b"listening" not in line:
            pass
        await a.evaluate(OPEN, case.config)
        await b.evaluate(OPEN, {})
        offer = await a.evaluate(DESCRIBE, None)
        answer = await b.evaluate(DESCRIBE, case.edit_offer(offer), case.edit_offer is not str)
        answer = case.edit_answer(answer)
        if case.bridge:
            answer = await _behind_tcp(answer, network.server, stack)
        await a.evaluate("await pc.setRemoteDescription({type: 'answer', sdp: args[0]})", answer)
        await asyncio.sleep(case.seconds)
        tcpdump.send_signal(signal.SIGINT)
        tcpdump.communicate()
        states = [await peer.evaluate("return [pc.connectionState, heard]") for peer in (a, b)]
        keylog = a.keylog + b.keylog
    worked = states == [["connected", True]] * 2
    kept = worked == any(session["outcome"] == "connected" for session in case.sessions)
    print(name, states, "" if kept else "NOT KEPT", flush=True)
    if kept:
        _save(ROOT / "pcaps" / name, case, scratch, {"offer": offer, "answer": answer}, keylog)


async def _behind_tcp(answer, host, stack):
    """Browsers only open TCP connections. This accepts one, and passes it on over UDP."""
    port = int(re.search(r" udp \d+ [\d.]+ (\d+)", answer)[1])
    loop = asyncio.get_running_loop()
    with host.entered():
        listener = socket.create_server((SERVER_IP, 9000))
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    udp.connect((SERVER_IP, port))
    stack.callback(loop.remove_reader, udp)

    async def serve(reader, writer):
        loop.add_reader(udp, lambda: writer.write(len(data := udp.recv(2000)).to_bytes(2) + data))
        with contextlib.suppress(asyncio.IncompleteReadError, asyncio.CancelledError, OSError):
            while True:
                udp.send(await reader.readexactly(int.from_bytes(await reader.readexactly(2))))

    stack.callback((await asyncio.start_server(serve, sock=listener)).close)
    passive = f"a=candidate:1 1 tcp 1 {SERVER_IP} 9000 typ host tcptype passive\r\n"
    return re.sub(r"(a=candidate:.*\n)+", passive, answer)


def _without_control(options):
    """The browsers are driven over TCP on the loopback address."""
    words = options.split()
    return words if words[-1] == "udp" else [*words, "not net 127.0.0.0/8 and not host ::1"]


def _save(directory, case, scratch, descriptions, keylog):
    directory.mkdir(exist_ok=True)
    (directory / "capture.pcap").write_bytes((scratch / "capture.pcap").read_bytes())
    for role, text in descriptions.items():
        (directory / f"{role}.sdp").write_bytes(text.encode())
    if keylog:
        (directory / "keylog.txt").write_text(keylog)
    expected = {"version": 1, "description": case.description, "sessions": case.sessions}
    if case.findings:
        expected["findings"] = case.findings
    (directory / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    for chosen in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(record(chosen, CASES[chosen], Path(folder)))
