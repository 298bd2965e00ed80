"""SCTP for WebRTC, sans-IO: RFC 9260 with partial reliability, stream reset and SNAP.

`warp.channels` puts data channels on top. The codecs are in `packet`, `chunks` and `dcep`.
"""

from warp.sctp.association import Association
from warp.sctp.chunks import Init, parse_init
from warp.sctp.config import SctpConfig
from warp.sctp.events import Drained, Established, IncomingReset, Message, OutgoingReset, Restarted
from warp.sctp.outbox import Outgoing, Stream
from warp.sctp.packet import Chunk, ChunkType, Packet
from warp.sctp.state import State

__all__ = [
    "Association",
    "Chunk",
    "ChunkType",
    "Drained",
    "Established",
    "IncomingReset",
    "Init",
    "Message",
    "Outgoing",
    "OutgoingReset",
    "Packet",
    "Restarted",
    "SctpConfig",
    "State",
    "Stream",
    "parse_init",
]
