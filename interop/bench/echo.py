"""CPU time for `warp serve` to echo one Opus frame, with 60 paced calls.

The baseline is the floor for an asyncio program: a flat loop that reads each packet, passes it
through pylibsrtp twice and sends it back. The servers take turns on a core of their own, and each
figure is the median of the turns.
"""

import asyncio
import statistics
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from aiohttp import web

from instant_connect import Server, ServerCall, signalling_app
from interop.bench import Result
from interop.bench._fleet import frame
from interop.bench._load import paced_load, spare_core
from interop.bench._processes import LOOPBACK, SERVE, Process, start_server
from warp import aio
from warp.aio._net.inlet import Inlet
from warp.rtp.flow import RTCP_TYPES
from warp.wire import Address

CALLS = 60
FLAT = "a flat asyncio loop on pylibsrtp"
SERVERS = {"ours": SERVE, FLAT: (sys.executable, "-u", "-m", __spec__.name)}


def run(quick: bool) -> Result:
    cpu = measure(SERVERS, turns=5 if quick else 15)
    return Result("µs CPU a frame", cpu["ours"], cpu[FLAT], FLAT, False, {"calls": CALLS})


def measure(commands: Mapping[str, Sequence[str]], turns: int) -> dict[str, float]:
    """Microseconds for each frame, by the name of the command that starts the server."""
    samples: dict[str, list[float]] = {name: [] for name in commands}
    with spare_core() as core, ExitStack() as stack:
        servers = {name: start_server(stack, command, core) for name, command in commands.items()}
        for _ in range(turns):
            for name, (server, url) in servers.items():
                samples[name].append(asyncio.run(_turn(server, url)))
    return {name: statistics.median(values) for name, values in samples.items()}


async def _turn(server: Process, url: str) -> float:
    async with paced_load(f"{url}calls", [frame(0)]) as load:
        await load.grow(CALLS)
        return float((await load.measure(server, seconds=1))["cpu_us_per_frame"])


class _FlatPort(aio.Port):
    """Our stack sets up the calls and keeps them alive, but sees none of their RTP."""

    def __init__(self) -> None:
        super().__init__()
        self.srtp: dict[Address, tuple[Any, Any]] = {}

    def _read(self, inlet: Inlet, local: Address, deliver: object) -> None:
        sock = inlet.socket
        with suppress(BlockingIOError):
            while True:
                data, remote = sock.recvfrom(2048)
                if data[0] > 127 and data[1] not in RTCP_TYPES and (srtp := self.srtp.get(remote)):
                    sock.sendto(srtp[1].protect(srtp[0].unprotect(data)), remote)
                else:
                    self.deliver(data, remote, local)
                if not inlet.readable(0):
                    break


async def _serve_flat() -> None:
    async def answer(call: ServerCall) -> None:
        await call.connected()
        flow, path = call.session._flow, call.session.transport.path
        assert path and flow.has_keys
        port.srtp[path.remote] = flow._inbound, flow._outbound
        await call.wait_closed()
        del port.srtp[path.remote]

    async with await _FlatPort.open([LOOPBACK]) as port, Server(port, answer) as server:
        runner = web.AppRunner(signalling_app(server, rate_limit=None))
        await runner.setup()
        await web.TCPSite(runner, LOOPBACK, 0).start()
        print(f"Serving http://{LOOPBACK}:{runner.addresses[0][1]}/ ")
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(_serve_flat())
