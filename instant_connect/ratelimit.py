"""A released import path of what is now in `instant_connect.http`."""

from instant_connect.http.ratelimit import MAX_CLIENTS, RateLimit

__all__ = ["MAX_CLIENTS", "RateLimit"]
