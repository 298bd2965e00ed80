"""A peer connection for an offer that something else has already answered, as a ticket has."""

import dataclasses
from collections.abc import Callable

from aiortc import RTCSessionDescription

from warp import aio, sdp
from warp.config import Config
from warp.dtls import Certificate
from warp.integrations.aiortc.connection import RTCPeerConnection
from warp.integrations.aiortc.link import Link
from warp.parameters import DataSection, Description, MediaSection
from warp.sctp import parse_init


class Answered:
    """The handshake runs from the moment that this is made, so the peer waits for nothing else.

    Add tracks, channels and handlers to `pc`, then await `negotiate`.
    """

    def __init__(
        self,
        port: aio.Port,
        offer: Description,
        answer: Description,
        *,
        certificate: Certificate,
        config: Config,
        keylog: Callable[[str], None] | None = None,
    ) -> None:
        """`answer` is ICE-lite, and was made with `certificate` and `config`."""
        ours = answer.transport
        if not (ours.lite and config.ice.lite):
            raise ValueError("the answer and the configuration must be ICE-lite")
        self.pc = pc = RTCPeerConnection(
            port=port, early_data=config.early_data, certificate=certificate, config=config
        )
        self.link = pc._running = Link(config, certificate, ours.ice, keylog)
        self.has_data = any(isinstance(section, DataSection) for section in answer.live)
        self._answer = answer
        self._offer = _as_agreed(offer, answer)
        for section in answer.live:
            if isinstance(section, DataSection) and section.init:
                init = parse_init(section.init)
                pc._identity = dataclasses.replace(
                    pc._identity, sctp_tag=init.tag, sctp_tsn=init.tsn
                )
            elif isinstance(section, MediaSection) and section.cname:
                pc._RTCPeerConnection__cname = section.cname  # type: ignore[attr-defined]
        self.link.start(
            offer.transport, controlling=False, dtls_client=ours.setup == "active", now=port.now()
        )
        self.link.attach(port)

    async def negotiate(self) -> None:
        """Apply the offer, which emits `track`, and an answer that keeps the promised one."""
        await self.pc.setRemoteDescription(RTCSessionDescription(sdp.write(self._offer), "offer"))
        promised = {s.mid: s for s in self._answer.live if isinstance(s, MediaSection)}
        for transceiver in self.pc.getTransceivers():
            if section := promised.get(transceiver.mid or ""):
                # A sender that has no track yet waits for one, so a later addTrack works too.
                transceiver.direction = section.direction
                for ssrc in section.ssrcs[:1]:
                    transceiver.sender._ssrc = ssrc
                    transceiver.receiver._set_rtcp_ssrc(ssrc)
            else:
                await transceiver.stop()
        await self.pc.setLocalDescription()


def _as_agreed(offer: Description, answer: Description) -> Description:
    """The offer, with nothing left for aiortc to choose differently."""
    sections: list[MediaSection | DataSection] = []
    for asked, given in zip(offer.sections, answer.sections, strict=True):
        if isinstance(asked, MediaSection) and isinstance(given, MediaSection):
            asked = dataclasses.replace(asked, codecs=given.codecs)
        if not given.rejected:
            sections.append(dataclasses.replace(asked, sharing="shared"))
    active = answer.transport.setup == "active"
    transport = dataclasses.replace(offer.transport, setup="passive" if active else "active")
    return Description(transport, tuple(sections))
