"""Where release 1 had `Route`, which `Server` and `Issuer` take."""

from instant_connect.tickets.route import Route

__all__ = ["Route"]
