"""DATA on its way: fragments, SACKs, loss and retransmission (RFC 9260 §6, RFC 3758 §3.5).

Packets are numbered as they leave. A chunk is lost once a packet sent three later has arrived, or
any later one has and its own SACK is overdue. That is §7.2.4's rule, made to work also for a
retransmission and at the end of a burst. When nothing at all is acknowledged, the first timeout
only repeats one packet, so it can be as short as a round trip; the second is T3-rtx proper.

So short a timer fires before every SACK once the round trip has grown, and Karn's rule then leaves
nothing to measure. But the peer reports the needless copy as a duplicate (RFC 3708), which both
times the path and takes back the smaller window.
"""

import math
from collections import OrderedDict
from heapq import heappop, heappush
from operator import attrgetter

from warp.rtt import RttEstimator
from warp.sctp.chunks import BEGINNING, DATA_HEADER, END, IMMEDIATE, UNORDERED, Init, SackFields
from warp.sctp.config import SctpConfig
from warp.sctp.congestion import Congestion
from warp.sctp.events import Violation
from warp.sctp.forward import ForwardPoint
from warp.sctp.outbox import Outbox, Outgoing
from warp.sctp.packet import PADDING, TSN_MASK, ChunkType, unwrap
from warp.sctp.pmtu import PathMtu
from warp.sctp.spares import Spares
from warp.sctp.timer import MAX_TIMEOUT, backed_off, overdue

MAX_OUTSTANDING = 8192
"""Chunks beyond the peer's cumulative TSN."""
BULK = 256 << 10
"""Bytes acknowledged without a pause, after which chunks fill a packet, as that is faster."""

_REORDERING = 3
_MAX_REPEATED = 8
_MIN_T3 = 0.1
"""Seconds. A peer that pauses for less, as any process may, does not collapse the window."""
_HEADER = DATA_HEADER.size
_pack_header = DATA_HEADER.pack
_bundle_size = attrgetter("bundle.size")


class _Bundle:
    """What the chunks of one packet share."""

    __slots__ = ("size",)
    size: int
    """Set once the packet is full."""


class _Sent:
    __slots__ = ("abandoned", "bundle", "message", "packet", "retransmits", "time", "wire")

    def __init__(
        self, message: Outgoing, wire: bytes, packet: int, time: float, bundle: _Bundle
    ) -> None:
        self.bundle = bundle
        self.message = message
        self.wire = wire
        self.packet = packet
        self.time = time
        self.retransmits = 0
        self.abandoned = False


