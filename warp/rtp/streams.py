"""The RTP streams of one call: which section a packet belongs to, and when reports are due."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

from warp.rtp.opus import USE_AUDIO, check_frame, opus_samples
from warp.rtp.packet import HEADER, VERSION, RtpPacket
from warp.rtp.rtcp import (
    Feedback,
    ReceiverReport,
    ReportBlock,
    RtcpPacket,
    SenderReport,
    SourceDescription,
    decode_rtcp,
    encode_rtcp,
)
from warp.rtp.sources import Inbound, Outbound
from warp.rtp.srtp import MAX_PACKET_SIZE
from warp.wire import DecodeError, Entropy

if TYPE_CHECKING:
    from warp.negotiation import MediaAgreement

REPORT_INTERVAL = 1.0
"""Seconds on average, as browsers report on video. Nothing is sent while no media flows."""
MAX_UNSIGNALLED = 32
"""Streams whose SSRC is in no description. A further one replaces the oldest."""

_PER_REPORT = 8
"""Sender reports, and twice as many blocks, in one datagram; the rest follow at once."""


class Streams:
    """Takes and gives packets in the clear; `Srtp` protects them."""

    def __init__(self, cname: str, entropy: Entropy = os.urandom) -> None:
        self.outbound: dict[str, Outbound] = {}
        """By mid."""
        self.inbound: dict[int, Inbound] = {}
        """By SSRC."""
        self.dropped = 0
        """Packets received that were malformed, or that no section wants."""
        self.due: float | None = None
        """When the next report is. The first packet after a report sets it."""
        self._cname = cname.encode()[:255]
        self._entropy = entropy
        self._sections: dict[str, MediaAgreement] = {}
        self._by_ssrc: dict[int, Outbound] = {}
        self._by_type: dict[int, tuple[str, int]] = {}
        self._unsignalled: list[int] = []
        self._feedback: list[Feedback] = []

    def configure(self, media: Iterable[MediaAgreement], now: float) -> None:
        """Apply a negotiation. Streams that it keeps go on with their numbers and counts."""
        self._sections = {section.mid: section for section in media}
        old_in, old_out = self.inbound, self.outbound
        self.inbound, self.outbound, self._unsignalled = {}, {}, []
        for mid, section in self._sections.items():
            rate = section.codecs[0].clock_rate or 1
            sender = old_out.get(mid)
            if sender is None or sender.ssrc != section.local_ssrc:
                # Starting in the lower half keeps SRTP's rollover count from an early wrong guess.
                sequence = int.from_bytes(self._entropy(2)) >> 1
                timestamp = int.from_bytes(self._entropy(4))
                sender = Outbound(mid, section.local_ssrc, rate, sequence, timestamp)
            sender.clock_rate = rate
            self.outbound[mid] = sender
            for ssrc in section.remote_ssrcs:
                known = old_in.get(ssrc)
                self.inbound[ssrc] = (
                    known if known and known.mid == mid else Inbound(mid, ssrc, rate)
                )
        # The peer chooses the number of sections, so no packet's cost may depend on it.
        self._by_ssrc = {sender.ssrc: sender for sender in self.outbound.values()}
        self._by_type = _index_payload_types(self._sections.values())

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
        if section is None or not section.send:
            return None
        codec, sender = section.codecs[0], self.outbound[mid]
        audio = section.kind == "audio"
        if audio and not sender.packets and codec.name.lower() == "opus" and samples is None:
            check_frame(payload)
        if (size := HEADER.size + len(payload)) > MAX_PACKET_SIZE:
            problem = f"an RTP packet may have {MAX_PACKET_SIZE} bytes, and this has {size}"
            raise ValueError(f"{problem}: {USE_AUDIO}" if audio else problem)
        if samples is None:
            if codec.name.lower() != "opus":
                problem = "samples must be given for a codec other than Opus"
                raise ValueError(f"{problem}: {USE_AUDIO}" if audio else problem)
            samples = opus_samples(payload)
        if sender.number_frame(samples, now, audio and marker) and audio:
            marker = True
        self._count(sender, payload, now)
        second = codec.payload_type | marker << 7
        return (
            HEADER.pack(VERSION, second, sender.sequence, sender.timestamp, sender.ssrc) + payload
        )

    def send_packet(self, mid: str, packet: RtpPacket, now: float) -> bytes | None:
        """The packet as part of our stream, or None if it is a duplicate or cannot be sent.

        Its payload type must be one of the section's, unless the section has only one. Its header
        extension is dropped, since none is negotiated.
        """
        section = self._sections.get(mid)
        if section is None or not section.send:
            return None
        payload_type, codecs = packet.payload_type, section.codecs
        if len(codecs) == 1:
            payload_type = codecs[0].payload_type
        elif all(codec.payload_type != payload_type for codec in codecs):
            return None
        # A peer chose the size of a packet that is being forwarded, so this is no misuse.
        if HEADER.size + 4 * len(packet.csrcs) + len(packet.payload) > MAX_PACKET_SIZE:
            return None
        sender = self.outbound[mid]
        numbers = sender.number_packet(packet, now)
        if numbers is None:
            return None
        self._count(sender, packet.payload, now)
        return RtpPacket(
            payload_type, *numbers, sender.ssrc, packet.payload, packet.marker, packet.csrcs
        ).encode()

    def request_key_frame(self, mid: str, now: float) -> None:
        """Put a picture loss indication in a report that is due at once."""
        if sender := self.outbound.get(mid):
            heard = (s.ssrc for s in self.inbound.values() if s.mid == mid and s.packets)
            requests = [Feedback.picture_loss(sender.ssrc, ssrc) for ssrc in heard]
            self._feedback += [request for request in requests if request not in self._feedback]
            if self._feedback:
                self.due = now

    def receive_rtp(self, data: bytes, now: float) -> tuple[str, RtpPacket] | None:
        try:
            packet = RtpPacket.decode(data)
        except DecodeError:
            self.dropped += 1
            return None
        source = self.inbound.get(packet.ssrc) or self._adopt(packet)
        if source is None or not self._sections[source.mid].receive:
            self.dropped += 1
            return None
        source.count(packet, now)
        if self.due is None:
            self._schedule(now)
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
                for block in packet.blocks:
                    if sender := self._by_ssrc.get(block.ssrc):
                        sender.take_block(block, now)
        return packets

    def next_deadline(self) -> float | None:
        return self.due

    def poll_rtcp(self, now: float) -> bytes | None:
        """A compound packet (RFC 3550 §6.1), if one is due."""
        if self.due is None or now < self.due:
            return None
        senders, sources = self.outbound.values(), self.inbound.values()
        reports = list(islice(filter(None, (s.make_report(now) for s in senders)), _PER_REPORT))
        blocks = tuple(islice(filter(None, (s.make_block(now) for s in sources)), 2 * _PER_REPORT))
        feedback, self._feedback = self._feedback[:_PER_REPORT], self._feedback[_PER_REPORT:]
        more = self._feedback or len(reports) == _PER_REPORT or len(blocks) == 2 * _PER_REPORT
        self.due = now if more else None
        if not (self.outbound and (reports or blocks or feedback)):
            return None
        return encode_rtcp([*self._compound(reports, blocks), *feedback])

    def _compound(
        self, reports: list[SenderReport], blocks: tuple[ReportBlock, ...]
    ) -> list[RtcpPacket]:
        first: SenderReport | ReceiverReport
        if reports:
            first = dataclasses.replace(reports[0], blocks=blocks)
        else:
            first = ReceiverReport(next(iter(self.outbound.values())).ssrc, blocks)
        return [first, *reports[1:], SourceDescription(((first.ssrc, self._cname),))]

    def _count(self, sender: Outbound, payload: bytes, now: float) -> None:
        sender.packets += 1
        sender.octets += len(payload)
        if self.due is None:
            self._schedule(now)

    def _schedule(self, now: float) -> None:
        """At random, so that calls do not fall into step (RFC 3550 §6.3.1)."""
        self.due = now + REPORT_INTERVAL * (0.5 + self._entropy(1)[0] / 256)

    def _adopt(self, packet: RtpPacket) -> Inbound | None:
        if packet.payload_type not in self._by_type:
            return None
        mid, rate = self._by_type[packet.payload_type]
        self._unsignalled.append(packet.ssrc)
        if len(self._unsignalled) > MAX_UNSIGNALLED:
            del self.inbound[self._unsignalled.pop(0)]
        self.inbound[packet.ssrc] = Inbound(mid, packet.ssrc, rate)
        return self.inbound[packet.ssrc]


def _index_payload_types(sections: Iterable[MediaAgreement]) -> dict[int, tuple[str, int]]:
    """The mid and clock rate for an unknown SSRC, where only one section fits (RFC 9143 §9.2)."""
    users: dict[int, list[tuple[MediaAgreement, int]]] = {}
    for section in sections:
        for codec in section.codecs if section.receive else ():
            users.setdefault(codec.payload_type, []).append((section, codec.clock_rate or 1))
    index = {}
    for payload_type, fitting in users.items():
        (section, rate), *others = [pair for pair in fitting if not pair[0].remote_ssrcs] or fitting
        if not others:
            index[payload_type] = section.mid, rate
    return index
