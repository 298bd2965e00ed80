"""A released import path of what is now in `instant_connect.tickets`."""

from instant_connect.tickets.keys import (
    MAX_FILE_SIZE,
    MAX_KEYS,
    MAX_LIFETIME,
    VERSION,
    KeyFile,
    KeyFileError,
    Keys,
    TicketKey,
)

__all__ = [
    "MAX_FILE_SIZE",
    "MAX_KEYS",
    "MAX_LIFETIME",
    "VERSION",
    "KeyFile",
    "KeyFileError",
    "Keys",
    "TicketKey",
]
