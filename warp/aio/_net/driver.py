"""Drives the sessions of one port on the event loop: datagrams in and out, and one timer.

A datagram, a timeout or a call by the application only marks its session as ready. `flush` runs
once for each batch of datagrams or turn of the loop. It dispatches the events of the ready sessions
and sends their datagrams. Checks that may start a call come after that: see `HandshakeQueue`.

A session that has just received a message sends nothing until the next turn of the loop. By then
the task that waited for the message has run, so its reply can carry the acknowledgement.

Media on a granted path skips all of this. The driver gives it straight to the call's `MediaFlow`,
and the flow sends through the driver at once.
"""

import asyncio
import socket
from collections.abc import Callable, Container, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from warp._admission.budget import Budget
from warp._admission.handshake_queue import HandshakeQueue
from warp.aio._net import offload
from warp.aio._net.clock import clock_of
from warp.aio._net.ended import EndedCalls
from warp.aio._net.inlet import Inlet
from warp.aio.tasks import TaskSet
from warp.aio.tcp import Connections
from warp.endpoint import Endpoint
from warp.events import MessageReceived
from warp.ice.candidates import DISCARD_PORT, transport_address
from warp.reason import Closed, Reason, StateError
from warp.rtp.flow import GrantedPath, MediaFlow, no_wake
from warp.session.core import Core
from warp.stun import addressee
from warp.transport import Transport
from warp.wire import AFTER_SRTP, FIRST_DTLS, FIRST_SRTP, Address, Datagram, Path, TcpAddress

Connection = Core | Transport
Deliver = Callable[[bytes, Address, Address], bool]
_BATCH = 64
"""Datagrams of calls that are read from one socket before they are answered."""
_FLOOD_BATCH = 1024
"""Datagrams of any kind: those of no call are only set aside, which is quick."""
_LARGE = 1000
_SIZED_RECORDS = frozenset({0x17, *range(0x24, 0x28), *range(0x2C, 0x30)})
"""The first bytes of application data in DTLS 1.2, and of DTLS 1.3 records with a length."""
_BINDING_REQUEST = b"\x00\x01"
_new = tuple.__new__
PORT_CLOSED = Reason("port-closed", "the local port was closed", error=False)


@dataclass(slots=True, eq=False)
class _Attachment:
    """What the driver keeps for one session."""

    connection: Connection
    on_event: Callable[[Any], None]
    flow: MediaFlow
    after_serving: Callable[[], None] | None = None
    """Runs whenever the session has had its turn."""
    path: GrantedPath | None = None
    """The latest path that the flow was granted. The grant holds while the flow still has it."""


