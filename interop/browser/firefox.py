"""Firefox, through WebDriver BiDi."""

import asyncio
import base64
import contextlib
import json
import os
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import aiohttp

from interop.browser.base import Browser, BrowserError, Remote, launch, new_profile
from interop.missing import find_program
from interop.net import Host
from interop.net.network import CLIENT_IP, SERVER_IP

_PREFERENCES: Mapping[str, object] = {
    "dom.securecontext.allowlist": f"{CLIENT_IP},{SERVER_IP}",
    "dom.security.https_first": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "media.autoplay.default": 0,
    "media.navigator.permission.disabled": True,
    "media.navigator.streams.fake": True,
    "network.proxy.type": 0,
    "network.manage-offline-status": False,
    "network.dns.disabled": True,  # Nothing answers there, and it would wait.
}
_KEYS = str.maketrans({"\n": "\ue007", "\t": "\ue004"})
_DTLS_VERSIONS = {"1.2": 771, "1.3": 772}


def find_firefox() -> str:
    install = "install it, as with `apt install firefox-esr`"
    return find_program("firefox", "firefox-esr", install=install)


class _Firefox(Browser):
    def __init__(self, remote: Remote, profile: Path, context: str) -> None:
        super().__init__(remote, profile)
        self._context = context
        remote.on_event = self._on_event

    def _on_event(self, method: str, params: Any) -> None:
        if method == "log.entryAdded":
            self.console.append(f"{params['level']}: {params['text']}")

    async def open(self, url: str) -> None:
        async with asyncio.timeout(60):
            await self.remote.call(
                "browsingContext.navigate", context=self._context, url=url, wait="complete"
            )

    async def screenshot(self, width: int = 1200, height: int = 800) -> bytes:
        viewport = {"width": width, "height": height}
        await self.remote.call(
            "browsingContext.setViewport", context=self._context, viewport=viewport
        )
        result = await self.remote.call(
            "browsingContext.captureScreenshot", context=self._context, origin="document"
        )
        return base64.b64decode(result["data"])

    async def type(self, text: str) -> None:
        keys = text.translate(_KEYS)
        await self._act(
            "key", [{"type": t, "value": k} for k in keys for t in ("keyDown", "keyUp")]
        )

    async def _click(self, x: int, y: int, count: int) -> None:
        press = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        await self._act("pointer", [{"type": "pointerMove", "x": x, "y": y}, *press * count])

    async def _act(self, device: str, actions: Sequence[Mapping[str, object]]) -> None:
        source = {"type": device, "id": device, "actions": actions}
        await self.remote.call("input.performActions", context=self._context, actions=[source])
        # Or the next click would count as one more of these.
        await self.remote.call("input.releaseActions", context=self._context)

    async def _evaluate(self, expression: str) -> str:
        result = await self.remote.call(
            "script.evaluate",
            expression=expression,
            target={"context": self._context},
            awaitPromise=True,
            userActivation=True,
        )
        if result["type"] == "exception":
            raise BrowserError(result["exceptionDetails"]["text"])
        return str(result["result"]["value"])


@contextlib.asynccontextmanager
async def firefox(
    host: Host,
    *,
    dtls: Literal["1.2", "1.3"] = "1.3",
    mdns: bool = False,
    preferences: Mapping[str, object] | None = None,
) -> AsyncIterator[Browser]:
    """`dtls` is the highest version that it may use."""
    chosen = {
        **_PREFERENCES,
        "media.peerconnection.dtls.version.max": _DTLS_VERSIONS[dtls],
        "media.peerconnection.ice.obfuscate_host_addresses": mdns,
        **(preferences or {}),
    }
    with new_profile() as profile:
        lines = (f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in chosen.items())
        (profile / "user.js").write_text("".join(lines))
        command = [find_firefox(), "--headless", "--no-remote", "--profile", str(profile)]
        command += ["--remote-debugging-port", "0", "about:blank"]

        async def find_url(_: aiohttp.ClientSession) -> str | None:
            said = (profile / "output.log").read_text(errors="replace")
            found = re.search(r"WebDriver BiDi listening on (ws://\S+)\n", said)
            return f"{found[1]}/session" if found else None

        environment = {
            **os.environ,
            "HOME": str(profile),
            "TMPDIR": str(profile),
            "SSLKEYLOGFILE": str(profile / "keylog.txt"),
        }
        async with launch(host, command, profile, environment, find_url) as remote:
            session = await remote.call("session.new", capabilities={})
            await remote.call("session.subscribe", events=["log.entryAdded"])
            tab = await remote.call("browsingContext.create", type="tab")
            browser = _Firefox(remote, profile, tab["context"])
            browser.version = session["capabilities"]["browserVersion"]
            yield browser
