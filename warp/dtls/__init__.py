"""DTLS 1.3 (RFC 9147) and 1.2 (RFC 6347), sans-IO, with peers pinned by fingerprint.

From the wire up: `records` and `protection`; `fragments` and `flights`; `messages` and
`schedule`; one handshake for each role and version; `exchange`, which runs them; `connection`.
"""

from warp.dtls.certificate import Certificate
from warp.dtls.config import DtlsConfig
from warp.dtls.connection import Connected, Connection, EarlyWritable, SrtpKeys
from warp.dtls.flights import Transmission

__all__ = [
    "Certificate",
    "Connected",
    "Connection",
    "DtlsConfig",
    "EarlyWritable",
    "SrtpKeys",
    "Transmission",
]
