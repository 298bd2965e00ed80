"""Two-way Opus calls that one core carries with 99% of frames within 10 ms of schedule.

Each server has a core to itself, and calls are added until it falls behind. Each load is tried
three times, and every try is reported. The figure is the most calls at which the median try was on
time; `spread` has the most at which all were, and at which any was.

Each call sends and receives a frame every 20 ms, and neither side decodes.
Both pass every frame to the same backend and back, one WebSocket message each, with one library.

Lateness is taken outside both, from the kernel's arrival times at the client, against each call's
own best-fitting 20 ms grid. A frame that does not come is late. So it needs an idle machine: on a
busy one neither server passes a step, and only `cpu_us_per_frame` says anything.
"""

import asyncio
import gc
import importlib
import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from instant_connect.relay.worker import udp_socket
from interop.bench import Result, Unavailable
from interop.bench._fleet import FRAME_TIME, VOICE, Deployment, frame
from interop.bench._processes import LOOPBACK, Process, free_port
from warp import aio, dtls
from warp.ice import make_candidate
from warp.session import Session
from warp.wire import Kind, classify

ON_TIME = 0.010
SHARE_ON_TIME = 0.99
TRIES = 3

_LEAD = 3
"""Frames that the backend is ahead by: few, so that input which falls behind makes output late."""
_SLOTS = 20
"""The calls' frames are spread over this many moments of each 20 ms."""
_READ_EVERY = 10
"""Frames between reads. The kernel stamps each arrival, so a late read loses nothing."""
_SO_TIMESTAMP = 29
_TIMEVAL = struct.Struct("ll")
_FELL_BEHIND = "no try was on time"

Start = Callable[[ExitStack], tuple[Process, str]]
"""Starts a server. Gives it, and its HTTP address."""


class _Caller:
    """It counts media without decrypting it, so that the load costs less than the server."""

    def __init__(
        self, port: aio.Port, certificate: dtls.Certificate, frames: Sequence[bytes]
    ) -> None:
        self.arrivals: list[float] = []
        self.udp = udp_socket((LOOPBACK, 0))
        self.udp.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, True)
        self._address = self.udp.getsockname()
        port.add_link(self._address, self.udp.sendto)
        self.call = aio.Call(port, Session(certificate=certificate))
        self.call.session.add_local_candidate(make_candidate(self._address), port.now())
        self._track = self.call.add_track("audio")
        self._ticks = 0
        self._frames = frames

    def tick(self) -> None:
        session = self.call.session
        self._ticks += 1
        if self._ticks % _READ_EVERY == 0 or not session.transport.connected:
            self.read()
            self.call.port.wake(session)
        self._track.send(self._frames[self._ticks % len(self._frames)], samples=960)

    def read(self) -> None:
        while True:
            try:
                data, stamps, _, source = self.udp.recvmsg(2048, 64)
            except OSError:
                break
            if classify(data) is Kind.RTP:
                seconds, microseconds = _TIMEVAL.unpack(stamps[0][2])
                self.arrivals.append(seconds + microseconds / 1e6)
            else:
                self.call.port.deliver(data, source, self._address)


def lateness(arrivals: list[float], start: float, count: int) -> list[float]:
    """For each of the first `count` frames from `start` on."""
    times = [time for time in arrivals if time >= start][:count]
    offsets = [time - number * FRAME_TIME for number, time in enumerate(times)]
    best = min(offsets, default=0.0)
    return [offset - best for offset in offsets] + [float("inf")] * (count - len(times))


class _Load:
    def __init__(
        self, port: aio.Port, http: aiohttp.ClientSession, url: str, frames: Sequence[bytes]
    ) -> None:
        self.callers: list[_Caller] = []
        self._port, self._http, self._url, self._frames = port, http, url, frames
        self._certificate = dtls.Certificate.generate()
        port.spawn(self._tick())

    async def grow(self, count: int) -> None:
        while len(self.callers) < count:
            await asyncio.gather(*(self._dial() for _ in range(min(16, count - len(self.callers)))))
        await asyncio.sleep(0.5)

    async def measure(self, server: Process, seconds: float) -> dict[str, Any]:
        for caller in self.callers:
            caller.arrivals.clear()
        start, cpu, own = time.time(), server.cpu_seconds(), time.process_time()
        await asyncio.sleep(seconds + 0.1)
        elapsed = time.time() - start
        cpu, own = server.cpu_seconds() - cpu, time.process_time() - own
        for caller in self.callers:
            caller.read()
            if reason := caller.call.reason:
                raise aio.CallEnded(reason)
        heard = sum(at >= start for caller in self.callers for at in caller.arrivals)
        count = round(seconds / FRAME_TIME)
        late = sorted(x for caller in self.callers for x in lateness(caller.arrivals, start, count))
        return {
            "on_time": round(sum(x <= ON_TIME for x in late) / len(late), 4),
            "p99_ms": round(min(late[int(len(late) * SHARE_ON_TIME)], seconds) * 1000, 1),
            "server_cpu": round(cpu / elapsed, 3),
            "cpu_us_per_frame": round(cpu / max(heard, 1) * 1e6),
            "clients_cpu": round(own / elapsed, 3),
            "server_megabytes": round(server.resident_bytes() / 1e6),
        }

    async def _dial(self) -> None:
        self.callers.append(caller := _Caller(self._port, self._certificate, self._frames))
        async with self._http.post(self._url, data=caller.call.create_offer()) as response:
            caller.call.accept_answer(await response.text())
        await caller.call.connected()

    async def _tick(self) -> None:
        due, slot = self._port.now(), 0
        while True:
            for caller in self.callers[slot::_SLOTS]:
                caller.tick()
            self._port.flush()
            due, slot = due + FRAME_TIME / _SLOTS, (slot + 1) % _SLOTS
            await asyncio.sleep(due - self._port.now())


