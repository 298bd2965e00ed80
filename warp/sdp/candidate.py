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
    if len(value) > MAX_CANDIDATE_SIZE:
        raise SdpError(f"a candidate has over {MAX_CANDIDATE_SIZE} characters", at, "too-large")
    fields = value.split()
    if len(fields) < 8 or fields[6].lower() != "typ" or not "".join(fields).isprintable():
        raise SdpError(
            "expected 'candidate:FOUNDATION COMPONENT PROTOCOL PRIORITY ADDRESS PORT typ TYPE', "
            f"not {quote(value)}",
            at,
        )
    extras = dict(zip(map(str.lower, fields[8::2]), fields[9::2], strict=False))
    related = None
    if "raddr" in extras and "rport" in extras:
        related = _host(extras["raddr"], at), number(extras["rport"], "rport", 0xFFFF, at)
    return Candidate(
        foundation=fields[0],
        component=number(fields[1], "a candidate's component", 256, at),
        protocol=fields[2].lower(),
        priority=number(fields[3], "a candidate's priority", 0xFFFFFFFF, at),
        host=_host(fields[4], at),
        port=number(fields[5], "a candidate's port", 0xFFFF, at),
        type=fields[7].lower(),
        related=related,
        tcp_type=extras.get("tcptype"),
    )


def _host(text: str, at: int | None) -> str:
    """An address is spelled as sockets report it, so that it compares equal to a packet's."""
    family = socket.AF_INET6 if ":" in text else socket.AF_INET
    try:
        return socket.inet_ntop(family, socket.inet_pton(family, text.partition("%")[0]))
    except (OSError, ValueError):
        if _NAME.fullmatch(name := text.lower()):
            return name
        raise SdpError(f"{quote(text)} is neither an IP address nor a host name", at) from None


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
