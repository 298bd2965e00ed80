"""The RTP streams of one call: which section a packet belongs to, its header, and its repair."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING

from warp.rtp.arrivals import Arrivals
from warp.rtp.events import MediaReceived, ReportsReceived
from warp.rtp.extensions import ONE_BYTE, element, read_elements, write_block
from warp.rtp.flow import MAX_PACKET_SIZE, MediaFlow
from warp.rtp.opus import USE_AUDIO, check_frame, opus_samples
from warp.rtp.packet import EXTENSION, HEADER, VERSION, RtpPacket
from warp.rtp.repair import Losses
from warp.rtp.reports import Reporter
from warp.rtp.rtcp import Feedback, ReceiverReport, SenderReport, decode_rtcp
from warp.rtp.section import Section
from warp.rtp.sources import Inbound, Outbound
from warp.rtp.stats import TrackStats
from warp.rtt import RttEstimator
from warp.wire import DecodeError, Entropy

if TYPE_CHECKING:
    from warp.negotiation import MediaAgreement

MAX_UNSIGNALLED = 32
"""Streams whose SSRC is in no description. A further one replaces the oldest."""

_MAX_PAYLOAD = MAX_PACKET_SIZE - HEADER.size
_new = tuple.__new__


class Streams:
    """The RTP streams of a `Session`, which keeps their statistics up to date."""

    def __init__(
        self,
        flow: MediaFlow,
        cname: str,
        milestones: dict[str, float],
        entropy: Entropy = os.urandom,
        rtt: RttEstimator | None = None,
    ) -> None:
        self.outbound: dict[str, Outbound] = {}
        """The stream that we send in each section, by mid."""
        self.inbound: dict[int, Inbound] = {}
        """The streams that we receive, by SSRC."""
        self.dropped = 0
        """How many received packets were malformed, or wanted by no section."""
        self._due = math.inf
        """When RTCP is next due. No timer runs while no media flows."""
        self._flow = flow
        self._milestones = milestones
        self._entropy = entropy
        self._rtt = rtt or RttEstimator()
        self._reporter = Reporter(cname, entropy)
        self._sections: dict[str, Section] = {}
        self._by_ssrc: dict[int, Section] = {}
        self._by_type: dict[int, Section] = {}
        self._by_rtx_ssrc: dict[int, Inbound] = {}
        self._mid_ids: frozenset[int] = frozenset()
        self._unsignalled: list[int] = []
        self._transport_sequence = 0

    def _configure(self, media: Iterable[MediaAgreement]) -> None:
        """Apply a negotiation. Streams that it keeps go on with their numbers and counts."""
        self._sections = sections = {m.mid: Section(m, self._sender(m)) for m in media}
        self.outbound = {mid: section.sender for mid, section in sections.items()}
        # A sender stops naming its section once we have reported on it, so these must stay too.
        old, signalled = self.inbound, {s for m in sections.values() for s in m.agreed.remote_ssrcs}
        self._unsignalled = [
            ssrc
            for ssrc in self._unsignalled
            if old[ssrc].mid in sections and ssrc not in signalled
        ]
        self.inbound, self._by_rtx_ssrc = {ssrc: old[ssrc] for ssrc in self._unsignalled}, {}
        for mid, section in sections.items():
            for ssrc in section.agreed.remote_ssrcs:
                known = old.get(ssrc)
                fresh = Inbound(mid, ssrc, section.sender.clock_rate)
                self.inbound[ssrc] = known if known and known.mid == mid else fresh
            for ssrc, rtx_ssrc in section.agreed.remote_rtx_ssrcs:
                self._by_rtx_ssrc[rtx_ssrc] = self.inbound[ssrc]
        for source in self.inbound.values():
            sections[source.mid].latest = source
        # The peer chooses the number of sections, so no packet's cost may depend on it.
        self._by_ssrc = {section.sender.ssrc: section for section in sections.values()}
        self._by_type = _index_payload_types(sections.values())
        self._mid_ids = frozenset(s.mid_id for s in sections.values() if s.mid_id)
        if sections:
            self._flow.read_rtp, self._flow.read_rtcp = self._receive_rtp, self._receive_rtcp

    def _send_frame(
        self, mid: str, payload: bytes, now: float, samples: int | None, marker: bool, early: bool
    ) -> bool:
        """Send a frame in a packet of the section's first codec."""
        section = self._sections.get(mid)
        if section is None or not section.agreed.send or not self._flow.may_send(early):
            return False
        sender, size = section.sender, len(payload)
        if size > _MAX_PAYLOAD or (samples is None and not (section.opus and sender.packets)):
            _check(section, payload, samples)
        if samples is None:
            samples = opus_samples(payload)
        if sender.number_frame(samples, now, marker and section.audio) and section.audio:
            marker = True
        numbers = sender.sequence, sender.timestamp
        self._send(section, section.payload_type | marker << 7, numbers, payload, (), None, now)
        return True

    def _send_packet(self, mid: str, packet: RtpPacket, now: float, early: bool) -> bool:
        """Send a packet as part of our stream, unless it is a duplicate.

        Its payload type must be one of the section's, unless the section has only one. Its header
        extension is replaced by ours, which keeps its `audio_level`.
        """
        section = self._sections.get(mid)
        if section is None or not section.agreed.send or not self._flow.may_send(early):
            return False
        payload_type, payload, csrcs = packet.payload_type, packet.payload, packet.csrcs
        if len(section.clock_rates) == 1:
            payload_type = section.payload_type
        elif payload_type not in section.clock_rates:
            return False
        # A peer chose the size of a packet that is being forwarded, so this is no misuse.
        if 4 * len(csrcs) + len(payload) > _MAX_PAYLOAD or len(csrcs) > 15:
            return False
        numbers = section.sender.number_packet(packet, now)
        if numbers is None:
            return False
        second = payload_type | packet.marker << 7
        self._send(section, second, numbers, payload, csrcs, packet.audio_level, now)
        return True

    def request_key_frame(self, mid: str, now: float) -> None:
        """Ask the peer for a key frame, with a picture loss indication at the next timeout."""
        if sender := self.outbound.get(mid):
            for source in self.inbound.values():
                if source.mid == mid and source.packets:
                    self._reporter.add_feedback(Feedback.picture_loss(sender.ssrc, source.ssrc))
            self._wake(self._reporter.next_deadline(now))

    def _receive_rtp(self, data: bytes, now: float) -> MediaReceived | None:
        try:
            packet = RtpPacket.decode(data)
        except DecodeError:
            self.dropped += 1
            return None
        source = self.inbound.get(packet.ssrc) or self._find_source(packet)
        if source is None or not (section := self._sections[source.mid]).agreed.receive:
            self.dropped += 1
            return None
        if self._reporter.report_at is None:
            self._schedule(now)
        if extension := packet.extension:
            profile, words = extension
            if section.transport_id:
                self._read_extension(section, packet, now)
            elif len(words) == 4 and words[0] == section.level_id << 4 and profile == ONE_BYTE:
                packet.audio_level = -(words[1] & 0x7F)  # All that a browser's audio has.
            elif section.level_id:
                self._read_extension(section, packet, now)
        if packet.ssrc != source.ssrc:
            return self._receive_rtx(section, source, packet, now)
        if section.nack and not self._note(source, packet.sequence, now):
            return None
        if not source.packets:
            self._milestones.setdefault("media", now)
        source.count(packet, now)
        return _new(MediaReceived, (source.mid, packet))

    def _receive_rtcp(self, data: bytes, now: float) -> ReportsReceived | None:
        try:
            packets = decode_rtcp(data)
        except DecodeError:
            self.dropped += 1
            return None
        for packet in packets:
            if isinstance(packet, SenderReport) and (source := self.inbound.get(packet.ssrc)):
                source.take_report(packet, now)
            if isinstance(packet, SenderReport | ReceiverReport):
                for report in packet.blocks:
                    if section := self._by_ssrc.get(report.ssrc):
                        section.sender.take_block(report, now)
            elif isinstance(packet, Feedback) and (section := self._by_ssrc.get(packet.media_ssrc)):
                self._resend(section, packet.lost, now)
        return ReportsReceived(packets)

    def _handle_timeout(self, now: float) -> None:
        """Send the RTCP that is due."""
        senders, sources = self.outbound.values(), self.inbound.values()
        while now >= self._due:
            packet = self._reporter.poll(senders, sources, now)
            due = self._reporter.next_deadline(now)
            self._due = math.inf if due is None else due
            if not packet:
                break
            if senders and self._flow.may_send():
                self._flow.send(packet)

    def stats(self, mid: str) -> TrackStats:
        """The statistics of one section, in both directions."""
        if (sender := self.outbound.get(mid)) is None:
            return TrackStats()
        sources, report = [s for s in self.inbound.values() if s.mid == mid], sender.report
        return TrackStats(
            rtt=sender.rtt,
            packets_sent=sender.packets,
            bytes_sent=sender.octets,
            packets_resent=sender.resent,
            packets_received=sum(source.packets for source in sources),
            bytes_received=sum(source.octets for source in sources),
            packets_lost=sum(max(source.lost, 0) for source in sources),
            packets_repaired=sum(source.repaired for source in sources),
            jitter=max((source.jitter for source in sources), default=0.0),
            remote_packets_lost=report.packets_lost if report else None,
            remote_jitter=report.jitter / sender.clock_rate if report else None,
        )

    def _sender(self, agreed: MediaAgreement) -> Outbound:
        sender, rate = self.outbound.get(agreed.mid), agreed.codecs[0].clock_rate or 1
        if sender is None or sender.ssrc != agreed.local_ssrc:
            # Starting in the lower half keeps SRTP's rollover count from an early wrong guess.
            sequence = int.from_bytes(self._entropy(2)) >> 1
            timestamp = int.from_bytes(self._entropy(4))
            sender = Outbound(agreed.mid, agreed.local_ssrc, rate, sequence, timestamp)
            sender._rtx_sequence = sequence
        sender.clock_rate = rate
        return sender

    def _schedule(self, now: float) -> None:
        self._reporter.schedule(now)
        self._wake(self._reporter.report_at)

    def _wake(self, when: float | None) -> None:
        if when is not None and when < self._due:
            self._due = when
            self._flow.wake()

    def _send(
        self,
        section: Section,
        second: int,
        numbers: tuple[int, int],
        payload: bytes,
        csrcs: tuple[int, ...],
        level: int | None,
        now: float,
        rtx: bool = False,
    ) -> None:
        """Build a packet and send it. `second` is its second byte, with the marker and the payload
        type. `numbers` are its sequence number and timestamp."""
        sender, flow, first, options = section.sender, self._flow, VERSION, b""
        if csrcs:
            first, options = first | len(csrcs), struct.pack(f"!{len(csrcs)}I", *csrcs)
        # The mid is needed until the peer's report shows that it knows the SSRC (RFC 9143 §15.2).
        elements = section.mid_element if rtx or not sender.report else b""
        number = self._transport_sequence + 1 & 0xFFFF
        if section.transport_id:
            elements += element(section.transport_id, number.to_bytes(2))
        plain = not elements and level is None
        extension = b"" if plain else write_block(elements, section.level_id, level)
        if extension and len(options) + len(extension) + len(payload) <= _MAX_PAYLOAD:
            first, options = first | EXTENSION, options + extension
            if section.transport_id:
                self._transport_sequence = number
        ssrc = section.agreed.local_rtx_ssrc if rtx else sender.ssrc
        packet = HEADER.pack(first, second, *numbers, ssrc) + options + payload
        protected = flow.send(packet)
        if rtx:
            return
        sender.packets += 1
        sender.octets += len(payload)
        if section.nack:
            has_rtx = second & 0x7F in section.rtx_types
            flow.cache.add(packet if has_rtx else protected, not has_rtx, now)
        if self._reporter.report_at is None:
            self._schedule(now)

    def _resend(self, section: Section, lost: Iterable[int], now: float) -> None:
        """Answer a NACK. With RTX a packet goes again under another SSRC, with its old sequence
        number in front of the payload (RFC 4588 §4)."""
        sender, flow = section.sender, self._flow
        rtt = sender.rtt or self._rtt.smoothed
        for sequence in lost if section.agreed.send and flow.may_send() else ():
            if (kept := flow.cache.take(sequence, sender.ssrc, now, rtt)) is None:
                continue
            if kept.protected:
                flow.send(kept.packet, protected=True)
            else:
                old = RtpPacket.decode(kept.packet)
                rtx_type = section.rtx_types.get(old.payload_type)
                payload = sequence.to_bytes(2) + old.payload
                if rtx_type is None or 4 * len(old.csrcs) + len(payload) > _MAX_PAYLOAD:
                    continue
                sender._rtx_sequence = sender._rtx_sequence + 1 & 0xFFFF
                second, numbers = rtx_type | old.marker << 7, (sender._rtx_sequence, old.timestamp)
                self._send(section, second, numbers, payload, old.csrcs, None, now, rtx=True)
            sender.resent += 1

    def _read_extension(self, section: Section, packet: RtpPacket, now: float) -> None:
        elements = read_elements(packet.extension)
        if level := elements.get(section.level_id):
            packet.audio_level = -(level[0] & 0x7F)
        if len(number := elements.get(section.transport_id, b"")) >= 2:
            log = self._reporter.arrivals = self._reporter.arrivals or Arrivals()
            log.ssrc = packet.ssrc
            log.add(number[0] << 8 | number[1], now)
            self._wake(log.due)

    def _note(self, source: Inbound, sequence: int, now: float) -> bool:
        """Returns whether the packet is new, and asks for those that it has overtaken."""
        losses = source._losses = source._losses or Losses(self._rtt.smoothed)
        new = losses.add(sequence, now)
        if losses.due is not None:
            self._reporter.add_gap(source)
            self._wake(max(losses.due, now))
        return new

    def _receive_rtx(
        self, section: Section, source: Inbound, packet: RtpPacket, now: float
    ) -> MediaReceived | None:
        """A sender also probes the path with padding and with old packets, which end here."""
        payload_type = section.original_types.get(packet.payload_type)
        if payload_type is None or len(packet.payload) < 2:
            return None
        sequence = int.from_bytes(packet.payload[:2])
        if not self._note(source, sequence, now):
            return None
        packet.payload_type, packet.sequence, packet.ssrc = payload_type, sequence, source.ssrc
        packet.payload = packet.payload[2:]
        source.repaired += 1
        return MediaReceived(source.mid, packet)

    def _find_source(self, packet: RtpPacket) -> Inbound | None:
        """For an SSRC of no stream: by its MID, or else its payload type (RFC 9143 §9.2)."""
        if source := self._by_rtx_ssrc.get(packet.ssrc):
            return source
        elements = read_elements(packet.extension)
        mid = next((elements[id] for id in self._mid_ids if id in elements), None)
        if mid is None:
            section = self._by_type.get(packet.payload_type)
        else:
            section = self._sections.get(mid.decode("latin-1"))
        if section is None or not section.agreed.receive:
            return None
        if packet.payload_type in section.original_types:
            return section.latest
        if (rate := section.clock_rates.get(packet.payload_type)) is None:
            return None
        self._unsignalled.append(packet.ssrc)
        if len(self._unsignalled) > MAX_UNSIGNALLED:
            del self.inbound[self._unsignalled.pop(0)]
        section.latest = self.inbound[packet.ssrc] = Inbound(section.agreed.mid, packet.ssrc, rate)
        return section.latest


def _check(section: Section, payload: bytes, samples: int | None) -> None:
    advice = f": {USE_AUDIO}" if section.audio else ""
    if samples is None and section.opus:
        check_frame(payload)
    if (size := HEADER.size + len(payload)) > MAX_PACKET_SIZE:
        limit = f"an RTP packet may have {MAX_PACKET_SIZE} bytes"
        raise ValueError(f"{limit}, and this has {size}{advice}")
    if samples is None and not section.opus:
        raise ValueError(f"samples must be given for a codec other than Opus{advice}")


def _index_payload_types(sections: Iterable[Section]) -> dict[int, Section]:
    """Those that only one section fits, or only one that names no SSRC."""
    users: dict[int, list[Section]] = {}
    for section in sections:
        for number in (*section.clock_rates, *section.original_types):
            if section.agreed.receive:
                users.setdefault(number, []).append(section)
    index = {}
    for number, fitting in users.items():
        section, *others = [s for s in fitting if not s.agreed.remote_ssrcs] or fitting
        if not others:
            index[number] = section
    return index
