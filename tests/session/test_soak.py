"""Many seeded calls on bad networks, and long ones. WARP_SOAK=1 runs them at full size."""

import gc
import os
import random
import sys
import tracemalloc

import pytest

from tests.calls import Peers
from warp.config import Config
from warp.events import MessageReceived
from warp.sim import Link, Network
from warp.sim.call import CLIENT, SERVER
from warp.sim.certificates import certificate

FULL_SIZE = os.environ.get("WARP_SOAK") == "1"
RUNS, CALLS, SECONDS = (10_000, 10_000, 86_400) if FULL_SIZE else (600, 400, 1_500)
OPUS = b"\xf8\xff\xfe"

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def random_config(rng, lite):
    return Config(
        sped=rng.random() < 0.7, snap=rng.random() < 0.7, setup=rng.choice(["passive", "active"])
    ).replace(
        ice__lite=lite,
        dtls__versions=rng.choice([("1.3", "1.2"), ("1.3", "1.2"), ("1.2",)]),
        dtls__key_shares=rng.choice([("X25519",), ("X25519MLKEM768",)]),
    )


def problem(seed):
    """What went wrong in one random call, if anything."""
    rng = random.Random(seed)
    link = Link(
        rtt=rng.choice([0.002, 0.02, 0.2, 0.5]),
        loss=rng.choice([0, 0.05, 0.1, 0.2]),
        burst=rng.choice([None, 2]),
        jitter=rng.choice([0, 0.03]),
        reorder=rng.choice([0, 0.2]),
        duplicate=rng.choice([0, 0.2]),
    )
    lite = rng.choice([None, "a", "b", "b"])
    configs = random_config(rng, lite == "a"), random_config(rng, lite == "b")
    peers = Peers(*configs, link=link, seed=seed, record=False)
    peers.negotiate(answer_delay=rng.choice([0, link.rtt / 2]))
    sent = {}
    for side in peers.a, peers.b:
        sent[side] = [rng.randbytes(rng.choice([0, 10, 1200, 5000])) for _ in range(5)]
        for number, message in enumerate(sent[side]):
            side.send(message, early=number == 0)
    peers.run(600, lambda: len(peers.a.messages) == len(peers.b.messages) == 5)
    peers.run(2)
    if (peers.a.messages, peers.b.messages) != (sent[peers.b], sent[peers.a]):
        return seed, link, peers.a.session.reason, peers.b.session.reason
    return None


def test_every_message_arrives_once_and_in_order():
    assert not list(filter(None, map(problem, range(RUNS))))


def growth(warm_up, work, known=lambda: 0):
    """The bytes that `work` leaves allocated, less any growth in the `known` bytes."""

    def allocated():
        gc.collect()
        # The interpreter's type cache keeps up to 4,096 strings that `match` statements made.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        return tracemalloc.get_traced_memory()[0] - known()

    tracemalloc.start()
    try:
        warm_up()
        before = allocated()
        work()
        return allocated() - before
    finally:
        tracemalloc.stop()


def test_memory_is_flat_over_many_calls():
    network = Network(record=False)
    clients, servers = network.add_host(CLIENT), network.add_host(SERVER)
    heard = 0

    def hang_up(session, event):
        nonlocal heard
        if isinstance(event, MessageReceived):
            heard += 1
            session.close(network.now)

    def calls(count):
        for _ in range(count):
            client = clients.new_session(certificate=certificate("client"))
            server = servers.new_session(Config.server(), certificate=certificate("server"))
            client.send(client.open_channel(id=0), "bye", network.now)
            server.open_channel(id=0)
            answer = server.accept_offer(client.create_offer(), network.now)
            client.accept_answer(answer, network.now)
            network.run(1)

    servers.on_event = hang_up
    assert growth(lambda: calls(100), lambda: calls(CALLS)) < 32_000
    assert heard == 100 + CALLS


def test_a_long_call_grows_only_by_its_bounded_record_of_checks():
    peers = Peers(link=Link(loss=0.02), record=False)
    mid = peers.a.session.add_media("audio")
    assert peers.negotiate().exchange()

    def talk(seconds):
        for _ in range(seconds):
            for side in peers.a, peers.b:
                side.events.clear()
                side.session.send_frame(mid, OPUS, peers.now)
                side.send("tick")
            peers.run(1)

    def record():
        agents = (side.session.transport._ice.current for side in (peers.a, peers.b))
        return sum(sys.getsizeof(agent._transactions) for agent in agents)

    assert growth(lambda: talk(500), lambda: talk(SECONDS), record) < 32_000
    assert record() < 1.5 * (500 + SECONDS)
    assert peers.exchange()
