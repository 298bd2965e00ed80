"""The offerer's half: make an offer (RFC 8829 §5.2), and take its answer."""

from warp.negotiation import codecs, extensions
from warp.negotiation.agreement import NegotiationError, check_sections
from warp.negotiation.capabilities import Capabilities
from warp.negotiation.exchange import check_continuity, check_type, conclude
from warp.negotiation.sections import data_section, decline, describe, media_section
from warp.negotiation.state import Section, State, live_mids
from warp.parameters import DataSection, Description, MediaSection, TransportParameters


def make_offer(
    ours: Capabilities, state: State, transport: TransportParameters, version: int
) -> Description:
    sections = [_repeat(ours, state, old) for old in state.sections]
    described = {section.mid for section in sections}
    in_use = [c for s in sections if isinstance(s, MediaSection) for c in s.codecs]
    ids = dict(e for s in sections if isinstance(s, MediaSection) for e in s.extensions)
    for mid, wanted in state.transceivers.items():
        if mid in described or wanted.stopped:
            continue
        if wanted.kind == "application":
            sections.append(data_section(ours, state, DataSection(mid), snap=True))
        else:
            offered = codecs.offer(wanted.kind, wanted.codecs, in_use)
            in_use += [codec for codec in offered if codec not in in_use]
            ids.update(extended := extensions.offer(wanted.kind, offered, ids.items()))
            like = MediaSection(mid, wanted.kind)
            sections.append(
                media_section(ours, like, wanted.ssrc, wanted.direction, offered, extended)
            )
    live = dict.fromkeys(live_mids(sections))
    bundle = tuple(dict.fromkeys([mid for mid in state.bundle if mid in live]) | live)
    return describe(ours, transport, sections, bundle, version, "offer")


def take_answer(state: State, offer: Description, answer: Description) -> State:
    check_type(answer, "answer")
    check_sections(offer, answer)
    check_continuity(state, answer)
    live = answer.live
    for section in live:
        if section.sharing == "unbundled":
            message = f"the answer wants a second transport for mid {section.mid}; use BUNDLE"
            raise NegotiationError(message, "not-bundled")
    if not state.agreement and not live:
        raise NegotiationError("the answer rejects every section", "nothing-in-common")
    return conclude(state, state.transceivers, offer, answer)


def _repeat(ours: Capabilities, state: State, old: Section) -> Section:
    if old.rejected:
        return old
    if isinstance(old, DataSection):
        return data_section(ours, state, old, snap=True)
    wanted = state.transceivers[old.mid]
    if wanted.stopped:
        return decline(old, keep=old.mid in state.bundle[:1])
    return media_section(ours, old, wanted.ssrc, wanted.direction, old.codecs, old.extensions)
