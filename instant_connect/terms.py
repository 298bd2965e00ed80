"""A released import path of `Terms`, which `Issuer.seal` takes."""

from instant_connect.tickets.terms import Terms, narrow

__all__ = ["Terms", "narrow"]
