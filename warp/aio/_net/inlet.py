"""The receiving side of one UDP socket."""

import select
import socket
import sys
from collections.abc import Callable


class Inlet:
    """What the driver keeps for a socket that it reads."""

    __slots__ = ("coalescing", "readable", "socket")

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.coalescing = False
        """Whether the kernel joins datagrams, so that `offload.receive_coalesced` must read it."""
        self.readable: Callable[[int], object] = lambda timeout: True
        """Whether a datagram may be waiting. Most wake-ups bring only one, and asking costs less
        than the exception from a read that finds nothing."""
        if sys.platform == "linux":
            poll = select.poll()
            poll.register(sock, select.POLLIN)
            self.readable = poll.poll
