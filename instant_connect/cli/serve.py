"""`warp serve`: the echo application, its signalling routes and the demo page."""

import asyncio
import ipaddress
import logging
import signal
import ssl
import sys
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from aiohttp import web
from aiohttp.typedefs import Handler
from typer import Option

from instant_connect.cli.options import ClientHeader, RequestRate, TicketLifetime, Token
from instant_connect.echo import echo
from instant_connect.http.ratelimit import RateLimit
from instant_connect.http.signalling import signalling_app
from instant_connect.server import Server
from instant_connect.sim import warm_up
from instant_connect.tickets.admission import Capacity
from instant_connect.tickets.keys import KeyFile
from instant_connect.tickets.ticket import DEFAULT_LIFETIME
from warp import aio
from warp.cli import command_app
from warp.cli.output import fail
from warp.config import Config
from warp.wire import Datagram, format_address

app = command_app()

_log = logging.getLogger(__name__)


@app.command()
def serve(
    host: Annotated[str, Option(metavar="IP", help="Where to listen.")] = "127.0.0.1",
    http_port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8080,
    udp_port: Annotated[
        int | None,
        Option(min=0, max=65535, help="For all calls. [default: the HTTP port's number]"),
    ] = None,
    key_file: Annotated[
        Path | None,
        Option(help="Ticket keys and certificate; made if missing. Tickets outlive a restart."),
    ] = None,
    advertise: Annotated[
        list[str] | None, Option(metavar="IP", help="The address that clients reach, behind a NAT.")
    ] = None,
    token: Token = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Sites whose pages may call. [default: *]")
    ] = None,
    rate_limit: RequestRate = 50,
    client_header: ClientHeader = None,
    max_calls: Annotated[int, Option(min=1)] = Capacity().calls,
    ticket_lifetime: TicketLifetime = DEFAULT_LIFETIME,
    survive_restart: Annotated[
        bool, Option(help="Honour tickets from before a restart, though they may have been used.")
    ] = True,
    sped: Annotated[bool, Option(help="Carry DTLS in ICE checks.")] = True,
    snap: Annotated[bool, Option(help="Put SCTP's INIT in the SDP.")] = True,
    tls_cert: Annotated[
        Path | None, Option(help="Serve HTTPS with this PEM chain, which may hold its key too.")
    ] = None,
    tls_key: Annotated[Path | None, Option(help="The private key of --tls-cert.")] = None,
    add_rtt: Annotated[
        int, Option(min=0, max=5000, metavar="MS", help="Delay every reply, to seem far away.")
    ] = 0,
    drain: Annotated[
        int, Option(min=0, metavar="SECONDS", help="How long calls may go on after SIGTERM.")
    ] = 0,
) -> None:
    """Answer calls: say hello as early as possible, then echo messages and audio."""
    logging.basicConfig(format="warp: %(message)s")
    logging.getLogger("instant_connect").setLevel(logging.INFO)
    keys = KeyFile(key_file) if key_file else None

    async def run() -> None:
        stop = _stop_signals()
        make_app = partial(
            signalling_app,
            token=token,
            origins=allow_origin or ["*"],
            rate_limit=RateLimit(rate_limit) if rate_limit else None,
            client_header=client_header,
        )
        async with AsyncExitStack() as stack:
            port = await _open_port(host, http_port if udp_port is None else udp_port, advertise)
            port.delay = add_rtt / 1000
            await stack.enter_async_context(port)
            server = Server(
                port,
                echo,
                keys=keys,
                config=Config.server(sped=sped, snap=snap),
                capacity=Capacity(calls=max_calls),
                lifetime=ticket_lifetime,
                survive_restart=survive_restart,
            )
            await stack.enter_async_context(server)
            if keys and keys.exposed:
                _log.warning("every user can read %s: chmod 600 it", keys.path)
            tls = _tls(tls_cert, tls_key)
            url = await _listen(stack, make_app(server), host, http_port, tls, port.delay)
            warm_up()
            print(f"Serving {url} with calls on UDP {_addresses(port)}", flush=True)
            if await stop.get() == signal.SIGTERM and drain:
                await _until_first(server.drain(drain), stop.get())

    try:
        asyncio.run(run())
    except ValueError as error:
        fail(str(error))
    except KeyboardInterrupt:
        print(file=sys.stderr)


class _DistantPort(aio.Port):
    """Holds back what it sends, which to a client is a path with that round-trip time."""

    delay = 0.0

    def send(self, datagram: Datagram) -> None:
        if self.delay:
            asyncio.get_running_loop().call_later(self.delay, super().send, datagram)
        else:
            super().send(datagram)


async def _open_port(host: str, number: int, advertise: list[str] | None) -> _DistantPort:
    addresses = [str(ipaddress.ip_address(text)) for text in advertise] if advertise else None
    try:
        return await _DistantPort.open([host], number, advertise=addresses)
    except OSError as error:
        fail(f"cannot listen on UDP {format_address((host, number))}: {error.strerror}")


async def _listen(
    stack: AsyncExitStack,
    application: web.Application,
    host: str,
    number: int,
    tls: ssl.SSLContext | None,
    delay: float,
) -> str:
    @web.middleware
    async def distant(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        finally:
            await asyncio.sleep(delay)

    if delay:
        application.middlewares.append(distant)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, host, number, ssl_context=tls).start()
    except OSError as error:
        fail(f"cannot listen on TCP {format_address((host, number))}: {error.strerror}")
    return f"{'https' if tls else 'http'}://{format_address(runner.addresses[0][:2])}/"


def _tls(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        return fail("--tls-key needs --tls-cert") if key else None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        fail(f"cannot load a certificate and its key from {certificate}: {error.strerror}")
    return context


def _addresses(port: aio.Port) -> str:
    return ", ".join(format_address(candidate.address) for candidate in port.candidates)


def _stop_signals() -> asyncio.Queue[int]:
    received: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        with suppress(NotImplementedError):  # Windows raises KeyboardInterrupt instead.
            asyncio.get_running_loop().add_signal_handler(number, received.put_nowait, number)
    return received


async def _until_first(*work: Coroutine[object, object, object]) -> None:
    tasks = [asyncio.create_task(item) for item in work]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
