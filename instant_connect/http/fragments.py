"""The SDP fragments of WHIP's PATCH (RFC 8840 §9, RFC 9725 §4.3), for both sides."""

import re

from warp import sdp
from warp.parameters import Candidate, IceCredentials, TransportParameters

MAX_SIZE = 65_536

_ATTRIBUTE = re.compile(r"^[ \t]*a=(ice-ufrag|ice-pwd|candidate):(.*)$", re.I | re.M)
_UFRAG = re.compile(r"[!-9;-~]{4,256}")
_PASSWORD = re.compile(r"[!-~]{22,256}")


def read_credentials(text: str) -> IceCredentials | None:
    """None if the fragment only has candidates. Raises `ValueError` if it is malformed."""
    if len(text) > MAX_SIZE:
        raise ValueError(f"the fragment is longer than {MAX_SIZE} characters")
    ufrags, passwords = _values(text, "ice-ufrag"), _values(text, "ice-pwd")
    if not (ufrags or passwords):
        if re.search(r"a=(end-of-)?candidate", text, re.I):
            return None
        raise ValueError("the fragment has neither a=ice-ufrag and a=ice-pwd nor a candidate")
    if not (ufrags and _UFRAG.fullmatch(ufrags[0])):
        raise ValueError("the fragment needs an a=ice-ufrag of 4 to 256 characters")
    if not (passwords and _PASSWORD.fullmatch(passwords[0])):
        raise ValueError("the fragment needs an a=ice-pwd of 22 to 256 characters")
    return IceCredentials(ufrags[0], passwords[0])


def read_candidates(text: str) -> tuple[Candidate, ...]:
    return tuple(map(sdp.parse_candidate, _values(text, "candidate")))


def write(transport: TransportParameters, kind: str, mid: str) -> str:
    """`kind` and `mid` are those of the section that carries the transport."""
    lines = ["a=ice-lite"] if transport.lite else []
    if transport.options:
        lines.append(f"a=ice-options:{' '.join(transport.options)}")
    lines += (
        f"m={kind} 9 RTP/AVP 0",  # RFC 8840 §4.4: only its place and mid mean anything.
        f"a=mid:{mid}",
        f"a=ice-ufrag:{transport.ice.ufrag}",
        f"a=ice-pwd:{transport.ice.password}",
        *(f"a={sdp.write_candidate(candidate)}" for candidate in transport.candidates),
    )
    if transport.end_of_candidates:
        lines.append("a=end-of-candidates")
    return "\r\n".join(lines) + "\r\n"


def _values(text: str, name: str) -> list[str]:
    lines = text.replace("\r", "\n")
    return [value.strip() for found, value in _ATTRIBUTE.findall(lines) if found.lower() == name]
