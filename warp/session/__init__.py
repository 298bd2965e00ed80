"""One call, sans-IO: a transport, its data plane and its media plane."""

from warp.session.early import EarlyMessage
from warp.session.session import Features, Session

__all__ = ["EarlyMessage", "Features", "Session"]