@dataclass
class Ramp:
    tries: dict[int, list[dict[str, Any]]] = field(default_factory=dict)
    """By the number of calls."""
    ended: str = _FELL_BEHIND

    def on_time(self, calls: int) -> int:
        return sum(one["on_time"] >= SHARE_ON_TIME for one in self.tries[calls])

    def most(self, tries: int) -> int:
        """The most calls at which that many tries were on time."""
        return max((calls for calls in self.tries if self.on_time(calls) >= tries), default=0)

    def report(self) -> dict[str, Any]:
        return {
            "spread": {"every try": self.most(TRIES), "any try": self.most(1)},
            "ended": self.ended,
            **{
                f"{calls} calls" + (f", try {number}" if number > 1 else ""): one
                for calls, tries in self.tries.items()
                for number, one in enumerate(tries, 1)
            },
        }


async def _ramp(
    server: Process,
    address: str,
    frames: Sequence[bytes],
    count: int,
    seconds: float,
    growth: float,
    limit: float,
) -> Ramp:
    """A server that looks busy gets cheaper, as it does more at each waking, so steps are large
    only while it is mostly idle."""
    ramp = Ramp()
    async with aio.Port() as port, aiohttp.ClientSession(raise_for_status=True) as http:
        load = _Load(port, http, f"http://{address}/calls", frames)
        try:
            async with asyncio.timeout(limit):
                while True:
                    await load.grow(count)
                    tries = ramp.tries[count] = []
                    for _ in range(TRIES):
                        tries.append(await load.measure(server, seconds))
                    if not ramp.on_time(count):
                        break
                    busy = max(one["server_cpu"] for one in tries)
                    count = max(count + 1, int(count * max(growth, 0.7 / busy)))
        except TimeoutError:
            ramp.ended = f"its {limit} s ran out at {count} calls, so it may carry more"
        except (aio.CallEnded, aiohttp.ClientError) as error:
            ramp.ended = f"a call failed at {count} calls: {error}"
    for caller in load.callers:
        caller.udp.close()
    return ramp


@contextmanager
def _apart() -> Iterator[int]:
    """Gives a core that this process, and those that it starts, now leave alone."""
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else set()
    if len(cores) < 2:
        raise Unavailable("it needs Linux and two cores")
    os.sched_setaffinity(0, cores - {max(cores)})
    gc.disable()
    try:
        yield max(cores)
    finally:
        gc.enable()
        os.sched_setaffinity(0, cores)


def _transceiver(stack: ExitStack) -> tuple[Process, str]:
    fleet = stack.enter_context(Deployment({}))
    fleet.sections["regions"] = {}
    fleet.start_backend(lead=_LEAD)
    server = fleet.start_transceiver(0, "--max-calls", 10_000)
    server.expect(" is process ")
    return server, fleet.signalling[0]


def _aiortc(stack: ExitStack) -> tuple[Process, str]:
    fleet, port = stack.enter_context(Deployment({})), free_port()
    fleet.start_backend(lead=_LEAD)
    server = fleet.start(*VOICE, "aiortc", port, fleet.sections["backends"]["primary"])
    server.expect("Running on")
    return server, f"{LOOPBACK}:{port}"


def run(quick: bool) -> Result:
    return compare(_transceiver, _aiortc, quick, [frame(0)], first=10)


def compare(ours: Start, aiortc: Start, quick: bool, frames: Sequence[bytes], first: int) -> Result:
    """Each caller sends `frames` over and over. The ramp starts at `first` calls."""
    version = importlib.import_module("aiortc").__version__
    ramps = {}
    with _apart() as core:
        for name, start in ("ours", ours), ("aiortc", aiortc):
            with ExitStack() as stack:
                server, address = start(stack)
                server.pin(core)
                plan = (0.6, 1.3, 18) if quick else (2, 1.06, 150)
                ramps[name] = asyncio.run(_ramp(server, address, frames, first, *plan))
            if ramps[name].ended != _FELL_BEHIND:
                print(f"{name}: the ramp ended early: {ramps[name].ended}", file=sys.stderr)
    return Result(
        unit="calls per core",
        ours=ramps["ours"].most(TRIES // 2 + 1),
        baseline=ramps["aiortc"].most(TRIES // 2 + 1),
        baseline_name=f"aiortc {version}",
        higher_is_better=True,
        details={name: ramp.report() for name, ramp in ramps.items()},
    )
