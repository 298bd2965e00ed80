"""Builds the peers that are not Python, once for each version of their source."""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from interop.missing import Missing, find_program

_HERE = Path(__file__).parent


def cached(name: str, files: Mapping[str, bytes]) -> Path:
    """Where the build of these files belongs: in the user's cache directory."""
    digest = hashlib.sha256(b"".join(files.values())).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "warp-webrtc" / f"{name}-{digest}"


def make(
    target: Path,
    files: Mapping[str, bytes],
    command: Sequence[str],
    product: str,
    needs: str,
    **environment: str,
) -> None:
    """Run `command` among `files`, and move its `product` to `target`, whole or not at all."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as temporary:
        directory = Path(temporary, "source")
        for name, content in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        done = subprocess.run(
            command, cwd=directory, env=os.environ | environment, capture_output=True, text=True
        )
        if done.returncode:
            step = f"{Path(command[0]).name} {command[1]}"
            raise Missing(f"`{step}` failed, with {needs} needed: {done.stderr[-500:]}")
        if not target.exists():  # Another run may have been quicker.
            (directory / product).replace(target)


def _read(directory: str, *patterns: str) -> dict[str, bytes]:
    source = _HERE / directory
    paths = sorted(path for pattern in patterns for path in source.glob(pattern))
    return {str(path.relative_to(source)): path.read_bytes() for path in paths}


def str0m() -> Path:
    """The program in `str0m/`."""
    files, needs = _read("str0m", "Cargo.toml", "src/*.rs"), "Rust 1.89 or later"
    if not (program := cached("str0m", files)).exists():
        cargo = find_program("cargo", install=f"install {needs}")
        command = [cargo, "install", "--debug", "--path", ".", "--root", "built"]
        make(program, files, command, "built/bin/str0m-peer", needs)
    return program


def node() -> Path:
    """A copy of `node/` with its packages installed."""
    files, needs = _read("node", "*.js", "*.json"), "Node.js 20 or later"
    if not (directory := cached("node", files)).exists():
        npm = find_program("npm", install=f"install {needs}, with npm")
        make(directory, files, [npm, "ci", "--ignore-scripts", "--no-audit"], ".", needs)
    return directory
