"""Our stack and aiortc behind one small interface, so that a benchmark gives both the same work.

Both ends of a call live in this process and talk over loopback UDP sockets, with SDP as text, one
pre-negotiated channel, and X25519MLKEM768, which is what aiortc's OpenSSL agrees with itself.
Both ends are full ICE agents, each with a socket and a certificate made for this call alone, since
aiortc can do no other. One end hangs up, and the other notices.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, Protocol, TypeVar
from unittest import mock

from warp import aio
from warp.config import Config
from warp.session import Session

GROUP = "X25519MLKEM768"
LOOPBACK = "127.0.0.1"
SHARED = "ours, to a lite server with one port and certificate"

_HIGH_WATER = 256 * 1024
_EMPTY_REPORT = bytes.fromhex("80c9000100000001")
_CONFIG = Config().replace(dtls__key_shares=(GROUP,))

T = TypeVar("T")
Edit = Callable[[str], str]
"""Changes a description on its way."""


class End(Protocol):
    async def send(self, message: bytes) -> None: ...
    async def receive(self) -> str | bytes: ...


Stack = Callable[[Edit], AbstractAsyncContextManager[tuple[End, End]]]


@asynccontextmanager
async def ours(edit: Edit = str, *, srtp: bool = False) -> AsyncIterator[tuple[End, End]]:
    """With `srtp` both ends make their SRTP sessions, as aiortc does for a call without media."""
    async with await aio.Port.open([LOOPBACK]) as a, await aio.Port.open([LOOPBACK]) as b:
        client, server = aio.Call(a, Session(_CONFIG)), aio.Call(b, Session(_CONFIG))
        ends = client.open_channel(id=0), server.open_channel(id=0)
        client.accept_answer(edit(server.accept_offer(edit(client.create_offer()))))
        await _establish(client, server, srtp)
        yield ends
        client.abort()
        await server.wait_closed()


@asynccontextmanager
async def shared_server(*, srtp: bool = False) -> AsyncIterator[Stack]:
    """Our stack as it is deployed, which is less work than aiortc's: a row of its own."""
    async with aio.listen(LOOPBACK) as listener:
        yield partial(_call_listener, listener, srtp)


@asynccontextmanager
async def _call_listener(
    listener: aio.Listener, srtp: bool, edit: Edit
) -> AsyncIterator[tuple[End, End]]:
    async with await aio.Port.open([LOOPBACK]) as port:
        client = aio.Call(port, Session(_CONFIG))
        client.open_channel(id=0)
        answer, server = listener.answer(edit(client.create_offer()), channel_id=0)
        client.accept_answer(edit(answer))
        await _establish(client, server, srtp)
        yield client.channel, server.channel
        client.abort()
        await server.wait_closed()


async def _establish(client: aio.Call, server: aio.Call, srtp: bool) -> None:
    await _greet(client.channel, server.channel)
    assert client.features.group == GROUP
    if srtp:
        for call in client, server:
            call.session.transport.send_rtcp(_EMPTY_REPORT)
            call.port.wake(call.session)


class _AiortcEnd:
    def __init__(self) -> None:
        from aiortc import RTCConfiguration, RTCPeerConnection

        self.pc = RTCPeerConnection(RTCConfiguration(iceServers=[]))
        self._channel = channel = self.pc.createDataChannel("", negotiated=True, id=0)
        self.closed = asyncio.Event()
        self._writable = asyncio.Event()
        self._messages: asyncio.Queue[str | bytes] = asyncio.Queue()
        channel.bufferedAmountLowThreshold = _HIGH_WATER // 2
        channel.on("close", self.closed.set)
        channel.on("open", self._writable.set)
        channel.on("bufferedamountlow", self._writable.set)
        channel.on("message", self._messages.put_nowait)

    async def send(self, message: bytes) -> None:
        await self._writable.wait()
        self._channel.send(message)
        if self._channel.bufferedAmount > _HIGH_WATER:
            self._writable.clear()

    async def receive(self) -> str | bytes:
        return await self._messages.get()


@asynccontextmanager
async def aiortc(edit: Edit = str) -> AsyncIterator[tuple[End, End]]:
    from aiortc import RTCSessionDescription

    a, b = _AiortcEnd(), _AiortcEnd()
    try:
        for sender, receiver in (a.pc, b.pc), (b.pc, a.pc):
            await sender.setLocalDescription()
            description = sender.localDescription
            await receiver.setRemoteDescription(
                RTCSessionDescription(edit(description.sdp), description.type)
            )
        await _greet(a, b)
        sctp: Any = a.pc.sctp
        assert sctp.transport._ssl.get_group_name() == GROUP
        yield a, b
        await a.pc.close()
        await b.closed.wait()
    finally:
        await a.pc.close()
        await b.pc.close()


STACKS: dict[str, Stack] = {"ours": ours, "aiortc": aiortc}


def run_confined(work: Coroutine[Any, Any, T]) -> T:
    """Run a benchmark's coroutine with aioice confined to loopback."""
    with mock.patch("aioice.ice.get_host_addresses", lambda *_, **__: [LOOPBACK]):
        return asyncio.run(work)


def aiortc_name() -> str:
    import aiortc

    return f"aiortc {aiortc.__version__}"


async def _greet(a: End, b: End) -> None:
    async with asyncio.timeout(60):
        for sender, receiver in (a, b), (b, a):
            await sender.send(b"hello")
            assert await receiver.receive() == b"hello"
