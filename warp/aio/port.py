"""One port on the event loop: its sockets, its one timer, and the sessions that share it.

Whatever happens to a session (a packet, its timer, a call by the application) only marks it as
ready. `flush`, once for each batch of packets or turn of the loop, then dispatches the events of
the ready sessions and sends their datagrams. First packets come after that: see `intake`.
"""

import asyncio
import math
import socket
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import cached_property, partial
from ssl import SSLContext
from typing import Any, Self

from warp.aio import hosts as host_addresses
from warp.aio.budget import Budget
from warp.aio.ended import EndedCalls
from warp.aio.intake import Intake
from warp.aio.readers import add_reader, remove_reader
from warp.aio.sockets import Sockets
from warp.aio.tcp import Connections, ProtocolFactory
from warp.endpoint import Endpoint, addressee
from warp.ice import make_candidate
from warp.ice.candidates import DISCARD_PORT, transport_address
from warp.parameters import Candidate
from warp.reason import Closed, Reason, StateError
from warp.session import Session
from warp.transport import Transport
from warp.wire import Address, Datagram, Path, TcpAddress

Machine = Session | Transport

_BATCH = 64
"""Datagrams of calls that are read from one socket before they are answered."""
_FLOOD_BATCH = 1024
"""Datagrams of any kind: those of no call are only set aside, which is quick."""
_MAX_DATAGRAM = 65536
_BINDING_REQUEST = b"\x00\x01"
PORT_CLOSED = Reason("port-closed", "the local port was closed", error=False)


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
        self.budget = Budget()
        """Internal: the memory for the messages of all its calls."""
        self.after_serving: dict[Machine, Callable[[], None]] = {}
        """Internal: what to run whenever a session has had its turn, until it is detached."""
        self._loop = asyncio.get_running_loop()
        self.now: Callable[[], float] = self._loop.time
        self._sockets = Sockets(self._on_bound, self._on_closing)
        self._advertised: list[Address] | None = None
        self._tcp_number = 0
        """If set, each socket has a passive TCP candidate with this number."""
        self._intake = Intake()
        self._ended = EndedCalls()
        self._links: dict[Address, Callable[[bytes, Address], object]] = {}
        self._handlers: dict[Machine, Callable[[Any], None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._flush_planned = self._slice_planned = False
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

        `0.0.0.0` and `::` stand for all the addresses of their family, as they come and go.
        `advertise` replaces the host candidates, for a machine behind a one-to-one NAT or a relay.
        """
        self = cls()
        self.automatic = hosts is None
        if advertise is not None:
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
            self.follow_addresses()
        return self

    @property
    def addresses(self) -> list[Address]:
        """Those of the sockets."""
        return list(self._sockets)

    @property
    def advertises(self) -> bool:
        """Internal: the host candidates are not the sockets' own addresses."""
        return self._advertised is not None

    @cached_property
    def tcp(self) -> Connections:
        """Internal: the ICE-TCP connections, for a server that accepts some itself."""
        connections = Connections(self.deliver, self.endpoint.claimed)
        connections.on_broken = self._on_broken
        return connections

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
            self.tcp.listen(listener, otherwise=otherwise, ssl=ssl)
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

    def follow_addresses(self) -> None:
        """Internal: `refresh` at intervals from now on."""
        if self._sockets.wildcards:
            host_addresses.watch(self._loop, self._sockets.follow)

    def refresh(self) -> None:
        """Internal: bind the machine's new addresses and drop its lost ones, unless the caller
        chose the addresses."""
        if self._sockets.wildcards:
            with suppress(OSError):
                self._sockets.follow(host_addresses.interface_addresses())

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

    def withdraw_candidate(self, candidate: Candidate) -> None:
        """Internal: take back a candidate that no longer leads here, and its link."""
        if candidate in self.candidates:
            self.candidates.remove(candidate)
        if candidate.type == "relay":
            self._links.pop(candidate.address, None)
        for machine in self._handlers:
            transport_of(machine).remove_local_candidate(candidate, self.now())
            self.wake(machine)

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
        self.after_serving.pop(machine, None)

    def wake(self, machine: Machine) -> None:
        """Say that `machine` was used. What it has to send leaves in this turn of the loop."""
        self.endpoint.wake(machine)
        self._plan_flush()

    def deliver(self, data: bytes, remote: Address, local: Address) -> None:
        """Take a datagram, such as one that came by a link of `add_link`."""
        now = self.now()
        if self.observe:
            self.observe(Datagram(now, remote, local, data))
        if data and 127 < data[0] < 192:  # SRTP, most of all traffic (RFC 9443 §3).
            if found := self.endpoint.receive_media(data, remote, local, now):
                machine, event = found
                try:
                    self._handlers[machine](event)
                except Exception as error:
                    self._fail(machine, error)
            else:
                self._plan_flush()
        elif self.diverted and (reader := self.diverted.get((local, remote))):
            reader(data)
        else:
            self._plan_flush()
            if self._is_first_packet(data, remote, local):
                self._intake.put(data, remote, local, now)
            else:
                self.endpoint.receive(data, remote, local, now)

    def send(self, datagram: Datagram) -> None:
        """A datagram that cannot be sent is lost, as it could be anywhere on its path."""
        if self.observe:
            self.observe(datagram)
        _, source, destination, payload = datagram
        try:
            if link := self._links.get(source):
                link(payload, destination)
            elif type(source) is TcpAddress:
                send = self.tcp.send_active if source[1] == DISCARD_PORT else self.tcp.send
                send(payload, destination, source)
        except OSError:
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
        self._serve_ready()
        if self._intake.waiting and not self._slice_planned:
            self._take_first_packets()
        self._flush_planned = False
        deadline = self.endpoint.next_deadline()
        if deadline is not None and deadline < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_at = self._loop.call_at(deadline, self._on_timer), deadline

    async def close(self) -> None:
        """Hang up every session at once, and release the sockets."""
        self.closed = True
        self._intake.clear()
        for machine in self.endpoint:
            self._end(machine, PORT_CLOSED)
        self.flush()
        if self._timer:
            self._timer.cancel()
        host_addresses.unwatch(self._loop, self._sockets.follow)
        self._sockets.close()
        self._links.clear()
        if "tcp" in vars(self):
            self.tcp.close()
        if tasks := self._tasks - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _offer(self, address: Address) -> None:
        self.add_candidate(make_candidate(address, rank=len(self.candidates)))

    def _on_bound(self, address: Address, sock: socket.socket) -> None:
        self.add_link(address, sock.sendto)
        add_reader(self._loop, sock, partial(self._read, sock, address))
        if self._advertised is None:
            self._offer(address)
            if self._tcp_number:
                self._offer(TcpAddress(address[0], self._tcp_number))

    def _on_closing(self, address: Address, sock: socket.socket) -> None:
        remove_reader(self._loop, sock)
        self._links.pop(address, None)
        if not self.closed and self._advertised is None:
            gone = address, TcpAddress(address[0], self._tcp_number)
            for candidate in list(self.candidates):
                if transport_address(candidate) in gone or candidate.related == address:
                    self.withdraw_candidate(candidate)

    def _on_broken(self, broken: Path) -> None:
        """Only a check opens a new connection, so make the agent doubt its path."""
        for machine in self._handlers:
            transport = transport_of(machine)
            if transport.path and (transport.path.local, transport.path.remote) == broken:
                for candidate in transport.local.candidates:
                    if transport_address(candidate) == broken[0]:
                        transport.remove_local_candidate(candidate, self.now())
                        transport.add_local_candidate(candidate, self.now())
                self.wake(machine)

    def _read(self, sock: socket.socket, local: Address) -> None:
        self._flush_planned = True
        intake, budget = self._intake, _BATCH - self._intake.taken
        try:
            for count in range(_FLOOD_BATCH):
                if count - intake.taken >= budget:
                    break
                try:
                    data, remote = sock.recvfrom(_MAX_DATAGRAM)
                except OSError:  # It is drained, or reports an ICMP error that anyone can forge.
                    break
                self.deliver(data, remote[:2], local)
        finally:
            self.flush()

    def _is_first_packet(self, data: bytes, remote: Address, local: Address) -> bool:
        """A check that may start a handshake, or what follows one that waits."""
        if data[:2] != _BINDING_REQUEST:
            waits = (local, remote) in self._intake.paths
            return waits and not self.endpoint.claimed(remote, local)
        if (machine := self.endpoint.find(addressee(data))) is None:
            return True
        return transport_of(machine).path is None

    def _take_first_packets(self) -> None:
        for data, remote, local, now in self._intake.take(self.now):
            try:
                self.endpoint.receive(data, remote, local, now)
            except Exception as error:  # From `admit`, which is the server's.
                context = {"message": "a first packet failed", "exception": error}
                self._loop.call_exception_handler(context)
            ufrag = addressee(data)
            if not self.endpoint.find(ufrag) and (refusal := self._ended.refuse(ufrag, data, now)):
                self.send(Datagram(now, local, remote, refusal))
            self._serve_ready()
        if self._intake.waiting:
            self._slice_planned = True
            self._loop.call_soon(self._on_next_slice)

    def _on_next_slice(self) -> None:
        self._slice_planned = False
        self.flush()

    def _serve_ready(self) -> None:
        while machine := self.endpoint.poll_ready():
            try:
                self._serve(machine)
            except Exception as error:
                self._fail(machine, error)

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
            self._retire(machine)
        if after := self.after_serving.get(machine):
            after()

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
        self._retire(machine)

    def _retire(self, machine: Machine) -> None:
        self.detach(machine)
        if not self.closed:
            self._ended.add(transport_of(machine).local.ice, self.now())


def transport_of(machine: Machine) -> Transport:
    return machine.transport if isinstance(machine, Session) else machine


def _with_number(items: Sequence[str | Address], number: int) -> list[Address]:
    return [(item, number) if isinstance(item, str) else item for item in items]
