"""Paced two-way audio calls to a server in another process, which has a core to itself."""

import asyncio
import gc
import os
import socket
import struct
import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import aiohttp

from instant_connect.relay.worker import udp_socket
from interop.bench import Unavailable
from interop.bench._fleet import FRAME_TIME
from interop.bench._processes import LOOPBACK, Process
from warp import aio, dtls
from warp.ice import make_candidate
from warp.rtp.flow import RTCP_TYPES
from warp.session import Session
from warp.wire import FIRST_SRTP

ON_TIME = 0.010
SHARE_ON_TIME = 0.99

_SLOTS = 20
"""The calls' frames are spread over this many moments of each 20 ms."""
_READ_EVERY = 10
"""Frames between reads. The kernel stamps each arrival, so a late read loses nothing."""
_SO_TIMESTAMP = 29
_TIMEVAL = struct.Struct("ll")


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
        self._ticks += 1
        if self._ticks % _READ_EVERY == 0 or not self.call._verified:
            self.read()
        self._track.send(self._frames[self._ticks % len(self._frames)], samples=960)

    def read(self) -> None:
        while True:
            try:
                data, stamps, _, source = self.udp.recvmsg(2048, 64)
            except OSError:
                break
            if data >= FIRST_SRTP and data[1] not in RTCP_TYPES:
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


class Load:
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
            "cpu_us_per_frame": round(cpu / max(heard, 1) * 1e6, 1),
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


@asynccontextmanager
async def paced_load(url: str, frames: Sequence[bytes]) -> AsyncIterator[Load]:
    """Each call posts its offer to `url`, and then sends `frames` over and over."""
    async with aio.Port() as port, aiohttp.ClientSession(raise_for_status=True) as http:
        yield (load := Load(port, http, url, frames))
    for caller in load.callers:
        caller.udp.close()


@contextmanager
def spare_core() -> Iterator[int]:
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
