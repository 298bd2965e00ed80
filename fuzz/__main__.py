"""Runs fuzz targets under atheris: `python -m fuzz [NAME]... [--seconds N]`."""

import argparse
import hashlib
import subprocess
import sys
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


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(fuzz.names())}")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        run_one(options.names[0], options.seconds)
    failed = False
    for name in options.names or fuzz.names():
        # libFuzzer ends the process that it runs in.
        command = [sys.executable, "-m", "fuzz", name, "--here", f"--seconds={options.seconds}"]
        child = subprocess.run(command, capture_output=True, text=True, errors="replace")
        lines = (child.stderr + child.stdout).splitlines()
        shown = lines[-60:] if child.returncode else [x for x in lines if x.startswith("Done ")]
        print(f"{name}: " + "\n".join(shown), flush=True)
        failed |= child.returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
