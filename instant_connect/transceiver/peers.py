"""Signalling that a load balancer gave to the wrong transceiver goes on to the right one.

A call's id names its transceiver. So does the ticket that an offer races, and only that transceiver
can see to it that the two start a single call.
"""

import asyncio
import base64
import hmac
import time
from collections.abc import Callable
from contextlib import suppress

import aiohttp
from aiohttp import hdrs, web

from instant_connect.http.headers import TICKET, TICKET_STATUS
from instant_connect.http.signalling import BODY_TIMEOUT
from instant_connect.relay.config import Fleet, parse_route
from instant_connect.tickets.route import Route, read_hint
from instant_connect.tickets.ticket import Issuer
from instant_connect.transceiver.metrics import TransceiverMetrics
from warp.wire import format_address

TIMEOUT = 0.5
"""How long a request waits for another transceiver."""
SHUN = 5.0
"""For how long one that stayed silent is not asked about offers again."""

_CONTEXT = "Warp-Context"


class _Relayed(web.HTTPException):
    """Another transceiver's response. An authorisation hook ends a request by raising."""

    def __init__(self, response: aiohttp.ClientResponse, text: str) -> None:
        self.status_code = response.status
        names = (hdrs.LOCATION, TICKET_STATUS, hdrs.CONTENT_TYPE)
        headers = {name: response.headers[name] for name in names if name in response.headers}
        super().__init__(text=text)
        self.headers.update(headers)


class Peers:
    def __init__(
        self,
        issuer: Issuer,
        fleet: Callable[[], Fleet],
        http: aiohttp.ClientSession,
        metrics: TransceiverMetrics,
    ) -> None:
        self._issuer = issuer
        self._fleet = fleet
        self._http = http
        self._metrics = metrics
        self._shunned: dict[Route, float] = {}

    async def forward(self, request: web.Request, context: bytes) -> None:
        """Raise the owner's response to an authorised request; or return, to serve it here."""
        owner, offer = self._owner(request), request.method == hdrs.METH_POST
        if owner is None or owner == self._issuer.route or owner not in self._fleet().transceivers:
            return
        response = None
        if not offer or time.monotonic() >= self._shunned.get(owner, 0):
            response = await self._ask(owner, request, context)
        # 403 is from an owner that has yet to read a new route key.
        if response is not None and response.status < 500 and response.status != 403:
            self._metrics.forwarded.labels("answered").inc()
            raise response
        self._metrics.forwarded.labels("unavailable").inc()
        if not offer:
            raise web.HTTPBadGateway(text="the call's transceiver does not answer\n")

    def context_of(self, request: web.Request) -> bytes | None:
        """What another transceiver granted; None if the request is not from one."""
        given = request.headers.get(hdrs.AUTHORIZATION, "").encode(errors="replace")
        tokens = (_token(key).encode() for key in self._issuer.keys.route_keys)
        if any(hmac.compare_digest(given, token) for token in tokens):
            with suppress(ValueError):
                return base64.b64decode(request.headers.get(_CONTEXT, ""))
        return None

    def _owner(self, request: web.Request) -> Route | None:
        if call_id := request.match_info.get("id"):
            with suppress(ValueError):
                return parse_route(call_id.rpartition(".")[0])
        elif request.match_info.route.name == "calls" and (claim := request.headers.get(TICKET)):
            return read_hint(self._issuer.keys.route_keys, claim.strip().partition(":")[0])
        return None

    async def _ask(self, owner: Route, request: web.Request, context: bytes) -> _Relayed | None:
        fleet = self._fleet()
        url = f"http://{format_address(fleet.transceivers[owner])}{request.rel_url}"
        headers = {
            name: value
            for name in (hdrs.CONTENT_TYPE, TICKET, fleet.region_header)
            if (value := request.headers.get(name, "")) and value.isprintable()
        }
        headers[hdrs.AUTHORIZATION] = _token(self._issuer.keys.route_keys[0])
        headers[_CONTEXT] = base64.b64encode(context).decode()
        body = await _body(request)
        try:
            async with (
                asyncio.timeout(TIMEOUT),
                self._http.request(request.method, url, data=body, headers=headers) as response,
            ):
                return _Relayed(response, await response.text(errors="replace"))
        except TimeoutError:
            self._shunned[owner] = time.monotonic() + SHUN
        except aiohttp.ClientError:
            pass
        return None


async def _body(request: web.Request) -> bytes:
    try:
        return await asyncio.wait_for(request.read(), BODY_TIMEOUT)
    except (TimeoutError, web.RequestPayloadError, ConnectionError):
        raise web.HTTPBadRequest(text="the request's body cannot be read\n") from None


def _token(route_key: bytes) -> str:
    return "Bearer " + hmac.digest(route_key, b"warp peer request", "sha256").hex()
