"""One SCTP association over a carrier that keeps packets whole, such as DTLS (RFC 8261), sans-IO.

Call `poll_transmit` and `poll_event` until they give None after anything else, and
`handle_timeout` at `next_deadline`.
"""

import math
import os
from collections import OrderedDict, deque
from collections.abc import Sized

from warp.reason import Closed, Reason, StateError
from warp.rtt import RttEstimator
from warp.sctp.chunks import (
    DATA_HEADER,
    MAX_STREAMS,
    REFLECTED,
    Cause,
    ForwardTsn,
    Init,
    parse_init,
    read_sack,
    with_cause,
)
from warp.sctp.config import SctpConfig
from warp.sctp.events import Established, Event, Message, Restarted, Violation
from warp.sctp.handshake import MAX_REPORT, Handshake
from warp.sctp.outbox import Outbox, Outgoing, Stream
from warp.sctp.packet import (
    HEADER_SIZE,
    TSN_MASK,
    Chunk,
    ChunkType,
    Envelope,
    Packet,
    encode_parameters,
)
from warp.sctp.pmtu import PathMtu
from warp.sctp.reassembly import OVERHEAD, Reassembly
from warp.sctp.receiver import Receiver
from warp.sctp.reset import Resets
from warp.sctp.sender import Sender
from warp.sctp.state import (
    ABORTED,
    SHUT_DOWN,
    SHUT_DOWN_BY_PEER,
    TIMED_OUT,
    State,
    abort_reason,
    cut_off,
)
from warp.sctp.timer import Retry
from warp.wire import DecodeError, Entropy, Reader

MAX_REPLIES = 32
"""Control packets that wait for a poll."""

_SHUTDOWN_ACKS = 5
"""Both sides have everything by then, and a peer that has gone cannot repeat its last packet."""
_INIT_GRACE = 1 / 8
"""Round trips."""
_MTU_RANGE = range(512, 65536)
_DATA_SIZE = DATA_HEADER.size
_unpack_data = DATA_HEADER.unpack_from


