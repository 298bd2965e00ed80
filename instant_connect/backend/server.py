"""A WebSocket server that pairs each link's two sockets, and runs an application for each call."""

import asyncio
import hmac
import logging
import secrets
import signal
import ssl as tls
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, nullcontext, suppress
from http import HTTPStatus
from typing import Self

from picows import WSUpgradeRequest, WSUpgradeResponse, WSUpgradeResponseWithListener
from yarl import URL

from instant_connect.backend.call import BackendCall
from instant_connect.fleet import protocol, websocket
from instant_connect.fleet.link_socket import NORMAL, LinkSocket
from instant_connect.fleet.shared_audio import SharedAudio
from warp._admission.call_counter import CallCounter
from warp.aio.group import CallGroup
from warp.aio.lifetime import INTERRUPTED
from warp.wire import Address

START_TIMEOUT = 10.0

_SUBPROTOCOL = "Sec-WebSocket-Protocol"

log = logging.getLogger(__name__)


class Backend:
    """Runs `application` for each call that a transceiver brings, as `Server` does for a direct
    one. Use it as an async context manager."""

    def __init__(
        self,
        application: Callable[[BackendCall], Awaitable[object]],
        host: str = "127.0.0.1",
        port: int = 9000,
        *,
        token: str | None = None,
        audio_url: str | None = None,
        ssl: tls.SSLContext | None = None,
        max_calls: int = 1000,
    ) -> None:
        """With a `token`, the URL in the fleet file must have it as `?token=`. `audio_url` is this
        process's own address, for when a load balancer may part a link's two sockets."""
        if token is not None and not token.strip():
            raise ValueError("the token is empty")
        if audio_url and token:
            audio_url = str(URL(audio_url).update_query(token=token))
        self.address: Address = host, port
        """The address that it listens on, with the real port if 0 was given."""
        self._application = application
        self._token = token
        self._accept = protocol.Accept(
            audio_url, live=True, revision=protocol.REVISION, shared_audio=secrets.token_hex(12)
        )
        self._shared: set[SharedAudio] = set()
        self._ssl = ssl
        self._max_calls = max_calls
        self._draining = False
        self._links: dict[str, BackendCall] = {}
        self._group: CallGroup[BackendCall] = CallGroup(CallCounter())
        self._server: asyncio.Server | None = None
        self.calls: dict[str, BackendCall] = self._group.calls
        """The calls that have not ended, by `link`, since a handover can bring one here twice."""

    async def serve_forever(self, drain: float | None = 3600) -> None:
        """Serve until it is cancelled, or until SIGTERM. It listens first if it has not yet.

        After SIGTERM it drains for up to `drain` seconds. A second SIGTERM ends the process. It
        leaves the signal alone if the program has a handler of its own.
        """
        async with nullcontext() if self._server else self:
            await _terminated()
            log.info("draining %d calls", len(self.calls))
            if not await self.drain(drain):
                log.warning("the drain timed out with %d calls still open", len(self.calls))

    async def drain(self, timeout: float | None = None) -> bool:
        """Refuse new calls, and wait until the others have ended or moved and their applications
        have returned. Returns False if `timeout` seconds pass first."""
        self._draining = True
        return await self._group.drain(timeout, lambda: self._links)

    async def __aenter__(self) -> Self:
        self._server = await websocket.listen(self._on_request, *self.address, self._ssl)
        self.address = self._server.sockets[0].getsockname()[:2]
        return self

    async def __aexit__(self, *_: object) -> None:
        """End every call, with an error if its application is still running, as `Server` does."""
        self._draining = True
        if self._server:
            self._server.close()
        for link in self._links.keys() - self.calls.keys():
            self._links[link].abort(INTERRUPTED)
        try:
            await self._group.close()
        finally:
            for shared in list(self._shared):
                shared.socket.abort(NORMAL)

    def _on_request(self, request: WSUpgradeRequest) -> WSUpgradeResponseWithListener:
        url = URL(request.path.decode(errors="replace"))
        offered = [name.strip() for name in request.headers.get(_SUBPROTOCOL, "").split(",")]
        link = url.query.get("link", "")
        if url.path == "/healthz":
            status = HTTPStatus.SERVICE_UNAVAILABLE if self._draining else HTTPStatus.OK
            return _refuse(status, "draining" if self._draining else "ok")
        if "Origin" in request.headers:
            return _refuse(HTTPStatus.FORBIDDEN, "a web page may not bring calls")
        given = url.query.get("token", "").encode(errors="replace")
        if self._token and not hmac.compare_digest(given, self._token.encode()):
            return _refuse(HTTPStatus.UNAUTHORIZED, "the token is missing or wrong")
        if protocol.SHARED_AUDIO in offered:
            if url.query.get("shared") != self._accept.shared_audio:
                return _refuse(HTTPStatus.NOT_FOUND, "that socket is for another process")
            self._shared.add(shared := SharedAudio(self._forget_shared, self._find_audio))
            return _upgrade(shared.socket)
        if protocol.AUDIO in offered:
            if (audio := self._find_audio(link)) and audio.wire is None:
                return _upgrade(audio)
            return _refuse(HTTPStatus.NOT_FOUND, "no event socket here waits for that link")
        if protocol.EVENTS not in offered or not link or link in self._links:
            return _refuse(HTTPStatus.BAD_REQUEST, "this is a backend, for a transceiver to call")
        if self._draining or len(self._links) >= self._max_calls:
            why = "draining" if self._draining else f"it has its {self._max_calls} calls"
            return _refuse(HTTPStatus.SERVICE_UNAVAILABLE, why)
        return _upgrade(self._expect(link)._link.events)

    def _find_audio(self, link: str) -> LinkSocket | None:
        return self._links[link]._link.audio if link in self._links else None

    def _forget_shared(self, shared: SharedAudio) -> None:
        if shared.socket.finished:
            self._shared.discard(shared)

    def _expect(self, link: str) -> BackendCall:
        def start() -> None:
            timer.cancel()
            self._group.add(call, link, key=link)
            self._group.start(call, self._application)

        def forget(_: BackendCall) -> None:
            timer.cancel()
            del self._links[link]

        call = self._links[link] = BackendCall(link, self._accept, start)
        timer = asyncio.get_running_loop().call_later(START_TIMEOUT, call.abort)
        call.add_close_callback(forget)
        return call


async def _terminated() -> None:
    """Wait for SIGTERM, or for ever if the signal is not ours to handle."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    with ExitStack() as stack:
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            with suppress(RuntimeError):  # Only the main thread gets signals, and not on Windows.
                loop.add_signal_handler(signal.SIGTERM, stop.set)
                stack.callback(loop.remove_signal_handler, signal.SIGTERM)
        await stop.wait()


def _upgrade(socket: LinkSocket) -> WSUpgradeResponseWithListener:
    response = WSUpgradeResponse.create_101_response({_SUBPROTOCOL: socket.subprotocol})
    return WSUpgradeResponseWithListener(response, websocket.WebSocket(socket))


def _refuse(status: HTTPStatus, text: str) -> WSUpgradeResponseWithListener:
    response = WSUpgradeResponse.create_ok_response(f"{text}\n".encode())
    response.status = status
    return WSUpgradeResponseWithListener(response, None)
