"""Opens the bytes of a capture: a file or a live pipe, compressed with gzip or not."""

import gzip
import io
from collections.abc import Callable
from typing import Any, BinaryIO

Read = Callable[[int], bytes]
"""Returns that many bytes, or fewer at the end."""

_GZIP = b"\x1f\x8b"
_BUFFER_SIZE = 1 << 18


class _Counted(io.RawIOBase):
    """Gives `head` and then the rest of `file`, without waiting for more than is there."""

    def __init__(self, head: bytes, file: BinaryIO, progress: Callable[[int], None] | None) -> None:
        self._head = head
        self._read: Read = getattr(file, "read1", file.read)
        self._progress = progress
        self._count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = len(buffer)
        data = self._head[:size] or self._read(size)
        self._head = self._head[size:]
        buffer[: len(data)] = data
        self._count += len(data)
        if self._progress:
            self._progress(self._count)
        return len(data)


def open_source(file: BinaryIO, progress: Callable[[int], None] | None) -> Read:
    """`progress` is told how many bytes of `file` have been read."""
    head = file.read(1) + file.read(1)  # An unbuffered pipe may give less than is asked for.
    raw = _Counted(head, file, progress)
    if head == _GZIP:
        return gzip.GzipFile(fileobj=raw, mode="rb").read
    return io.BufferedReader(raw, _BUFFER_SIZE).read
