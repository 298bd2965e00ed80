"""The HTTP routes of a `Server`, for any framework: calls, tickets, health, metrics and pages."""

import asyncio
import dataclasses
import io
from collections.abc import Awaitable, Callable
from functools import cache, partial
from importlib.resources import files
from typing import Any, Generic, NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from instant_connect.http.guard import Guard
from instant_connect.http.headers import SDP, TICKET, TICKET_LIFETIME, TICKET_STATUS
from instant_connect.http.messages import (
    HttpError,
    N,
    Request,
    Response,
    json_response,
    text_response,
)
from instant_connect.server import CHANNEL_IDS, Answer, Server
from instant_connect.tickets.ticket import DoesNotFit, Refused
from warp import sdp

BODY_TIMEOUT = 10.0

_BODY_TYPES = (SDP, "application/json", "text/plain")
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


class Resource(NamedTuple):
    """One path. `{id}` in it stands for a call's id, and HEAD goes with GET."""

    path: str
    methods: dict[str, Callable[[Request[Any]], Awaitable[Response]]]
    name: str | None = None
    """Requests to a resource that has one are counted under it."""


class Handlers(Generic[N]):
    """A framework's adapter routes to `resources`, turns an `HttpError` into its response, adds
    `guard.response_headers`, and reports each status to `count`."""

    def __init__(self, server: Server[Any], guard: Guard[N], *, demo: bool) -> None:
        self.guard = guard
        self._server = server
        preflight = {"OPTIONS": guard.preflight}
        call = {"GET": self._get_call, "DELETE": self._delete_call}
        pages = _MODULE | _DEMO if demo else _MODULE
        self.resources = [
            Resource("/calls", {"POST": self._post_call, **preflight}, "calls"),
            Resource("/tickets", {"POST": self._post_ticket, **preflight}, "tickets"),
            Resource("/calls/{id}", {**call, **preflight}, "call"),
            Resource("/healthz", {"GET": self._health}),
            Resource("/metrics", {"GET": self._metrics}),
            *(Resource(path, {"GET": partial(_page, *page)}) for path, page in pages.items()),
        ]

    def count(self, name: str | None, method: str, status: int) -> None:
        if name and method != "OPTIONS":
            self._server.metrics.requests.labels(name, status).inc()

    async def _post_call(self, request: Request[N]) -> Response:
        claim = request.headers.get(TICKET)
        return await self._exchange(request, partial(self._server.answer, ticket=claim))

    async def _post_ticket(self, request: Request[N]) -> Response:
        response = await self._exchange(request, self._server.issue)
        response.headers[TICKET_LIFETIME] = str(self._server.issuer.lifetime)
        return response

    async def _get_call(self, request: Request[N]) -> Response:
        await self.guard.check(request)
        if (call := self._server.calls.get(request.call_id)) is None:
            raise HttpError(404, "no such call")
        state = {"instant": call.instant, "connected": "connected" in call.milestones}
        return json_response({"version": 1, **state, **dataclasses.asdict(call.features)})

    async def _delete_call(self, request: Request[N]) -> Response:
        await self.guard.check(request)
        if not self._server.hang_up(request.call_id):
            raise HttpError(404, "no such call")
        return text_response(200, "hung up")

    async def _health(self, request: Request[N]) -> Response:
        return text_response(503, "draining") if self._server.draining else text_response(200, "ok")

    async def _metrics(self, request: Request[N]) -> Response:
        return Response(200, generate_latest(self._server.metrics.registry), CONTENT_TYPE_LATEST)

    async def _exchange(self, request: Request[N], make: Callable[..., Answer]) -> Response:
        grant = await self.guard.check(request)
        channel_id, offer = _channel_id(request), await _offer(request)
        try:
            answer = make(offer, channel_id=channel_id, grant=grant)
        except Refused as refusal:
            raise HttpError(503, _REFUSALS[refusal.code], {"Retry-After": "5"}) from None
        except DoesNotFit as error:
            raise HttpError(422, f"no ticket: {error}; post the offer to /calls") from None
        except ValueError as error:
            raise HttpError(400, str(error)) from None
        headers = {"Location": f"{request.root}/calls/{answer.call_id}"}
        if answer.race:
            headers[TICKET_STATUS] = answer.race
        return Response(201, answer.sdp.encode(), SDP, headers)


def _channel_id(request: Request[Any]) -> int | None:
    values = set(request.query.getall("dcid", ()))
    if not values:
        return None
    text = values.pop()
    if values or not (text.isdecimal() and len(text) <= 8 and int(text) in CHANNEL_IDS):
        raise HttpError(400, f"dcid must be one number from 0 to {CHANNEL_IDS[-1]}")
    return int(text)


async def _offer(request: Request[Any]) -> str:
    if request.content_type not in _BODY_TYPES:
        raise HttpError(415, f"send the offer with Content-Type: {SDP}")
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            return sdp.read_text(io.BytesIO(await request.read()))
    except TimeoutError:
        raise HttpError(408, "the offer took too long to arrive") from None
    except ConnectionError:
        raise HttpError(400, "the request's body cannot be read") from None


async def _page(name: str, content_type: str, request: Request[Any]) -> Response:
    headers = {"Content-Security-Policy": _PAGE_POLICY}
    return Response(200, _read_page(name), f"{content_type}; charset=utf-8", headers)


@cache
def _read_page(name: str) -> bytes:
    return files("instant_connect").joinpath("web", name).read_bytes()
