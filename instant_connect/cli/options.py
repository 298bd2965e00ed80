"""The options that `warp serve` and `warp transceiver` share."""

from typing import Annotated

from typer import Option

from instant_connect.tickets.keys import MAX_LIFETIME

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
