"""One side of a call, without I/O: the core, with offer and answer and with RTP streams.

It is driven as `warp.session.core` describes. Descriptions go in and out as dataclasses, and
`warp.sdp` turns them into text.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence

from warp import dtls
from warp.channels import Channel
from warp.config import Config, make_negotiator
from warp.negotiation import Agreement
from warp.parameters import Codec, DataSection, Description, Direction, IceCredentials, Identity
from warp.reason import Reason
from warp.rtp import CallStats, RtpPacket, Streams
from warp.rtt import RttEstimator
from warp.session.core import Core
from warp.session.data import Phase
from warp.transport import HANG_UP
from warp.wire import Entropy


class Session(Core):
    """One side of a call. It has no socket or clock, so the caller supplies datagrams and time."""

    def __init__(
        self,
        config: Config | None = None,
        *,
        certificate: dtls.Certificate | None = None,
        identity: Identity | None = None,
        rtt: RttEstimator | None = None,
        entropy: Entropy = os.urandom,
        keylog: Callable[[str], None] | None = None,
    ) -> None:
        """`keylog` gets the lines of an SSLKEYLOGFILE. `rtt` may hold an earlier call's value."""
        config = config or Config()
        identity = identity or Identity.generate(entropy)
        super().__init__(
            config, identity, certificate=certificate, rtt=rtt, entropy=entropy, keylog=keylog
        )
        self.agreement: Agreement | None = None
        """The result of the latest offer and answer."""
        self.streams = Streams(
            self._flow, identity.cname, self.milestones, entropy, self.transport.rtt
        )
        """The RTP streams, for their statistics."""
        self._entropy = entropy
        self._credentials = identity.ice
        """Ours in the latest agreement."""
        self._first_mid: str | None = None
        """The section that carries the transport."""
        self._rejected: set[str] = set()
        """The mids of the data sections that the latest answer rejects."""
        self._negotiator = make_negotiator(config, identity, entropy)

    @property
    def stats(self) -> CallStats:
        """The round trip, loss, jitter and bytes so far. `streams.stats(mid)` has a section's."""
        sources, rtt = self.streams.inbound.values(), self.transport.rtt
        reported = (s.rtt for s in self.streams.outbound.values() if s.rtt is not None)
        return CallStats(
            rtt=min(reported, default=rtt.smoothed if rtt.measured else None),
            bytes_sent=self._bytes_sent + self._flow.bytes_sent,
            bytes_received=self._bytes_received + self._flow.bytes_received,
            packets_received=sum(source.packets for source in sources),
            packets_lost=sum(max(source.lost, 0) for source in sources),
            jitter=max((source.jitter for source in sources), default=0.0),
        )

    def add_media(
        self, kind: str, direction: Direction = "sendrecv", codecs: Sequence[Codec] | None = None
    ) -> str:
        """Put an `audio` or `video` section in the next offer. Returns its mid."""
        return self._negotiator.add_media(kind, direction, codecs)

    def stop_media(self, mid: str) -> None:
        """Reject a section in the next offer."""
        self._negotiator.stop_media(mid)

    def open_channel(
        self,
        label: str = "",
        *,
        id: int | None = None,
        ordered: bool = True,
        max_retransmits: int | None = None,
        max_lifetime: float | None = None,
        protocol: str = "",
    ) -> Channel:
        """Open a data channel. With an `id` it is pre-negotiated, and the peer must open the same
        one. Otherwise it is announced by DCEP."""
        self._require_open()
        channel = self._data.open(
            label,
            id=id,
            ordered=ordered,
            max_retransmits=max_retransmits,
            max_lifetime=max_lifetime,
            protocol=protocol,
        )
        self._negotiator.add_data()
        return channel

    def create_offer(self, *, ice_restart: bool = False) -> Description:
        """Create the first offer, or a later one that describes what has changed."""
        self._require_open()
        if ice_restart and self.agreement:
            self.transport.restart_ice()
        return self._negotiator.offer(self.transport.local)

    def accept_offer(self, offer: Description, now: float) -> Description:
        """Answer an offer. Raises `NegotiationError`, and changes nothing, if it cannot be."""
        answer = self._answer(offer, now)
        self._apply(answer, now)
        return answer

    def _answer(self, offer: Description, now: float) -> Description:
        """The first half of `accept_offer`. A server applies its answer only if a packet comes."""
        self._require_open()
        self.transport._adapt_to_offer(offer.transport)
        transport, local = self.transport, self.transport.local
        restart = bool(self.agreement and self.agreement.remote.ice != offer.transport.ice)
        # A restart that we have offered is withdrawn with our offer (RFC 8829 §5.7), unless the
        # peer restarts too. Then its credentials stay, in case the peer also answers our offer.
        pending = bool(self.agreement and transport.restarting)
        if restart and not pending:
            local = dataclasses.replace(local, ice=IceCredentials.generate(self._entropy))
        elif pending and not restart:
            local = dataclasses.replace(local, ice=self._credentials)
        answer = self._negotiator.answer(offer, local)
        if restart and not pending:
            transport.restart_ice(local.ice)
        elif pending and not restart:
            transport.cancel_restart(now)
        return answer

    def accept_answer(self, answer: Description, now: float) -> None:
        """Apply the answer to our offer. The first packet leaves at the next poll."""
        self._require_open()
        self._negotiator.accept(answer)
        self._apply(answer, now)

    def send_frame(
        self,
        mid: str,
        payload: bytes,
        now: float,
        *,
        samples: int | None = None,
        marker: bool = False,
        early: bool = False,
    ) -> bool:
        """Send one encoded frame, such as an Opus packet. Returns False if it had to be dropped:
        media is not queued for a call that is not ready or a section that does not send."""
        return self.streams._send_frame(mid, payload, now, samples, marker, early)

    def send_packet(self, mid: str, packet: RtpPacket, now: float, *, early: bool = False) -> bool:
        """Send an RTP packet that the caller has built or is forwarding."""
        return self.streams._send_packet(mid, packet, now, early)

    def send_rtcp(self, packet: bytes) -> bool:
        """Send the application's own RTCP, such as video feedback. Reports are sent
        automatically."""
        if allowed := self._flow.may_send():
            self._flow.send(packet)
        return allowed

    def request_key_frame(self, mid: str, now: float) -> None:
        """Ask the peer for a key frame of the video that it has been sending in a section."""
        self.streams.request_key_frame(mid, now)

    def next_deadline(self) -> float | None:
        deadline, due = Core.next_deadline(self), self.streams._due
        return due if deadline is not None and due < deadline else deadline

    def handle_timeout(self, now: float) -> None:
        super().handle_timeout(now)
        self.streams._handle_timeout(now)

    def _require_open(self) -> None:
        if self.transport.reason:
            raise self._ended()

    def _apply(self, answer: Description, now: float) -> None:
        previous, agreement = self.agreement, self._negotiator.agreement
        assert agreement
        self.agreement = agreement
        self._credentials = self.transport.local.ice
        self.milestones.setdefault("negotiated", now)
        self.streams._configure(agreement.media)
        if agreement.data and self._data.phase is Phase.NEW:
            self._data.start(agreement.data, dtls_client=agreement.dtls_client, now=now)
        rejected = {s.mid for s in answer.sections if isinstance(s, DataSection) and s.rejected}
        if not agreement.data and (self._data.running or rejected - self._rejected):
            self._data.reject()
        self._rejected = rejected
        if (
            previous
            and self._first_mid in {s.mid for s in answer.sections if s.rejected} - rejected
        ):
            self.transport._expect_new_dtls(agreement.remote, now)
            self._data.expect_new_association(now)
        self._first_mid = next((section.mid for section in answer.live), None)
        if previous:
            self.transport.resume_ice(agreement.remote, controlling=agreement.controlling, now=now)
        else:
            self.transport.start(
                agreement.remote,
                controlling=agreement.controlling,
                dtls_client=agreement.dtls_client,
                now=now,
            )
        self._take_transport_events(now)

    def _on_sctp_closed(self, reason: Reason, phase: Phase) -> None:
        """The call ends with its association, unless the peer chose to go on with media alone."""
        if phase is Phase.CLOSING:
            self.transport.close(reason if reason.error else HANG_UP)
        elif not (reason.remote and self.agreement and self.agreement.media):
            self.transport.close(reason)
        self._take_transport_events(self._data.now)
