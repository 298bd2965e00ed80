"""For the tests that `make test-frameworks` runs, each in its framework's venv."""

import asyncio
import importlib.util

import numpy
import pytest

from tests.needs import ROOT


def require(name):
    """Not `needs.module`: the main venv lacks these by design, in CI too."""
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"needs {name}: run `make test-frameworks`", allow_module_level=True)


def example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def tone(pitch, seconds, rate=16000):
    turns = numpy.arange(round(seconds * rate)) * 2 * numpy.pi * pitch / rate
    return (8000 * numpy.sin(turns)).astype("int16").tobytes()


async def hear(audio, pitch):
    """Wait for 20 ms in which that pitch is the loudest."""
    async with asyncio.timeout(60):
        async for pcm in audio:
            spectrum = abs(numpy.fft.rfft(numpy.frombuffer(pcm, "int16")))
            if spectrum.max() > 200_000 and abs(50 * spectrum.argmax() - pitch) < 50:
                return
    raise AssertionError(f"the call ended with no sound of {pitch} Hz")
