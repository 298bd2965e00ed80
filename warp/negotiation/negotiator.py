"""Offer and answer (RFC 3264, RFC 8829) for one call, whose sections all share one transport.

`Negotiator` keeps what the application wants apart from what was last agreed. Each description is
built afresh from the two, and neither changes until an exchange has succeeded.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from warp.agreement import (
    RECEIVING,
    SENDING,
    Agreement,
    DataAgreement,
    MediaAgreement,
    NegotiationError,
    agree_on_data,
    agree_on_media,
    answerer_is_dtls_client,
    check_sections,
    is_controlling,
)
from warp.codecs import DEFAULT_CODECS, choose, renumber
from warp.parameters import (
    SPED_OPTIONS,
    Codec,
    DataSection,
    Description,
    Direction,
    Identity,
    MediaSection,
    Setup,
    TransportParameters,
)
from warp.reason import StateError
from warp.wire import Entropy

__all__ = [
    "DEFAULT_CODECS",
    "Agreement",
    "DataAgreement",
    "MediaAgreement",
    "NegotiationError",
    "Negotiator",
]

_Section = MediaSection | DataSection

_DIRECTIONS: tuple[Direction, ...] = ("inactive", "sendonly", "recvonly", "sendrecv")
"""Indexed by `sends + 2 * receives`."""
_SECURE_RTP = ("RTP/SAVPF", "RTP/SAVP")


@dataclass(frozen=True, slots=True)
class _Wish:
    """What the application wants of one section."""

    kind: str
    direction: Direction = "sendrecv"
    codecs: Sequence[Codec] = ()
    ssrc: int = 0
    stopped: bool = False


class Negotiator:
    """The same identity and offer give the same answer, so a server need not store it."""

    def __init__(
        self,
        identity: Identity,
        *,
        sctp_init: bytes | None = None,
        max_message_size: int = 262144,
        setup: Literal["passive", "active"] = "passive",
        codecs: Mapping[str, Sequence[Codec]] = DEFAULT_CODECS,
        entropy: Entropy = os.urandom,
    ) -> None:
        self.agreement: Agreement | None = None
        self._identity = identity
        self._sctp_init = sctp_init
        self._max_message_size = max_message_size
        self._setup = setup
        self._codecs = codecs
        self._entropy = entropy
        self._wishes: dict[str, _Wish] = {}
        self._current: Description | None = None
        """Our side of the last exchange, as the peer's side amended it."""
        self._pending: Description | None = None
        """Our offer, until it is answered."""
        self._data_ended = False
        self._version = 0

    def add_media(
        self, kind: str, direction: Direction = "sendrecv", codecs: Sequence[Codec] | None = None
    ) -> str:
        """Returns the mid. If the peer offers first, its first new section of that kind is used."""
        if kind not in ("audio", "video"):
            raise ValueError("kind must be 'audio' or 'video'")
        if direction not in get_args(Direction):
            raise ValueError(f"direction must be one of {', '.join(get_args(Direction))}")
        wanted = tuple(self._codecs.get(kind, ()) if codecs is None else codecs)
        if not wanted:
            raise ValueError(f"there is no {kind} codec to offer")
        mid = self._free_mid(self._wishes)
        self._wishes[mid] = _Wish(kind, direction, wanted, self._next_ssrc(self._wishes))
        return mid

    def stop_media(self, mid: str) -> None:
        wish = self._wishes.get(mid)
        if wish is None or wish.kind == "application":
            raise ValueError(f"no media section has the mid {mid!r}")
        self._wishes[mid] = replace(wish, stopped=True)

    def add_data(self) -> None:
        """Does nothing if there is a data section, or if the call's association has ended."""
        sections = self._current.sections if self._current else ()
        rejected = {section.mid for section in sections if section.rejected}
        kinds = (wish.kind for mid, wish in self._wishes.items() if mid not in rejected)
        if "application" not in kinds and not self._data_ended:
            self._wishes[self._free_mid(self._wishes)] = _Wish("application")

    def offer(self, local: TransportParameters) -> Description:
        """An offer with nothing added has a data section, since it needs some section."""
        sections = self._offer_sections()
        if all(section.rejected for section in sections):
            self.add_data()
            sections = self._offer_sections()
        old = self._current.bundled_mids if self._current else ()
        live = dict.fromkeys(section.mid for section in sections if not section.rejected)
        bundle = tuple(dict.fromkeys([*(mid for mid in old if mid in live), *live]))
        self._pending = self._describe(local, sections, bundle, "offer")
        self._version += 1
        return self._pending

    def answer(self, offer: Description, local: TransportParameters) -> Description:
        """An offer of ours that awaits its answer is withdrawn, as a polite peer does."""
        _check_type(offer, "offer")
        self._check_continuity(offer)
        remote = offer.transport
        wishes = self._match_wishes(offer)
        tagged = (*offer.bundled_mids, *(section.mid for section in offer.live), None)[0]
        sections: list[_Section] = []
        for section in offer.sections:
            if isinstance(section, DataSection):
                sections.append(self._answer_data(section, sections))
            else:
                sections.append(self._answer_media(section, wishes, section.mid == tagged))
        if not self.agreement and not any(_is_useful(s, wishes) for s in sections):
            message = "the offer has no data channel, and no media with a codec that we accept"
            raise NegotiationError(message, "nothing-in-common")
        options = tuple(o for o in local.options if o in remote.options or o not in SPED_OPTIONS)
        local = replace(local, setup=self._choose_setup(remote), options=options)
        live = {section.mid for section in sections if not section.rejected}
        bundle = tuple(mid for mid in offer.bundled_mids if mid in live)
        answer = self._describe(local, sections, bundle, "answer")
        self._conclude(answer, offer, wishes)
        self._version += 1
        return answer

    def accept(self, answer: Description) -> None:
        """Raises `NegotiationError`, and still awaits an answer, if this one is of no use."""
        if self._pending is None:
            raise StateError("there is no offer that awaits an answer")
        _check_type(answer, "answer")
        check_sections(self._pending, answer)
        self._check_continuity(answer)
        for section in answer.live:
            if section.sharing == "unbundled":
                message = f"the answer wants a second transport for mid {section.mid}; use BUNDLE"
                raise NegotiationError(message, "not-bundled")
        if not self.agreement and not answer.live:
            raise NegotiationError("the answer rejects every section", "nothing-in-common")
        self._conclude(self._pending, answer, self._wishes)

    def _describe(
        self,
        local: TransportParameters,
        sections: Sequence[_Section],
        bundle: tuple[str, ...],
        type: Literal["offer", "answer"],
    ) -> Description:
        usual = bundle == tuple(section.mid for section in sections if not section.rejected)
        group = None if usual else bundle
        return Description(local, tuple(sections), group, self._serial(), self._version, type)

    def _serial(self) -> int:
        """The session id, below 2**63 (RFC 8829 §5.2.1). It also names our media stream."""
        return int.from_bytes(hashlib.sha256(self._identity.cname.encode()).digest()[:8]) >> 2

    def _free_mid(self, wishes: Mapping[str, _Wish]) -> str:
        """Above the peer's, so not one that it has used and dropped."""
        return str(max((int(mid) + 1 for mid in wishes if mid.isdigit()), default=0))

    def _next_ssrc(self, wishes: Mapping[str, _Wish]) -> int:
        used = {wish.ssrc for wish in wishes.values()}
        ssrc = next((ssrc for ssrc in self._identity.ssrcs if ssrc not in used), 0)
        ssrc = ssrc or int.from_bytes(self._entropy(4))
        while not ssrc or ssrc in used:
            ssrc = (ssrc + 1) & 0xFFFFFFFF
        return ssrc

    def _media(
        self, like: MediaSection, wish: _Wish, direction: Direction, codecs: tuple[Codec, ...]
    ) -> MediaSection:
        if direction not in SENDING:
            return MediaSection(like.mid, like.kind, codecs, direction, protocol=like.protocol)
        return MediaSection(
            like.mid,
            like.kind,
            codecs,
            direction,
            ssrcs=(wish.ssrc,),
            cname=self._identity.cname,
            msid=f"{self._serial():x} {like.kind}-{wish.ssrc:x}",
            protocol=like.protocol,
        )

    def _data(self, like: DataSection, snap: bool) -> DataSection:
        """An association keeps its `a=sctp-init`, or its lack of one (SNAP draft §5.6)."""
        if self.agreement and self.agreement.data:
            snap = snap and self.agreement.data.remote_init is not None
        init = self._sctp_init if snap else None
        size = self._max_message_size
        return DataSection(like.mid, max_message_size=size, init=init, protocol=like.protocol)

    def _offer_sections(self) -> list[_Section]:
        current = self._current
        tagged = current.bundled_mids[:1] if current else ()
        sections: list[_Section] = []
        for old in current.sections if current else ():
            if old.rejected:
                sections.append(old)
            elif isinstance(old, DataSection):
                sections.append(self._data(old, snap=True))
            elif (wish := self._wishes[old.mid]).stopped:
                sections.append(_decline(old, keep=old.mid in tagged))
            else:
                sections.append(self._media(old, wish, wish.direction, old.codecs))
        described = {section.mid for section in sections}
        in_use = [c for s in sections if isinstance(s, MediaSection) for c in s.codecs]
        for mid, wish in self._wishes.items():
            if mid in described or wish.stopped:
                continue
            if wish.kind == "application":
                sections.append(self._data(DataSection(mid), snap=True))
            else:
                codecs = renumber(wish.codecs, in_use)
                in_use += [codec for codec in codecs if codec not in in_use]
                like = MediaSection(mid, wish.kind)
                sections.append(self._media(like, wish, wish.direction, codecs))
        return sections

    def _match_wishes(self, offer: Description) -> dict[str, _Wish]:
        """Our wishes under the offer's mids. What it has no section for waits for our own offer."""
        known = {section.mid for section in self._current.sections} if self._current else set()
        waiting = [(m, w) for m, w in self._wishes.items() if m not in known and not w.stopped]
        wishes: dict[str, _Wish] = {}
        for section in offer.sections:
            if section.mid in known:
                wishes[section.mid] = self._wishes[section.mid]
                continue
            match = next((item for item in waiting if item[1].kind == section.kind), None)
            if match and not section.rejected:
                waiting.remove(match)
                wishes[section.mid] = match[1]
            else:
                wishes[section.mid] = _Wish(section.kind, codecs=self._codecs.get(section.kind, ()))
        for mid, wish in waiting:
            wishes[self._free_mid(wishes) if mid in wishes else mid] = wish
        return wishes

    def _answer_data(self, offered: DataSection, earlier: Sequence[_Section]) -> DataSection:
        """A call has one association, once."""
        taken = any(
            isinstance(section, DataSection) and not section.rejected for section in earlier
        )
        if offered.rejected or offered.sharing == "unbundled" or taken or self._data_ended:
            return DataSection(offered.mid, rejected=True, protocol=offered.protocol)
        return self._data(offered, snap=offered.init not in (None, self._sctp_init))

    def _answer_media(
        self, offered: MediaSection, wishes: dict[str, _Wish], tagged: bool
    ) -> MediaSection:
        wish = wishes[offered.mid]
        possible = offered.rtcp_mux and offered.protocol.endswith(_SECURE_RTP)
        if offered.rejected or offered.sharing == "unbundled" or not possible:
            return _decline(offered, keep=False)
        codecs = () if wish.stopped else choose(wish.codecs, offered.codecs)
        if not codecs:
            wishes[offered.mid] = replace(wish, stopped=True)
            return _decline(offered, keep=tagged or offered.sharing == "own-credentials")
        if not wish.ssrc:
            wish = wishes[offered.mid] = replace(wish, ssrc=self._next_ssrc(wishes))
        sends = wish.direction in SENDING and offered.direction in RECEIVING
        receives = wish.direction in RECEIVING and offered.direction in SENDING
        return self._media(offered, wish, _DIRECTIONS[sends + 2 * receives], codecs)

    def _choose_setup(self, offer: TransportParameters) -> Setup:
        if self.agreement:
            return "active" if self.agreement.dtls_client else "passive"
        if offer.setup == "actpass":
            return self._setup
        return "passive" if offer.setup == "active" else "active"

    def _check_continuity(self, remote: Description) -> None:
        """A later description may add and stop sections, but not begin another DTLS or SCTP."""
        if not (self.agreement and self._current):
            return
        if set(remote.transport.fingerprints) != set(self.agreement.remote.fingerprints):
            message = "the peer's fingerprint has changed; that needs a new call"
            raise NegotiationError(message, "fingerprint-changed")
        if len(remote.sections) < len(self._current.sections):
            raise NegotiationError("a later offer cannot remove a section", "sections-differ")
        for old, new in zip(self._current.sections, remote.sections, strict=False):
            # A rejected section's place may go to a new one (RFC 8829 §5.2.2).
            if not old.rejected and (old.mid, type(old), old.kind) != (
                new.mid,
                type(new),
                new.kind,
            ):
                message = f"the section with mid {old.mid} has moved or changed its kind"
                raise NegotiationError(message, "sections-differ")
        for new in remote.live:
            if (wish := self._wishes.get(new.mid)) and wish.kind != new.kind and self._knows(new):
                message = f"the mid {new.mid} is used again for another kind of section"
                raise NegotiationError(message, "sections-differ")

    def _knows(self, section: _Section) -> bool:
        return bool(self._current and any(old.mid == section.mid for old in self._current.sections))

    def _conclude(self, ours: Description, theirs: Description, wishes: dict[str, _Wish]) -> None:
        """Work out the agreement, and only then change any state."""
        offerer, previous = ours.type == "offer", self.agreement
        controlling, dtls_client = self._roles(ours.transport, theirs.transport, offerer)
        data, media, sections = None, [], []
        for local, remote in zip(ours.sections, theirs.sections, strict=True):
            if local.rejected or remote.rejected:
                local = _reject(local)
            elif isinstance(local, DataSection) and isinstance(remote, DataSection):
                data = self._keep_association(agree_on_data(local, remote))
            elif isinstance(local, DataSection) or isinstance(remote, DataSection):
                message = f"the answer changes the protocol of mid {local.mid}"
                raise NegotiationError(message, "sections-differ")
            elif not wishes[local.mid].stopped:
                agreed = agree_on_media(local, remote, wishes[local.mid].ssrc, offerer)
                if not agreed.codecs:
                    message = f"the answer has no codec of the offer's for mid {local.mid}"
                    raise NegotiationError(message, "no-common-codec")
                media.append(agreed)
            sections.append(local)
        self._data_ended |= bool(previous and previous.data and not data)
        self.agreement = Agreement(theirs.transport, controlling, dtls_client, data, tuple(media))
        bundle = theirs.bundled_mids if offerer else ours.bundled_mids
        self._current = replace(ours, sections=tuple(sections), bundle=bundle)
        self._wishes, self._pending = wishes, None

    def _roles(
        self, local: TransportParameters, remote: TransportParameters, offerer: bool
    ) -> tuple[bool, bool]:
        """Whether we control ICE, and are the DTLS client. The first exchange fixes both."""
        controlling = is_controlling(local, remote, offerer)
        if offerer and self.agreement:
            # Some stacks answer with their default role although they keep the one they have.
            return self.agreement.controlling, self.agreement.dtls_client
        if offerer:
            return controlling, not answerer_is_dtls_client(local, remote)
        dtls_client = answerer_is_dtls_client(remote, local)
        return self.agreement.controlling if self.agreement else controlling, dtls_client

    def _keep_association(self, data: DataAgreement) -> DataAgreement:
        old = self.agreement.data if self.agreement else None
        if old is None:
            return data
        if data.remote_port != old.remote_port or data.remote_init not in (None, old.remote_init):
            message = "the peer's a=sctp-init or a=sctp-port has changed; that needs a new call"
            raise NegotiationError(message, "sctp-changed")
        return replace(data, remote_init=old.remote_init)


def _check_type(description: Description, wanted: str) -> None:
    if description.type not in (None, wanted):
        message = f"this is an {description.type}, and an {wanted} is needed"
        raise NegotiationError(message, "wrong-type")


def _is_useful(section: _Section, wishes: Mapping[str, _Wish]) -> bool:
    return not section.rejected and not wishes[section.mid].stopped


def _reject(section: _Section) -> _Section:
    if isinstance(section, MediaSection):
        return _decline(section, keep=False)
    return DataSection(section.mid, rejected=True, protocol=section.protocol)


def _decline(section: MediaSection, *, keep: bool) -> MediaSection:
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
