"""Chromium, through the DevTools protocol."""

import asyncio
import base64
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import aiohttp

from interop.browser.base import Browser, BrowserError, Remote, launch, new_profile
from interop.missing import find_program
from interop.net import Host
from interop.net.network import CLIENT_IP, SERVER_IP

SPED_TRIAL = "WebRTC-IceHandshakeDtls/Enabled/"
SNAP_TRIAL = "WebRTC-Sctp-Snap/Enabled/"
SECURE_PORTS = (80, 8000, 8080)
"""Plain HTTP pages on these ports of either host count as secure, and may use the microphone."""

_KEYS: dict[str, dict[str, object]] = {
    "\n": {"key": "Enter", "text": "\r", "windowsVirtualKeyCode": 13},
    "\t": {"key": "Tab", "windowsVirtualKeyCode": 9},
}
_FLAGS = (
    "--headless=new",
    "--no-sandbox",  # It refuses to start as root otherwise, and can reach only the test network.
    "--no-first-run",
    "--no-proxy-server",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-extensions",
    "--disable-background-networking",
    "--disable-background-timer-throttling",
    "--disable-component-update",
    "--autoplay-policy=no-user-gesture-required",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
    "--remote-debugging-port=0",
)


def find_chromium() -> str:
    names = ("chromium", "chromium-browser", "google-chrome")
    return find_program(*names, install="install it, as with `apt install chromium`")


class _Chromium(Browser):
    def __init__(self, remote: Remote, profile: Path) -> None:
        super().__init__(remote, profile)
        self._loaded = asyncio.Event()
        remote.on_event = self._on_event

    def _on_event(self, method: str, params: Any) -> None:
        if method == "Page.loadEventFired":
            self._loaded.set()
        elif method == "Runtime.consoleAPICalled":
            values = (str(arg.get("value", arg.get("description"))) for arg in params["args"])
            self.console.append(f"{params['type']}: {' '.join(values)}")
        elif method == "Runtime.exceptionThrown":
            self.console.append(f"error: {_describe(params['exceptionDetails'])}")

    async def open(self, url: str) -> None:
        self._loaded.clear()
        result = await self.remote.call("Page.navigate", url=url)
        if "errorText" in result:
            raise BrowserError(f"{url}: {result['errorText']}")
        if "loaderId" in result:  # A jump within the page loads nothing.
            await asyncio.wait_for(self._loaded.wait(), 60)

    async def screenshot(self, width: int = 1200, height: int = 800) -> bytes:
        await self.remote.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )
        result = await self.remote.call("Page.captureScreenshot", captureBeyondViewport=True)
        return base64.b64decode(result["data"])

    async def type(self, text: str) -> None:
        for character in text:
            key = _KEYS.get(character, {"key": character, "text": character})
            for kind in "keyDown", "keyUp":
                await self.remote.call("Input.dispatchKeyEvent", type=kind, **key)

    async def _click(self, x: int, y: int, count: int) -> None:
        for number in range(1, count + 1):
            for kind in "mousePressed", "mouseReleased":
                await self.remote.call(
                    "Input.dispatchMouseEvent",
                    type=kind,
                    x=x,
                    y=y,
                    button="left",
                    clickCount=number,
                )

    async def _evaluate(self, expression: str) -> str:
        result = await self.remote.call(
            "Runtime.evaluate", expression=expression, awaitPromise=True, userGesture=True
        )
        if "exceptionDetails" in result:
            raise BrowserError(_describe(result["exceptionDetails"]))
        return str(result["result"]["value"])


def _describe(details: Any) -> str:
    thrown = details.get("exception", {})
    return str(thrown.get("description") or thrown.get("value") or details["text"])


@contextlib.asynccontextmanager
async def chromium(
    host: Host,
    *,
    warp: bool = True,
    post_quantum: bool = True,
    mdns: bool = False,
    trials: str | None = None,
    flags: Sequence[str] = (),
) -> AsyncIterator[Browser]:
    """`warp` turns on the SPED and SNAP field trials, unless `trials` names others."""
    if trials is None:
        trials = SPED_TRIAL + SNAP_TRIAL if warp else ""
    disabled = ["HttpsUpgrades", "MediaRouter", "OptimizationHints", "Translate"]
    disabled += [] if post_quantum else ["WebRtcPqcForDtls"]
    disabled += [] if mdns else ["WebRtcHideLocalIpsWithMdns"]
    origins = (f"http://{ip}:{port}" for ip in (CLIENT_IP, SERVER_IP) for port in SECURE_PORTS)
    with new_profile() as profile:
        command = [
            find_chromium(),
            *_FLAGS,
            f"--user-data-dir={profile}",
            f"--force-fieldtrials={trials}",
            f"--disable-features={','.join(disabled)}",
            f"--unsafely-treat-insecure-origin-as-secure={','.join(origins)}",
            *flags,
            "about:blank",
        ]

        async def find_url(http: aiohttp.ClientSession) -> str | None:
            announced = profile / "DevToolsActivePort"
            if not announced.exists() or not (lines := announced.read_text().split()):
                return None
            async with http.get(f"http://127.0.0.1:{lines[0]}/json/list") as response:
                pages = [each for each in await response.json() if each["type"] == "page"]
            return pages[0]["webSocketDebuggerUrl"] if pages else None

        environment = {**os.environ, "HOME": str(profile), "TMPDIR": str(profile)}
        async with launch(host, command, profile, environment, find_url) as remote:
            browser = _Chromium(remote, profile)
            await remote.call("Page.enable")
            await remote.call("Runtime.enable")
            browser.version = (await remote.call("Browser.getVersion"))["product"].split("/")[-1]
            yield browser
