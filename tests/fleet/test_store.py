"""The flow store against real Redis servers that fail over, or are a cluster."""

import asyncio
from contextlib import ExitStack, asynccontextmanager, suppress

import pytest

from interop.bench._processes import LOOPBACK, Process, free_port
from tests import needs
from tests.fleet.support import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tmp_path):
    needs.module("redis")
    needs.program("redis-server")

    def start(*options):
        port = free_port()
        (directory := tmp_path / str(port)).mkdir()
        command = ["redis-server", "--bind", LOOPBACK, "--port", port, "--dir", directory]
        stack.enter_context(Process([*command, "--save", "", *options])).expect("Ready to accept")
        return port

    with ExitStack() as stack:
        yield start


async def command(port, *words):
    from redis.asyncio import Redis

    async with Redis(host=LOOPBACK, port=port) as redis:
        return await redis.execute_command(*words)


@asynccontextmanager
async def store_at(port):
    """Gives a function that saves 20 flows once, and waits until they can all be looked up."""
    from instant_connect.relay.store import RedisStore

    found = {}
    store = RedisStore(
        f"redis://{LOOPBACK}:{port}/0", lambda client, got, _: found.update({client: got}), bool
    )

    async def round_trip(first):
        flows = {("192.0.2.1", n): [n.to_bytes(32)] for n in range(first, first + 20)}
        for client, headers in flows.items():
            store.save(client, headers)

        def all_found():
            for client in flows:
                store.look_up(client, b"")
            return flows.items() <= found.items()

        await eventually(all_found)

    task = asyncio.create_task(store.run())
    yield round_trip
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


async def test_a_cluster_of_two(start):
    buses = free_port(), free_port()
    ports = [start("--cluster-enabled", "yes", "--cluster-port", bus) for bus in buses]
    await command(ports[0], "CLUSTER", "ADDSLOTSRANGE", 0, 8191)
    await command(ports[1], "CLUSTER", "ADDSLOTSRANGE", 8192, 16383)
    await command(ports[0], "CLUSTER", "MEET", LOOPBACK, ports[1], buses[1])
    async with store_at(ports[0]) as round_trip:
        await round_trip(100)  # It begins while the cluster is still down.
    assert [await command(port, "DBSIZE") > 0 for port in ports] == [True, True]


async def test_a_failover_that_leaves_the_old_primary_up(start):
    old, new = start(), start()
    primary, writers = [old], []

    async def copy(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async def name(reader, writer):  # As with DNS, only new connections follow the change.
        far_reader, far_writer = await asyncio.open_connection(LOOPBACK, primary[0])
        writers.append(asyncio.current_task())
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with await asyncio.start_server(name, LOOPBACK, 0) as front:
        async with store_at(front.sockets[0].getsockname()[1]) as round_trip:
            await round_trip(100)
            primary[0] = new
            await command(old, "REPLICAOF", LOOPBACK, new)
            await round_trip(200)
        await asyncio.wait(writers)
    assert await command(new, "DBSIZE") == 20
