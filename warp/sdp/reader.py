"""Turns an outline into a `Description`: finds the bundle and reads its one transport."""

import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from warp.parameters import (
    Candidate,
    Description,
    Fingerprint,
    IceCredentials,
    MediaSection,
    Setup,
    Sharing,
    TransportParameters,
)
from warp.sdp.candidate import read_candidate
from warp.sdp.document import Attribute, Block, Document, outline
from warp.sdp.error import SdpError, quote
from warp.sdp.sections import read_section

MAX_CANDIDATES = 256
MAX_FINGERPRINTS = 16
MAX_OPTIONS = 32
MAX_STREAMS = 1024
"""Media SSRCs in all sections. Each costs a call memory from the moment it is answered."""
MAX_CREDENTIAL = 256
"""RFC 8839 §5.4, for the ufrag and the password alike."""

_DIGEST_SIZES = {"sha-1": 20, "sha-224": 28, "sha-256": 32, "sha-384": 48, "sha-512": 64}
_SETUPS: dict[str, Setup] = {"actpass": "actpass", "active": "active", "passive": "passive"}
_SHORTEST = {"ice-ufrag": 4, "ice-pwd": 22}
# Wider than the grammar's ice-char, since deployed servers use `-`, `_`, `=` and `#`.
_CREDENTIAL = {"ice-ufrag": re.compile("[!-9;-~]*"), "ice-pwd": re.compile("[!-~]*")}
_MID = re.compile("[!-~]{1,255}")
_ORIGIN_NUMBER = re.compile("[0-9]{1,20}")

_P = ParamSpec("_P")
_T = TypeVar("_T")


def parse(text: str) -> Description:
    """Read an offer or answer, as sent or as pasted. Raises `SdpError` for its first fault."""
    reading = Reading(outline(text))
    if reading.description is None:
        raise reading.errors[0]
    return reading.description


