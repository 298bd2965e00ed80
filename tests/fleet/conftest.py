import pytest
from aiohttp import web

from tests.fleet.support import Backend, serving


@pytest.fixture
async def backend():
    backend, app = Backend(), web.Application()
    app.router.add_get("/{name}", backend.connect)
    async with serving(app) as backend.address:
        yield backend
        for peer in backend.peers.values():
            peer.running.set()
