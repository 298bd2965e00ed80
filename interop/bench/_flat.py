"""Servers that show the floor for media: its system calls and SRTP, with no stack around them.

Our stack sets up the calls and keeps them alive, but sees none of their RTP.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from instant_connect import Server, ServerCall, signalling_app
from interop.bench._processes import LOOPBACK
from warp import aio
from warp.aio._net.inlet import Inlet
from warp.rtp.flow import RTCP_TYPES
from warp.wire import Address

FLAT = "a flat asyncio loop on pylibsrtp"

Take = Callable[[bytes], object]
"""Takes a decrypted RTP packet."""


class _FlatPort(aio.Port):
    def __init__(self) -> None:
        super().__init__()
        self.media: dict[Address, tuple[Callable[[bytes], bytes], Take]] = {}

    def _read(self, inlet: Inlet, local: Address, deliver: object) -> None:
        with suppress(BlockingIOError):
            for reads in range(64):
                data, remote = inlet.socket.recvfrom(2048)
                if data[0] > 127 and data[1] not in RTCP_TYPES and (call := self.media.get(remote)):
                    call[1](call[0](data))
                else:
                    self.deliver(data, remote, local)
                if not (reads or inlet.readable(0)):
                    break


async def serve(connect: Callable[[Take], Awaitable[Take]], http_port: int = 0) -> None:
    """For each call, `connect` gets what sends a packet, and returns what takes the caller's."""

    async def answer(call: ServerCall) -> None:
        await call.connected()
        flow, path = call.session._flow, call.session.transport.path
        assert path and flow.has_keys and flow._inbound and flow._outbound
        protect, sendto = flow._outbound.protect, port._udp[path.local].sendto
        take = await connect(lambda packet: sendto(protect(packet), path.remote))
        port.media[path.remote] = flow._inbound.unprotect, take
        await call.wait_closed()
        del port.media[path.remote]

    async with await _FlatPort.open([LOOPBACK]) as port, Server(port, answer) as server:
        runner = web.AppRunner(signalling_app(server, rate_limit=None))
        await runner.setup()
        await web.TCPSite(runner, LOOPBACK, http_port).start()
        print(f"Serving http://{LOOPBACK}:{runner.addresses[0][1]}/ ")
        await asyncio.Future()
