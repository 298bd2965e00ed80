"""Builds the Go program in `pion/`, once for each version of its source."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from interop.missing import Missing, find_program

_SOURCE = Path(__file__).with_name("pion")
_IMPORT = b'"github.com/pion/webrtc/%s'


def build(major: str, source: Path = _SOURCE) -> Path:
    """The program in `source` for `v4` or `v5`. It lies in the user's cache directory."""
    files = {
        path.name: path.read_bytes().replace(_IMPORT % b"v4", _IMPORT % major.encode())
        for path in sorted([*source.glob("*.go"), *_SOURCE.glob("go.*")])
    }
    digest = hashlib.sha256(b"".join(files.values())).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warp-webrtc"
    program = cache / f"pion-{major}-{digest}"
    if program.exists():
        return program
    go = find_program("go", "/usr/local/go/bin/go", install="install Go 1.24 or later")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        command = [go, "build", "-trimpath", "-buildvcs=false", "-tags", major, "-o", "peer"]
        environment = {**os.environ, "CGO_ENABLED": "0"}
        done = subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True
        )
        if done.returncode:
            raise Missing(f"`go build` failed, with Go 1.24 or later needed: {done.stderr[-500:]}")
        Path(directory, "peer").replace(program)
    return program
