"""The set-up, throughput and memory benchmarks beside Pion, which is compiled Go, on one core."""

import subprocess
from pathlib import Path

from interop.bench import Result, Unavailable, memory, setup, throughput
from interop.missing import Missing
from interop.peers.pion_build import build

_MEASURES = {
    "setup": ("ms CPU a set-up", setup.ours_alone),
    "throughput": ("MB/s", throughput.ours_alone),
    "memory": ("KiB an idle end", memory.ours_alone),
}


def run(quick: bool) -> Result:
    try:
        program = build("v5", Path(__file__).with_name("pion_pair"))
    except Missing as error:
        raise Unavailable(str(error)) from error
    figures = {
        unit: {
            "ours": ours(),
            "Pion": float(subprocess.check_output([program, name], timeout=300)),
        }
        for name, (unit, ours) in _MEASURES.items()
    }
    unit = _MEASURES["setup"][0]
    headline = figures.pop(unit)
    return Result(unit, headline["ours"], headline["Pion"], "Pion v5", False, figures)
