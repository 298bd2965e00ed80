"""A client's side of the HTTP exchange. Every failure is a `SignallingError`."""

from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp
from yarl import URL

from instant_connect.http.headers import SDP, TICKET, TICKET_LIFETIME, TICKET_STATUS
from instant_connect.tickets.keys import MAX_LIFETIME
from warp import sdp
from warp.text import printable

__all__ = ["Remote", "Reply", "SignallingError"]

_TIMEOUT = aiohttp.ClientTimeout(total=30)
_UNSTATED_LIFETIME = 60
_KEEP_ALIVE = 600


class SignallingError(ConnectionError):
    """The server could not be reached, or refused. `status` is HTTP's, if there was a response."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, slots=True)
class Reply:
    sdp: str
    location: URL | None
    lifetime: int
    ticket_status: str | None


class Remote:
    """The routes of one server. `url` is its root, or that of its `/calls`."""

    def __init__(
        self,
        url: str,
        channel_id: int | None,
        token: str | None,
        headers: Mapping[str, str],
        http: aiohttp.ClientSession | None,
    ) -> None:
        given = URL(url.strip())
        if given.scheme not in ("http", "https") or not given.host:
            raise ValueError(f"{url!r} is not an http:// or https:// URL")
        query = given.query.copy()
        query.popall("dcid", None)
        if channel_id is not None:
            query["dcid"] = str(channel_id)
        root = given.path.rstrip("/").removesuffix("/calls").removesuffix("/tickets")
        self._calls = given.with_path(f"{root}/calls").with_query(query)
        self._tickets = given.with_path(f"{root}/tickets").with_query(query)
        self._headers = {**headers, **({"Authorization": f"Bearer {token}"} if token else {})}
        self._http = http
        self._owns_http = http is None

    async def ticket(self, offer: str) -> Reply:
        return await self._request("POST", self._tickets, offer, {"Content-Type": SDP})

    async def call(self, offer: str, claim: str | None) -> Reply:
        headers = {"Content-Type": SDP, **({TICKET: claim} if claim else {})}
        return await self._request("POST", self._calls, offer, headers)

    async def hang_up(self, location: URL) -> None:
        await self._request("DELETE", location, None, {})

    async def close(self) -> None:
        if self._http and self._owns_http:
            await self._http.close()

    async def _request(
        self, method: str, url: URL, body: str | None, headers: Mapping[str, str]
    ) -> Reply:
        if self._http is None:
            connector = aiohttp.TCPConnector(keepalive_timeout=_KEEP_ALIVE)
            self._http = aiohttp.ClientSession(connector=connector)
        name = f"{method} {url.with_user(None).with_query(None)}"
        try:
            async with self._http.request(
                method, url, data=body, headers={**self._headers, **headers}, timeout=_TIMEOUT
            ) as response:
                text = await _text(response)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SignallingError(f"{name}: {printable(str(error)) or 'timed out'}") from None
        if not 200 <= response.status < 300:
            detail = printable(text.strip()[:300])
            raise SignallingError(f"{name}: {response.status} {detail}", response.status)
        stated = response.headers.get(TICKET_LIFETIME, "")[:9]
        lifetime = int(stated) if stated.isdecimal() else _UNSTATED_LIFETIME
        status = response.headers.get(TICKET_STATUS)
        return Reply(text, self._location(response), min(max(lifetime, 1), MAX_LIFETIME), status)

    def _location(self, response: aiohttp.ClientResponse) -> URL | None:
        """Only on the server's own origin, since the token will be sent there."""
        try:
            location = response.url.join(URL(response.headers["Location"]))
            return location if location.origin() == self._calls.origin() else None
        except (KeyError, ValueError):
            return None


async def _text(response: aiohttp.ClientResponse) -> str:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > sdp.MAX_SIZE:
            raise SignallingError(f"the response is larger than {sdp.MAX_SIZE} bytes")
    return body.decode(errors="replace")
