"""`warp trace` against `tshark -r`, as whole processes on the same large capture.

The capture is what a media server sees: overlapping calls, each a simulated set-up with its
consent checks, and then audio and video both ways. The media is RTP headers on random bytes, which
is all that SRTP shows without keys.
"""

import heapq
import json
import math
import os
import random
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from interop.bench import Result, Unavailable
from warp.pcapng import write_pcapng
from warp.sim import CallSimulation, Link, Scenario
from warp.sim.call import CLIENT, SERVER
from warp.wire import Address, Datagram

_MEGABYTE = 10**6
_CALL_SECONDS = 10
_CALL_SPACING = 0.5
_EPOCH = 1_700_000_000
_STREAMS = (111, 0.02, 100, 960), (96, 0.02, 1100, 1800)
"""Audio and video: payload type, seconds between packets, payload size, clock ticks a packet."""
_CALL_SIZE = sum(2 * _CALL_SECONDS / gap * (size + 72) for _, gap, size, _ in _STREAMS)
_LARGE_RUNS, _SMALL_RUNS = 3, 7

_TIMER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print("\\n", time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""
"""A child's peak memory starts at its parent's, so the parent must be small."""


class _Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: float


def run(quick: bool) -> Result:
    tshark = shutil.which("tshark")
    if tshark is None:
        raise Unavailable("tshark is not installed")
    tenth_calls = math.ceil((4 if quick else 20) * _MEGABYTE / _CALL_SIZE)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        large, tenth, small = (folder / f"{size}.pcapng" for size in ("large", "tenth", "small"))
        frames = write_capture(large, 10 * tenth_calls)
        write_capture(tenth, tenth_calls)
        write_capture(small, 1, seconds=1)
        _trace(small, 1)  # This compiles the bytecode.
        command, output = [tshark, "-n", "-r", str(large)], folder / "tshark.txt"
        runs = [
            (_trace(large, 10 * tenth_calls), _measure(command, output))
            for _ in range(1 if quick else _LARGE_RUNS)
        ]
        ours, theirs = (sorted(costs)[len(costs) // 2] for costs in zip(*runs, strict=True))
        ours_tenth = _trace(tenth, tenth_calls)
        smalls = [_measure(_warp(small), folder / "report.txt") for _ in range(_SMALL_RUNS)]
        details = {
            "capture_mb": large.stat().st_size / _MEGABYTE,
            "frames": frames,
            "calls": 10 * tenth_calls,
            "cpu_s": ours.cpu_seconds,
            "baseline_cpu_s": theirs.cpu_seconds,
            "peak_mb": ours.peak_bytes / _MEGABYTE,
            "baseline_peak_mb": theirs.peak_bytes / _MEGABYTE,
            "tenth_s": ours_tenth.seconds,
            "tenth_peak_mb": ours_tenth.peak_bytes / _MEGABYTE,
            "time_for_ten_times_the_file": ours.seconds / ours_tenth.seconds,
            "small_capture_s": median(cost.seconds for cost in smalls),
            "small_capture_cpu_s": median(cost.cpu_seconds for cost in smalls),
        }
    return Result("s", ours.seconds, theirs.seconds, "tshark -n -r", False, details)


def write_capture(path: Path, calls: int, seconds: int = _CALL_SECONDS) -> int:
    """Returns the number of frames."""
    count = 0

    def counted() -> Iterator[Datagram]:
        nonlocal count
        for datagram in heapq.merge(*(_call(number, seconds) for number in range(calls))):
            count += 1
            yield datagram

    with path.open("wb") as file:
        write_pcapng(file, counted())
    return count


def _call(number: int, seconds: int) -> Iterator[Datagram]:
    scenario = Scenario(link=Link(rtt=0.05), audio=True)
    call = CallSimulation(scenario, seed=number).connect(linger=seconds)
    client = f"10.0.{number // 250}.{number % 250 + 1}", CLIENT[1]
    noise = random.Random(number)
    start = call.both_messages or 0.0
    media = [
        _media(ends, start, seconds, stream, noise)
        for ends in ((CLIENT, SERVER), (SERVER, CLIENT))
        for stream in _STREAMS
    ]
    for time, source, _, payload in heapq.merge(call.datagrams, *media):
        ends = (client, SERVER) if source == CLIENT else (SERVER, client)
        yield Datagram(_EPOCH + number * _CALL_SPACING + time, *ends, payload)


def _media(
    ends: tuple[Address, Address],
    start: float,
    seconds: int,
    stream: tuple[int, float, int, int],
    noise: random.Random,
) -> Iterator[Datagram]:
    payload_type, gap, size, ticks = stream
    ssrc = noise.getrandbits(32)
    for index in range(round(seconds / gap)):
        header = struct.pack("!BBHII", 0x80, payload_type, index, index * ticks, ssrc)
        yield Datagram(start + index * gap, *ends, header + noise.randbytes(size))


def _warp(path: Path) -> list[str]:
    """With cached bytecode, as an installed package has, whatever the environment says."""
    cache = f"pycache_prefix={path.parent / 'bytecode'}"
    return [sys.executable, "-X", cache, "-m", "warp.cli", "trace", str(path)]


def _trace(path: Path, calls: int) -> _Cost:
    """A time counts only if the result is right."""
    output = path.with_suffix(".json")
    cost = _measure([*_warp(path), "--json"], output)
    sessions = json.loads(output.read_bytes())["sessions"]
    outcomes = [session["outcome"] for session in sessions]
    if any(sum(s["jitter_ms"] is not None for s in each["streams"]) < 4 for each in sessions):
        raise RuntimeError("a call lacks the figures of one of its four streams")
    if outcomes != ["connected"] * calls:
        raise RuntimeError(f"{outcomes.count('connected')} of {calls} calls were found connected")
    return cost


def _measure(command: list[str], output: Path) -> _Cost:
    with output.open("wb") as file:
        timed = subprocess.run(
            [sys.executable, "-S", "-c", _TIMER, *command],
            env={**os.environ, "PYTHONDONTWRITEBYTECODE": ""},
            stdout=file,
            stderr=subprocess.PIPE,
            text=True,
        )
    if timed.returncode:
        raise RuntimeError(f"{command[0]} failed: {timed.stderr}")
    return _Cost(*map(float, timed.stderr.splitlines()[-1].split()))
