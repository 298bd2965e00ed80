"""Candidates: their priorities, and which may be paired."""

import ipaddress
import zlib
from functools import lru_cache

from warp.parameters import Candidate
from warp.wire import Address, TcpAddress

_TYPE_PREFERENCE = {"host": 126, "prflx": 110, "srflx": 100, "relay": 0}
_TCP_TYPE_PREFERENCE = {"host": 90, "prflx": 80, "srflx": 70, "relay": 0}
"""Below every direct UDP candidate and above a relay, as RFC 6544 §4.2 advises for media."""
_DIRECTION_PREFERENCE = {"active": 6, "passive": 4}
DISCARD_PORT = 9
"""The port of an active TCP candidate, which has none until it connects (RFC 6544 §4.5)."""


def make_candidate(
    address: Address, type: str = "host", *, related: Address | None = None, rank: int = 0
) -> Candidate:
    """A local candidate. `rank` orders those of one type, from 0 for the best (RFC 8445 §5.1.2).
    A `TcpAddress` gives a passive TCP candidate, or with port 9 an active one."""
    host, port = address
    base = host if related is None else related[0]
    if not isinstance(address, TcpAddress):
        priority = _TYPE_PREFERENCE[type] << 24 | (0xFFFF - rank) << 8 | 255
        return Candidate(_foundation(f"{type} {base}"), priority, host, port, type, related)
    direction = "active" if port == DISCARD_PORT else "passive"
    preference = _DIRECTION_PREFERENCE[direction] << 13 | 0x1FFF - rank
    priority = _TCP_TYPE_PREFERENCE[type] << 24 | preference << 8 | 255
    foundation = _foundation(f"{type} {base} {direction}")
    return Candidate(foundation, priority, host, port, type, related, "tcp", tcp_type=direction)


def _foundation(key: str) -> str:
    return str(zlib.crc32(key.encode()))


def transport_address(candidate: Candidate) -> Address:
    if candidate.protocol == "tcp":
        return TcpAddress(candidate.host, candidate.port)
    return candidate.host, candidate.port


def reflexive_priority(priority: int, *, tcp: bool = False) -> int:
    """What a check's PRIORITY says: the candidate's, were it peer-reflexive (§7.1.1)."""
    return (_TCP_TYPE_PREFERENCE if tcp else _TYPE_PREFERENCE)["prflx"] << 24 | priority & 0xFFFFFF


def can_pair(local: Candidate, remote: Candidate) -> bool:
    """Whether a check from `local` could reach `remote` (§6.1.2.2).

    A reflexive local candidate is redundant with its base (§6.1.2.4). An mDNS name pairs with
    nothing: the driver resolves it and adds the result. Over TCP only an active candidate makes
    a connection; a passive one learns its pairs from checks (RFC 6544 §6.2).
    """
    scope = _scope(remote.host)
    return (
        local.type in ("host", "relay")
        and (local.protocol, remote.component) == (remote.protocol, 1)
        and (local.protocol == "udp" or (local.tcp_type, remote.tcp_type) == ("active", "passive"))
        and remote.port != 0
        and scope is not None
        and scope == _scope(local.host)
    )


def is_loopback(host: str) -> bool:
    scope = _scope(host)
    return scope is not None and scope[1]


def is_name(host: str) -> bool:
    """Whether `host` is an mDNS name, which browsers give in place of a private address."""
    return host.lower().endswith(".local")


@lru_cache(maxsize=256)
def _scope(host: str) -> tuple[int, bool, bool] | None:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    if ip.is_unspecified or ip.is_multicast or host == "255.255.255.255":
        return None
    return ip.version, ip.is_loopback, ip.version == 6 and ip.is_link_local
