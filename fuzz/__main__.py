"""Runs fuzz targets under atheris: `python -m fuzz [NAME]... [--seconds N]`."""

import argparse
import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import fuzz

WORK = Path("build/fuzz")
"""Corpora, which later runs start from, and any input that crashed."""


def run_one(name: str, seconds: int) -> None:
    import atheris

    with atheris.instrument_imports(include=["warp", "instant_connect", "fuzz"]):
        target = import_module(f"fuzz.{name}")
        seeds = target.seeds()
    corpus = WORK / name
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        (corpus / hashlib.sha256(seed).hexdigest()[:16]).write_bytes(seed)
    limits = [f"-max_total_time={seconds}", "-timeout=60", "-rss_limit_mb=1024"]
    atheris.Setup([name, str(corpus), f"-artifact_prefix={WORK}/{name}-", *limits], target.run)
    atheris.Fuzz()


def survives(name: str, seconds: int) -> bool:
    # libFuzzer ends the process that it runs in.
    command = [sys.executable, "-m", "fuzz", name, "--here", f"--seconds={seconds}"]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace")
    lines = (child.stderr + child.stdout).splitlines()
    shown = lines[-60:] if child.returncode else [x for x in lines if x.startswith("Done ")]
    print(f"{name}: " + "\n".join(shown), flush=True)
    return child.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(fuzz.names())}")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        run_one(options.names[0], options.seconds)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = pool.map(partial(survives, seconds=options.seconds), options.names or fuzz.names())
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
