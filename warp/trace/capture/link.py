"""Finds the IP header behind each link layer (draft-ietf-opsawg-pcaplinktype).

Each function returns its offset, or `NOT_IP`. The offset may lie past the end of a cut frame.
"""

from collections.abc import Callable

NOT_IP = -1
MAX_TAGS = 8
"""VLAN tags and MPLS labels before the IP header."""

_IP = {b"\x08\x00", b"\x86\xdd"}
_VLAN = {b"\x81\x00", b"\x88\xa8", b"\x91\x00"}
_MPLS = b"\x88\x47"
_PPPOE = b"\x88\x64"
_PPP_IP = {b"\x00\x21", b"\x00\x57"}
_FAMILIES = {2, 10, 23, 24, 28, 30}
"""AF_INET, and AF_INET6 as each system numbers it."""
_BRIDGED, _ERSPAN = b"\x65\x58", b"\x88\xbe"
_NFLOG_PAYLOAD = b"\x09\x00"
_PKTAP = (149, 258)


def ethernet(data: bytes, start: int = 0) -> int:
    kind = data[start + 12 : start + 14]
    return start + 14 if kind in _IP else _behind_tags(data, kind, start + 14)


def _behind_tags(data: bytes, kind: bytes, offset: int) -> int:
    for _ in range(MAX_TAGS + 1):
        if kind in _IP:
            return offset
        if kind in _VLAN:
            kind = data[offset + 2 : offset + 4]
        elif kind == _MPLS and len(data) > offset + 2:
            if data[offset + 2] & 1:  # The bottom of the stack (RFC 3032 §2.1).
                return offset + 4
        elif kind == _PPPOE and data[offset + 6 : offset + 8] in _PPP_IP:
            return offset + 8
        else:
            break
        offset += 4
    return NOT_IP


def _loopback(data: bytes) -> int:
    """The family is in the byte order of the machine that captured it."""
    return 4 if len(data) > 4 and data[0] | data[3] in _FAMILIES else NOT_IP


def _raw(_: bytes) -> int:
    return 0


def _linux_cooked(data: bytes) -> int:
    return _behind_tags(data, data[14:16], 16)


def _linux_cooked_2(data: bytes) -> int:
    return _behind_tags(data, data[:2], 20)


def _ppp(data: bytes) -> int:
    offset = 2 if data.startswith(b"\xff\x03") else 0
    return offset + 2 if data[offset : offset + 2] in _PPP_IP else NOT_IP


def _nflog(data: bytes) -> int:
    """What iptables' NFLOG target gives: padded attributes, from a little-endian host."""
    offset = 4
    while (size := int.from_bytes(data[offset : offset + 2], "little")) >= 4:
        if data[offset + 2 : offset + 4] == _NFLOG_PAYLOAD:
            return offset + 4
        offset += size + -size % 4
    return NOT_IP


def gre(data: bytes, start: int) -> int:
    """With IP, Ethernet or a switch's mirrored frames (ERSPAN I and II) inside (RFC 2890 §2)."""
    flags, kind = data[start], data[start + 2 : start + 4]
    offset = start + 4 + 4 * (flags & 0xB0).bit_count()
    if kind == _ERSPAN:
        return ethernet(data, offset + (8 if flags & 0x10 else 0))
    return ethernet(data, offset) if kind == _BRIDGED else _behind_tags(data, kind, offset)


def geneve(data: bytes, start: int) -> int:
    """RFC 8926 §3.4."""
    if len(data) < start + 8 or data[start] >> 6:
        return NOT_IP
    kind, offset = data[start + 2 : start + 4], start + 8 + 4 * data[start]
    return ethernet(data, offset) if kind == _BRIDGED else offset if kind in _IP else NOT_IP


def _pktap(data: bytes) -> int:
    """What `tcpdump -i any` writes on macOS: a header that names the real link type."""
    size, link_type = int.from_bytes(data[:4], "little"), int.from_bytes(data[8:12], "little")
    inner = None if link_type in _PKTAP else LINK_TYPES.get(link_type)
    offset = inner(data[size:]) if inner else NOT_IP
    return NOT_IP if offset == NOT_IP else size + offset


LINK_TYPES: dict[int, Callable[[bytes], int]] = {
    0: _loopback,
    1: ethernet,
    9: _ppp,
    12: _raw,
    14: _raw,
    101: _raw,
    108: _loopback,
    113: _linux_cooked,
    228: _raw,
    229: _raw,
    239: _nflog,
    276: _linux_cooked_2,
    **dict.fromkeys(_PKTAP, _pktap),
}
