"""Turns an outline into a `Description`: finds the bundle and reads its one transport."""

import re
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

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

_Args = TypeVarTuple("_Args")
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
        self.candidate_lines: list[int] = []
        """The number of each candidate's line."""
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
        own = self.tagged and self.tagged.attributes.get(name)
        return own or self.document.session.every(name)

    def candidate_source(self) -> Block:
        """The tagged section. If it has no candidate, another on the same transport will do, as
        libpeer writes them after its last section."""
        assert self.tagged
        if "candidate" in self.tagged.attributes:
            return self.tagged
        others = (b for b in self.group if "candidate" in b.attributes)
        return next((block for block in others if self.sharing(block) == "shared"), self.tagged)

    def sharing(self, block: Block) -> Sharing:
        if block is self.tagged or block.rejected:
            return "shared"
        if block not in self.group:
            return "unbundled"
        own, used = block.last("ice-ufrag"), self.inherited("ice-ufrag")
        return "own-credentials" if own and used and own[1] != used[-1][1] else "shared"

    def _attempt(self, read: Callable[[*_Args], _T], *args: *_Args) -> _T | None:
        try:
            return read(*args)
        except SdpError as error:
            (self.document.tolerated if error.code == "bad-address" else self.errors).append(error)
            return None

    def _name(self, block: Block, index: int) -> None:
        at, mid = block.last("mid") or (block.line, "")
        block.mid = mid or str(index)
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
        # One a=rtcp-mux speaks for a whole bundle (RFC 9143 §9.3).
        muxed = self.group if any("rtcp-mux" in b.attributes for b in self.group) else []
        sections = [
            self._attempt(read_section, block, document, self.sharing(block), block in muxed)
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
        candidates = self._attempt(self._read_candidates, self.candidate_source())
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
        at, value = self._require(name)[-1]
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
        found, faults = [], []
        for at, value in lines:
            try:
                found.append(_read_fingerprint(at, value))
            except SdpError as error:
                faults.append(error)
        if usable := tuple(filter(None, found)):
            self.document.tolerated += faults
            return usable
        problem = f"a=fingerprint uses none of {', '.join(_DIGEST_SIZES)}"
        raise faults[0] if faults else SdpError(problem, lines[0][0], "bad-fingerprint")

    def _read_setup(self) -> Setup:
        if not (lines := self.inherited("setup")):
            assert self.tagged
            problem = "there is no a=setup, so the answerer is taken to be the DTLS client"
            self.document.tolerated.append(SdpError(problem, self.tagged.line, "missing-setup"))
            return "unstated"
        at, value = lines[-1]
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

    def _read_candidates(self, block: Block) -> tuple[Candidate, ...]:
        lines = block.every("candidate")
        if len(lines) > MAX_CANDIDATES:
            problem = f"there are more than {MAX_CANDIDATES} candidates"
            raise SdpError(problem, lines[MAX_CANDIDATES][0], "too-large")
        found = []
        for at, text in lines:
            if candidate := self._attempt(read_candidate, text, at):
                found.append(candidate)
                self.candidate_lines.append(at)
                if not candidate.foundation:
                    problem = "the candidate has no foundation, which Firefox refuses"
                    self.document.tolerated.append(SdpError(problem, at, "no-foundation"))
        if found and block is not self.tagged:
            problem = "the candidates are not in the bundle's first section, where stacks look"
            self.document.tolerated.append(SdpError(problem, lines[0][0], "misplaced-attribute"))
        return tuple(found)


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
