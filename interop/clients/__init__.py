"""Other projects' browser clients, from npm, as modules that a test page can import."""

import os
import subprocess
from pathlib import Path

import instant_connect
from interop.missing import Missing, find_program
from interop.peers import builds

_HERE = Path(__file__).parent
_TRANSPORT = Path(instant_connect.__file__).parent / "web" / "pipecat.js"
_ENTRIES = {
    "whip": 'export { WHIPClient } from "whip-whep/whip.js";',
    "openai": 'export { OpenAIRealtimeWebRTC } from "@openai/agents-realtime";',
    "pipecat": """
        export { PipecatClient } from "@pipecat-ai/client-js";
        export { SmallWebRTCTransport, WavMediaManager } from "@pipecat-ai/small-webrtc-transport";
        export { InstantConnectTransport } from "transport";
    """,
}


def install() -> Path:
    """The `node_modules` of `package.json`."""
    files = {path.name: path.read_bytes() for path in sorted(_HERE.glob("package*.json"))}
    if not (directory := builds.cached("clients", files)).exists():
        needs = "Node.js 20 or later"
        npm = find_program("npm", install=f"install {needs}, with npm")
        builds.make(directory, files, [npm, "ci", "--ignore-scripts", "--no-audit"], ".", needs)
    return directory / "node_modules"


def bundle(name: str) -> str:
    """One ES module with the client `whip`, `openai` or `pipecat`."""
    modules = install()
    options = ["--bundle", "--format=esm", "--minify", f"--alias:transport={_TRANSPORT}"]
    done = subprocess.run(
        [modules / ".bin" / "esbuild", *options],
        input=_ENTRIES[name],
        cwd=modules.parent,
        env={**os.environ, "NODE_PATH": str(modules)},
        capture_output=True,
        encoding="utf-8",
    )
    if done.returncode:
        raise Missing(f"esbuild cannot bundle {name}: {done.stderr[-500:]}")
    return done.stdout
