"""One UDP port on the event loop: its sockets, its one timer, and the sessions that share it."""

import asyncio
import ipaddress
import math
import socket
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, Self

from warp.endpoint import Endpoint
from warp.ice import make_candidate
from warp.parameters import Candidate
from warp.reason import Closed, Reason, StateError
from warp.session import Session
from warp.transport import Transport
from warp.wire import Address, Datagram

Machine = Session | Transport

_BATCH = 64
"""Datagrams read from one socket before they are answered and other work gets its turn."""
_MAX_DATAGRAM = 65536
_SOCKET_BUFFER = 4 << 20
_PORT_CLOSED = Reason("port-closed", "the local port was closed", error=False)


class Port:
    """Make one with `await Port.open(...)`, and use it as an async context manager."""

    def __init__(self) -> None:
        self.endpoint: Endpoint[Machine] = Endpoint()
        self.candidates: list[Candidate] = []
        self.automatic = False
        """The addresses were not chosen by the caller, so loopback may be added when needed."""
        self.closed = False
        self.observe: Callable[[Datagram], None] | None = None
        """Gets every datagram sent and received, as `warp.trace.analyse` wants them."""
        self.on_candidate: Callable[[Candidate], None] | None = None
        """Gets each candidate that is found later, to trickle it."""
        self.diverted: dict[tuple[Address, Address], Callable[[bytes], None]] = {}
        """Readers, by local and remote address, of what belongs to no session."""
        self._loop = asyncio.get_running_loop()
        self.now: Callable[[], float] = self._loop.time
        self._sockets: dict[Address, socket.socket] = {}
        self._links: dict[Address, Callable[[bytes, Address], object]] = {}
        self._handlers: dict[Machine, Callable[[Any], None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._flush_planned = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    @classmethod
    async def open(
        cls,
        hosts: Sequence[str] | None = None,
        port: int = 0,
        *,
        advertise: Sequence[str | Address] | None = None,
    ) -> Self:
        """Bind `port` on each host; by default on this machine's addresses, loopback apart.

        `0.0.0.0` and `::` stand for all the addresses of their family. `advertise` replaces the
        host candidates, for a machine behind a one-to-one NAT or a relay.
        """
        self = cls()
        self.automatic = hosts is None
        try:
            for host in await _expand(hosts):
                try:
                    port = self.bind(host, port)[1]
                except OSError:
                    # An interface may be down, or its address tentative, or our port taken there.
                    if not self.automatic:
                        raise
            if not self._sockets and self.automatic:
                port = self.bind("127.0.0.1", port)[1]
        except BaseException:
            self._close_sockets()
            raise
        if advertise is not None:
            addresses = [(item, port) if isinstance(item, str) else item for item in advertise]
            self.candidates = [make_candidate(a, rank=rank) for rank, a in enumerate(addresses)]
        return self

    @property
    def addresses(self) -> list[Address]:
        """Those of the sockets."""
        return list(self._sockets)

    def bind(self, host: str, port: int = 0) -> Address:
        """Add a socket and its host candidate."""
        sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BUFFER)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            sock.bind((host, port))
        except BaseException:
            sock.close()
            raise
        address: Address = sock.getsockname()[:2]
        self._sockets[address] = sock
        self.add_link(address, sock.sendto)
        # A reader that drains its socket moves three times the packets of a DatagramProtocol.
        self._loop.add_reader(sock.fileno(), self._read, sock, address)
        self.add_candidate(make_candidate(address, rank=len(self.candidates)))
        return address

    def add_link(self, address: Address, send: Callable[[bytes, Address], object]) -> None:
        """Send what leaves from `address` through `send`: a TURN allocation, say, or a tunnel."""
        self._links[address] = send

    def add_candidate(self, candidate: Candidate) -> None:
        """Give a local candidate to every session, present and future."""
        self.candidates.append(candidate)
        for machine in self._handlers:
            machine.add_local_candidate(candidate, self.now())
            self.wake(machine)
        if self.on_candidate:
            self.on_candidate(candidate)

    def attach(self, machine: Machine, on_event: Callable[[Any], None]) -> None:
        """Drive `machine` until it closes. Attach it again after an ICE restart."""
        if self.closed:
            raise StateError("the port is closed")
        self.endpoint.add(machine)
        self._handlers[machine] = on_event
        self._plan_flush()

    def detach(self, machine: Machine) -> None:
        self.endpoint.remove(machine)
        self._handlers.pop(machine, None)

    def wake(self, machine: Machine) -> None:
        """Say that `machine` was used. What it has to send leaves in this turn of the loop."""
        self.endpoint.wake(machine)
        self._plan_flush()

    def deliver(self, data: bytes, remote: Address, local: Address) -> None:
        """Take a datagram, such as one that came by a link of `add_link`."""
        now = self.now()
        if self.observe:
            self.observe(Datagram(now, remote, local, data))
        machine = self.endpoint.owner(remote, local)
        if isinstance(machine, Session) and (media := machine.open_media(data, remote, local, now)):
            try:
                self._handlers[machine](media)
            except Exception as error:
                self._fail(machine, error)
        elif self.diverted and (reader := self.diverted.get((local, remote))):
            reader(data)
        else:
            self._plan_flush()
            self.endpoint.receive(data, remote, local, now)

    def send(self, datagram: Datagram) -> None:
        """A datagram that cannot be sent is lost, as it could be anywhere on its path."""
        if self.observe:
            self.observe(datagram)
        try:
            self._links[datagram.source](datagram.payload, datagram.destination)
        except (OSError, KeyError):
            return

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` until it ends or the port closes."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def flush(self) -> None:
        """Dispatch events and send datagrams now, and not later in this turn of the loop."""
        self._flush_planned = True  # What the handlers do needs no further flush.
        while machine := self.endpoint.poll_ready():
            try:
                self._serve(machine)
            except Exception as error:
                self._fail(machine, error)
        self._flush_planned = False
        deadline = self.endpoint.next_deadline()
        if deadline is not None and deadline < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_at = self._loop.call_at(deadline, self._on_timer), deadline

    async def close(self) -> None:
        """Hang up every session at once, and release the sockets."""
        self.closed = True
        for machine in self.endpoint:
            self._end(machine, _PORT_CLOSED)
        self.flush()
        if self._timer:
            self._timer.cancel()
        self._close_sockets()
        tasks = self._tasks - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _read(self, sock: socket.socket, local: Address) -> None:
        self._flush_planned = True
        try:
            for _ in range(_BATCH):
                try:
                    data, remote = sock.recvfrom(_MAX_DATAGRAM)
                except OSError:  # It is drained, or reports an ICMP error that anyone can forge.
                    break
                self.deliver(data, remote[:2], local)
        finally:
            self.flush()

    def _on_timer(self) -> None:
        self._timer, self._timer_at, self._flush_planned = None, math.inf, True
        try:
            self.endpoint.handle_timeout(self.now())
        finally:
            self.flush()

    def _plan_flush(self) -> None:
        if not self._flush_planned:
            self._flush_planned = True
            self._loop.call_soon(self.flush)

    def _serve(self, machine: Machine) -> None:
        handler = self._handlers[machine]
        while event := machine.poll_event():
            handler(event)
        if machine not in self._handlers:
            return
        for datagram in self.endpoint.transmit(machine, self.now()):
            self.send(datagram)
        if event := machine.poll_event():  # Sending can drain a channel.
            handler(event)
            self.endpoint.wake(machine)
        elif machine.reason:
            self.detach(machine)

    def _end(self, machine: Machine, reason: Reason) -> None:
        if isinstance(machine, Session):
            machine.close(self.now(), reason)
        else:
            machine.close(reason)
        self.endpoint.wake(machine)

    def _fail(self, machine: Machine, error: Exception) -> None:
        """An exception in one call's handler ends that call, and no other."""
        self._loop.call_exception_handler({"message": "a call failed", "exception": error})
        reason = machine.reason or Reason("internal-error", repr(error))
        with suppress(Exception):  # Tell the peer, if the session can still do that.
            self._end(machine, reason)
            for datagram in self.endpoint.transmit(machine, self.now()):
                self.send(datagram)
        if handler := self._handlers.get(machine):
            self._loop.call_soon(handler, Closed(reason))
        self.detach(machine)

    def _close_sockets(self) -> None:
        for sock in self._sockets.values():
            self._loop.remove_reader(sock.fileno())
            sock.close()
        self._sockets.clear()
        self._links.clear()


async def _expand(hosts: Sequence[str] | None) -> list[str]:
    """A wildcard socket cannot choose the address that its replies leave from, so bind each."""
    if hosts is None:
        return _interface_addresses(4, 6)
    result = []
    for host in hosts:
        try:
            ip = ipaddress.ip_address(host)
        except ValueError:
            found = await asyncio.get_running_loop().getaddrinfo(host, 0, type=socket.SOCK_DGRAM)
            ip = ipaddress.ip_address(min(found)[4][0])
        if ip.is_unspecified:
            result += [*_interface_addresses(ip.version), "127.0.0.1" if ip.version == 4 else "::1"]
        else:
            result.append(str(ip))
    return list(dict.fromkeys(result))


def _interface_addresses(*versions: int) -> list[str]:
    from aioice.ice import get_host_addresses  # Slow to import, and most servers never need it.

    return get_host_addresses(use_ipv4=4 in versions, use_ipv6=6 in versions)
