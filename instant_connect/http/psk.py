"""The `Instant-PSK` field: `?1` asks for a ticket's secret, and the response holds it.

    Instant-PSK: identity=:AaChoqOkpaanqKmqqw==:, key=:3q2+7w...=:, early=4096

Both are Structured Fields (RFC 9651). It is not exposed to web pages, which could not use it.
"""

import base64
import re

from warp.dtls import Psk

PSK = "Instant-PSK"
WANTED = "?1"

_MEMBER = re.compile(r"(?:^|,)[ \t]*(identity|key|early)=(?::([A-Za-z0-9+/=]*):|([0-9]{1,9})\b)")


def write_psk(psk: Psk) -> str:
    identity, key = (base64.b64encode(value).decode() for value in (psk.identity, psk.key))
    return f"identity=:{identity}:, key=:{key}:, early={psk.max_early_data}"


def read_psk(field: str) -> Psk | None:
    """None if the field is absent or unusable: the ticket is good without it."""
    members = {name: data or number for name, data, number in _MEMBER.findall(field)}
    try:
        identity, key = (base64.b64decode(members[name] + "==") for name in ("identity", "key"))
        return Psk(identity, key, int(members.get("early", 0)))
    except (KeyError, ValueError):
        return None
