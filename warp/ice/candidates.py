"""Candidates: their priorities, and which may be paired."""

import ipaddress
import zlib
from functools import lru_cache

from warp.parameters import Candidate
from warp.wire import Address

_TYPE_PREFERENCE = {"host": 126, "prflx": 110, "srflx": 100, "relay": 0}


def make_candidate(
    address: Address, type: str = "host", *, related: Address | None = None, rank: int = 0
) -> Candidate:
    """A local candidate. `rank` orders those of one type, from 0 for the best (RFC 8445 §5.1.2)."""
    base = address if related is None else related
    return Candidate(
        foundation=str(zlib.crc32(f"{type} {base[0]}".encode())),
        priority=_TYPE_PREFERENCE[type] << 24 | (0xFFFF - rank) << 8 | 255,
        host=address[0],
        port=address[1],
        type=type,
        related=related,
    )


def reflexive_priority(priority: int) -> int:
    """What a check's PRIORITY says: the candidate's, were it peer-reflexive (§7.1.1)."""
    return _TYPE_PREFERENCE["prflx"] << 24 | priority & 0xFFFFFF


def can_pair(local: Candidate, remote: Candidate) -> bool:
    """Whether a check from `local` could reach `remote` (§6.1.2.2).

    A reflexive local candidate is redundant with its base (§6.1.2.4). An mDNS name pairs with
    nothing: the driver resolves it and adds the result.
    """
    scope = _scope(remote.host)
    return (
        local.type in ("host", "relay")
        and (remote.protocol, remote.component) == ("udp", 1)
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
