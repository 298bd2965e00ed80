"""SDP (RFC 8866) as WebRTC uses it, to and from the dataclasses of `warp.parameters`."""

from warp.sdp.candidate import parse_candidate, write_candidate
from warp.sdp.error import SdpError
from warp.sdp.pasted import MAX_SIZE, read_text
from warp.sdp.reader import parse
from warp.sdp.writer import write

__all__ = [
    "MAX_SIZE",
    "SdpError",
    "parse",
    "parse_candidate",
    "read_text",
    "write",
    "write_candidate",
]
