"""What both halves do with the peer's description: check it, and work out the agreement."""

from collections.abc import Mapping
from dataclasses import replace

from warp.negotiation.agreement import (
    Agreement,
    DataAgreement,
    NegotiationError,
    agree_on_data,
    agree_on_media,
    answerer_is_dtls_client,
    is_controlling,
)
from warp.negotiation.sections import reject
from warp.negotiation.state import RtpTransceiver, State
from warp.parameters import DataSection, Description, TransportParameters


def check_type(description: Description, wanted: str) -> None:
    if description.type not in (None, wanted):
        message = f"this is an {description.type}, and an {wanted} is needed"
        raise NegotiationError(message, "wrong-type")


def check_continuity(state: State, remote: Description) -> None:
    """A later description may add and stop sections, but not begin another DTLS or SCTP."""
    if not state.agreement:
        return
    if set(remote.transport.fingerprints) != set(state.agreement.remote.fingerprints):
        message = "the peer's fingerprint has changed; that needs a new call"
        raise NegotiationError(message, "fingerprint-changed")
    if len(remote.sections) < len(state.sections):
        raise NegotiationError("a later offer cannot remove a section", "sections-differ")
    for old, new in zip(state.sections, remote.sections, strict=False):
        # A rejected section's place may go to a new one (RFC 8829 §5.2.2).
        if not old.rejected and (old.mid, type(old), old.kind) != (new.mid, type(new), new.kind):
            message = f"the section with mid {old.mid} has moved or changed its kind"
            raise NegotiationError(message, "sections-differ")
    kinds = {section.mid: section.kind for section in state.sections}
    for new in remote.live:
        if kinds.get(new.mid, new.kind) != new.kind:
            message = f"the mid {new.mid} is used again for another kind of section"
            raise NegotiationError(message, "sections-differ")


def conclude(
    state: State, transceivers: Mapping[str, RtpTransceiver], ours: Description, theirs: Description
) -> State:
    offerer, previous = ours.type == "offer", state.agreement
    controlling, dtls_client = _roles(previous, ours.transport, theirs.transport, offerer)
    association = previous.data if previous else None
    data, media, sections = None, [], []
    for local, remote in zip(ours.sections, theirs.sections, strict=True):
        if local.rejected or remote.rejected:
            local = reject(local)
        elif isinstance(local, DataSection) and isinstance(remote, DataSection):
            data = _keep_association(association, agree_on_data(local, remote))
        elif isinstance(local, DataSection) or isinstance(remote, DataSection):
            message = f"the answer changes the protocol of mid {local.mid}"
            raise NegotiationError(message, "sections-differ")
        elif not (wanted := transceivers[local.mid]).stopped:
            agreed = agree_on_media(local, remote, wanted.ssrc, offerer)
            if not agreed.codecs:
                message = f"the answer has no codec of the offer's for mid {local.mid}"
                raise NegotiationError(message, "no-common-codec")
            media.append(agreed)
        sections.append(local)
    return State(
        transceivers,
        Agreement(theirs.transport, controlling, dtls_client, data, tuple(media)),
        tuple(sections),
        (theirs if offerer else ours).bundled_mids,
        state.data_ended or bool(association and not data),
    )


def _roles(
    previous: Agreement | None,
    local: TransportParameters,
    remote: TransportParameters,
    offerer: bool,
) -> tuple[bool, bool]:
    """Whether we control ICE, and are the DTLS client. The first exchange fixes both."""
    controlling = is_controlling(local, remote, offerer)
    if offerer and previous:
        # Some stacks answer with their default role although they keep the one they have.
        return previous.controlling, previous.dtls_client
    if offerer:
        return controlling, not answerer_is_dtls_client(local, remote)
    dtls_client = answerer_is_dtls_client(remote, local)
    return previous.controlling if previous else controlling, dtls_client


def _keep_association(old: DataAgreement | None, new: DataAgreement) -> DataAgreement:
    if old is None:
        return new
    if new.remote_port != old.remote_port or new.remote_init not in (None, old.remote_init):
        message = "the peer's a=sctp-init or a=sctp-port has changed; that needs a new call"
        raise NegotiationError(message, "sctp-changed")
    return replace(new, remote_init=old.remote_init)
