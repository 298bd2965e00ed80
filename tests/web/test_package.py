"""The module's folder as an npm package: packed, installed, imported and type-checked."""

import json
import subprocess
import tomllib

import pytest

from tests import needs

FOLDER = needs.ROOT / "instant_connect/web"
TYPESCRIPT = "typescript@5.9.3"
PROGRAM = """
import { InstantConnect, SignallingError, type Call, type Reason } from "warp-instant-connect";

const client = new InstantConnect("/", { audio: true, token: async () => "secret" });
try {
  const call: Call = await client.connect({ timeout: 1000 });
  call.addEventListener("statechange", () => console.log(call.state === "reconnecting"));
  call.channel.send("ping");
  const reason: Reason = await call.close({ timeout: 1000 });
  // @ts-expect-error: there is no such code.
  console.log(reason.code === "fine");
} catch (error) {
  if (error instanceof SignallingError) console.log(error.retryAfter?.toFixed());
}
"""


def test_it_has_the_projects_version_and_licence():
    project = tomllib.loads((needs.ROOT / "pyproject.toml").read_text())["project"]
    assert json.loads((FOLDER / "package.json").read_text())["version"] == project["version"]
    assert (FOLDER / "LICENSE").read_text() == (needs.ROOT / "LICENSE").read_text()


@pytest.mark.slow
def test_it_packs_installs_imports_and_type_checks(tmp_path):
    npm, node = needs.program("npm"), needs.program("node")

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    (tmp_path / "package.json").write_text('{"type": "module", "private": true}')
    [packed] = json.loads(run(npm, "pack", FOLDER, "--json"))
    assert {file["path"] for file in packed["files"]} == {
        "LICENSE",
        "README.md",
        "instant-connect.d.ts",
        "instant-connect.js",
        "package.json",
        "pipecat.d.ts",
        "pipecat.js",
    }
    quietly = "--no-audit", "--no-fund", "--no-update-notifier", "--prefer-offline"
    run(npm, "install", *quietly, f"./{packed['filename']}", TYPESCRIPT)

    # A server that renders pages imports it where there is no WebRTC.
    names = 'console.log(...Object.keys(await import("warp-instant-connect")))'
    assert run(node, "--input-type=module", "-e", names) == "InstantConnect SignallingError\n"

    (tmp_path / "page.ts").write_text(PROGRAM)
    tsc = node, "node_modules/typescript/bin/tsc", "--strict", "--noEmit", "--skipDefaultLibCheck"
    run(*tsc, "--target", "es2022", "--module", "nodenext", "page.ts")
