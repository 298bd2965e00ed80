"""Browsers as peers. Their switches are set at launch, so a call that needs others relaunches."""

import contextlib
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import cast

from interop import browser
from interop.browser.chromium import SNAP_TRIAL, SPED_TRIAL
from interop.contract import Hello, Json, Peer, PeerError
from interop.net import Host

_Launch = Callable[[Host, frozenset[str]], AbstractAsyncContextManager[browser.Browser]]

_COMMON = frozenset({"channels", "audio", "dtls-1.3", "post-quantum", "ice-restart"})
_SCRIPT = Path(__file__).with_name("page.js")
_PAGE = Path(__file__).with_name("page.html")
"""A file, because only a secure context may use the microphone."""


class _BrowserPeer:
    hello: Hello
    _browser: browser.Browser

    def __init__(self, host: Host, launch: _Launch, switches: frozenset[str]) -> None:
        self.running = contextlib.AsyncExitStack()
        self._host = host
        self._launch = launch
        self._switches = switches
        self._on: frozenset[str] | None = None
        self._old_keys = 0

    async def switch(self, use: Collection[str]) -> str:
        """Have a browser with these features. Returns its version."""
        wanted = self._switches.intersection(use)
        if wanted != self._on:
            self._on = None
            await self.running.aclose()
            self._browser = await self.running.enter_async_context(self._launch(self._host, wanted))
            await self._browser.open(_PAGE.as_uri())
            await self._browser.evaluate(_SCRIPT.read_text())
            self._on = wanted
        self._old_keys = len(self._browser.keylog)
        return self._browser.version

    async def request(self, op: str, **fields: object) -> Json:
        try:
            if op == "open":
                await self.switch(cast(list[str], fields["use"]))
            reply = await self._browser.evaluate("return peer[args[0]](args[1])", op, fields) or {}
        except (browser.BrowserError, OSError) as error:
            raise PeerError(f"{op}: {str(error) or 'no reply'}") from error
        if op == "poll":
            reply["keylog"] = self._browser.keylog[self._old_keys :]
        return reply

    def take_log(self) -> str:
        lines, self._browser.console = self._browser.console, []
        return "".join(f"{line}\n" for line in lines)


@contextlib.asynccontextmanager
async def _start(
    host: Host, launch: _Launch, features: frozenset[str], switches: frozenset[str]
) -> AsyncIterator[Peer]:
    peer = _BrowserPeer(host, launch, switches)
    async with peer.running:
        try:
            peer.hello = Hello(await peer.switch(features - {"dtls-1.2-only"}), features)
        except (browser.BrowserError, OSError) as error:
            raise PeerError(f"it did not start: {str(error) or 'no reply'}") from error
        yield peer


def _chromium(host: Host, on: frozenset[str]) -> AbstractAsyncContextManager[browser.Browser]:
    trials = SPED_TRIAL * ("sped" in on) + SNAP_TRIAL * ("snap" in on)
    return browser.chromium(host, trials=trials, post_quantum="post-quantum" in on)


def _firefox(host: Host, on: frozenset[str]) -> AbstractAsyncContextManager[browser.Browser]:
    return browser.firefox(host, dtls="1.2" if on else "1.3")


def start_chromium(host: Host, *, trials: bool) -> AbstractAsyncContextManager[Peer]:
    switches = frozenset({"post-quantum", *(("sped", "snap") if trials else ())})
    return _start(host, _chromium, _COMMON | switches, switches)


def start_firefox(host: Host) -> AbstractAsyncContextManager[Peer]:
    switches = frozenset({"dtls-1.2-only"})
    return _start(host, _firefox, _COMMON | switches, switches)