class Driver:
    """The half of `Port` that knows nothing of this machine's addresses."""

    def __init__(self) -> None:
        self.endpoint: Endpoint[Connection] = Endpoint()
        """Routes the port's datagrams to its sessions."""
        self.closed = False
        """Whether `close` has been called."""
        self.observe: Callable[[Datagram], None] | None = None
        """Gets every datagram sent and received, as `warp.trace.analyse` wants them."""
        self.diverted: dict[tuple[Address, Address], Callable[[bytes], None]] = {}
        """Readers, by local and remote address, of what belongs to no session."""
        self._budget = Budget()
        """The memory for the messages of all its calls."""
        self._loop = asyncio.get_running_loop()
        now, self._call_at = clock_of(self._loop)
        self.now: Callable[[], float] = now
        """Returns the event loop's time."""
        self._handshakes = HandshakeQueue()
        self._ended = EndedCalls()
        self._links: dict[Address, Callable[[bytes, Address], object]] = {}
        self._udp: dict[Address, socket.socket] = {}
        """The links that are plain sockets."""
        self._attached: dict[Connection, _Attachment] = {}
        self._granted: dict[Path, _Attachment] = {}
        self._replying: dict[Connection, None] = {}
        """The sessions that wait for `flush` in the next turn, in case the application replies."""
        self._tasks = TaskSet()
        self._flush_planned = self._slice_planned = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at: float | None = None

    @cached_property
    def _tcp(self) -> Connections:
        """The ICE-TCP connections, for a server that accepts some itself."""
        connections = Connections(self.deliver, self._is_claimed)
        connections.on_broken = self._on_broken
        return connections

    def add_link(self, address: Address, send: Callable[[bytes, Address], object]) -> None:
        """Send what leaves from `address` through `send`: a TURN allocation, say, or a tunnel."""
        self._links[address] = send
        self._udp.pop(address, None)

    def attach(self, connection: Connection, on_event: Callable[[Any], None]) -> None:
        """Drive `connection` until it closes. Attach it again after an ICE restart."""
        if self.closed:
            raise StateError("the port is closed")
        self.endpoint.add(connection)
        flow = transport_of(connection)._flow
        flow.driver, flow.wake = self, partial(self.wake, connection)
        attachment = self._attached.setdefault(connection, _Attachment(connection, on_event, flow))
        attachment.on_event = on_event
        self._plan_flush()

    def detach(self, connection: Connection) -> None:
        """Stop driving `connection`."""
        self.endpoint.remove(connection)
        if attachment := self._attached.pop(connection, None):
            attachment.flow.driver, attachment.flow.wake = None, no_wake
            self._route_media(attachment, None)

    def wake(self, connection: Connection) -> None:
        """Say that `connection` was used. What it has to send leaves in this turn of the loop."""
        self.endpoint.wake(connection)
        if not (self._flush_planned or self._replying):
            self._plan_flush()

    def deliver(self, data: bytes, remote: Address, local: Address) -> bool:
        """Take a datagram, such as one that came by a link of `add_link`. Returns False if it may
        start a call, and was therefore set aside until the calls in progress have been served."""
        now = self.now()
        if self.observe:
            self.observe(Datagram(now, remote, local, data))
        srtp = FIRST_SRTP <= data < AFTER_SRTP
        call = self._granted.get((local, remote)) if data >= FIRST_DTLS else None
        if srtp and call and (path := call.flow.path) and path is call.path:
            try:
                if event := call.flow.receive(data, path, now):
                    call.on_event(event)
                elif event is False:
                    self._on_foreign_media(call, data, remote, local, now)
            except Exception as error:
                self._fail(call.connection, error)
        elif self.diverted and not srtp and (reader := self.diverted.get((local, remote))):
            reader(data)
        else:
            if not self._flush_planned:
                self._plan_flush()
            if not (srtp or call) and self._is_first_packet(data, remote, local):
                self._handshakes.put(data, remote, local, now)
                return False
            self.endpoint.receive(data, remote, local, now)
        return True

    def send(self, datagram: Datagram) -> None:
        """A datagram that cannot be sent is lost, as it could be anywhere on its path."""
        if self.observe:
            self.observe(datagram)
        _, source, destination, payload = datagram
        try:
            if link := self._links.get(source):
                link(payload, destination)
            elif type(source) is TcpAddress:
                send = self._tcp.send_active if source[1] == DISCARD_PORT else self._tcp.send
                send(payload, destination, source)
        except OSError:
            return

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` until it ends or the port closes."""
        return self._tasks.spawn(work)

    def flush(self) -> None:
        """Dispatch events and send datagrams now, and not later in this turn of the loop."""
        waited, self._replying = self._replying, {}
        for connection in waited:
            self.endpoint.wake(connection)
        self._flush(waited)

    def _flush(self, waited: Container[Connection] = ()) -> None:
        self._flush_planned = True  # What the handlers do needs no further flush.
        replying = bool(self._replying)
        self._serve_ready(waited)
        if self._handshakes.waiting and not self._slice_planned:
            self._take_first_packets()
        self._flush_planned = False
        if self._replying and not replying:
            self._loop.call_soon(self.flush)
        if (deadline := self.endpoint.next_deadline()) != self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer = None if deadline is None else self._call_at(deadline, self._on_timer)
            self._timer_at = deadline

    async def close(self) -> None:
        """Hang up every session at once, and release the sockets."""
        self.closed = True
        self._handshakes.clear()
        for connection in self.endpoint:
            self._end(connection, PORT_CLOSED)
        self.flush()
        if self._timer:
            self._timer.cancel()
        self._close_sockets()
        self._links.clear()
        if "_tcp" in vars(self):
            self._tcp.close()
        await self._tasks.close()

    def _close_sockets(self) -> None:
        """After the last datagrams have been sent."""

    def _on_broken(self, broken: Path) -> None:
        """Only a check opens a new connection, so make the agent doubt its path."""
        for connection in self._attached:
            transport = transport_of(connection)
            if transport.path and (transport.path.local, transport.path.remote) == broken:
                for candidate in transport.local.candidates:
                    if transport_address(candidate) == broken[0]:
                        transport.remove_local_candidate(candidate, self.now())
                        transport.add_local_candidate(candidate, self.now())
                self.wake(connection)

    def _reader(
        self, sock: socket.socket, local: Address, deliver: Deliver | None = None
    ) -> Callable[[], None]:
        """What to call when `sock` is readable.

        `deliver` takes the place of the method, for datagrams that are inside a tunnel.
        """
        return partial(self._read, Inlet(sock), local, deliver)

    def _read(self, inlet: Inlet, local: Address, deliver: Deliver | None) -> None:
        """Read a batch, and then serve the sessions that it has made ready."""
        planned, self._flush_planned = self._flush_planned, True
        sock, take = inlet.socket, deliver or self.deliver
        reads = served = bulk = size = 0
        try:
            while served < _BATCH and reads < _FLOOD_BATCH:
                if reads == 1 and not inlet.readable(0):  # The first is usually the only one.
                    break
                reads += 1
                try:
                    if inlet.coalescing:
                        data, remote, size = offload.receive_coalesced(sock)
                    else:
                        data, remote = sock.recvfrom(offload.MAX_DATAGRAM)
                except OSError:  # It is drained, or reports an ICMP error that anyone can forge.
                    break
                if size:
                    served += self._deliver_coalesced(data, size, remote[:2], local)
                elif take(data, remote[:2], local):
                    served += 1
                    if len(data) > _LARGE and FIRST_DTLS <= data < FIRST_SRTP:
                        bulk += 1
            if bulk >= offload.BULK and not (deliver or inlet.coalescing):
                inlet.coalescing = offload.start_coalescing(sock)
        finally:
            self._flush_planned = planned
            if self.endpoint._ready or self._handshakes.waiting:
                self._flush()

    def _deliver_coalesced(self, data: bytes, size: int, remote: Address, local: Address) -> int:
        """Take joined datagrams of `size` bytes, and return how many there were.

        DTLS allows many records in a datagram. So if each datagram holds a record that states its
        length, they need not be taken apart, unless they may belong to several calls.
        """
        first_bytes, one_call = data[::size], self.endpoint._claimants(remote, local) == 1
        if one_call and _SIZED_RECORDS.issuperset(first_bytes) and not self.observe:
            self.deliver(data, remote, local)
        else:
            for at in range(0, len(data), size):
                self.deliver(data[at : at + size], remote, local)
        return len(first_bytes)

    def _send_batch(self, local: Address, remote: Address, payloads: list[bytes]) -> None:
        if len(payloads) >= offload.BULK and (sock := self._udp.get(local)) and not self.observe:
            offload.send_runs(sock, payloads, remote)
            return
        now = self.now()
        for payload in payloads:
            self.send(_new(Datagram, (now, local, remote, payload)))

    def _on_foreign_media(
        self, call: _Attachment, data: bytes, remote: Address, local: Address, now: float
    ) -> None:
        """A packet failed SRTP. It may belong to another call between the same two ports."""
        if self.endpoint._claimants(remote, local) > 1:
            self._plan_flush()
            self.endpoint.receive(data, remote, local, now)
        else:
            self.endpoint.dropped += 1
            transport_of(call.connection).dropped += 1

    def _is_claimed(self, remote: Address, local: Address) -> bool:
        return self.endpoint._claimants(remote, local) > 0

    def _is_first_packet(self, data: bytes, remote: Address, local: Address) -> bool:
        """A check that may start a handshake, or what follows one that waits."""
        if data[:2] != _BINDING_REQUEST:
            waits = (local, remote) in self._handshakes.paths
            return waits and not self._is_claimed(remote, local)
        if (connection := self.endpoint.find(addressee(data) or "")) is None:
            return True
        return transport_of(connection).path is None

    def _take_first_packets(self) -> None:
        for data, remote, local, now in self._handshakes.take(self.now):
            try:
                self.endpoint.receive(data, remote, local, now)
            except Exception as error:  # From `admit`, which is the server's.
                context = {"message": "a first packet failed", "exception": error}
                self._loop.call_exception_handler(context)
            ufrag = addressee(data) or ""
            if not self.endpoint.find(ufrag) and (refusal := self._ended.refuse(ufrag, data, now)):
                self.send(Datagram(now, local, remote, refusal))
            self._serve_ready()
        if self._handshakes.waiting:
            self._slice_planned = True
            self._loop.call_soon(self._on_next_slice)

    def _on_next_slice(self) -> None:
        self._slice_planned = False
        self._flush()

    def _serve_ready(self, waited: Container[Connection] = ()) -> None:
        while self.endpoint._ready and (connection := self.endpoint.poll_ready()):
            try:
                self._serve(connection, connection not in waited)
            except Exception as error:
                self._fail(connection, error)

    def _on_timer(self) -> None:
        self._timer, self._timer_at, self._flush_planned = None, None, True
        try:
            self.endpoint.handle_timeout(self.now())
        finally:
            self._flush()

    def _plan_flush(self) -> None:
        if not self._flush_planned:
            self._flush_planned = True
            self._loop.call_soon(self._flush)

    def _serve(self, connection: Connection, may_wait: bool) -> None:
        attachment = self._attached[connection]
        handler = attachment.on_event
        while event := connection.poll_event():
            handler(event)
            if may_wait and type(event) is MessageReceived and attachment.flow.path:
                self._replying[connection] = None
        self.endpoint._ready.pop(connection, None)
        waits = connection in self._replying and attachment.flow.path
        if waits or connection not in self._attached:
            return
        for datagram in self.endpoint.transmit(connection, self.now()):
            self.send(datagram)
        if event := connection.poll_event():  # Sending can drain a channel.
            handler(event)
            self.endpoint.wake(connection)
        elif connection.reason:
            self._retire(connection)
        elif (path := attachment.flow.path) and path is not attachment.path:
            self._route_media(attachment, path)
        if after_serving := attachment.after_serving:
            after_serving()

    def _route_media(self, attachment: _Attachment, path: GrantedPath | None) -> None:
        """Have the media that arrives on `path` go straight to the attachment's flow."""
        old, attachment.path = attachment.path, path
        if old and self._granted.get((old.local, old.remote)) is attachment:
            del self._granted[old.local, old.remote]
        if path:
            self._granted.setdefault((path.local, path.remote), attachment)
            self.endpoint._keep(attachment.connection, (path.local, path.remote))

    def _end(self, connection: Connection, reason: Reason) -> None:
        if isinstance(connection, Core):
            connection.close(self.now(), reason)
        else:
            connection.close(reason)
        self.endpoint.wake(connection)

    def _fail(self, connection: Connection, error: Exception) -> None:
        """An exception in one call's handler ends that call, and no other."""
        self._loop.call_exception_handler({"message": "a call failed", "exception": error})
        reason = connection.reason or Reason("internal-error", repr(error))
        with suppress(Exception):  # Tell the peer, if the session can still do that.
            self._end(connection, reason)
            for datagram in self.endpoint.transmit(connection, self.now()):
                self.send(datagram)
        if attachment := self._attached.get(connection):
            self._loop.call_soon(attachment.on_event, Closed(reason))
        self._retire(connection)

    def _retire(self, connection: Connection) -> None:
        self.detach(connection)
        if not self.closed:
            self._ended.add(transport_of(connection).local.ice, self.now())


def transport_of(connection: Connection) -> Transport:
    return connection.transport if isinstance(connection, Core) else connection
