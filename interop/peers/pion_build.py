"""Builds a Go program for one of Pion's major versions."""

from pathlib import Path

from interop.missing import find_program
from interop.peers import builds

_SOURCE = Path(__file__).with_name("pion")
_IMPORT = b'"github.com/pion/webrtc/%s'
_NEEDS = "Go 1.24 or later"


def build(major: str, source: Path = _SOURCE) -> Path:
    """The program in `source` for `v4` or `v5`. It lies in the user's cache directory."""
    files = {
        path.name: path.read_bytes().replace(_IMPORT % b"v4", _IMPORT % major.encode())
        for path in sorted([*source.glob("*.go"), *_SOURCE.glob("go.*")])
    }
    if not (program := builds.cached(f"pion-{major}", files)).exists():
        go = find_program("go", "/usr/local/go/bin/go", install=f"install {_NEEDS}")
        command = [go, "build", "-trimpath", "-buildvcs=false", "-tags", major, "-o", "peer"]
        builds.make(program, files, command, "peer", _NEEDS, CGO_ENABLED="0")
    return program
