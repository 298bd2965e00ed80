"""Our stack and aiortc behind one small interface, so that a benchmark gives both the same work.

Both ends of a call live in this process and talk over loopback UDP sockets, with SDP as text, one
pre-negotiated channel, and X25519MLKEM768, which is what aiortc's OpenSSL agrees with itself.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol, TypeVar
from unittest import mock

from warp import aio
from warp.config import Config
from warp.session import Session

GROUP = "X25519MLKEM768"
LOOPBACK = "127.0.0.1"

_HIGH_WATER = 256 * 1024
_CLIENT = Config().replace(dtls__key_shares=(GROUP,))
_SERVER = Config.server()

T = TypeVar("T")
Edit = Callable[[str], str]
"""Changes a description on its way."""


class End(Protocol):
    async def send(self, message: bytes) -> None: ...
    async def receive(self) -> str | bytes: ...


Stack = Callable[[Edit], AbstractAsyncContextManager[tuple[End, End]]]


@asynccontextmanager
async def ours(edit: Edit = str) -> AsyncIterator[tuple[End, End]]:
    """As with aiortc, each end has a socket and a certificate made for this call alone."""
    async with await aio.Port.open([LOOPBACK]) as a, await aio.Port.open([LOOPBACK]) as b:
        client, server = aio.Call(a, Session(_CLIENT)), aio.Call(b, Session(_SERVER))
        ends = client.open_channel(id=0), server.open_channel(id=0)
        client.accept_answer(edit(server.accept_offer(edit(client.create_offer()))))
        await _greet(*ends)
        assert client.features.group == GROUP
        yield ends


class _AiortcEnd:
    def __init__(self) -> None:
        from aiortc import RTCConfiguration, RTCPeerConnection

        self.pc = RTCPeerConnection(RTCConfiguration(iceServers=[]))
        self._channel = channel = self.pc.createDataChannel("", negotiated=True, id=0)
        self._writable = asyncio.Event()
        self._messages: asyncio.Queue[str | bytes] = asyncio.Queue()
        channel.bufferedAmountLowThreshold = _HIGH_WATER // 2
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
