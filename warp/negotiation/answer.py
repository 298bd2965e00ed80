"""The answerer's half (RFC 8829 §5.3), for a session and for a ticket alike."""

from dataclasses import replace

from warp.negotiation import extensions
from warp.negotiation.agreement import RECEIVING, SENDING, NegotiationError
from warp.negotiation.capabilities import Capabilities
from warp.negotiation.codecs import choose
from warp.negotiation.exchange import check_continuity, check_type, conclude
from warp.negotiation.sections import (
    data_section,
    decline,
    describe,
    media_section,
    next_ssrc,
    reject,
)
from warp.negotiation.state import RtpTransceiver, Section, State, free_mid, live_mids
from warp.parameters import (
    SPED_OPTIONS,
    Description,
    Direction,
    MediaSection,
    Setup,
    TransportParameters,
)

_DIRECTIONS: tuple[Direction, ...] = ("inactive", "sendonly", "recvonly", "sendrecv")
"""Indexed by `sends + 2 * receives`."""
_SECURE_RTP = ("RTP/SAVPF", "RTP/SAVP")
_NEW_CALL = State()


def make_answer(
    ours: Capabilities,
    offer: Description,
    transport: TransportParameters,
    state: State = _NEW_CALL,
    version: int = 0,
) -> tuple[Description, State]:
    """The answer, and the state once it is given. The same arguments give the same answer, so a
    server need not store it. Raises `NegotiationError` if there is none."""
    check_type(offer, "offer")
    check_continuity(state, offer)
    transceivers = _associate(ours, state, offer)
    bundled = offer.bundled_mids
    tagged = (bundled or live_mids(offer.sections))[:1]
    data_taken = state.data_ended
    sections: list[Section] = []
    for section in offer.sections:
        if section.rejected or section.sharing == "unbundled":
            sections.append(reject(section))
        elif isinstance(section, MediaSection):
            sections.append(_answer_media(ours, section, transceivers, section.mid in tagged))
        elif data_taken:
            sections.append(reject(section))
        else:
            snap = section.init not in (None, ours.sctp_init)
            sections.append(data_section(ours, state, section, snap))
            data_taken = True
    live = dict.fromkeys(live_mids(sections))
    if not state.agreement and all(transceivers[mid].stopped for mid in live):
        message = "the offer has no data channel, and no media with a codec that we accept"
        raise NegotiationError(message, "nothing-in-common")
    offered = offer.transport.options
    options = tuple([o for o in transport.options if o in offered or o not in SPED_OPTIONS])
    transport = replace(transport, setup=_choose_setup(ours, state, offer), options=options)
    bundle = tuple([mid for mid in bundled if mid in live])
    answer = describe(ours, transport, sections, bundle, version, "answer")
    return answer, conclude(state, transceivers, answer, offer)


def _associate(ours: Capabilities, state: State, offer: Description) -> dict[str, RtpTransceiver]:
    """Our transceivers under the offer's mids. One that gets none waits for our own offer."""
    known = {section.mid for section in state.sections}
    waiting = [(m, t) for m, t in state.transceivers.items() if m not in known and not t.stopped]
    result: dict[str, RtpTransceiver] = {}
    for section in offer.sections:
        mid, kind = section.mid, section.kind
        if mid in known:
            result[mid] = state.transceivers[mid]
            continue
        match = next((item for item in waiting if item[1].kind == kind), None)
        if match and not section.rejected:
            waiting.remove(match)
            result[mid] = match[1]
        else:
            result[mid] = RtpTransceiver(kind, codecs=ours.codecs.get(kind, ()))
    for mid, transceiver in waiting:
        result[free_mid(result) if mid in result else mid] = transceiver
    return result


def _answer_media(
    ours: Capabilities, offered: MediaSection, transceivers: dict[str, RtpTransceiver], tagged: bool
) -> MediaSection:
    if not (offered.rtcp_mux and offered.protocol.endswith(_SECURE_RTP)):
        return decline(offered, keep=False)
    wanted = transceivers[offered.mid]
    codecs = () if wanted.stopped else choose(wanted.codecs, offered.codecs)
    if not codecs:
        transceivers[offered.mid] = wanted._replace(stopped=True)
        return decline(offered, keep=tagged or offered.sharing == "own-credentials")
    if not wanted.ssrc:
        wanted = transceivers[offered.mid] = wanted._replace(ssrc=next_ssrc(ours, transceivers))
    sends = wanted.direction in SENDING and offered.direction in RECEIVING
    receives = wanted.direction in RECEIVING and offered.direction in SENDING
    direction = _DIRECTIONS[sends + 2 * receives]
    extended = extensions.answer(offered.kind, codecs, offered.extensions)
    return media_section(ours, offered, wanted.ssrc, direction, codecs, extended)


def _choose_setup(ours: Capabilities, state: State, offer: Description) -> Setup:
    if state.agreement:
        return "active" if state.agreement.dtls_client else "passive"
    if offer.transport.setup == "actpass":
        return ours.setup
    return "passive" if offer.transport.setup == "active" else "active"
