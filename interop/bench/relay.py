"""Packets that `warp relay` forwards in a second of CPU, beside a bare Python loop and nginx.

Sixty-four clients send audio-sized packets through each proxy to a sink that echoes them, and both
directions count. The proxy shares a core with the load under SCHED_BATCH, so each runs until it
has nothing left to read: the proxy always finds a queue, as a saturated one does.
"""

import base64
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from instant_connect.relay.worker import udp_socket
from instant_connect.tickets.route import Route, add_hint
from interop.bench import Result, Unavailable
from interop.bench._processes import LOOPBACK, WARP, Process, free_port
from warp.stun import Attribute, Class, Message

CLIENTS = 64
BURST = 128
PACKET = b"\x80\x6f" + bytes(118)
"""The size of 20 ms of Opus at 32 kbit/s in SRTP, with header extensions."""

_KEY = bytes(range(32))
_BARE = """
import socket, sys
port, sink, client = int(sys.argv[1]), *(("127.0.0.1", int(p)) for p in sys.argv[2:])
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("127.0.0.1", port))
def forward(receive, send, sink, client):
    while True:
        data, source = receive(2048)
        send(data, client if source == sink else sink)
forward(udp.recvfrom, udp.sendto, sink, client)
"""
_NGINX = """
{module}
daemon off; master_process off; pid {directory}/nginx.pid; error_log stderr;
events {{ worker_connections 1024; multi_accept on; }}
stream {{ server {{ listen 127.0.0.1:{port} udp; proxy_pass 127.0.0.1:{sink}; }} }}
"""
_NGINX_MODULE = Path("/usr/lib/nginx/modules/ngx_stream_module.so")


class _Rig:
    """One proxy with its clients and sink."""

    def __init__(self, stack: ExitStack, name: str, directory: Path) -> None:
        self.sink, *self.clients = (
            stack.enter_context(udp_socket((LOOPBACK, 0))) for _ in range(CLIENTS + 1)
        )
        self.address = LOOPBACK, free_port()
        self.process = stack.enter_context(Process(self._command(name, directory)))
        # The bare loop has no table, and so answers one client.
        self.receivers = self.clients[:1] * CLIENTS if name == "bare" else self.clients
        self._open_flows()

    def _command(self, name: str, directory: Path) -> list[object]:
        port, sink = self.address[1], self.sink.getsockname()[1]
        if name == "bare":
            return [sys.executable, "-c", _BARE, port, sink, self.clients[0].getsockname()[1]]
        config, keys = directory / name, directory / "keys"
        if name == "nginx":
            module = f"load_module {_NGINX_MODULE};" if _NGINX_MODULE.exists() else ""
            config.write_text(
                _NGINX.format(module=module, directory=directory, port=port, sink=sink)
            )
            return ["nginx", "-e", "stderr", "-c", config]
        config.write_text(f"[transceivers]\n0.0 = {LOOPBACK}:{sink}\n")
        keys.write_bytes(base64.b64encode(_KEY))
        listen = f"{LOOPBACK}:{port}"
        return [*WARP, "relay", "--config", config, "--route-keys", keys, "--listen", listen]

    def _open_flows(self) -> None:
        username = add_hint(_KEY, Route(), "bench").encode() + b":peer"
        check = Message(Class.REQUEST, bytes(12), {Attribute.USERNAME: username}).encode()
        for udp in (self.sink, *self.clients):
            udp.settimeout(0.5)
        for _ in range(60):
            try:
                self.exchange(check, CLIENTS)
                return
            except TimeoutError:
                if self.process.popen.poll() is not None:
                    break
        raise Unavailable(f"a proxy did not start: {self.process.output}")

    def exchange(self, packet: bytes, count: int) -> None:
        """Every packet must come back, so a proxy that drops any gets no figure."""
        for number in range(count):
            self.clients[number % CLIENTS].sendto(packet, self.address)
        for data, source in [self.sink.recvfrom(2048) for _ in range(count)]:
            self.sink.sendto(data, source)
        for number in range(count):
            if self.receivers[number % CLIENTS].recv(2048) != packet:
                raise RuntimeError("a proxy changed a packet")

    def measure(self, seconds: float, burst: int) -> float:
        for udp in (self.sink, *self.clients):
            udp.settimeout(10)
        packets, start, end = 0, self.process.cpu_seconds(), time.monotonic() + seconds
        while time.monotonic() < end:
            self.exchange(PACKET, burst)
            packets += 2 * burst
        return packets / (self.process.cpu_seconds() - start)


@contextmanager
def _one_core() -> Iterator[None]:
    """Children inherit both settings."""
    cores, policy = os.sched_getaffinity(0), os.sched_getscheduler(0)
    os.sched_setaffinity(0, {min(cores)})
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        os.sched_setscheduler(0, policy, os.sched_param(0))
        os.sched_setaffinity(0, cores)


def run(quick: bool) -> Result:
    if sys.platform != "linux":
        raise Unavailable("the relay benchmark needs Linux")
    names = ["ours", "bare", *(["nginx"] if shutil.which("nginx") else [])]
    rounds, seconds = (5, 0.5) if quick else (15, 1.0)
    with tempfile.TemporaryDirectory() as directory, _one_core(), ExitStack() as stack:
        rigs = {name: _Rig(stack, name, Path(directory)) for name in names}
        # The proxies take turns, so that a noisy moment falls on all alike.
        samples = [
            {name: rigs[name].measure(seconds, BURST) for name in names} for _ in range(rounds)
        ]
        single = {name: round(rigs[name].measure(seconds, 1)) for name in names}
    rates = {name: round(statistics.median(row[name] for row in samples)) for name in names}
    return Result(
        unit="packets per CPU second",
        ours=rates["ours"],
        baseline=rates["bare"],
        baseline_name="a bare Python forwarding loop",
        higher_is_better=True,
        details={
            "nginx": rates.get("nginx"),
            "one_packet_at_a_time": single,
            "flows": CLIENTS,
            "packet_bytes": len(PACKET),
        },
    )
