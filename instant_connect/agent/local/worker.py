"""Where inference runs: a thread for each model, which yields the CPU to the audio."""

import asyncio
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import onnxruntime

T = TypeVar("T")


class Worker:
    """Jobs run in order, and one that is cancelled before its turn never does."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name, initializer=_give_way)

    async def run(self, job: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, job, *arguments)


def open_session(model: Path | bytes) -> Any:
    """It computes on the calling thread alone, without the interpreter's lock."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _give_way() -> None:
    if sys.platform == "linux":  # Elsewhere this is the whole process's priority.
        os.nice(5)
