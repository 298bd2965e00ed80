"""The HTTP routes of a `Server`: offers, tickets, hang-ups, health, metrics and the demo page."""

import asyncio
import dataclasses
import hmac
import io
import math
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from importlib.resources import files

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from instant_connect.http.headers import SDP, TICKET, TICKET_LIFETIME, TICKET_STATUS
from instant_connect.http.ratelimit import RateLimit
from instant_connect.server import CHANNEL_IDS, Answer, Grant, Server
from instant_connect.tickets.ticket import DoesNotFit, Refused
from warp import sdp
from warp.text import printable

__all__ = ["Authorise", "signalling_app"]

Authorise = Callable[[web.Request], Awaitable[Grant | None]]
"""Guards all of `/calls` and `/tickets`. Only a `Grant` avoids a 403; it may raise HTTP errors."""

BODY_TIMEOUT = 10.0

_BODY_TYPES = (SDP, "application/json", "text/plain")
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST, DELETE",
    "Access-Control-Allow-Headers": f"Authorization, Content-Type, {TICKET}",
    "Access-Control-Max-Age": "86400",
}
_EXPOSED = f"Location, Retry-After, {TICKET_LIFETIME}, {TICKET_STATUS}"
_REFUSALS = {
    "capacity": "the server is full",
    "draining": "the server is shutting down",
    "disabled": "tickets are turned off: post the offer to /calls",
}
_MODULE = {"/instant-connect.js": ("instant-connect.js", "text/javascript")}
_DEMO = {
    "/": ("index.html", "text/html"),
    "/demo.js": ("demo.js", "text/javascript"),
    "/demo.css": ("demo.css", "text/css"),
}
_PAGE_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"


def signalling_app(
    server: Server,
    *,
    authorise: Authorise | None = None,
    token: str | None = None,
    origins: Collection[str] = (),
    rate_limit: RateLimit | None = None,
    client_header: str | None = None,
    demo: bool = True,
) -> web.Application:
    """An aiohttp application, to run or to mount in another.

    `token` is required as a bearer token, before `authorise` is asked. `origins` are the other
    sites whose pages may call, or `*`. `client_header` is where a trusted proxy puts the client's
    address, for `rate_limit`.
    """
    if token is not None and not token.strip():
        raise ValueError("the bearer token is empty")
    guard = _Guard(authorise, token, origins, rate_limit, client_header)
    routes = _Routes(server, guard)
    app = web.Application(middlewares=[routes.count], client_max_size=sdp.MAX_SIZE + 1)
    app.on_response_prepare.append(guard.add_headers)
    app.add_routes(
        [
            web.post("/calls", routes.post_call, name="calls"),
            web.post("/tickets", routes.post_ticket, name="tickets"),
            web.get("/calls/{id}", routes.get_call, name="call"),
            web.delete("/calls/{id}", routes.delete_call, name="call"),
            *(web.options(path, guard.preflight) for path in ("/calls", "/tickets", "/calls/{id}")),
            web.get("/healthz", routes.health),
            web.get("/metrics", routes.metrics),
        ]
    )
    for path, (name, content_type) in (_MODULE | _DEMO if demo else _MODULE).items():
        app.router.add_get(path, partial(_static, name, content_type))
    return app


class _Guard:
    """Who may ask: origin, rate, token and the application's hook, cheapest first."""

    def __init__(
        self,
        authorise: Authorise | None,
        token: str | None,
        origins: Collection[str],
        rate_limit: RateLimit | None,
        client_header: str | None,
    ) -> None:
        self._authorise = authorise
        self._token = None if token is None else _bytes(token.strip())
        self._origins = {origin.rstrip("/").lower() for origin in origins}
        self._rate_limit = rate_limit
        self._client_header = client_header

    async def check(self, request: web.Request) -> Grant:
        self._check_origin(request)
        limit = self._rate_limit
        if limit and (wait := limit.wait(self._client(request), time.monotonic())):
            retry = {hdrs.RETRY_AFTER: str(math.ceil(wait))}
            raise web.HTTPTooManyRequests(text="too many requests\n", headers=retry)
        if self._token is not None:
            scheme, _, given = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
            matches = hmac.compare_digest(_bytes(given.strip()), self._token)
            if scheme.lower() != "bearer" or not matches:
                challenge = {hdrs.WWW_AUTHENTICATE: "Bearer"}
                raise web.HTTPUnauthorized(
                    text="the bearer token is missing or wrong\n", headers=challenge
                )
        grant = await self._authorise(request) if self._authorise else Grant()
        if not isinstance(grant, Grant):  # An error that is returned, not raised, is truthy.
            raise web.HTTPForbidden(text="not authorised\n")
        return grant

    async def preflight(self, request: web.Request) -> web.Response:
        self._check_origin(request)
        return web.Response(status=204, headers=_PREFLIGHT)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        headers = response.headers
        headers["X-Content-Type-Options"] = "nosniff"
        headers.setdefault(hdrs.CACHE_CONTROL, "no-store")
        headers.add(hdrs.VARY, hdrs.ORIGIN)
        origin = request.headers.get(hdrs.ORIGIN, "").lower()
        # Metrics and health are for operators, not for other sites' pages.
        if origin and request.path.rpartition("/")[2] not in ("metrics", "healthz"):
            if origin in self._origins:
                headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
                headers[hdrs.ACCESS_CONTROL_ALLOW_CREDENTIALS] = "true"
            elif "*" in self._origins:
                headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = "*"
            headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = _EXPOSED

    def _check_origin(self, request: web.Request) -> None:
        """CORS only hides the response. A page that may not read it should not get a call."""
        origin = request.headers.get(hdrs.ORIGIN, "").lower()
        own = (
            origin.partition("://")[2] == request.headers.get(hdrs.HOST, "").lower()
            or request.headers.get("Sec-Fetch-Site") == "same-origin"
        )
        if origin and not own and not {"*", origin} & self._origins:
            raise web.HTTPForbidden(text="pages of this origin may not call\n")

    def _client(self, request: web.Request) -> str:
        forwarded = request.headers.getall(self._client_header, ()) if self._client_header else ()
        # Only the last entry is the proxy's own; the client wrote the rest.
        return forwarded[-1].rpartition(",")[2].strip() if forwarded else request.remote or ""


