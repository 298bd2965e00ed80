"""ICE, SPED, DTLS and SRTP joined into one secure path, sans-IO."""

from warp.transport.transport import HANG_UP, Transport

__all__ = ["HANG_UP", "Transport"]
