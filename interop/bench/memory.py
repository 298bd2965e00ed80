"""Resident memory for each end of an idle call. Each stack is measured in a fresh process.

Both stacks hold SRTP sessions for each direction, which ours would otherwise make only for media.
"""

import asyncio
import gc
import mmap
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from interop.bench import Result, Unavailable
from interop.bench._stacks import (
    SHARED,
    Stack,
    aiortc,
    aiortc_name,
    ours,
    run_confined,
    shared_server,
)

_STATM = Path("/proc/self/statm")
_WARM_UP = 40


def run(quick: bool) -> Result:
    baseline_name, calls = aiortc_name(), 200 if quick else 400
    own, baseline, shared = (_in_fresh_process(name, calls) for name in ("ours", "aiortc", SHARED))
    return Result("KiB", own, baseline, baseline_name, False, {SHARED: shared, "calls": calls})


def ours_alone() -> float:
    return _in_fresh_process("ours", 200)


def _in_fresh_process(name: str, calls: int) -> float:
    if not _STATM.exists():
        raise Unavailable("it reads resident memory from Linux's /proc")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure, name, calls).result()


def _measure(name: str, calls: int) -> float:
    async def hold() -> float:
        async with AsyncExitStack() as held:
            shared = await held.enter_async_context(shared_server(srtp=True))
            stack: Stack = shared if name == SHARED else aiortc
            if name == "ours":
                stack = partial(ours, srtp=True)
            marks = []
            for count in _WARM_UP, calls:
                for _ in range(count):
                    await held.enter_async_context(stack(str))
                await asyncio.sleep(1)
                gc.collect()
                marks.append(int(_STATM.read_text().split()[1]) * mmap.PAGESIZE)
            return (marks[1] - marks[0]) / (2 * calls) / 1024

    return run_confined(hold())