class Association:
    """One end of an SCTP association, with the states of RFC 9260 §4.

    SNAP goes from NEW to ESTABLISHED at `start`; otherwise `Handshake` leads there. Each state but
    ESTABLISHED awaits the answer to one chunk, which one timer repeats. Once the peer's INIT is
    known, DATA belongs to `Sender` and `Receiver`, and RE-CONFIG to `Resets`. A poll gives replies
    first, then the state's chunk, a reset request, and last a SACK and DATA.
    """

    __slots__ = (
        *("_backlog", "_entropy", "_events", "_handshake", "_heard", "_incoming", "_lost"),
        *("_nonce", "_outbox", "_outgoing", "_path", "_peer", "_ports", "_reassembly"),
        *("_receiver", "_receiving", "_replies", "_resets", "_resetting", "_retry", "_rtt"),
        *("_running", "_sender", "_stopping", "_verified", "acknowledging", "config", "dropped"),
        *("max_message_size", "reason", "state", "streams"),
    )

    _incoming: Envelope
    # These exist from COOKIE-ECHOED on, when the peer's INIT is known.
    _peer: Init
    _outgoing: Envelope
    _sender: Sender
    _receiver: Receiver
    _resets: Resets

    def __init__(
        self,
        config: SctpConfig | None = None,
        *,
        tag: int | None = None,
        tsn: int | None = None,
        mtu: int = 1160,
        rtt: RttEstimator | None = None,
        entropy: Entropy = os.urandom,
    ) -> None:
        """`mtu` is the largest SCTP packet. `tag` and `tsn` are random unless given."""
        tag = (int.from_bytes(entropy(4)) or 1) if tag is None else tag
        tsn = int.from_bytes(entropy(4)) if tsn is None else tsn
        if not (0 < tag <= TSN_MASK and 0 <= tsn <= TSN_MASK):
            raise ValueError("tag and tsn are 32-bit numbers, and the tag is not zero")
        if mtu not in _MTU_RANGE:
            raise ValueError(f"mtu must be from {_MTU_RANGE[0]} to {_MTU_RANGE[-1]} bytes")
        self.config = config = config or SctpConfig()
        """The settings that it was made with."""
        self.state = State.NEW
        """Its state, as RFC 9260 §4 names them."""
        self.reason: Reason | None = None
        """Why it closed, once it has."""
        self.dropped = 0
        """Packets with a wrong checksum, port or tag, or a malformed chunk."""
        self.streams = MAX_STREAMS
        """How many streams we may send on. Final once established."""
        self.max_message_size: float = math.inf
        """The largest message that the peer accepts."""
        self._receiving: Sized | None = None
        """The streams that the layer above still reads, if it says."""
        self.acknowledging = True
        """While it is false, data is received but no SACK is sent, so the peer keeps its copy."""
        self._path = PathMtu((mtu - HEADER_SIZE) & ~3)
        self._rtt = rtt or RttEstimator()
        self._handshake = Handshake(Init(tag, tsn, config.window), entropy)
        self._events: deque[Event] = deque()
        self._outbox = Outbox(self._events)
        self._reassembly = Reassembly(self._events, config.max_message_size)
        self._resetting: OrderedDict[Stream, None] = OrderedDict()
        self._replies: list[bytes] = []
        self._retry = Retry()
        """For the chunk that the state awaits an answer to, or else for a HEARTBEAT."""
        self._heard = math.inf
        self._entropy, self._nonce = entropy, b""
        self._ports = (0, 0)
        self._backlog = 0
        self._lost = 0
        """Undelivered messages that will never be sent again."""
        self._running = self._stopping = self._verified = False

    @property
    def init(self) -> bytes:
        """Our INIT chunk, for `a=sctp-init`. Reading it changes nothing (SNAP §6)."""
        return self._handshake.local.encode()

    @property
    def established(self) -> bool:
        """Whether the handshake has ended and the association has not closed."""
        return State.ESTABLISHED <= self.state < State.CLOSED

    @property
    def _retrying(self) -> bool:
        """Whether a handshake packet is due, not our first, to a peer that has shown no
        sign of starting SCTP by itself."""
        later = self._retry.attempts or self.state is State.COOKIE_ECHOED
        return bool(self._retry.due and later and not (self.established or self._handshake.asked))

    @property
    def acknowledged(self) -> bool:
        """Whether the peer has acknowledged any of our data."""
        return self._running and self._sender.acknowledged

    @property
    def congestion_window(self) -> int:
        """The congestion window, in bytes."""
        return int(self._sender.congestion.window) if self._running else 0

    @property
    def in_flight(self) -> int:
        """Bytes that are thought to be on the path."""
        return self._sender.in_flight if self._running else 0

    @property
    def undelivered(self) -> int:
        """Reliable messages that the peer has not acknowledged. It keeps its value at the end."""
        return self._outbox.undelivered

    @property
    def _pending(self) -> int:
        """Those of `undelivered` that may still arrive."""
        return self._outbox.undelivered - self._lost

    @property
    def queued(self) -> int:
        """What counts towards `send_buffer`."""
        return self._outbox.size

    @property
    def unacknowledged(self) -> int:
        """Bytes that are queued, or kept for retransmission."""
        return self._outbox.size + (self._sender.outstanding if self._running else 0)

    @property
    def _delivered(self) -> int:
        """Grows whenever the peer acknowledges more."""
        return self._sender.cumulative if self._running else 0

    def start(
        self,
        now: float,
        *,
        remote_init: bytes | None = None,
        local_port: int = 5000,
        remote_port: int = 5000,
        max_message_size: int = 65536,
    ) -> None:
        """With the peer's `a=sctp-init` there is no handshake; an invalid one is a `DecodeError`.

        `max_message_size` is the peer's, where 0 means any size (RFC 8841 §6).
        """
        if self.reason:
            return
        if self.state is not State.NEW:
            raise StateError("the association has already started")
        peer = None if remote_init is None else parse_init(remote_init)
        self._ports = (local_port, remote_port)
        self._incoming = Envelope(remote_port, local_port, self._handshake.local.tag)
        self.max_message_size = max_message_size or math.inf
        self.state = State.COOKIE_WAIT
        self._retry.start()
        if self._outbox.largest > self.max_message_size:
            problem = f"a queued message is over the peer's limit of {max_message_size} bytes"
            self.abort(Reason("message-too-large", problem))
        elif peer:
            self._learn_peer(peer)
            self._establish()

    def send(self, message: Outgoing) -> bool:
        """Queue a message, also before `start`. Returns whether it was accepted.

        It is not once either side is closing, or if the peer has no such stream.
        """
        if not 0 < len(message.data) <= self.max_message_size:
            size = len(message.data)
            raise ValueError(
                f"a message of {size} bytes; the peer takes 1 to {self.max_message_size}"
            )
        if self._stopping or message.stream.id >= self.streams:
            return False
        if self._outbox.size >= self.config.send_buffer:
            problem = f"over {self.config.send_buffer} bytes wait to be sent"
            self.abort(Reason("send-buffer-full", problem))
            return False
        self._outbox.add(message)
        return True

    def _discard(self) -> None:
        """Give up every message and reset that is under way."""
        self._outbox.restrict(0)
        self._resetting.clear()
        self._lost = self._outbox.undelivered

    def reset(self, stream: Stream) -> None:
        """Reset a stream after its queued messages. Send no more on it until `OutgoingReset`."""
        self._resetting[stream] = None

    def set_backlog(self, size: int) -> None:
        """Take the bytes that the application has yet to read out of the receive window."""
        self._backlog = size
        if self._running:
            self._receiver.backlog = size
            self._receiver.note_reading()

    def on_path_change(self, now: float) -> None:
        """The carrier has moved to another path, so what was learnt of the old one is void."""
        self._path.search()
        if self._running:
            self._sender.on_path_change(now)

    def on_path_alive(self, now: float) -> None:
        """The carrier has heard from the peer, so a timer that has backed off is due."""
        self._retry.on_path_alive(now, self._rtt)
        if self._running:
            self._resets.retry.on_path_alive(now, self._rtt)
            self._sender.on_path_alive(now)

    def narrow(self, mtu: int) -> None:
        """The carrier has had to make its own packets this small."""
        self._path.narrow(min(self._path.room, (mtu - HEADER_SIZE) & ~3))

    def shutdown(self) -> None:
        """Close once the peer has every queued message."""
        self._stopping = True
        if self.state is State.NEW:
            self._close(SHUT_DOWN)
        elif self.state is State.ESTABLISHED:
            self._enter(State.SHUTDOWN_PENDING)

    def abort(self, reason: Reason = ABORTED) -> None:
        """Close at once. Poll once more for the packet that tells the peer."""
        reason = self._judge(reason)
        self._end(reason, reason.message)

    def _end(self, reason: Reason, text: str | None = None) -> None:
        """Close at once, with an ABORT if there is a `text` for the peer."""
        # Peers take a user-initiated ABORT for a hang-up, and no other cause has room for text.
        cause = Cause.PROTOCOL_VIOLATION if reason.error else Cause.USER_INITIATED
        detail = (text or "").encode()[:MAX_REPORT]
        self._close(reason, None if text is None else with_cause(ChunkType.ABORT, cause, detail))

    def _judge(self, reason: Reason) -> Reason:
        """`reason`, made an error if ending now would lose something."""
        reading = self._running and (self._receiving is None or len(self._receiving) > 0)
        return cut_off(reason, self._pending, reading and self._receiver.incomplete)

    def acknowledge(self) -> None:
        """Delay no SACK, because the carrier is about to close."""
        if self._running:
            self._receiver.due |= self._receiver.deadline < math.inf

    def poll_event(self) -> Event | None:
        """The next event, or None if there is none."""
        if not self._events:
            return None
        event = self._events.popleft()
        if type(event) is Message:
            self._reassembly.held -= len(event.data) + OVERHEAD
            if self._running:
                self._receiver.note_reading()
        elif type(event) is Restarted:
            self.streams = self._peer.streams[1]
            self._resetting.clear()
        return event

    def receive(self, packet: bytes, now: float) -> None:
        """Take one SCTP packet."""
        if self.state is _NEW:
            return
        try:
            body = self._incoming.open(packet) if not self.reason else None
            if body is None:
                self._on_out_of_the_blue(Packet.decode(packet), now)
            else:
                self._heard = now
                self._on_chunks(body, now)
        except DecodeError:
            self.dropped += 1
        except Violation as violation:
            self.abort(Reason(violation.code, str(violation)))

    def poll_init(self, now: float) -> bytes | None:
        """Our INIT, once, for a peer that is not verified and cannot be heard yet."""
        if self.state is not State.COOKIE_WAIT or self._retry.attempts:
            return None
        packet = self._poll_state(now)
        self._retry.deadline = math.inf
        return packet

    def poll_early(self, size: int, now: float) -> bytes | None:
        """A packet of at most `size` bytes, with only messages marked as early."""
        room = min(self._path.room, (size - HEADER_SIZE) & ~3)
        data = self._sender.fill(room, now, True) if self.established else b""
        return self._outgoing.seal(data) if data else None

    def poll_transmit(self, now: float, *, early: bool = False) -> bytes | None:
        """With `early`, for a peer that is not yet verified: only messages marked as early."""
        if early:
            return self.poll_early(HEADER_SIZE + self._path.room, now)
        if self._replies:
            return self._replies.pop(0)
        if not self._verified:
            self._on_verified(now)
        if self.state is not _ESTABLISHED or self._retry.due:
            if packet := self._poll_state(now):
                return packet
            if not self.established:
                return None
        receiver = self._receiver
        if (self._resetting or self._resets.retry.due) and (
            request := self._resets.poll(
                self._resetting, self._outbox, self._sender, now, self._rtt
            )
        ):
            return self._outgoing.seal(request)
        path = self._path
        if path.room < path.most and (probe := path.poll(now, self._rtt.timeout)):
            return self._outgoing.seal(probe)
        owed = receiver.due or (receiver.deadline < math.inf and self._outbox.queues)
        if owed and self.acknowledging:
            if receiver.edges:
                self._sender.spares.lossy = True
            sack = receiver.take_sack()
            return self._outgoing.seal(
                sack + self._sender.fill(self._path.room - len(sack), now, False)
            )
        data = self._sender.fill(path.room, now, False)
        return self._outgoing.seal(data) if data else None

    def next_deadline(self) -> float | None:
        """When to call `handle_timeout`, or None if no timer runs."""
        deadline = self._retry.deadline
        if self._running:
            for timer in (
                self._sender.next_deadline(),
                self._receiver.deadline,
                self._resets.retry.deadline,
                self._heartbeat_time(),
            ):
                if timer < deadline:
                    deadline = timer
        return None if deadline == math.inf else deadline

    def handle_timeout(self, now: float) -> None:
        """Run the timers that are due."""
        patience = self.config.timeout
        dead = self._retry.expire(now, patience)
        last = self.state is State.SHUTDOWN_ACK_SENT and self._retry.due
        if last and (dead or self._retry.attempts >= _SHUTDOWN_ACKS):
            self._close(SHUT_DOWN_BY_PEER)
        if self._running:
            dead |= self._resets.retry.expire(now, patience)
            dead |= now - self._sender.waiting_since >= patience
            self._sender.handle_timeout(now)
            self._receiver.handle_timeout(now)
            if now >= self._heartbeat_time():
                self._nonce = self._entropy(8)
                self._retry.start()
        if dead:
            self.abort(TIMED_OUT)

    def _on_verified(self, now: float) -> None:
        """The first poll that is not early. What left before it should be answered about now."""
        self._verified, self._heard = True, min(self._heard, now)
        if self.state is State.COOKIE_WAIT and self._retry.attempts:
            self._retry.deadline = now + self._rtt.smoothed * _INIT_GRACE
        elif self._running:
            self._sender.on_verified(now)

    def _heartbeat_time(self) -> float:
        interval, retry = self.config.heartbeat_interval, self._retry
        if interval is None or retry.due or retry.attempts or not self._sender.is_idle():
            return math.inf
        return self._heard + interval

    def _poll_state(self, now: float) -> bytes | None:
        """The chunk that moves the state on, when it is due."""
        if self.state is State.SHUTDOWN_PENDING and self._sender.is_idle():
            self._enter(State.SHUTDOWN_SENT, retry=True)
        elif self.state is State.SHUTDOWN_RECEIVED and self._sender.is_idle():
            self._enter(State.SHUTDOWN_ACK_SENT, retry=True)
        if not self._retry.due:
            return None
        self._retry.sent(now, self._rtt, self.config.control_timeout)
        if self.state is State.COOKIE_WAIT:
            return Packet(*self._ports, 0, (self._handshake.local.chunk(),)).encode()
        if self.state is State.COOKIE_ECHOED:
            echo = self._handshake.echo
            room = self._path.room if self._retry.attempts == 1 else self._path.base
            return self._outgoing.seal(echo + self._sender.fill(room - len(echo), now, False))
        if self.state is State.SHUTDOWN_SENT:
            chunk = Chunk(ChunkType.SHUTDOWN, 0, (self._receiver.cumulative & TSN_MASK).to_bytes(4))
        elif self.state is State.SHUTDOWN_ACK_SENT:
            chunk = Chunk(ChunkType.SHUTDOWN_ACK)
        else:
            chunk = Chunk(ChunkType.HEARTBEAT, 0, encode_parameters([(1, self._nonce)]))
        return self._outgoing.seal(chunk.encode())

    def _on_chunks(self, body: bytes, now: float) -> None:
        """DATA and SACK are read in place. The rest is rare enough to go through `Chunk`."""
        offset, size, has_data = 0, len(body), False
        while offset + 4 <= size and not self.reason:
            end = offset + (body[offset + 2] << 8 | body[offset + 3])
            if not offset + 4 <= end <= size:
                raise DecodeError("impossible chunk length")
            if (kind := body[offset]) == _SACK:
                self._on_sack(body[offset + 4 : end], now)
            elif kind:
                if not self._on_control(Chunk(kind, body[offset + 1], body[offset + 4 : end]), now):
                    break
            elif end - offset <= _DATA_SIZE:
                raise Violation("a DATA chunk holds no data")
            elif self.state is _ESTABLISHED or self._takes_data():
                if not has_data:
                    has_data = True
                    self._receiver.begin_packet(now)
                _, flags, _, tsn, stream, sequence, protocol = _unpack_data(body, offset)
                data: bytes | None = body[offset + _DATA_SIZE : end]
                if stream >= self._peer.streams[0]:
                    data, detail = None, (stream << 16).to_bytes(4)
                    self._reply(with_cause(ChunkType.ERROR, Cause.INVALID_STREAM, detail))
                self._receiver.on_data(flags, tsn, stream, sequence, protocol, data)
            offset = (end + 3) & ~3

    def _takes_data(self) -> bool:
        if self.state is State.COOKIE_ECHOED:
            # Only an established peer sends data, so its COOKIE-ACK was lost.
            self._establish()
        elif self.state is State.SHUTDOWN_SENT:
            self._retry.start()
        return self.established

    def _on_sack(self, value: bytes, now: float) -> None:
        if self._running:
            before = self._sender.cumulative
            self._sender.on_sack(read_sack(value), now)
            if self.state is _ESTABLISHED and self._sender.cumulative != before:
                self._retry.stop()  # Acknowledged data is as good as a HEARTBEAT-ACK (§8.1).

    def _on_control(self, chunk: Chunk, now: float) -> bool:
        """Returns whether to read on in the packet."""
        kind = chunk.type
        if kind == ChunkType.ABORT:
            if not chunk.flags & REFLECTED:
                self._close(abort_reason(chunk))
        elif kind in (ChunkType.INIT_ACK, ChunkType.COOKIE_ECHO, ChunkType.COOKIE_ACK):
            return self._on_handshake(chunk)
        elif kind == ChunkType.INIT:
            # werift's bears our tag, not zero, if it has answered ours before sending its own.
            self._on_init(Init.decode(chunk))
            return False
        elif kind not in _KNOWN:
            # The top bits of the type say whether to report it and to read on (§3.2).
            if kind & 0x40 and self._running:
                quote = chunk.encode()[:MAX_REPORT]
                self._reply(with_cause(ChunkType.ERROR, Cause.UNRECOGNISED_CHUNK, quote))
            return bool(kind & 0x80)
        elif self.established:
            self._on_established(chunk, now)
        elif kind == ChunkType.ERROR and int.from_bytes(chunk.value[:2]) == Cause.STALE_COOKIE:
            self._close(abort_reason(chunk))
        return True

    def _on_init(self, peer: Init) -> None:
        if self.state is State.SHUTDOWN_ACK_SENT:
            self._retry.due = True
        elif self.established and peer.tag != self._peer.tag:
            self._reply(self._handshake.on_restart(peer), peer.tag)
        else:
            self._reply(self._handshake.on_init(peer), peer.tag)

    def _on_handshake(self, chunk: Chunk) -> bool:
        if chunk.type == ChunkType.COOKIE_ECHO:
            peer = self._handshake.on_cookie(chunk.value)
            if peer is None or (self.established and peer.tag != self._peer.tag):
                return False
            if not self.established:
                self._learn_peer(peer)
                self._establish()
            self._reply(Chunk(ChunkType.COOKIE_ACK))
        elif chunk.type == ChunkType.INIT_ACK and self.state is State.COOKIE_WAIT:
            peer = Init.decode(chunk)
            self._handshake.on_init_ack(peer)
            self._learn_peer(peer)
            self._enter(State.COOKIE_ECHOED, retry=True)
        elif chunk.type == ChunkType.COOKIE_ACK and self.state is State.COOKIE_ECHOED:
            self._establish()
        return True

    def _on_established(self, chunk: Chunk, now: float) -> None:
        state = self.state
        match chunk.type:
            case ChunkType.FORWARD_TSN:
                self._receiver.on_forward(ForwardTsn.decode(chunk))
            case ChunkType.RE_CONFIG:
                for response in self._resets.receive(chunk, self._receiver, now):
                    self._reply(response)
            case ChunkType.HEARTBEAT if len(chunk.value) + 4 <= self._path.most:
                self._reply(Chunk(ChunkType.HEARTBEAT_ACK, 0, chunk.value))
            case ChunkType.HEARTBEAT_ACK if state < State.SHUTDOWN_SENT:
                self._path.on_heartbeat_ack(chunk)
                if chunk.value[4:] == self._nonce:
                    self._retry.stop()
            case ChunkType.SHUTDOWN:
                self._sender.on_shutdown(Reader(chunk.value).uint(4), now)
                self._stopping = True
                if state >= State.SHUTDOWN_SENT:
                    self._enter(State.SHUTDOWN_ACK_SENT, retry=True)
                else:
                    self._enter(State.SHUTDOWN_RECEIVED)
            case ChunkType.SHUTDOWN_ACK if state >= State.SHUTDOWN_SENT:
                self._close(SHUT_DOWN, Chunk(ChunkType.SHUTDOWN_COMPLETE))
            case ChunkType.SHUTDOWN_COMPLETE if state is State.SHUTDOWN_ACK_SENT:
                self._close(SHUT_DOWN_BY_PEER)

    def _on_out_of_the_blue(self, packet: Packet, now: float) -> None:
        """The few packets that are valid without our tag, or after the end (§8.4, §8.5.1)."""
        chunk = packet.chunks[0]
        if (packet.destination_port, packet.source_port) != self._ports:
            raise DecodeError("wrong ports")
        if self.reason:
            if chunk.type == ChunkType.SHUTDOWN_ACK:
                self._reply(Chunk(ChunkType.SHUTDOWN_COMPLETE, REFLECTED), packet.tag)
        elif chunk.type == ChunkType.INIT and not packet.tag and len(packet.chunks) == 1:
            self._on_init(Init.decode(chunk))
        elif chunk.type == ChunkType.COOKIE_ECHO:
            self._restart(packet, now)
        elif not (self._running and chunk.flags & REFLECTED and packet.tag == self._peer.tag):
            raise DecodeError("wrong verification tag")
        elif chunk.type == ChunkType.ABORT:
            self._close(abort_reason(chunk))
        elif chunk.type == ChunkType.SHUTDOWN_COMPLETE and self.state is State.SHUTDOWN_ACK_SENT:
            self._close(SHUT_DOWN_BY_PEER)

    def _restart(self, packet: Packet, now: float) -> None:
        """The peer has lost its state: go on as a new association (§5.2.4 A)."""
        new = self._handshake.successor
        peer = new and packet.tag == new.local.tag and new.on_cookie(packet.chunks[0].value)
        if not (new and peer) or self.state is State.SHUTDOWN_ACK_SENT:
            raise DecodeError("wrong verification tag")
        self._handshake, self._running = new, False
        self._incoming = Envelope(*self._ports[::-1], new.local.tag)
        self._discard()
        self._reassembly.clear()
        self._learn_peer(peer)
        # Until the event is read, whatever is sent was meant for the old association.
        self.streams = 0
        self._establish(Restarted())
        self.receive(packet.encode(), now)

    def _reply(self, chunk: Chunk, tag: int | None = None) -> None:
        if len(self._replies) < MAX_REPLIES:
            packet = Packet(*self._ports, self._peer.tag if tag is None else tag, (chunk,))
            self._replies.append(packet.encode())

    def _learn_peer(self, peer: Init) -> None:
        """Happens twice if the peer answers our INIT and then sends its own (§5.2.4 B)."""
        tsn = self._handshake.local.tsn
        if not self._running:
            self.streams = peer.streams[1]
            self._lost += self._outbox.restrict(self.streams)
            self._sender = Sender(self.config, self._outbox, tsn, peer, self._path, self._rtt)
        self._peer, self._running = peer, True
        self._outgoing = Envelope(*self._ports, peer.tag)
        self._receiver = Receiver(self.config, self._reassembly, peer.tsn, self._path.most)
        self._receiver.backlog = self._backlog
        self._resets = Resets(self._events, tsn, peer)

    def _establish(self, event: Event | None = None) -> None:
        self._enter(State.SHUTDOWN_PENDING if self._stopping else State.ESTABLISHED)
        self._events.append(event or Established())

    def _enter(self, state: State, *, retry: bool = False) -> None:
        self.state = state
        self._retry.stop()
        self._retry.due = retry

    def _close(self, reason: Reason, last_chunk: Chunk | None = None) -> None:
        if self.reason:
            return
        reason = self._judge(reason)
        self._replies.clear()
        if self._running:
            if last_chunk:
                self._reply(last_chunk)
            del self._sender, self._receiver, self._resets
        self._discard()
        self.reason, self._running, self._stopping = reason, False, True
        self._enter(State.CLOSED)
        self._events.append(Closed(reason))


# Looking up a member of an enum costs as much as a call.
_NEW, _ESTABLISHED = State.NEW, State.ESTABLISHED
_SACK, _KNOWN = ChunkType.SACK.value, frozenset(ChunkType)
