"""WARP under aiortc's API: import `RTCPeerConnection` from here, or call `install()`.

Importing this raises `ImportError` unless the installed aiortc is one that it can work with.
"""

from warp.integrations.aiortc import seams

seams.check()

from warp.integrations.aiortc.answered import Answered  # noqa: E402
from warp.integrations.aiortc.connection import RTCPeerConnection  # noqa: E402
from warp.integrations.aiortc.patching import install, uninstall  # noqa: E402

__all__ = ["Answered", "RTCPeerConnection", "install", "uninstall"]
