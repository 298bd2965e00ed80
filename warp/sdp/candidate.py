"""`a=candidate` lines (RFC 8839 §5.1), in a description or trickled."""

import re
import socket

from warp.parameters import Candidate
from warp.sdp.error import SdpError, number, quote

MAX_CANDIDATE_SIZE = 1024

_PREFIX = re.compile(r"(?:a=)?candidate:", re.I)
_NAME = re.compile(r"(?=.*[a-z])[a-z0-9_.-]{1,253}")


def parse_candidate(line: str) -> Candidate:
    """Takes the line with or without `a=` and `candidate:`."""
    line = line.strip()
    prefix = _PREFIX.match(line)
    return read_candidate(line[prefix.end() :] if prefix else line, None)


def read_candidate(value: str, at: int | None) -> Candidate:
    """An address that cannot be used has the code `bad-address`: a description can do without."""
    if len(value) > MAX_CANDIDATE_SIZE:
        raise SdpError(f"a candidate has over {MAX_CANDIDATE_SIZE} characters", at, "too-large")
    fields = value.split()
    if len(fields) > 6 and fields[5].lower() == "typ":
        # Nest cameras leave the foundation empty. If it is there, the address is not.
        fields.insert(4 if fields[1].isdigit() else 0, "")
    if len(fields) < 8 or fields[6].lower() != "typ" or not "".join(fields).isprintable():
        raise SdpError(
            "expected 'candidate:FOUNDATION COMPONENT PROTOCOL PRIORITY ADDRESS PORT typ TYPE', "
            f"not {quote(value)}",
            at,
        )
    foundation, component, protocol, priority, address, port, _, type, *rest = fields
    related = tcp_type = None
    if rest:
        extras = dict(zip(map(str.lower, rest[::2]), rest[1::2], strict=False))
        tcp_type = extras.get("tcptype")
        if "rport" in extras and (base := _host(extras.get("raddr", ""))):
            related = base, number(extras["rport"], "rport", 0xFFFF, at)
    candidate = Candidate(
        foundation,
        number(priority, "a candidate's priority", 0xFFFFFFFF, at),
        _host(address),
        number(port, "a candidate's port", 0xFFFF, at),
        type.lower(),
        related,
        protocol.lower(),
        number(component, "a candidate's component", 0xFFFF, at),
        tcp_type,
    )
    if not candidate.host:
        problem = f"{quote(address)} is neither an IP address nor a host name"
        raise SdpError(problem, at, "bad-address")
    return candidate


def _host(text: str) -> str:
    """An address as sockets report it, so that it compares equal to a packet's; or else ""."""
    family = socket.AF_INET6 if ":" in text else socket.AF_INET
    try:
        packed = socket.inet_pton(family, text.strip("[]").partition("%")[0])
    except (OSError, ValueError):
        return name if _NAME.fullmatch(name := text.lower()) else ""
    return socket.inet_ntop(family, packed)


def write_candidate(candidate: Candidate) -> str:
    """`candidate:...`, as `RTCIceCandidate` has it; a description puts `a=` before it."""
    text = (
        f"candidate:{candidate.foundation} {candidate.component} {candidate.protocol} "
        f"{candidate.priority} {candidate.host} {candidate.port} typ {candidate.type}"
    )
    if candidate.related:
        text += f" raddr {candidate.related[0]} rport {candidate.related[1]}"
    if candidate.tcp_type:
        text += f" tcptype {candidate.tcp_type}"
    return text