class Reading:
    """One pass over a document. It goes on after a fault, so that `warp lint` can list them all."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.errors: list[SdpError] = []
        self.description: Description | None = None
        """None if there are errors."""
        self._blocks: dict[str, Block] = {}
        for index, block in enumerate(document.media):
            self._attempt(self._name, block, index)
        self.group = self._find_group()
        """The live sections of `a=group:BUNDLE`, in its order."""
        live = (block for block in document.media if not block.rejected)
        self.tagged = self.group[0] if self.group else next(live, None)
        """The section whose transport all use (RFC 9143 §7.1.3)."""
        self._read()

    def inherited(self, name: str) -> list[Attribute]:
        """A transport attribute: the tagged section's, or else the session's (RFC 8866 §5)."""
        own = self.tagged.every(name) if self.tagged else []
        return own or self.document.session.every(name)

    def sharing(self, block: Block) -> Sharing:
        if block is self.tagged or block.rejected:
            return "shared"
        if block not in self.group:
            return "unbundled"
        own, used = block.first("ice-ufrag"), self.inherited("ice-ufrag")
        return "own-credentials" if own and used and own[1] != used[0][1] else "shared"

    def _attempt(self, read: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        try:
            return read(*args, **kwargs)
        except SdpError as error:
            self.errors.append(error)
            return None

    def _name(self, block: Block, index: int) -> None:
        at, block.mid = block.first("mid") or (block.line, str(index))
        if not _MID.fullmatch(block.mid):
            raise SdpError(f"{quote(block.mid)} cannot be a mid", at)
        if self._blocks.setdefault(block.mid, block) is not block:
            raise SdpError(f"two sections have the mid {quote(block.mid)}", at, "duplicate-mid")

    def _find_group(self) -> list[Block]:
        for at, value in self.document.session.every("group"):
            semantics, *mids = value.split() or [""]
            if semantics.upper() != "BUNDLE":
                continue
            if unknown := [mid for mid in mids if mid not in self._blocks]:
                problem = f"a=group:BUNDLE names {quote(unknown[0])}, and no section has that mid"
                self.errors.append(SdpError(problem, at, "unknown-mid"))
            named = (self._blocks.get(mid) for mid in dict.fromkeys(mids))
            if group := [block for block in named if block and not block.rejected]:
                return group
        return []

    def _read(self) -> None:
        document = self.document
        if not document.media:
            problem = "there is no m= section; add a track or a data channel before the offer"
            self.errors = [SdpError(problem, document.session.line, "no-sections")]
            return
        # With every section rejected, the first may still repeat the transport.
        self.tagged = self.tagged or document.media[0]
        transport = self._read_transport(self.tagged)
        sections = [
            self._attempt(read_section, block, document.session, self.sharing(block))
            for block in document.media
        ]
        if sum(len(s.ssrcs) for s in sections if isinstance(s, MediaSection)) > MAX_STREAMS:
            problem = f"the sections have more than {MAX_STREAMS} media SSRCs"
            self.errors.append(SdpError(problem, document.media[-1].line, "too-large"))
        if self.errors or transport is None:
            return
        in_order = self.group == [block for block in document.media if not block.rejected]
        numbers = [int(n) if _ORIGIN_NUMBER.fullmatch(n) else 0 for n in document.origin[1:3]]
        session_id, version, *_ = *numbers, 0, 0
        self.description = Description(
            transport,
            tuple(filter(None, sections)),
            bundle=None if in_order else tuple(block.mid for block in self.group),
            session_id=session_id,
            version=version,
            type=document.type,
        )

    def _read_transport(self, tagged: Block) -> TransportParameters | None:
        ufrag = self._attempt(self._read_credential, "ice-ufrag")
        password = self._attempt(self._read_credential, "ice-pwd")
        fingerprints = self._attempt(self._read_fingerprints)
        setup = self._attempt(self._read_setup)
        candidates = self._attempt(self._read_candidates, tagged)
        options = self._attempt(self._read_options, tagged)
        if not (ufrag and password and fingerprints and setup):
            return None
        if candidates is None or options is None:
            return None
        return TransportParameters(
            ice=IceCredentials(ufrag, password),
            fingerprints=fingerprints,
            setup=setup,
            lite=bool(self.inherited("ice-lite")),
            options=options,
            candidates=candidates,
            end_of_candidates=bool(self.inherited("end-of-candidates")),
        )

    def _require(self, name: str) -> list[Attribute]:
        if found := self.inherited(name):
            return found
        assert self.tagged
        if self.tagged.rejected:
            raise SdpError("every section is rejected (port 0)", self.tagged.line, "all-rejected")
        problem = f"this section has no a={name}, nor has the session"
        raise SdpError(problem, self.tagged.line, f"missing-{name}")

    def _read_credential(self, name: str) -> str:
        """The value stays out of the message, which may be logged."""
        at, value = self._require(name)[0]
        if not _SHORTEST[name] <= len(value) <= MAX_CREDENTIAL:
            wanted = f"{_SHORTEST[name]} to {MAX_CREDENTIAL}"
            problem = f"a={name} has {len(value)} characters, and needs {wanted}"
            raise SdpError(problem, at, "bad-credentials")
        if not _CREDENTIAL[name].fullmatch(value):
            raise SdpError(f"a={name} has a character that ICE forbids", at, "bad-credentials")
        return value

    def _read_fingerprints(self) -> tuple[Fingerprint, ...]:
        """Those with an unknown or broken hash function are skipped (RFC 8122 §5)."""
        lines = self._require("fingerprint")
        if len(lines) > MAX_FINGERPRINTS:
            problem = f"there are more than {MAX_FINGERPRINTS} fingerprints"
            raise SdpError(problem, lines[MAX_FINGERPRINTS][0], "too-large")
        found = tuple(filter(None, (_read_fingerprint(*line) for line in lines)))
        if not found:
            problem = f"a=fingerprint uses none of {', '.join(_DIGEST_SIZES)}"
            raise SdpError(problem, lines[0][0], "bad-fingerprint")
        return found

    def _read_setup(self) -> Setup:
        """RFC 8842 §5 requires it, and stacks disagree on what its absence would mean."""
        at, value = self._require("setup")[0]
        if setup := _SETUPS.get(value.lower()):
            return setup
        problem = f"a=setup must be actpass, active or passive, not {quote(value)}"
        raise SdpError(problem, at, "bad-setup")

    def _read_options(self, tagged: Block) -> tuple[str, ...]:
        options: dict[str, None] = {}
        for at, value in self.document.session.every("ice-options") + tagged.every("ice-options"):
            options.update(dict.fromkeys(value.lower().split()))
            if len(options) > MAX_OPTIONS:
                raise SdpError(f"there are more than {MAX_OPTIONS} ICE options", at, "too-large")
        return tuple(options)

    def _read_candidates(self, tagged: Block) -> tuple[Candidate, ...]:
        lines = tagged.every("candidate")
        if len(lines) > MAX_CANDIDATES:
            problem = f"there are more than {MAX_CANDIDATES} candidates"
            raise SdpError(problem, lines[MAX_CANDIDATES][0], "too-large")
        return tuple(filter(None, [self._attempt(read_candidate, text, at) for at, text in lines]))


def _read_fingerprint(at: int, value: str) -> Fingerprint | None:
    algorithm, _, text = value.lower().partition(" ")
    size = _DIGEST_SIZES.get(algorithm)
    if size is None:
        return None
    try:
        digest = bytes.fromhex(text.replace(":", " "))
    except ValueError:
        raise SdpError("a=fingerprint is not hexadecimal", at, "bad-fingerprint") from None
    if len(digest) != size:
        problem = f"a {algorithm} fingerprint has {size} bytes, and this one has {len(digest)}"
        raise SdpError(problem, at, "bad-fingerprint")
    return Fingerprint(algorithm, digest)
