import random

import pytest

from warp.config import Config
from warp.endpoint import Endpoint
from warp.events import MessageReceived
from warp.parameters import Identity
from warp.sim import Network
from warp.sim.call import CLIENT, SERVER
from warp.sim.certificates import certificate
from warp.stun import Attribute, Class, Message


class Fleet:
    """A server that echoes, and clients that each send their own number."""

    def __init__(self, count, *, one_address=False):
        self.network = network = Network(record=False)
        self.server = network.add_host(SERVER)
        self.server.on_event = self.echo
        self.echoes = {}
        shared = network.add_host(CLIENT)
        self.clients = [
            self.call(shared if one_address else network.add_host((CLIENT[0], 1000 + n)), n)
            for n in range(count)
        ]

    def call(self, host, number):
        host.on_event = self.record
        client = host.new_session(certificate=certificate("client"))
        server = self.server.new_session(Config.server(), certificate=certificate("server"))
        client.send(client.open_channel(id=0), str(number), 0)
        server.open_channel(id=0)
        client.accept_answer(server.accept_offer(client.create_offer(), 0), 0)
        return client

    def echo(self, session, event):
        if isinstance(event, MessageReceived):
            session.send(event.channel, event.message, self.network.now)

    def record(self, session, event):
        if isinstance(event, MessageReceived):
            self.echoes[session] = event.message


@pytest.mark.parametrize("one_address", [False, True])
def test_each_call_on_a_port_gets_its_own_messages(one_address):
    fleet = Fleet(30, one_address=one_address)
    fleet.network.run(5)
    assert fleet.echoes == {client: str(n) for n, client in enumerate(fleet.clients)}


def test_garbage_is_counted_and_leaves_nothing():
    fleet = Fleet(1)
    rng = random.Random(0)
    check = Message(Class.REQUEST, bytes(12), {Attribute.USERNAME: b"nobody:here"}).encode(b"k")
    for n in range(1000):
        payload = [b"", check, check[:30], rng.randbytes(50)][n % 4]
        fleet.network.inject(("192.0.2.9", n), SERVER, payload)
    fleet.network.run(0.41)
    assert fleet.server.endpoint.dropped >= 1000
    assert len(fleet.server.endpoint._routes) == 1
    assert fleet.echoes


def test_an_ended_call_leaves_no_route_name_or_timer():
    fleet = Fleet(5)
    fleet.network.run(1)
    endpoint = fleet.server.endpoint
    for session in endpoint:
        session.close(1)
        endpoint.wake(session)
    fleet.network.run(1)
    assert not (len(endpoint) or endpoint._routes or endpoint._ufrags or endpoint.next_deadline())


def test_a_ufrag_names_one_session():
    host = Network().add_host(SERVER)
    identity = Identity.generate(random.Random(0).randbytes)
    host.new_session(identity=identity)
    with pytest.raises(ValueError, match="ufrag"):
        host.new_session(identity=identity)


def test_a_timer_that_moves_to_and_fro_does_not_pile_up():
    class Waiting:
        ufrags, deadline = ("a",), 0.0

        def poll_transmit(self, now):
            return None

        def next_deadline(self):
            return self.deadline

    endpoint, connection, sizes = Endpoint(), Waiting(), []
    endpoint.add(connection)
    for turn in range(200):
        connection.deadline = (1.0, 5.0)[turn % 2]
        list(endpoint.transmit(connection, 0))
        sizes.append(len(endpoint._timers))
    assert sizes.count(1) == 3 and endpoint.next_deadline() == 5.0
