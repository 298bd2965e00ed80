"""DTLS 1.3 (RFC 9147) and 1.2 (RFC 6347), sans-IO, with peers known by fingerprint or PSK.

From the wire up: `records` and `protection`; `fragments` and `flights`; `messages` and
`schedule`; one handshake for each role and version; `exchange`, which runs them; `connection`.
The names here load on first use, so that a reader of captures pays only for the codecs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warp.dtls.certificate import Certificate
    from warp.dtls.config import DtlsConfig
    from warp.dtls.connection import (
        Connected,
        Connection,
        EarlyData,
        EarlyWritable,
        Outcome,
        SrtpKeys,
    )
    from warp.dtls.flights import Transmission
    from warp.dtls.psk import Psk

__all__ = [
    "Certificate",
    "Connected",
    "Connection",
    "DtlsConfig",
    "EarlyData",
    "EarlyWritable",
    "Outcome",
    "Psk",
    "SrtpKeys",
    "Transmission",
]

_HOMES = {
    "Certificate": "certificate",
    "DtlsConfig": "config",
    "Psk": "psk",
    "Transmission": "flights",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES.get(name, 'connection')}"), name)
    return globals()[name]
