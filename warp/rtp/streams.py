"""The RTP streams of one call: which section a packet belongs to, its header, and its repair."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from warp.rtp.arrivals import Arrivals
from warp.rtp.extensions import ONE_BYTE, block, element, read_elements
from warp.rtp.opus import USE_AUDIO, check_frame, opus_samples
from warp.rtp.packet import EXTENSION, HEADER, VERSION, RtpPacket
from warp.rtp.repair import Kept, Losses, Sent
from warp.rtp.reports import Reporter
from warp.rtp.rtcp import Feedback, ReceiverReport, RtcpPacket, SenderReport, decode_rtcp
from warp.rtp.section import Section
from warp.rtp.sources import Inbound, Outbound
from warp.rtp.srtp import MAX_PACKET_SIZE
from warp.rtp.stats import TrackStats
from warp.rtt import RttEstimator
from warp.wire import DecodeError, Entropy

if TYPE_CHECKING:
    from warp.negotiation import MediaAgreement

MAX_UNSIGNALLED = 32
"""Streams whose SSRC is in no description. A further one replaces the oldest."""

_MAX_PAYLOAD = MAX_PACKET_SIZE - HEADER.size


class Streams:
    """Takes and gives packets in the clear; `Srtp` protects them."""

    def __init__(
        self, cname: str, entropy: Entropy = os.urandom, rtt: RttEstimator | None = None
    ) -> None:
        self.outbound: dict[str, Outbound] = {}
        """By mid."""
        self.inbound: dict[int, Inbound] = {}
        """By SSRC."""
        self.dropped = 0
        """Packets received that were malformed, or that no section wants."""
        self.due: float | None = None
        """When RTCP is next due. The first packet after a report sets it."""
        self.unsealed: Kept | None = None
        """Internal: the packet just made, if it has no RTX and so wants its protected bytes."""
        self._entropy = entropy
        self._rtt = rtt or RttEstimator()
        self._reporter = Reporter(cname, entropy)
        self._sections: dict[str, Section] = {}
        self._by_ssrc: dict[int, Section] = {}
        self._by_type: dict[int, Section] = {}
        self._by_rtx_ssrc: dict[int, Inbound] = {}
        self._mid_ids: frozenset[int] = frozenset()
        self._unsignalled: list[int] = []
        self._sent: Sent | None = None
        self._resends: list[tuple[bytes, bool]] = []
        self._transport_sequence = 0

    def configure(self, media: Iterable[MediaAgreement], now: float) -> None:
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

    def send_frame(
        self,
        mid: str,
        payload: bytes,
        now: float,
        *,
        samples: int | None = None,
        marker: bool = False,
    ) -> bytes | None:
        """A packet of the section's first codec, or None if the section does not send.

        `samples` is how far the next timestamp lies ahead: for video, 0 in all but the last packet
        of a picture. An Opus packet says so itself.
        """
        section = self._sections.get(mid)
        if section is None or not section.agreed.send:
            return None
        sender, size = section.sender, len(payload)
        if size > _MAX_PAYLOAD or (samples is None and not (section.opus and sender.packets)):
            _check(section, payload, samples)
        if samples is None:
            samples = opus_samples(payload)
        if sender.number_frame(samples, now, marker and section.audio) and section.audio:
            marker = True
        sender.packets += 1
        sender.octets += size
        if self._reporter.report_at is None:
            self._schedule(now)
        numbers = sender.sequence, sender.timestamp, sender.ssrc
        if section.nack or section.transport_id:
            packet = RtpPacket(section.payload_type, *numbers, payload, marker)
            return self._write(section, packet, now)
        first, second = VERSION, section.payload_type | marker << 7
        if not sender.report and (named := section.mid_block) and size + len(named) <= _MAX_PAYLOAD:
            first, payload = VERSION | EXTENSION, named + payload
        return HEADER.pack(first, second, *numbers) + payload

    def send_packet(self, mid: str, packet: RtpPacket, now: float) -> bytes | None:
        """The packet as part of our stream, or None if it is a duplicate or cannot be sent.

        Its payload type must be one of the section's, unless the section has only one. Its header
        extension is replaced by ours, which keeps its `audio_level`.
        """
        section = self._sections.get(mid)
        if section is None or not section.agreed.send:
            return None
        payload_type, payload, csrcs = packet.payload_type, packet.payload, packet.csrcs
        if len(section.clock_rates) == 1:
            payload_type = section.payload_type
        elif payload_type not in section.clock_rates:
            return None
        # A peer chose the size of a packet that is being forwarded, so this is no misuse.
        if 4 * len(csrcs) + len(payload) > _MAX_PAYLOAD:
            return None
        sender = section.sender
        numbers = sender.number_packet(packet, now)
        if numbers is None:
            return None
        sender.packets += 1
        sender.octets += len(payload)
        if self._reporter.report_at is None:
            self._schedule(now)
        ours = RtpPacket(payload_type, *numbers, sender.ssrc, payload, packet.marker, csrcs)
        ours.audio_level = packet.audio_level
        return self._write(section, ours, now)

    def request_key_frame(self, mid: str, now: float) -> None:
        """Put a picture loss indication in a report that is due at once."""
        if sender := self.outbound.get(mid):
            for source in self.inbound.values():
                if source.mid == mid and source.packets:
                    self._reporter.add_feedback(Feedback.picture_loss(sender.ssrc, source.ssrc))
            self.due = self._reporter.next_deadline(now)

    def receive_rtp(self, data: bytes, now: float) -> tuple[str, RtpPacket] | None:
        """The packet and its mid. A retransmission comes as the packet that it repeats."""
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
        source.count(packet, now)
        return source.mid, packet

    def receive_rtcp(self, data: bytes, now: float) -> list[RtcpPacket]:
        try:
            packets = decode_rtcp(data)
        except DecodeError:
            self.dropped += 1
            return []
        for packet in packets:
            if isinstance(packet, SenderReport) and (source := self.inbound.get(packet.ssrc)):
                source.take_report(packet, now)
            if isinstance(packet, SenderReport | ReceiverReport):
                for report in packet.blocks:
                    if section := self._by_ssrc.get(report.ssrc):
                        section.sender.take_block(report, now)
            elif isinstance(packet, Feedback) and (section := self._by_ssrc.get(packet.media_ssrc)):
                self._resend(section, packet.lost, now)
        return packets

    def poll_resends(self) -> list[tuple[bytes, bool]]:
        """Internal: what the peer has asked for again, and whether each is protected already."""
        resends, self._resends = self._resends, []
        return resends

    def next_deadline(self) -> float | None:
        return self.due

    def poll_rtcp(self, now: float) -> bytes | None:
        """A compound packet (RFC 3550 §6.1), if one is due."""
        if self.due is None or now < self.due:
            return None
        senders, sources = self.outbound.values(), self.inbound.values()
        packet = self._reporter.poll(senders, sources, now)
        self.due = self._reporter.next_deadline(now)
        return packet if senders else None

    def stats(self, mid: str) -> TrackStats:
        """Of one section, both ways."""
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
            sender.rtx_sequence = sequence
        sender.clock_rate = rate
        return sender

    def _schedule(self, now: float) -> None:
        self._reporter.schedule(now)
        self._wake(self._reporter.report_at)

    def _wake(self, when: float | None) -> None:
        if when is not None and (self.due is None or when < self.due):
            self.due = when

    def _write(self, section: Section, packet: RtpPacket, now: float) -> bytes:
        if section.nack:
            self._sent = self._sent or Sent()
            packet.payload = bytes(packet.payload)  # The application may use its buffer again.
            kept = self._sent.add(packet, now)
            self.unsealed = None if packet.payload_type in section.rtx_types else kept
        return self._encode(section, packet, named=not section.sender.report)

    def _encode(self, section: Section, packet: RtpPacket, named: bool) -> bytes:
        """With our header extension, if that fits. The mid is needed until the peer has reported
        on the stream, which shows that it knows the SSRC (RFC 9143 §15.2)."""
        data = packet.encode()
        elements = section.mid_element if named else b""
        if packet.audio_level is not None:
            elements += element(section.level_id, bytes([min(max(-packet.audio_level, 0), 127)]))
        number = self._transport_sequence + 1 & 0xFFFF
        if section.transport_id:
            elements += element(section.transport_id, number.to_bytes(2))
        if not elements or len(data) + len(extension := block(elements)) > MAX_PACKET_SIZE:
            return data
        if section.transport_id:
            self._transport_sequence = number
        end = len(data) - len(packet.payload)
        return b"%c%b%b%b" % (data[0] | EXTENSION, data[1:end], extension, packet.payload)

    def _resend(self, section: Section, lost: Iterable[int], now: float) -> None:
        """Under its own SSRC and numbers, with the old number in front (RFC 4588 §4)."""
        sender, rtt = section.sender, section.sender.rtt or self._rtt.smoothed
        for sequence in lost if section.agreed.send else ():
            kept = self._sent and self._sent.take(sender.ssrc, sequence, now, rtt)
            if not kept:
                continue
            old = kept.packet
            rtx_type = section.rtx_types.get(old.payload_type)
            if kept.protected:
                self._resends.append((kept.protected, True))
            elif rtx_type is not None and 4 * len(old.csrcs) + 2 + len(old.payload) <= _MAX_PAYLOAD:
                sender.rtx_sequence = sender.rtx_sequence + 1 & 0xFFFF
                numbers = sender.rtx_sequence, old.timestamp, section.agreed.local_rtx_ssrc
                payload = sequence.to_bytes(2) + old.payload
                rtx = RtpPacket(rtx_type, *numbers, payload, old.marker, old.csrcs)
                self._resends.append((self._encode(section, rtx, named=True), False))
            else:
                continue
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
        losses = source.losses = source.losses or Losses(self._rtt.smoothed)
        new = losses.add(sequence, now)
        if losses.due is not None:
            self._reporter.add_gap(source)
            self._wake(max(losses.due, now))
        return new

    def _receive_rtx(
        self, section: Section, source: Inbound, packet: RtpPacket, now: float
    ) -> tuple[str, RtpPacket] | None:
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
        return source.mid, packet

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
