"""What the layers share: lists of items that carry their own length."""

import struct
from collections.abc import Callable
from typing import Any

from scapy.fields import PacketListField
from scapy.packet import Packet, Raw

Split = Callable[[Any, bytes], tuple[type[Packet], int]]
"""From the enclosing packet and the bytes left, the next item's layer and size."""


class Items(PacketListField):
    """Each item sees only its own bytes. One that is malformed becomes `Raw`, so none are lost."""

    __slots__ = ("_align", "_pad_last", "_split")

    def __init__(
        self,
        name: str,
        split: Split,
        *,
        align: int = 1,
        pad_last: bool = True,
        length_from: Callable[[Any], int] | None = None,
    ) -> None:
        super().__init__(name, [], Raw, length_from=length_from)
        self._split, self._align, self._pad_last = split, align, pad_last

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, list[Any]]:
        end = len(s) if self.length_from is None else max(self.length_from(pkt), 0)
        data, items, offset = s[:end], [], 0
        while offset < len(data):
            layer, size = self._split(pkt, data[offset:])
            size = size if size > 0 else len(data) - offset
            items.append(dissect_as(layer, data[offset : offset + size], size))
            items[-1].add_parent(pkt)
            offset += size + -size % self._align
        return s[end:], items

    def addfield(self, pkt: Packet, s: bytes, val: Any) -> bytes:
        parts = [bytes(item) for item in val]
        padded = [part + bytes(-len(part) % self._align) for part in parts]
        return s + b"".join(padded if self._pad_last else padded[:-1] + parts[-1:])


def dissect_as(layer: type[Packet], data: bytes, size: int) -> Packet:
    if len(data) == size:
        try:
            return layer(data)
        except (struct.error, IndexError, ValueError):
            pass
    return Raw(data)


def fill(packet: bytes, offset: int, size: int, given: int | None, value: int) -> bytes:
    """Write `value` into a field, unless the user has `given` one, right or wrong."""
    if given is not None:
        return packet
    return packet[:offset] + value.to_bytes(size) + packet[offset + size :]
