"""One of a link's two sockets, at either end. A message passes each way without waking a task.

It holds the messages that wait in each direction. A `Wire` carries them: a WebSocket of its own,
or one stream of a shared one.

A WebSocket's pings travel behind its data, so a reader that stops reading seems dead to a peer
that pings. So a socket reads on into a backlog while its consumer is slow, and stops only when
that is full.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Protocol

from instant_connect.fleet import protocol
from instant_connect.fleet.backlog import OVERHEAD, Backlog

NORMAL, ABNORMAL, FAILURE = 1000, 1006, 1011
CLEAN = (NORMAL, 0)
"""Close codes: the normal one, and none at all, which is what JavaScript's `close()` sends."""

BURST = 16
"""Messages taken from one socket before every other task has had a turn."""
_MAX_REASON = 123
"""The bytes that a close frame has left after its code (RFC 6455 §5.5)."""
_CLEAR = bytes([protocol.Output.CLEAR])

Write = Callable[[bytes], object]


class Wire(Protocol):
    """What carries a socket's messages. It reports to the socket's `on_` methods."""

    def set_reading(self, on: bool) -> None: ...

    def send_close(self, code: int, reason: bytes) -> None:
        """Tell the peer that nothing more will come, unless it has been told."""

    def disconnect(self) -> None: ...


class LinkSocket:
    """`take` gets each message in order, and only while `has_room()`: call `resume` when there may
    be room again. None stands for a message of the other type, text or binary.

    `on_change` is called when the socket has opened, sent what waited, or become `finished`.
    """

    def __init__(
        self,
        subprotocol: str,
        take: Callable[[bytes | None], None],
        has_room: Callable[[], bool],
        on_change: Callable[[], None],
        backlog: Backlog[bytes | None] | None = None,
    ) -> None:
        self.subprotocol = subprotocol
        self.wire: Wire | None = None
        self.opened = False
        """Whether the wire has ever been writable."""
        self.close_code = ABNORMAL
        """The code with which the peer closed."""
        self.close_text = ""
        """The reason that came with that code."""
        self.timed_out = False
        self.disconnected = False
        self.backlog = backlog or Backlog()
        self.unsent: deque[bytes] = deque()
        self.unsent_bytes = 0
        self.on_unsent: Callable[[], None] | None = None
        """Called when a message has had to wait, to let the owner bound them."""
        self._take = take
        self._has_room = has_room
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._write: Write | None = None
        """Sends a message, while the wire takes more."""
        self._closing = self._resuming = False

    @property
    def finished(self) -> bool:
        """Whether it has closed, and all its messages are taken."""
        return self.disconnected and not self.backlog.items

    def send(self, message: bytes) -> None:
        """Until the socket is open, and while it is full, the message waits in `unsent`."""
        if (write := self._write) is not None:
            write(message)
        elif not (self._closing or self.disconnected):
            self.unsent.append(message)
            self.unsent_bytes += len(message) + OVERHEAD
            if self.on_unsent:
                self.on_unsent()

    def pop_unsent(self) -> bytes:
        message = self.unsent.popleft()
        self.unsent_bytes -= len(message) + OVERHEAD
        return message

    def resume(self) -> None:
        if self.backlog.items and not self._resuming:
            self._resuming = True
            self._loop.call_soon(self._take_backlog)

    def close(self) -> None:
        """Send what waits, and then the closing handshake. The peer's answer ends the socket."""
        if not self._closing:
            self._closing = True
            if self._write:
                self.on_writable(self._write)

    def abort(self, code: int = FAILURE, text: str = "") -> None:
        """Let go of everything now. The peer is told if the wire has room for that."""
        self.backlog.clear()
        self.disconnect(code, text)

    def disconnect(self, code: int = FAILURE, text: str = "") -> None:
        """Like `abort`, but the messages that have arrived are still taken."""
        if self.disconnected:
            return
        self.disconnected, self._write = True, None
        self.unsent.clear()
        self.unsent_bytes = 0
        if self.wire:
            self.wire.send_close(code, text.encode()[:_MAX_REASON])
            self.wire.disconnect()
        self._on_change()

    def on_writable(self, write: Write) -> None:
        """The wire takes messages through `write`, until it calls `on_full`."""
        if self.disconnected or self.wire is None:
            return
        self.opened, self._write = True, write
        while self.unsent and self._write is not None:
            write(self.pop_unsent())
        if self._closing and not self.unsent:
            self._write = None
            self.wire.send_close(NORMAL, b"")
        self._on_change()

    def on_full(self) -> None:
        self._write = None

    def on_message(self, message: bytes | None, later: bool = False) -> None:
        """With `later`, the wire has already brought a `BURST` in this turn of the loop."""
        backlog = self.backlog
        if not later and not backlog.items and self._has_room():
            self._take(message)
            return
        assert self.wire
        if message == _CLEAR and self.subprotocol == protocol.AUDIO:
            backlog.clear()  # An interruption must not wait for what it cancels.
            self.wire.set_reading(True)
            self._take(message)
            return
        backlog.put(message, len(message or b""))
        if backlog.full:
            self.wire.set_reading(False)
        self.resume()

    def on_close(self, payload: bytes) -> None:
        """The peer has closed, with a code and a reason as in a WebSocket's close frame."""
        self.close_code = int.from_bytes(payload[:2])
        self.close_text = payload[2:].decode(errors="replace")
        self.disconnect(NORMAL)

    def _take_backlog(self) -> None:
        self._resuming, backlog = False, self.backlog
        for _ in range(BURST):
            if not (backlog.items and self._has_room()):
                break
            self._take(backlog.pop())
        else:
            self.resume()
        if self.finished:
            self._on_change()
        elif self.wire and not (backlog.full or self.disconnected):
            self.wire.set_reading(True)
