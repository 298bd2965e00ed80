"""Where release 1 had `Terms`, which `Issuer.seal` takes."""

from instant_connect.tickets.terms import Terms, narrow

__all__ = ["Terms", "narrow"]
