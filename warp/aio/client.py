"""A client: one call on a port of its own."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

from warp.aio.call import Call
from warp.aio.gather import IceServer, gather
from warp.aio.keylog import keylog_from_environment
from warp.aio.port import Port
from warp.config import Config
from warp.dtls import Certificate
from warp.session import Session
from warp.wire import Datagram


@asynccontextmanager
async def connect(
    signal: Callable[[str], Awaitable[str]],
    *,
    channel_id: int | None = 0,
    audio: bool = False,
    config: Config | None = None,
    certificate: Certificate | None = None,
    hosts: Sequence[str] | None = None,
    ice_servers: Sequence[IceServer] = (),
    observe: Callable[[Datagram], None] | None = None,
    restart: Callable[[str], Awaitable[str]] | None = None,
) -> AsyncIterator[Call]:
    """Make a call. `signal` takes the offer to the peer and returns its answer.

    The call is yielded once the peer is verified, which is when the first message can leave;
    `CallEnded` is raised if it never is. `call.channel` is pre-negotiated with `channel_id`, or
    opened by DCEP if that is None. The call follows a change of network: `restart` is like
    `signal`, for the offer of an ICE restart, which a peer behind a NAT needs for that.
    """
    async with await Port.open(hosts) as port:
        port.observe = observe
        await gather(port, ice_servers)
        session = Session(config, certificate=certificate, keylog=keylog_from_environment())
        async with Call(port, session) as call:
            if audio:
                call.add_track("audio")
            call.open_channel(id=channel_id)
            call.accept_answer(await signal(call.create_offer()))
            await call.connected()
            call.keep_path(restart)
            yield call
