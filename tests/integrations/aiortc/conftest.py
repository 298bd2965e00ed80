import asyncio

import pytest

from tests import needs

needs.module("aiortc")


@pytest.fixture
def loopback(monkeypatch):
    """Both stacks find their addresses through aioice."""
    monkeypatch.setattr("aioice.ice.get_host_addresses", lambda *_, **__: ["127.0.0.1"])


@pytest.fixture
async def make(loopback):
    """Makes peer connections, closes them, and fails the test if a callback raised."""
    from aiortc import RTCConfiguration

    from warp.integrations.aiortc import RTCPeerConnection

    made, errors = [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))

    def make(cls=RTCPeerConnection, configuration=None, **options):
        made.append(cls(configuration or RTCConfiguration(iceServers=[]), **options))
        return made[-1]

    yield make
    for pc in made:
        await pc.close()
    assert errors == []
