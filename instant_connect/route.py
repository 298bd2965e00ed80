"""A released import path of `Route`, which `Server` and `Issuer` take."""

from instant_connect.tickets.route import Route

__all__ = ["Route"]