class _Routes:
    def __init__(self, server: Server, guard: _Guard) -> None:
        self._server = server
        self._guard = guard

    async def post_call(self, request: web.Request) -> web.Response:
        claim = request.headers.get(TICKET)
        return await self._exchange(request, partial(self._server.answer, ticket=claim))

    async def post_ticket(self, request: web.Request) -> web.Response:
        response = await self._exchange(request, self._server.issue)
        response.headers[TICKET_LIFETIME] = str(self._server.issuer.lifetime)
        return response

    async def get_call(self, request: web.Request) -> web.Response:
        await self._guard.check(request)
        if (call := self._server.calls.get(request.match_info["id"])) is None:
            raise web.HTTPNotFound(text="no such call\n")
        state = {"instant": call.instant, "connected": call.session.transport.connected}
        return web.json_response({"version": 1, **state, **dataclasses.asdict(call.features)})

    async def delete_call(self, request: web.Request) -> web.Response:
        await self._guard.check(request)
        if not self._server.hang_up(request.match_info["id"]):
            raise web.HTTPNotFound(text="no such call\n")
        return web.Response(text="hung up\n")

    async def health(self, request: web.Request) -> web.Response:
        draining = self._server.draining
        return web.Response(
            text="draining\n" if draining else "ok\n", status=503 if draining else 200
        )

    async def metrics(self, request: web.Request) -> web.Response:
        body = generate_latest(self._server.metrics.registry)
        return web.Response(body=body, headers={hdrs.CONTENT_TYPE: CONTENT_TYPE_LATEST})

    @web.middleware
    async def count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        status = 500
        try:
            response = await handler(request)
            status = response.status
        except web.HTTPException as error:
            status = error.status
            raise
        finally:
            if (name := request.match_info.route.name) and request.method != hdrs.METH_OPTIONS:
                self._server.metrics.requests.labels(name, status).inc()
        return response

    async def _exchange(self, request: web.Request, make: Callable[..., Answer]) -> web.Response:
        grant = await self._guard.check(request)
        channel_id, offer = _channel_id(request), await _offer(request)
        try:
            answer = make(offer, channel_id=channel_id, grant=grant)
        except Refused as refusal:
            text, retry = _REFUSALS[refusal.code] + "\n", {hdrs.RETRY_AFTER: "5"}
            raise web.HTTPServiceUnavailable(text=text, headers=retry) from None
        except DoesNotFit as error:
            text = f"no ticket: {printable(str(error))}; post the offer to /calls\n"
            raise web.HTTPUnprocessableEntity(text=text) from None
        except ValueError as error:
            raise web.HTTPBadRequest(text=printable(str(error)) + "\n") from None
        location = request.app.router["call"].url_for(id=answer.call_id)
        headers = {
            hdrs.LOCATION: str(location),
            **({TICKET_STATUS: answer.race} if answer.race else {}),
        }
        return web.Response(status=201, body=answer.sdp.encode(), content_type=SDP, headers=headers)


def _channel_id(request: web.Request) -> int | None:
    values = set(request.query.getall("dcid", ()))
    if not values:
        return None
    text = values.pop()
    if values or not (text.isdecimal() and len(text) <= 8 and int(text) in CHANNEL_IDS):
        raise web.HTTPBadRequest(text=f"dcid must be one number from 0 to {CHANNEL_IDS[-1]}\n")
    return int(text)


async def _offer(request: web.Request) -> str:
    if request.content_type not in _BODY_TYPES:
        raise web.HTTPUnsupportedMediaType(text=f"send the offer with Content-Type: {SDP}\n")
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            return sdp.read_text(io.BytesIO(await request.read()))
    except TimeoutError:
        raise web.HTTPRequestTimeout(text="the offer took too long to arrive\n") from None
    except (web.RequestPayloadError, ConnectionError):
        raise web.HTTPBadRequest(text="the request's body cannot be read\n") from None


async def _static(name: str, content_type: str, request: web.Request) -> web.Response:
    text = files("instant_connect").joinpath("web", name).read_text("utf-8")
    headers = {"Content-Security-Policy": _PAGE_POLICY}
    return web.Response(text=text, content_type=content_type, headers=headers)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
