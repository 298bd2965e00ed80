"""The options that `warp serve` and `warp transceiver` share."""

from typing import Annotated, Any

from typer import Option

from instant_connect.http.ice_servers import Handout
from instant_connect.http.ratelimit import RateLimit
from instant_connect.tickets.keys import MAX_LIFETIME
from warp.cli.output import fail

Token = Annotated[
    str | None, Option(envvar="WARP_TOKEN", help="Require this bearer token of clients.")
]
RequestRate = Annotated[
    float, Option(min=0, help="Requests a second from one address; 0 for no limit.")
]
ClientHeader = Annotated[
    str | None, Option(metavar="NAME", help="Where a trusted proxy puts the client's address.")
]
TicketLifetime = Annotated[int, Option(min=1, max=MAX_LIFETIME, metavar="SECONDS")]
AllowOrigin = Annotated[
    list[str] | None, Option(metavar="ORIGIN", help="Sites whose pages may call. [default: *]")
]
IceServers = Annotated[
    list[str] | None, Option(metavar="URL", help="A stun:, turn: or turns: server to hand out.")
]
TurnSecret = Annotated[
    str | None,
    Option(envvar="WARP_TURN_SECRET", help="The TURN servers' secret, for brief credentials."),
]
MaxMemory = Annotated[
    int, Option(min=1, metavar="MIB", help="What all the calls of a process may hold in buffers.")
]
DEFAULT_MAX_MEMORY = 1024


def signalling_options(
    token: str | None,
    allow_origin: list[str] | None,
    rate_limit: float,
    client_header: str | None,
    ice_server: list[str] | None,
    turn_secret: str | None,
) -> dict[str, Any]:
    """The flags as `signalling_app` takes them. Bad ones end the command."""
    if token is not None and not token.strip():
        fail("--token is empty")
    try:
        Handout(ice_server or (), turn_secret)
        limit = RateLimit(rate_limit) if rate_limit else None
    except ValueError as error:
        fail(str(error).replace("a TURN secret", "--turn-secret or WARP_TURN_SECRET"))
    return {
        "token": token,
        "origins": allow_origin or ["*"],
        "rate_limit": limit,
        "client_header": client_header,
        "ice_servers": ice_server or (),
        "turn_secret": turn_secret,
    }
