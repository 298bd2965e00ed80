"""One port number: its sockets, and the candidates that lead to them."""

import ipaddress
import re
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from ssl import SSLContext
from typing import Self

from warp.aio._net import hosts as host_addresses
from warp.aio._net.driver import Driver, transport_of
from warp.aio._net.sockets import Sockets
from warp.aio._readers import add_reader, remove_reader
from warp.aio.tcp import ProtocolFactory
from warp.ice import make_candidate
from warp.ice.candidates import transport_address
from warp.parameters import Candidate
from warp.reason import StateError
from warp.wire import Address, TcpAddress


class Port(Driver):
    """The sockets that carry any number of calls. Make one with `await Port.open(...)`, and use
    it as an async context manager."""

    def __init__(self) -> None:
        super().__init__()
        self.candidates: list[Candidate] = []
        """The candidates that lead to this port."""
        self.automatic = False
        """The addresses were not chosen by the caller, so loopback may be added when needed."""
        self.on_candidate: Callable[[Candidate], None] | None = None
        """Gets each candidate that is found later, to trickle it."""
        self._sockets = Sockets(self._on_bound, self._on_closing)
        self._advertised: list[Address] | None = None
        self._turn_retries: dict[str, Callable[[], None]] = {}
        """By URL, what stops the latest TURN client if it has no allocation."""
        self._tcp_number = 0
        """If set, each socket has a passive TCP candidate with this number."""

    @classmethod
    async def open(
        cls,
        hosts: Sequence[str] | None = None,
        port: int = 0,
        *,
        advertise: Sequence[str | Address] | None = None,
    ) -> Self:
        """Bind `port` on each host; by default on this machine's addresses, loopback apart.

        `0.0.0.0` and `::` stand for all the addresses of their family, as they come and go.
        `advertise` replaces the host candidates, for a machine behind a NAT or a relay. Each
        item is `IP`, `IP:PORT`, `[IPV6]:PORT` or a pair; anything else raises `ValueError`.
        """
        self = cls()
        self.automatic = hosts is None
        if advertise is not None:
            _with_number(advertise, port)  # Refuse a bad address before a socket is opened.
            self._advertised = []
        try:
            self._sockets.open(None if hosts is None else await host_addresses.resolve(hosts), port)
        except BaseException:
            self._sockets.close()
            raise
        if advertise is not None:
            self._advertised = _with_number(advertise, self._sockets.number)
            for address in self._advertised:
                self._offer(address)
        if not self.automatic:
            self._follow_addresses()
        return self

    @property
    def addresses(self) -> list[Address]:
        """The local addresses of the sockets."""
        return list(self._sockets)

    @property
    def _advertises(self) -> bool:
        """The host candidates are addresses from which nothing can be sent."""
        return self._advertised is not None and self._links.keys().isdisjoint(self._advertised)

    def bind(self, host: str, port: int = 0) -> Address:
        """Add a socket and its host candidate."""
        address = self._sockets.bind(host, port)
        if self._advertised is not None:
            self._offer(address)
        return address

    async def listen_tcp(
        self,
        number: int | None = None,
        *,
        otherwise: ProtocolFactory | None = None,
        ssl: SSLContext | None = None,
        advertise: Sequence[str | Address] | None = None,
    ) -> int:
        """Take calls over TCP too, for networks that block UDP, and return the TCP port: by default
        UDP's number. A connection that is not ICE goes to the protocol that `otherwise` makes,
        inside TLS if `ssl` is given, so HTTP can share the number."""
        udp = self._sockets.number or next(iter(self._sockets), ("", 0))[1]
        listeners = self._sockets.listen_tcp(udp if number is None else number)
        if not listeners:
            raise StateError("the port has no address to listen on")
        bound: int = listeners[0].getsockname()[1]
        for listener in listeners:
            self._tcp.listen(listener, otherwise=otherwise, ssl=ssl)
        if advertise is not None:
            addresses = _with_number(advertise, bound)
        elif self._advertised is not None:
            # A NAT that moves UDP's number is taken to move the same TCP number alike.
            addresses = [(host, n if bound == udp else bound) for host, n in self._advertised]
        else:
            self._tcp_number = bound
            addresses = [(host, bound) for host, _ in self._sockets]
        for address in addresses:
            self._offer(TcpAddress(*address))
        return bound

    def _follow_addresses(self) -> None:
        """Run `_refresh` at intervals from now on."""
        if self._sockets.wildcards:
            host_addresses.watch(self._loop, self._sockets.follow)

    def _refresh(self) -> None:
        """Bind the machine's new addresses and drop its lost ones, unless the caller
        chose the addresses."""
        if self._sockets.wildcards:
            with suppress(OSError):
                self._sockets.follow(host_addresses.interface_addresses())

    def add_candidate(self, candidate: Candidate) -> None:
        """Give a local candidate to every session, present and future."""
        self.candidates.append(candidate)
        for connection in self._attached:
            connection.add_local_candidate(candidate, self.now())
            self.wake(connection)
        if self.on_candidate:
            self.on_candidate(candidate)

    def withdraw_candidate(self, candidate: Candidate) -> None:
        """Take back a candidate that no longer leads here, and its link."""
        if candidate in self.candidates:
            self.candidates.remove(candidate)
        if candidate.type == "relay":
            self._links.pop(candidate.address, None)
        for connection in self._attached:
            transport_of(connection).remove_local_candidate(candidate, self.now())
            self.wake(connection)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _close_sockets(self) -> None:
        host_addresses.unwatch(self._loop, self._sockets.follow)
        self._sockets.close()

    def _offer(self, address: Address) -> None:
        self.add_candidate(make_candidate(address, rank=len(self.candidates)))

    def _on_bound(self, address: Address, sock: socket.socket) -> None:
        self.add_link(address, sock.sendto)
        self._udp[address] = sock
        add_reader(self._loop, sock, self._reader(sock, address))
        if self._advertised is None:
            self._offer(address)
            if self._tcp_number:
                self._offer(TcpAddress(address[0], self._tcp_number))

    def _on_closing(self, address: Address, sock: socket.socket) -> None:
        remove_reader(self._loop, sock)
        self._links.pop(address, None)
        self._udp.pop(address, None)
        if not self.closed and self._advertised is None:
            gone = address, TcpAddress(address[0], self._tcp_number)
            for candidate in list(self.candidates):
                if transport_address(candidate) in gone or candidate.related == address:
                    self.withdraw_candidate(candidate)


def _with_number(items: Sequence[str | Address], number: int) -> list[Address]:
    items = [items] if isinstance(items, str) else items
    return [_parse_advertised(item, number) if isinstance(item, str) else item for item in items]


def _parse_advertised(text: str, number: int) -> Address:
    match = re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})", text.strip())
    host, number = (match[1], int(match[2])) if match else (text.strip(), number)
    with suppress(ValueError):
        address = ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
        if not address.is_unspecified and not (match and number not in range(1, 65536)):
            return str(address), number
    raise ValueError(f"cannot advertise {text!r}: give the IP or IP:PORT that clients can reach")
