"""A fleet of real processes on one host, and a caller who numbers its frames."""

import asyncio
import base64
import itertools
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from instant_connect.tickets.keys import KeyFile
from interop.bench._processes import LOCAL, LOOPBACK, WARP, Popen, Process, free_port
from warp import aio

VOICE = (sys.executable, "-u", "-m", "interop.bench._voice")
FRAME_TIME = 0.02
_OPUS_20_MS = b"\x78"


class Deployment(ExitStack):
    """An edge relay, cluster 1's relay, and its transceivers. Each starts when it is asked for."""

    def __init__(
        self,
        backends: Mapping[str, str],
        transceivers: int = 1,
        host: str = LOOPBACK,
        popen: Popen = LOCAL,
    ) -> None:
        super().__init__()
        self.edge, self.cluster = f"{host}:{free_port()}", f"{host}:{free_port()}"
        self.internal = [f"{host}:{free_port()}" for _ in range(transceivers)]
        self.signalling = [f"{host}:{free_port()}" for _ in range(transceivers)]
        self.sections: dict[str, dict[str, str]] = {
            "clusters": {"1": self.cluster},
            "transceivers": {f"1.{n}": address for n, address in enumerate(self.internal)},
            "regions": {"default": self.edge},
            "backends": dict(backends),
            "switches": {},
        }
        self._popen = popen
        directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.config, self.key_file = directory / "fleet.ini", directory / "keys.json"
        self.route_keys = directory / "route.keys"
        self.keys = KeyFile(self.key_file).load_or_create(time.time())
        self.route_keys.write_bytes(base64.b64encode(self.keys.route_keys[0]))
        self.save()

    def save(self) -> None:
        """Write `sections` to the fleet file."""
        lines = []
        for title, entries in self.sections.items():
            lines += [f"[{title}]", *(f"{name} = {value}" for name, value in entries.items())]
        draft = self.config.with_suffix(".new")
        draft.write_text("\n".join(lines))
        draft.replace(self.config)

    def start(self, *command: object) -> Process:
        return self.enter_context(Process(command, self._popen))

    def start_edge(self, *options: object) -> Process:
        return self._start_relay("--listen", self.edge, *options)

    def start_cluster(self, *options: object) -> Process:
        return self._start_relay("--listen", self.cluster, "--cluster", 1, *options)

    def start_transceiver(self, number: int, *options: object) -> Process:
        return self.start(
            *(*WARP, "transceiver", "--config", self.config, "--key-file", self.key_file),
            *("--id", f"1.{number}", "--listen", self.internal[number], "--rate-limit", 0),
            *("--signalling", self.signalling[number], *options),
        )

    def start_backend(self, *, lead: int = 0) -> Process:
        """Make `_voice`'s backend the primary. It sends `lead` frames before it echoes."""
        port = free_port()
        self.sections["backends"]["primary"] = f"ws://{LOOPBACK}:{port}/"
        self.save()
        backend = self.start(*VOICE, "backend", port, lead)
        backend.expect("Running on")
        return backend

    def start_redis(self) -> tuple[Process, str]:
        port, directory = free_port(), self.config.parent
        redis = self.start(
            "redis-server", "--bind", LOOPBACK, "--port", port, "--save", "", "--dir", directory
        )
        redis.expect("Ready to accept")
        return redis, f"redis://{LOOPBACK}:{port}/0"

    def _start_relay(self, *options: object) -> Process:
        files = "--config", self.config, "--route-keys", self.route_keys
        return self.start(*WARP, "relay", *files, *options)


async def started(*processes: Process) -> None:
    """Wait until relays and transceivers have their sockets."""
    for process in processes:
        await asyncio.to_thread(process.expect, " is process ")


def frame(number: int, size: int = 80) -> bytes:
    """It passes for 20 ms of Opus at 32 kbit/s with anything that does not decode it."""
    return (_OPUS_20_MS + number.to_bytes(4)).ljust(size, b"\0")


class Talker:
    """Sends numbered frames in real time, and notes those that come back."""

    def __init__(self, call: aio.Call) -> None:
        self.call = call
        self.sent = 0
        self.heard: list[tuple[float, bytes]] = []
        call.on_media = lambda _, packet: self.heard.append((call.port.now(), packet.payload))
        self._task = call.port.spawn(self._talk())

    @property
    def numbers(self) -> list[int]:
        return [int.from_bytes(payload[1:5]) for _, payload in self.heard]

    def stop(self) -> None:
        self._task.cancel()

    async def hear(self, count: int = 5, timeout: float = 30) -> None:
        """Wait for the echo of the frame that is `count` ahead, or of a later one."""
        wanted = self.sent + count
        async with asyncio.timeout(timeout):
            while not self.heard or int.from_bytes(self.heard[-1][1][1:5]) < wanted:
                await asyncio.sleep(0.01)

    async def _talk(self) -> None:
        track, start = self.call.audio, self.call.port.now()
        while track and track.send(frame(self.sent)):
            self.sent += 1
            await asyncio.sleep(start + self.sent * FRAME_TIME - self.call.port.now())


def longest_gap(times: Sequence[float]) -> float:
    return max(later - earlier for earlier, later in itertools.pairwise(times))
