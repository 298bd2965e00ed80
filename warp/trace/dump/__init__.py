"""What chrome://webrtc-internals saves: a browser's own account of its calls, with no packets."""

from warp.trace.capture.source import Source
from warp.trace.dump.read import Connection, is_dump, read_dump

__all__ = ["Connection", "Source", "is_dump", "read_dump"]
