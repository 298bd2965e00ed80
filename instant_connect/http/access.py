"""What a request's address and headers say about who sent it, and who counts as an operator."""

import hmac
import ipaddress
from collections.abc import Mapping
from functools import lru_cache

from instant_connect.http.messages import HttpError

_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip", "cf-connecting-ip")


class BearerToken:
    """A secret that requests must present in their `Authorization` header (RFC 6750)."""

    def __init__(self, secret: str, name: str) -> None:
        """`name` is what error messages call it."""
        if not secret.strip():
            raise ValueError(f"the {name} is empty")
        self._secret = _encode(secret)
        self._name = name

    def require(self, headers: Mapping[str, str]) -> None:
        """Raise a 401 unless `headers` carry the secret."""
        scheme, _, given = headers.get("Authorization", "").partition(" ")
        if not (hmac.compare_digest(_encode(given), self._secret) and scheme.lower() == "bearer"):
            challenge = {"WWW-Authenticate": "Bearer"}
            raise HttpError(401, f"the {self._name} is missing or wrong", challenge)


class Operators:
    """Decides who may read metrics and control calls.

    With a token, only requests that present it. Without one, only requests that came directly
    from a trusted address. A proxy's own address is private, so it says nothing about its client.
    """

    def __init__(self, token: str | None = None) -> None:
        self.token = None if token is None else BearerToken(token, "operator token")

    def check_metrics(self, remote: str, headers: Mapping[str, str], proxied: bool) -> None:
        """Raise an `HttpError` unless the request may read metrics."""
        address = _parse(remote)
        trusted = address is not None and not address.is_global and not proxied
        self._check(headers, trusted, "a private address")

    def check_control(self, remote: str, headers: Mapping[str, str], proxied: bool) -> None:
        """Raise an `HttpError` unless the request may change calls, as a handover does."""
        address = _parse(remote)
        trusted = address is not None and address.is_loopback and not proxied
        self._check(headers, trusted, "loopback")

    def _check(self, headers: Mapping[str, str], trusted: bool, where: str) -> None:
        if self.token:
            self.token.require(headers)
        elif not trusted:
            raise HttpError(
                403,
                f"this route takes only direct requests from {where}; "
                "to reach it from elsewhere, give the server an operator token",
            )


def is_proxied(headers: Mapping[str, str], http_version: str) -> bool:
    """Whether a request shows signs of a reverse proxy. Unless it is told to, nginx adds no
    header, but it then speaks HTTP/1.0, which no current client does."""
    return http_version == "1.0" or any(name.lower().startswith(_PROXY_HEADERS) for name in headers)


def is_loopback(host: str) -> bool:
    """Whether an address or a name can only mean this machine (RFC 6761 §6.3)."""
    address = _parse(host)
    return address.is_loopback if address else f".{host}".endswith(".localhost")


@lru_cache(maxsize=64)
def _parse(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _encode(text: str) -> bytes:
    return text.strip().encode(errors="surrogateescape")
