"""The media plane: all that lies between an application's RTP and a transport's datagrams.

Every packet of a connected call takes the same steps, once: find its candidate pair, unprotect it,
tell ICE that the pair is alive, and give it to its stream. Only the hand-over differs. On a settled
transport, which is most of a call, the result goes straight back to the caller. Otherwise it waits
its turn in a queue, and the caller must poll.

`MediaPlane` numbers and reports on the streams of a `Session`. aiortc does that itself, so its
class uses only `send_numbered`.
"""

import os
from collections import defaultdict
from functools import partial

from warp.events import MediaReceived, ReportsReceived
from warp.ice import Pair
from warp.rtp import CallStats, RtpPacket, Srtp, Streams
from warp.rtp.history import History
from warp.transport import Transport
from warp.wire import Address, Datagram, Entropy

_RTCP_TYPES = frozenset(range(192, 224))
"""Second bytes that are not RTP's (RFC 5761 §4)."""
_AIORTC_HISTORY = 128
_new = tuple.__new__
"""Makes a named tuple in half the time of its constructor."""


class MediaPlane:
    __slots__ = (
        "_milestones",
        "_numbered",
        "_srtp",
        "_transport",
        "bytes_received",
        "bytes_sent",
        "streams",
    )

    def __init__(
        self,
        transport: Transport,
        milestones: dict[str, float],
        cname: str = "",
        entropy: Entropy = os.urandom,
    ) -> None:
        self.streams = Streams(cname, entropy, transport.rtt)
        self.bytes_sent = self.bytes_received = 0
        """Of the call's datagrams. The session adds those that do not pass here."""
        self._transport = transport
        self._milestones = milestones
        self._srtp: Srtp | None = None
        self._numbered: dict[bytes, History] = defaultdict(partial(History, _AIORTC_HISTORY))

    def receive(
        self, data: bytes, remote: Address, local: Address, now: float
    ) -> tuple[MediaReceived | ReportsReceived | bool, bool]:
        """Take SRTP or SRTCP. Gives its event, or else whether it is this call's at all; and
        whether it has left nothing to poll."""
        transport = self._transport
        pair = transport.media_pair(remote, local)
        srtp = pair and (self._srtp or self._make_srtp())
        if not (pair and srtp and len(data) > 1):
            # The transport keeps what overtakes the handshake, and gives it to `take_rtp` later.
            return transport.receive(data, remote, local, now), False
        rtcp = data[1] in _RTCP_TYPES
        packet = srtp.unprotect_rtcp(data) if rtcp else srtp.unprotect_rtp(data)
        if packet is None:
            transport.dropped += 1
            return False, False
        self.bytes_received += len(data)
        settled = transport.on_traffic(pair, now)
        if rtcp:
            return self.take_rtcp(packet, now), False
        due = self.streams.due
        return self.take_rtp(packet, now) or True, settled and due == self.streams.due

    def take_rtp(self, packet: bytes, now: float) -> MediaReceived | None:
        media = self.streams.receive_rtp(packet, now)
        if media is None:
            return None
        if "media" not in self._milestones:
            self._milestones["media"] = now
        return MediaReceived(*media)

    def take_rtcp(self, packet: bytes, now: float) -> ReportsReceived:
        event = ReportsReceived(self.streams.receive_rtcp(packet, now))
        for data, protected in self.streams.poll_resends():
            if srtp := self._writable(early=False):
                self._transport.send_protected(data if protected else srtp.protect_rtp(data))
        return event

    def stats(self) -> CallStats:
        sources, rtt = self.streams.inbound.values(), self._transport.rtt
        reported = (s.rtt for s in self.streams.outbound.values() if s.rtt is not None)
        return CallStats(
            rtt=min(reported, default=rtt.smoothed if rtt.measured else None),
            bytes_sent=self.bytes_sent,
            bytes_received=self.bytes_received,
            packets_received=sum(source.packets for source in sources),
            packets_lost=sum(max(source.lost, 0) for source in sources),
            jitter=max((source.jitter for source in sources), default=0.0),
        )

    def settled(self) -> Pair | None:
        """The path, if a packet on it would leave nothing to poll."""
        return None if self.streams.due is None else self._transport.settled()

    def seal_frame(
        self, mid: str, payload: bytes, now: float, samples: int | None, marker: bool
    ) -> Datagram | None:
        """The frame's datagram, if it may leave at once; then there is nothing to poll."""
        streams, srtp = self.streams, self._srtp
        # The first packet after a report sets the timer, which the driver learns by polling.
        if streams.due is None or srtp is None or (path := self._transport.settled()) is None:
            return None
        packet = streams.send_frame(mid, payload, now, samples=samples, marker=marker)
        if packet is None:
            return None
        data = self._protect(srtp, packet) if streams.unsealed else srtp.protect_rtp(packet)
        self.bytes_sent += len(data)
        return _new(Datagram, (now, path.local, path.remote, data))

    def send_frame(
        self, mid: str, payload: bytes, now: float, samples: int | None, marker: bool, early: bool
    ) -> bool:
        srtp = self._writable(early)
        data = srtp and self.streams.send_frame(mid, payload, now, samples=samples, marker=marker)
        if srtp and data:
            self._transport.send_protected(self._protect(srtp, data), early=early)
        return bool(data)

    def send_packet(self, mid: str, packet: RtpPacket, now: float, early: bool) -> bool:
        srtp = self._writable(early)
        data = srtp and self.streams.send_packet(mid, packet, now)
        if srtp and data:
            self._transport.send_protected(self._protect(srtp, data), early=early)
        return bool(data)

    def send_rtcp(self, packet: bytes, early: bool = False) -> bool:
        if srtp := self._writable(early):
            self._transport.send_protected(srtp.protect_rtcp(packet), early=early)
        return srtp is not None

    def send_numbered(self, packet: bytes, early: bool) -> bool:
        """Send RTP or RTCP as it is. SRTP will not use a nonce twice, so a packet that is given
        again, in answer to a NACK, goes as the bytes that were protected the first time."""
        if packet[1] in _RTCP_TYPES:
            return self.send_rtcp(packet, early)
        if srtp := self._writable(early):
            history = self._numbered[packet[8:12]]
            data = history.find(int.from_bytes(packet[2:4]))
            if data is None or data[4:8] != packet[4:8]:
                history.add(data := srtp.protect_rtp(packet))
            self._transport.send_protected(data, early=early)
        return srtp is not None

    def next_deadline(self) -> float | None:
        return self.streams.due if self._transport.connected else None

    def handle_timeout(self, now: float) -> None:
        while self._transport.connected and (report := self.streams.poll_rtcp(now)):
            self.send_rtcp(report)

    def _protect(self, srtp: Srtp, packet: bytes) -> bytes:
        data = srtp.protect_rtp(packet)
        if kept := self.streams.unsealed:
            kept.protected, self.streams.unsealed = data, None
        return data

    def _writable(self, early: bool) -> Srtp | None:
        transport = self._transport
        if transport.confidential or (early and transport.early_writable):
            return self._srtp or self._make_srtp()
        return None

    def _make_srtp(self) -> Srtp | None:
        self._srtp = self._transport.srtp
        return self._srtp
