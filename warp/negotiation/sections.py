"""Our own sections, as offers and answers both have them."""

from collections.abc import Mapping, Sequence
from typing import Literal

from warp.negotiation.agreement import SENDING
from warp.negotiation.capabilities import Capabilities
from warp.negotiation.codecs import media, rtx_ssrc
from warp.negotiation.state import RtpTransceiver, Section, State, live_mids
from warp.parameters import (
    Codec,
    DataSection,
    Description,
    Direction,
    MediaSection,
    TransportParameters,
)


def describe(
    ours: Capabilities,
    transport: TransportParameters,
    sections: Sequence[Section],
    bundle: tuple[str, ...],
    version: int,
    type: Literal["offer", "answer"],
) -> Description:
    group = None if bundle == live_mids(sections) else bundle
    return Description(transport, tuple(sections), group, ours.session_id, version, type)


def next_ssrc(ours: Capabilities, transceivers: Mapping[str, RtpTransceiver]) -> int:
    used = {transceiver.ssrc for transceiver in transceivers.values()}
    ssrc = next((ssrc for ssrc in ours.identity.ssrcs if ssrc not in used), 0)
    ssrc = ssrc or int.from_bytes(ours.entropy(4))
    while not ssrc or ssrc in used:
        ssrc = (ssrc + 1) & 0xFFFFFFFF
    return ssrc


def media_section(
    ours: Capabilities,
    like: MediaSection,
    ssrc: int,
    direction: Direction,
    codecs: tuple[Codec, ...],
    extensions: tuple[tuple[int, str], ...],
) -> MediaSection:
    if direction not in SENDING:
        return MediaSection(
            like.mid, like.kind, codecs, direction, protocol=like.protocol, extensions=extensions
        )
    return MediaSection(
        like.mid,
        like.kind,
        codecs,
        direction,
        ssrcs=(ssrc,),
        cname=ours.identity.cname,
        msid=f"{ours.session_id:x} {like.kind}-{ssrc:x}",
        protocol=like.protocol,
        extensions=extensions,
        rtx_ssrcs=((ssrc, rtx_ssrc(ssrc)),) if len(media(codecs)) < len(codecs) else (),
    )


def data_section(ours: Capabilities, state: State, like: DataSection, snap: bool) -> DataSection:
    """An association keeps its `a=sctp-init`, or its lack of one (SNAP draft §5.6)."""
    if state.agreement and state.agreement.data:
        snap = snap and state.agreement.data.remote_init is not None
    init, size = ours.sctp_init if snap else None, ours.max_message_size
    return DataSection(like.mid, max_message_size=size, init=init, protocol=like.protocol)


def reject(section: Section) -> Section:
    if isinstance(section, MediaSection):
        return decline(section, keep=False)
    return DataSection(section.mid, rejected=True, protocol=section.protocol)


def decline(section: MediaSection, *, keep: bool) -> MediaSection:
    """Reject a section, or `keep` it inactive because the peer's transport hangs on it.

    Rejecting the first of a bundle rejects its bundle-only sections too (RFC 9143 §7.3.3), and
    aiortc waits for ever on a transport that is left out of the bundle.
    """
    return MediaSection(
        section.mid,
        section.kind,
        section.codecs[:1],
        "inactive",
        rejected=not (keep and section.codecs),
        protocol=section.protocol,
        formats=section.formats,
    )
