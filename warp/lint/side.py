"""One description under inspection: its meaning, its lines, and what was found in it."""

from warp.lint.report import Finding, Severity
from warp.parameters import Description
from warp.sdp import SdpError
from warp.sdp.document import Block, outline
from warp.sdp.reader import Reading
from warp.text import printable

_CREDENTIALS = "Send the ufrag and password that the ICE agent made, unchanged."
_ADVICE = {
    "malformed": "Pass the description on exactly as the stack wrote it.",
    "too-large": "Leave out what the call does not need.",
    "no-sections": "Call createDataChannel or addTransceiver before createOffer.",
    "all-rejected": "Offer a section that the answerer supports.",
    "duplicate-mid": "Give each section a mid of its own.",
    "unknown-mid": "List only the mids of this description's sections.",
    "missing-ice-ufrag": _CREDENTIALS,
    "missing-ice-pwd": _CREDENTIALS,
    "bad-credentials": _CREDENTIALS,
    "missing-fingerprint": "Add a=fingerprint:sha-256 with the digest of the DTLS certificate.",
    "bad-fingerprint": "Give the certificate's whole SHA-256 digest, as hex pairs with colons.",
    "missing-setup": "Add a=setup:actpass to an offer, and passive or active to an answer.",
    "bad-setup": "Use actpass in an offer, and passive or active in an answer.",
    "bad-sctp-init": "Give base64 of the INIT chunk alone, without SCTP's common header.",
    "bad-address": "Give an IP address or an mDNS name. The candidate is ignored.",
    "bad-rtpmap": "Write a=rtpmap:TYPE NAME/RATE, with the rate in hertz.",
    "misplaced-attribute": "Move them to the section that a=group:BUNDLE names first.",
    "no-foundation": "Put any short word after 'candidate:', before the component.",
    "unknown-field": "Remove the line.",
}


class Side:
    def __init__(self, source: str, reading: Reading, description: Description) -> None:
        self.source = source
        self.reading = reading
        self.description = description
        self.transport = description.transport
        self.session = reading.document.session
        self.blocks = {block.mid: block for block in reading.document.media}

    def line_of(self, name: str) -> int:
        """Of a transport attribute, or else of the section that would hold it."""
        found = self.reading.inherited(name)
        return found[0][0] if found else self.tagged.line

    @property
    def tagged(self) -> Block:
        assert self.reading.tagged
        return self.reading.tagged

    def error(self, code: str, line: int, message: str, advice: str) -> Finding:
        return self._finding("error", code, line, message, advice)

    def warning(self, code: str, line: int, message: str, advice: str) -> Finding:
        return self._finding("warning", code, line, message, advice)

    def info(self, code: str, line: int, message: str, advice: str) -> Finding:
        return self._finding("info", code, line, message, advice)

    def _finding(
        self, severity: Severity, code: str, line: int, message: str, advice: str
    ) -> Finding:
        return Finding(code, severity, self.source, line, printable(message), printable(advice))


def read_side(source: str, text: str) -> tuple[Side | None, list[Finding]]:
    """Raises `SdpError` only if the text is no SDP at all, or too much of it."""
    try:
        reading = Reading(outline(text))
    except SdpError as error:
        if error.code in ("not-sdp", "too-large"):
            raise SdpError(f"the {source}: {error.problem}", None, error.code) from None
        return None, [_from_error(source, error)]
    found = [_from_error(source, error) for error in reading.errors]
    found += [_from_error(source, fault, "warning") for fault in reading.document.tolerated]
    return Side(source, reading, reading.description) if reading.description else None, found


def _from_error(source: str, error: SdpError, severity: Severity = "error") -> Finding:
    problem = (
        error.problem if error.problem[1] == "=" else error.problem[0].upper() + error.problem[1:]
    )
    message = problem if problem.endswith("?") else f"{problem}."
    return Finding(error.code, severity, source, error.line, message, _ADVICE[error.code])
