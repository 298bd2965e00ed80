"""A released import path of what is now in `instant_connect.tickets`."""

from instant_connect.tickets.ticket import (
    DEFAULT_LIFETIME,
    MAX_LENGTH,
    VERSION,
    Issuer,
    Refused,
    Ticket,
)

__all__ = ["DEFAULT_LIFETIME", "MAX_LENGTH", "VERSION", "Issuer", "Refused", "Ticket"]
