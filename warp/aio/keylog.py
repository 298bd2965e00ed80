"""SSLKEYLOGFILE (RFC 9850), which lets `warp trace` and Wireshark decrypt a capture."""

import os
from collections.abc import Callable
from functools import partial


def keylog_from_environment() -> Callable[[str], None] | None:
    """A `keylog` that appends to the file which SSLKEYLOGFILE names, if it is set."""
    path = os.environ.get("SSLKEYLOGFILE")
    if not path:
        return None

    def append(line: str) -> None:
        with open(path, "a", opener=partial(os.open, mode=0o600)) as file:
            file.write(line + "\n")

    return append