class Sender:
    """A chunk gets its TSN when it first leaves. From then until the cumulative TSN passes it, it
    is in flight, lost and waiting to go again, acknowledged in a gap block, or abandoned."""

    __slots__ = (
        "_arrived",
        "_bulk",
        "_bundle",
        "_chunks",
        "_flight",
        "_forward",
        "_gap_acked",
        "_guessed",
        "_last_sent",
        "_latest_rtt",
        "_least_timeout",
        "_loss_time",
        "_lost",
        "_outbox",
        "_packet",
        "_partial",
        "_path",
        "_peer_window",
        "_probe",
        "_repeated",
        "_rtt",
        "_spare_due",
        "_t3",
        "_t3_started",
        "_timed",
        "_timeouts",
        "_unmeasured",
        "_urgent",
        "acknowledged",
        "congestion",
        "cumulative",
        "in_flight",
        "next_tsn",
        "outstanding",
        "spares",
        "waiting_since",
    )

    def __init__(
        self,
        config: SctpConfig,
        outbox: Outbox,
        tsn: int,
        peer: Init,
        path: PathMtu,
        rtt: RttEstimator,
    ) -> None:
        self._outbox = outbox
        self._path = path
        self._bulk = 0
        self._bundle = _Bundle()
        self.spares = Spares(config.spare_copies)
        self._rtt = rtt
        self._least_timeout = config.data_timeout
        self._partial = ChunkType.FORWARD_TSN in peer.extensions
        self._peer_window = peer.window
        self.congestion = Congestion(config, path.most)
        self.next_tsn = tsn
        self.cumulative = tsn - 1
        self.in_flight = 0
        self.outstanding = 0
        """Bytes of the chunks beyond the cumulative TSN."""
        self.acknowledged = False
        self.waiting_since = math.inf
        """Since when the peer has owed us a SACK."""
        self._chunks: dict[int, _Sent] = {}
        """Every TSN beyond the cumulative one."""
        self._forward = ForwardPoint(self._chunks, self.cumulative, path)
        self._flight: OrderedDict[int, _Sent] = OrderedDict()
        """Those thought to be on the path, in the order of their last transmission."""
        self._lost: list[int] = []
        """A heap of TSNs to send again. Those acknowledged meanwhile are skipped."""
        self._gap_acked = 0
        """Bit n stands for the TSN `cumulative + n`."""
        self._packet = self._arrived = self._timed = self._probe = self._timeouts = 0
        self._urgent = self._spare_due = False
        self._t3 = self._t3_started = self._loss_time = self._last_sent = math.inf
        self._guessed = math.inf
        """When the timer started, if the round trip was only a guess then."""
        self._latest_rtt = 0.0
        self._repeated: dict[int, float] = {}
        """The TSNs that timeouts have sent again, and when, until a later packet arrives."""
        self._unmeasured = 0
        """Flights that have ended in T3-rtx since the round trip was last measured."""

    def is_idle(self) -> bool:
        return not (self._chunks or self._outbox.queues)

    def next_deadline(self) -> float:
        if self._guessed < math.inf and self._rtt.measured:
            # A server's early data leaves before DTLS has timed the path.
            self._t3 = min(self._t3, self._guessed + self._rtt.timeout)
            self._guessed = math.inf
        deadline = self._t3 if self._t3 < self._loss_time else self._loss_time
        return self.spares.sooner(deadline)

    def fill(self, room: int, now: float, early: bool) -> bytes:
        """The chunks to send now in one packet that has `room` bytes left."""
        if not (self._outbox.queues or self._lost or self._forward.due):
            return self._spare(room, now) if self._spare_due else b""
        parts: list[bytes] = []
        # After T3-rtx one packet at a time is in flight, however small (§7.2.3).
        has_window = self.in_flight < (self.congestion.window if self._timeouts < 2 else 1)
        if has_window or self._urgent:
            self._packet += 1
            self._bundle = _Bundle()
            if self._lost:
                room = self._add_lost(parts, room, now)
            if has_window and not self._lost:
                room = self._add_new(parts, room, now, early)
            if parts:
                self._urgent = self._spare_due = False
                self._last_sent, self._bundle.size = now, self._path.room - room
                # After a second timeout in a row the path may be dead, and back-off comes first.
                small = not self._outbox.queues and self.in_flight <= self._path.base
                if small and not early and self._timeouts < 2:
                    self.spares.on_sent(now, self._rtt.smoothed)
                else:
                    self.spares.cancel()
            else:
                self._packet -= 1
        if self._forward.due and not early:
            forward = self._forward.take(self.cumulative, room, now + self._rtt.smoothed)
            if forward:
                parts.insert(0, forward)
        if parts and self._t3 == math.inf:
            self.waiting_since = now
            self._restart_timer(now)
        return b"".join(parts)

    def on_sack(self, sack: SackFields, now: float) -> None:
        cumulative, window, blocks, duplicates = sack
        cumulative = unwrap(cumulative, self.cumulative)
        if cumulative < self.cumulative:
            return
        if cumulative >= self.next_tsn:
            raise Violation("a SACK acknowledges data that was never sent")
        if duplicates and self._repeated:
            self._on_duplicates(duplicates, now)
        flight, advanced = self.in_flight, cumulative > self.cumulative
        arrived = self._take_cumulative(cumulative) if advanced else []
        if blocks:
            arrived += self._take_blocks(blocks)
        was_closed, self._peer_window = self._peer_window < self._path.room, window
        if arrived:
            self._on_arrival(arrived, flight, now)
        if self._arrived and self._flight:
            self._detect_losses(now)
        if not self._chunks:
            self._stop_timers()
        elif advanced or arrived:
            self._timeouts, self.waiting_since = 0, now
            self._restart_timer(now)
        elif was_closed:
            # The peer may keep its window shut for as long as it answers (§6.1 A).
            self.waiting_since = now
            if window >= self._path.room:
                self._timeouts = 0
                self._lose_flight(now)
                self._restart_timer(now)
        if advanced or arrived:
            self.acknowledged = True
        if self._partial and self._chunks:
            self._forward.advance(self.cumulative, repeat=now >= self._forward.repeat_time)

    def on_shutdown(self, cumulative: int, now: float) -> None:
        """SHUTDOWN acknowledges like a SACK that says nothing of gaps or the window (§9.2)."""
        self.on_sack((cumulative, self._peer_window, (), ()), now)

    def on_verified(self, now: float) -> None:
        """The SACK for early data comes right behind the peer's Finished, or something is lost.
        Timeouts until now measured the handshake, and say nothing of congestion."""
        if self._timeouts:
            self._repeated, self._unmeasured = {}, 0
            self.on_path_change(now)
        elif 0 < self.in_flight <= self._path.base:
            self.spares.on_sent(now, self._rtt.smoothed, overdue=True)

    def on_path_change(self, now: float) -> None:
        """Start afresh (RFC 8261 §6.1). If the old path had gone silent, resend without delay."""
        self.congestion.start(self._packet)
        self._bulk = 0
        if self._timeouts:
            self._timeouts = self._probe = 0
            self._lose_flight(now)
            self._restart_timer(now)
            self._forward.advance(self.cumulative, repeat=True)

    def on_path_alive(self, now: float) -> None:
        if self._t3 < math.inf and overdue(now - self._t3_started, self._rtt):
            self._t3 = min(self._t3, now)

    def handle_timeout(self, now: float) -> None:
        if now >= self.spares.sooner(math.inf):
            self.spares.spend(now, self._rtt.smoothed)
            self._spare_due = True
        if now >= self._loss_time:
            self._detect_losses(now)
        if now >= self._t3:
            self._timeouts += 1
            self._unmeasured += self._timeouts == 2
            if not self._repeated:
                self.congestion.on_silence()
            if self._timeouts == 1:
                self._send_probe(now)
            else:
                self._on_t3(now)
            self._restart_timer(now)
            self._forward.advance(self.cumulative, repeat=True)

    def _spare(self, room: int, now: float) -> bytes:
        """Copies leave the timers and the flight as they are, but cannot be timed (§6.3.1 C5)."""
        chunks = [chunk for chunk in self._flight.values() if chunk.message.reliable]
        wire = b"".join([chunk.wire for chunk in chunks])
        self._spare_due = False
        if len(wire) > min(room, self._path.base):
            return b""
        for chunk in chunks:
            chunk.retransmits += 1
        self._repeated = dict.fromkeys(self._repeated, now)
        return wire

    def _add_new(self, parts: list[bytes], room: int, now: float, early: bool) -> int:
        outbox, whole_room = self._outbox, self._path.room
        if not self._chunks and now - self._last_sent > _MIN_T3:
            self.congestion.on_idle(int((now - self._last_sent) / max(self._rtt.timeout, _MIN_T3)))
            self._bulk = 0
        largest = (whole_room if self._bulk >= BULK else self._path.base) - _HEADER
        while outbox.queues and room > _HEADER:
            if (message := outbox.current or outbox.peek(early)) is None:
                break
            data, offset, tsn = message.data, message.offset, self.next_tsn
            if now > message.expires and self._partial:
                self._abandon(message)
                continue
            size, flags = len(data) - offset, END
            if not offset and (needed := size + _HEADER * -(-size // largest)) > room:
                # A message that may be given up spans as few packets as it can.
                whole = needed <= whole_room or (parts and not message.reliable)
                # An early packet may be short of room, and no other may follow it.
                if whole and (parts or not early):
                    break
            if size > largest or size > room - _HEADER:
                size, flags = largest if largest < room - _HEADER else room - _HEADER, 0
            # With nothing outstanding, one chunk may probe a closed window (§6.1 A).
            credit = self._peer_window - self.in_flight - size
            if (credit < 0 and self._chunks) or len(self._chunks) >= MAX_OUTSTANDING:
                break
            if not offset:
                flags |= BEGINNING
                self._begin(message)
            if not message.ordered:
                flags |= UNORDERED
            stream = message.stream
            self.next_tsn = tsn + 1
            message.last_tsn = stream.last_tsn = tsn
            outbox.consume(message, size)
            # Nothing follows that would draw the SACK, so ask for it (§3.3.1).
            if early or not outbox.queues or credit < largest or self._timeouts:
                flags |= IMMEDIATE
            header = _pack_header(
                0,
                flags,
                _HEADER + size,
                tsn & TSN_MASK,
                stream.id,
                message.sequence,
                message.protocol,
            )
            wire = header + data[offset : offset + size] + PADDING[size & 3]
            length = len(wire)
            room -= length
            chunk = _Sent(message, wire, self._packet, now, self._bundle)
            self._chunks[tsn] = self._flight[tsn] = chunk
            self.in_flight += length
            self.outstanding += length
            parts.append(wire)
        return room

    def _begin(self, message: Outgoing) -> None:
        """A message gets its number only now, so one that expires unsent leaves no hole."""
        message.first_tsn = self.next_tsn
        if message.ordered:
            stream = message.stream
            message.sequence = stream.sequence
            stream.sequence = (stream.sequence + 1) & 0xFFFF

    def _add_lost(self, parts: list[bytes], room: int, now: float) -> int:
        while self._lost:
            tsn = self._lost[0]
            chunk = self._chunks.get(tsn)
            if chunk and not (chunk.abandoned or self._gap_acked >> (tsn - self.cumulative) & 1):
                if self._exhausted(chunk, now):
                    self._abandon(chunk.message)
                elif len(chunk.wire) > room and room < self._path.room:
                    break  # Alone it goes all the same, since it cannot be made smaller.
                elif tsn not in self._flight:
                    wire = chunk.wire = bytes([0, chunk.wire[1] | IMMEDIATE]) + chunk.wire[2:]
                    chunk.retransmits += 1
                    chunk.packet, chunk.time, chunk.bundle = self._packet, now, self._bundle
                    if self._timeouts and not parts:
                        self._note_repeat(tsn, now)
                    self._flight[tsn] = chunk
                    self.in_flight += len(wire)
                    room -= len(wire)
                    parts.append(wire)
                    if tsn == self.cumulative + 1:
                        self._restart_timer(now)
            heappop(self._lost)
        return room

    def _take_cumulative(self, cumulative: int) -> list[_Sent]:
        """Forget the chunks up to this one. Returns those that were in flight."""
        arrived, tsn = [], self.cumulative
        while tsn < cumulative:
            tsn += 1
            chunk = self._chunks.pop(tsn)
            self.outstanding -= len(chunk.wire)
            if tsn == chunk.message.last_tsn and not chunk.message.data:
                self._outbox.on_delivered(chunk.message)
            if self._flight.pop(tsn, None) is not None:
                self.in_flight -= len(chunk.wire)
                arrived.append(chunk)
        self._gap_acked >>= cumulative - self.cumulative
        self.cumulative = cumulative
        return arrived

    def _take_blocks(self, blocks: tuple[tuple[int, int], ...]) -> list[_Sent]:
        """Each chunk is visited once, however many SACKs repeat its block."""
        covered, outstanding = 0, len(self._chunks)
        for first, last in blocks:
            if 0 < first <= last <= outstanding:
                covered |= (2 << last) - (1 << first)
        fresh = covered & ~self._gap_acked
        self._gap_acked |= fresh
        arrived = []
        while fresh:
            offset = fresh.bit_length() - 1
            fresh ^= 1 << offset
            if chunk := self._leave_flight(self.cumulative + offset):
                arrived.append(chunk)
        return arrived

    def _stop_timers(self) -> None:
        self._t3 = self._loss_time = self._guessed = self.waiting_since = math.inf
        self._timeouts = 0
        self.spares.cancel()
        # An emptied dict keeps its largest size until it is cleared.
        self._chunks.clear()
        self._flight.clear()
        self._lost.clear()

    def _leave_flight(self, tsn: int) -> _Sent | None:
        if chunk := self._flight.pop(tsn, None):
            self.in_flight -= len(chunk.wire)
        return chunk

    def _on_arrival(self, arrived: list[_Sent], flight: int, now: float) -> None:
        newest = None
        for chunk in arrived:
            # A SACK that comes too soon for a retransmission is for the original.
            if (newest is None or chunk.packet > newest.packet) and (
                not chunk.retransmits or now - chunk.time >= self._rtt.smoothed / 2
            ):
                newest = chunk
        if newest is None:
            return
        if newest.packet > self._arrived:
            self._arrived = newest.packet
        self._path.on_arrival(map(_bundle_size, arrived))
        self._bulk += flight - self.in_flight
        if not newest.retransmits:
            self._measure(newest, now)
        elif newest.packet == self._probe:
            self.congestion.on_loss(self._probe - 1, self._packet)
        self.congestion.on_ack(flight - self.in_flight, flight, newest.packet, self._rtt.smoothed)

    def _measure(self, chunk: _Sent, now: float) -> None:
        """Once a round trip (§6.3.1 C4). The first data may have waited for the DTLS handshake."""
        self._latest_rtt, self._unmeasured = now - chunk.time, 0
        if self._repeated and chunk.time > max(self._repeated.values()):
            self._repeated = {}
        if chunk.packet > self._timed:
            self._timed = self._packet
            if self.acknowledged or not self._rtt.measured:
                self._sample(self._latest_rtt)

    def _sample(self, rtt: float) -> None:
        """A SACK that comes after an outage times the outage. Taken whole, that would put the
        next retransmission past the association's time limit."""
        if rtt > MAX_TIMEOUT / 2:
            rtt = min(rtt, max(MAX_TIMEOUT / 2, 2 * self._rtt.smoothed))
        self._rtt.sample(rtt)

    def _note_repeat(self, tsn: int, now: float) -> None:
        if len(self._repeated) >= _MAX_REPEATED:
            self._repeated = {}
            self.congestion.on_gap()
        self._repeated[tsn] = now

    def _on_duplicates(self, duplicates: tuple[int, ...], now: float) -> None:
        """Whichever copy this SACK answers, the path takes at least as long as since the last."""
        for tsn, sent in self._repeated.items():
            # Unless an earlier SACK had it, that SACK may be what was lost.
            if tsn <= self.cumulative and tsn & TSN_MASK in duplicates:
                self.congestion.undo()
                if now - sent > self._rtt.smoothed:
                    self._latest_rtt, self._unmeasured = now - sent, 0
                    self._sample(now - sent)
                    if self._chunks:
                        self._restart_timer(now)

    def _detect_losses(self, now: float) -> None:
        self._loss_time = math.inf
        while self._flight:
            tsn, chunk = next(iter(self._flight.items()))
            if chunk.packet >= self._arrived:
                return
            if chunk.packet > self._arrived - _REORDERING:
                due = chunk.time + 1.25 * max(self._rtt.smoothed, self._latest_rtt) + 0.001
                if now < due:
                    self._loss_time = due
                    return
            self.congestion.on_gap()
            # The first retransmission does not wait for the smaller window (§7.2.4 step 3).
            self._urgent |= self.congestion.on_loss(chunk.packet, self._packet)
            self._lose(tsn, now)

    def _lose(self, tsn: int, now: float) -> None:
        self.spares.lossy = True
        chunk = self._leave_flight(tsn)
        if chunk and self._path.on_loss(chunk.bundle.size, chunk.time, now):
            self._bulk = 0
        if chunk and self._exhausted(chunk, now):
            self._abandon(chunk.message)
        elif chunk:
            heappush(self._lost, tsn)

    def _lose_flight(self, now: float) -> None:
        self._loss_time = math.inf
        for tsn in list(self._flight):
            self._lose(tsn, now)

    def _send_probe(self, now: float) -> None:
        """Repeat the last packet, whose SACK will show what else is missing."""
        tail = []
        for tsn, chunk in reversed(self._flight.items()):
            if chunk.packet < self._packet:
                break
            if not self._exhausted(chunk, now):
                tail.append(tsn)
        for tsn in tail:
            self._lose(tsn, now)
        self._urgent = bool(self._lost)
        self._probe = self._packet + 1 if tail and self._peer_window >= self._path.room else 0

    def _on_t3(self, now: float) -> None:
        if self._peer_window >= self._path.room:
            self.congestion.on_timeout(self._packet)
        self._lose_flight(now)
        if self._gap_acked & 2:
            # The peer had the next TSN and does not count it: it has dropped it again (§6.2.1).
            self._gap_acked = 0
            self._lost = sorted(self._chunks)

    def _restart_timer(self, now: float) -> None:
        timeout = self._rtt.timeout
        if self._least_timeout:
            timeout = backed_off(max(timeout, self._least_timeout), self._timeouts)
        elif self._timeouts:
            timeout = backed_off(max(timeout, _MIN_T3), self._timeouts - 1)
        elif self._unmeasured > 1:
            # For a peer that reports no duplicates, the back-off stays until a sample (§6.3.1 C5).
            timeout = backed_off(max(timeout, _MIN_T3), self._unmeasured - 1)
        self._t3, self._t3_started = now + timeout, now
        self._guessed = math.inf if self._rtt.measured or self._timeouts else now

    def _exhausted(self, chunk: _Sent, now: float) -> bool:
        message = chunk.message
        return self._partial and (chunk.retransmits >= message.retransmits or now > message.expires)

    def _abandon(self, message: Outgoing) -> None:
        """Give up all of a message (RFC 3758 §3.5 A3)."""
        begun = message.offset > 0
        if message.data:
            if begun:
                # One TSN stands for the unsent rest, so that the peer drops the part it has.
                message.last_tsn = message.stream.last_tsn = self.next_tsn
                self._chunks[self.next_tsn] = _Sent(message, b"", 0, 0.0, self._bundle)
                self.next_tsn += 1
            self._outbox.consume(message, len(message.data) - message.offset)
        if begun:
            for tsn in range(max(message.first_tsn, self.cumulative + 1), message.last_tsn + 1):
                self._leave_flight(tsn)
                self._chunks[tsn].abandoned = True
            self._forward.advance(self.cumulative, repeat=False)
