"""The port of `warp serve`, which can seem far away and can be reached by a local Firefox."""

import asyncio
import logging
import socket
from contextlib import suppress

from aiohttp import hdrs, web
from yarl import URL

from instant_connect.server.server import Grant
from warp import aio
from warp.aio._net.hosts import interface_addresses
from warp.aio._readers import add_reader
from warp.ice.candidates import is_loopback
from warp.parameters import Candidate
from warp.wire import Address, Datagram

_log = logging.getLogger(__name__)


class ServePort(aio.Port):
    """A port that a Firefox on the same machine can call."""

    def __init__(self) -> None:
        super().__init__()
        self._own_hosts: list[str] = []
        self._local_only: dict[str, Candidate] = {}

    async def grant(self, request: web.Request) -> Grant:
        """Firefox never pairs with a loopback address. So once one on this machine asks, a server
        on loopback also binds another of the machine's addresses, where it takes only what this
        machine sends. Other sites' pages are not told that address."""
        if (
            "Firefox/" not in request.headers.get(hdrs.USER_AGENT, "")
            or not all(is_loopback(candidate.host) for candidate in self.candidates)
            or not _is_local(request.headers.get(hdrs.ORIGIN, "http://localhost"))
        ):
            return Grant()
        self._own_hosts = await asyncio.to_thread(interface_addresses)
        for host in self._own_hosts:
            with suppress(OSError):
                return Grant(candidates=[*self.candidates, self._bind_locally(host)])
        _log.warning(
            "Firefox cannot call a loopback address, and this machine has no other: "
            "set media.peerconnection.ice.loopback to true in about:config"
        )
        return Grant()

    def _bind_locally(self, host: str) -> Candidate:
        if host not in self._local_only:
            known = len(self.candidates)
            address = self.bind(host, self.addresses[0][1])
            sock = self._sockets[address]
            add_reader(self._loop, sock, self._reader(sock, address, self._deliver_own))
            self._local_only[host] = self.candidates[known]
            del self.candidates[known:]
        return self._local_only[host]

    def _deliver_own(self, data: bytes, remote: Address, local: Address) -> bool:
        return remote[0] in self._own_hosts and self.deliver(data, remote, local)


class DistantPort(ServePort):
    """Holds back what it sends for `delay` seconds. To a client that is the path's round trip."""

    delay = 0.0

    def send(self, datagram: Datagram) -> None:
        self._loop.call_later(self.delay, super().send, datagram)

    async def close(self) -> None:
        """The hang-ups are among what is held back."""
        self.flush()
        await asyncio.sleep(self.delay + 0.01)
        await super().close()

    def _on_bound(self, address: Address, sock: socket.socket) -> None:
        super()._on_bound(address, sock)
        self.add_link(address, sock.sendto)  # So that bulk data goes through `send` too.


def _is_local(origin: str) -> bool:
    try:
        host = URL(origin).host or ""
    except ValueError:
        return False
    return host in ("localhost", "127.0.0.1", "::1")
