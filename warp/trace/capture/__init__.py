"""Reads a capture as a stream of datagrams, in bounded memory.

    source -> container -> link -> network (fragments; tcp, framing) -> turn -> Frame

Nothing is sorted, and only what TCP or IP reassembly absorbs is dropped as a duplicate.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from warp.trace.capture.container import MAX_KEYLOG_SIZE, CaptureError, Container
from warp.trace.capture.link import LINK_TYPES, NOT_IP
from warp.trace.capture.network import IpReader
from warp.trace.capture.source import open_source
from warp.trace.capture.turn import Turn
from warp.trace.model import Frame

__all__ = ["Capture", "CaptureError"]

_MAX_LINK_TYPES_NAMED = 8


class Capture:
    """The UDP datagrams, ICE-TCP messages and TURN payloads of a pcap or pcapng file.

    Raises `CaptureError` at once if `file` is no capture. Iterate it once; damage ends the
    iteration quietly and sets `damage`. `progress` is told how many bytes have been read.
    """

    def __init__(self, file: BinaryIO, progress: Callable[[int], None] | None = None) -> None:
        self._container = Container(open_source(file, progress))
        self._found: list[Frame] = []
        self._network = IpReader(self._found)
        self._unknown_links: Counter[int] = Counter()

    def __iter__(self) -> Iterator[Frame]:
        found, receive, unwrap = self._found, self._network.receive, Turn().unwrap
        for number, time, link_type, data, length in self._container:
            find_ip = LINK_TYPES.get(link_type)
            if find_ip is None:
                self._unknown_links[link_type] += 1
            elif (offset := find_ip(data)) != NOT_IP:
                receive(number, time, data, offset, length)
                for frame in found:
                    yield frame if frame.payload >= b"\x80" else unwrap(frame)  # Most are media.
                found.clear()
        self._network.finish()
        yield from map(unwrap, found)
        found.clear()

    @property
    def frames_read(self) -> int:
        """Wireshark's count of frames so far, whatever they held."""
        return self._container.count

    @property
    def keylogs(self) -> Sequence[str]:
        """The blocks of TLS secrets embedded so far. It grows as the capture is read."""
        return self._container.keylogs

    @property
    def keylog(self) -> str:
        return "".join(self.keylogs)

    @property
    def damage(self) -> str | None:
        """Why reading stopped before the end."""
        return self._container.damage

    @property
    def warnings(self) -> list[str]:
        """What was passed over."""
        warnings = [
            f"link type {link_type} is not supported, so {count} of the frames were skipped"
            for link_type, count in self._unknown_links.most_common(_MAX_LINK_TYPES_NAMED)
        ]
        if self._container.secrets_dropped:
            warnings.append(f"embedded secrets beyond {MAX_KEYLOG_SIZE >> 20} MiB were ignored")
        if self._network.streams.evicted:
            warnings.append("too many TCP streams were open at once; the idlest were cut short")
        if self._network.streams.saw_turn_over_tls:
            warnings.append("TURN over TLS (port 5349) is encrypted, and calls in it are not shown")
        return warnings
