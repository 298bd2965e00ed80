"""What the browsers share: a process with a fresh profile, and JSON calls over its WebSocket."""

import asyncio
import contextlib
import itertools
import json
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import aiohttp

from interop.net import Host

_START_TIMEOUT = 120.0


class BrowserError(RuntimeError):
    """A script threw, a page did not load, or the browser is gone."""


class Remote:
    """Calls and events, as both the DevTools protocol and WebDriver BiDi frame them."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self.on_event: Callable[[str, Any], None] = lambda method, params: None
        self._socket = socket
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self.reader = asyncio.create_task(self._read())

    async def call(self, method: str, **params: Any) -> Any:
        if self.reader.done():
            raise BrowserError("the browser has exited")
        number = next(self._ids)
        reply = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            await self._socket.send_json({"id": number, "method": method, "params": params})
            message = await reply
        finally:
            del self._waiting[number]
        if "error" in message:
            raise BrowserError(f"{method}: {message['error']} {message.get('message', '')}".strip())
        return message["result"]

    async def _read(self) -> None:
        async for frame in self._socket:
            if frame.type is not aiohttp.WSMsgType.TEXT:
                break
            message = frame.json()
            if "method" in message:
                self.on_event(message["method"], message.get("params"))
            elif (reply := self._waiting.get(message["id"])) and not reply.done():
                reply.set_result(message)
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_result({"error": "the browser has exited"})


class Browser(ABC):
    """One tab."""

    def __init__(self, remote: Remote, profile: Path) -> None:
        self.remote = remote
        self.version = ""
        self.console: list[str] = []
        """What pages have logged, and their uncaught errors."""
        self._profile = profile

    @property
    def keylog(self) -> str:
        """The DTLS secrets so far. Chromium logs none."""
        path = self._profile / "keylog.txt"
        return path.read_text() if path.exists() else ""

    async def evaluate(self, body: str, *args: object, timeout: float = 60.0) -> Any:
        """Run the body of an async function, with a user's gesture. It finds its arguments in
        `args`; they and its result pass as JSON."""
        function = f"async (args) => {{\n{body}\n}}"
        expression = f"({function})({json.dumps(args)}).then(v => JSON.stringify(v ?? null))"
        async with asyncio.timeout(timeout):
            return json.loads(await self._evaluate(expression))

    async def click(self, selector: str, count: int = 1) -> None:
        """With the mouse, in the middle of an element. A `count` of 2 is a double click."""
        x, y = await self.evaluate(
            """
            const element = document.querySelector(args[0]);
            element.scrollIntoView({ block: "center" });
            const { x, y, width, height } = element.getBoundingClientRect();
            return [x + width / 2, y + height / 2].map(Math.round);
            """,
            selector,
        )
        await self._click(x, y, count)

    @abstractmethod
    async def type(self, text: str) -> None:
        """Press a key for each character. A newline is Enter, and a tab is Tab."""

    @abstractmethod
    async def open(self, url: str) -> None:
        """Go to a page, and wait until it has loaded."""

    @abstractmethod
    async def screenshot(self, width: int = 1200, height: int = 800) -> bytes:
        """The whole page as a PNG, laid out in a window of this size."""

    @abstractmethod
    async def _click(self, x: int, y: int, count: int) -> None: ...

    @abstractmethod
    async def _evaluate(self, expression: str) -> str: ...


@contextlib.contextmanager
def new_profile() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="warp-browser-", ignore_cleanup_errors=True) as path:
        yield Path(path)


@contextlib.asynccontextmanager
async def launch(
    host: Host,
    command: Sequence[str],
    profile: Path,
    environment: Mapping[str, str],
    find_url: Callable[[aiohttp.ClientSession], Any],
) -> AsyncIterator[Remote]:
    """Start a browser. `find_url` gives its WebSocket's address, or None while it is starting."""
    log = profile / "output.log"
    with log.open("wb") as output:
        process = host.popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        )
    try:
        connector = aiohttp.TCPConnector(socket_factory=host.socket_factory)
        async with aiohttp.ClientSession(connector=connector) as http:
            async with asyncio.timeout(_START_TIMEOUT):
                while not (url := await find_url(http)):
                    if process.poll() is not None:
                        said = log.read_text(errors="replace")[-1000:]
                        raise BrowserError(f"{command[0]} exited at once: {said}")
                    await asyncio.sleep(0.05)
            patience = aiohttp.ClientWSTimeout(ws_close=0.5)
            async with http.ws_connect(url, max_msg_size=0, timeout=patience) as socket:
                remote = Remote(socket)
                try:
                    yield remote
                finally:
                    remote.reader.cancel()
    finally:
        host.stop(process)
