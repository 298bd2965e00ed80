"""One WebSocket that carries the audio of many links, so that one write serves many calls.

Each message is a run of records, and each record belongs to a numbered stream. A stream stands in
for one link's audio socket.

A transceiver's records of one turn of the event loop leave together. A backend's leave at once,
since its application may block the loop, except that the replies to one message leave together.

A slow call must not hold up the others, so the shared socket is always read. Each stream has its
own flow control instead: its sender stops when its credit is used up, and its receiver gives more
for as long as it would have read a socket of its own.
"""

import asyncio
from collections.abc import Callable

from instant_connect.fleet import protocol
from instant_connect.fleet.link_socket import NORMAL, LinkSocket
from instant_connect.fleet.protocol import RECORD, Record

WINDOW = 64 << 10
"""The credit of a stream, which is the most that one call can put ahead of another's frame."""
MAX_UNSENT = 128 << 20
"""Bytes that wait for a peer that gives credit and does not read. With more, it is given up."""

_FULL_BATCH = 8 << 10
_FEW_STREAMS = 16
"""So few calls seldom have two frames in one turn, so their frames do not wait for its end."""
_HEADER, _pack, _unpack = RECORD.size, RECORD.pack, RECORD.unpack_from
_AUDIO = Record.AUDIO.value


class SharedAudio:
    """Either end of a shared socket. `on_change` is called when it has ended or become empty.

    A backend gives `find`, which returns the audio socket of the link that a new stream names.
    """

    def __init__(
        self,
        on_change: Callable[["SharedAudio"], object],
        find: Callable[[str], LinkSocket | None] | None = None,
    ) -> None:
        self.socket = LinkSocket(protocol.SHARED_AUDIO, self._take, lambda: True, self._on_socket)
        self.socket.on_unsent = self._bound_unsent
        self.streams: dict[int, _Stream] = {}
        self._on_change = on_change
        self._find = find
        self._loop = asyncio.get_running_loop()
        self._latest = 0
        """The number of the latest stream. Numbers only rise, so none is used twice."""
        self._batch = bytearray()
        self._taking = False

    def open(self, link: str, audio: LinkSocket) -> None:
        """Begin a stream for a link. `audio` opens when the backend has given it credit."""
        self._latest += 1
        self._send(self._latest, Record.OPEN, link.encode())
        _Stream(self, self._latest, audio)

    def _send(self, number: int, kind: Record, body: bytes) -> None:
        """A record that is not audio leaves at once, since its process may be about to exit."""
        self._batch += _pack(number, kind, len(body)) + body
        self._flush()

    def _flush(self) -> None:
        if self._batch:
            batch = bytes(self._batch)
            self._batch.clear()
            self.socket.send(batch)

    def _take(self, batch: bytes | None) -> None:
        self._taking = True
        try:
            self._take_records(batch)
        finally:
            self._taking = False
            self._flush()

    def _take_records(self, batch: bytes | None) -> None:
        end, size = 0, len(batch) if batch else -1
        while batch and end + _HEADER <= size:
            number, kind, length = _unpack(batch, end)
            start = end + _HEADER
            if (end := start + length) > size:
                break
            if (stream := self.streams.get(number)) is None:
                if kind == Record.OPEN and self._find and number > self._latest:
                    self._accept(number, self._find(batch[start:end].decode(errors="replace")))
            elif kind == _AUDIO:
                stream.on_audio(batch[start:end])
            elif kind == Record.CREDIT:
                stream.on_credit(int.from_bytes(batch[start:end][:4]))
            elif kind == Record.CLOSE:
                stream.closed = True  # So it gets no answer.
                stream.audio.on_close(batch[start:end])
        if end != size:
            self.socket.abort(text="a message is not a run of whole records")

    def _accept(self, number: int, audio: LinkSocket | None) -> None:
        self._latest = number
        if audio and not (audio.wire or audio.disconnected):
            _Stream(self, number, audio)
        else:  # The link has ended meanwhile, and its event socket says how.
            self._send(number, Record.CLOSE, NORMAL.to_bytes(2))

    def _bound_unsent(self) -> None:
        if self.socket.unsent_bytes > MAX_UNSENT:
            self.socket.abort()

    def _on_socket(self) -> None:
        socket = self.socket
        if socket.finished:
            for audio in [stream.audio for stream in self.streams.values()]:
                audio.timed_out = socket.timed_out
                if audio.opened:  # For any other, even a normal close is a failure.
                    audio.close_code, audio.close_text = socket.close_code, socket.close_text
                audio.disconnect()
            self._on_change(self)


class _Stream:
    """The wire of one link's audio. Credit counts whole records, and the last may overdraw it."""

    __slots__ = ("_credit", "_number", "_owed", "_reading", "_shared", "audio", "closed")

    def __init__(self, shared: SharedAudio, number: int, audio: LinkSocket) -> None:
        self.audio = audio
        self._shared = shared
        self._number = number
        self._credit = 0
        self._owed = WINDOW
        """The credit that the peer has used and not been given again."""
        self.closed = False
        shared.streams[number] = audio.wire = self
        self.set_reading(True)

    def set_reading(self, on: bool) -> None:
        self._reading = on
        if on and self._owed >= WINDOW // 2:
            owed, self._owed = self._owed, 0
            self._shared._send(self._number, Record.CREDIT, owed.to_bytes(4))

    def send_close(self, code: int, reason: bytes) -> None:
        if not self.closed:
            self.closed = True
            self._shared._send(self._number, Record.CLOSE, code.to_bytes(2) + reason)

    def disconnect(self) -> None:
        shared = self._shared
        if shared.streams.pop(self._number, None) and not shared.streams:
            shared._on_change(shared)

    def on_audio(self, message: bytes) -> None:
        if self._owed >= WINDOW:
            self.audio.disconnect(text="audio came without credit")
            return
        self._owed += _HEADER + len(message)
        try:
            self.audio.on_message(message)
        except Exception as error:  # It must end one call, and not all that share the socket.
            context = {"message": "a call failed", "exception": error}
            self._shared._loop.call_exception_handler(context)
            self.audio.abort()
        if self._owed >= WINDOW // 2 and not self.audio.disconnected:
            self.set_reading(self._reading)

    def on_credit(self, credit: int) -> None:
        waited, self._credit = self._credit <= 0, self._credit + credit
        if waited and self._credit > 0:
            self.audio.on_writable(self._write)

    def _write(self, message: bytes) -> None:
        shared, size = self._shared, len(message)
        self._credit -= _HEADER + size
        if self._credit <= 0:
            self.audio.on_full()
        batch = shared._batch
        first = not batch
        batch += _pack(self._number, _AUDIO, size) + message
        waits = shared._taking or (shared._find is None and len(shared.streams) >= _FEW_STREAMS)
        if not waits or len(batch) >= _FULL_BATCH:
            shared._flush()
        elif first and not shared._taking:
            shared._loop.call_soon(shared._flush)
