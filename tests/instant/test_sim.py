"""Whole calls from tickets on the virtual clock, and what forged or replayed packets can do."""

import gc
import itertools
import random
import sys

import pytest

from instant_connect.sim import InstantSimulation, run_instant
from instant_connect.tickets.admission import Admission
from instant_connect.tickets.route import HINT_LENGTH, Route, add_hint
from tests.instant.samples import MANY, OFFER, issue, packet
from warp import dtls
from warp.config import Config
from warp.dtls import Certificate
from warp.events import MessageReceived
from warp.sim import Link, Scenario, run_call
from warp.sim.call import CLIENT, SERVER

ELSEWHERE = ("192.0.2.66", 6666)


def test_one_client_datagram_brings_hello_in_one_round_trip():
    link = Link(drop=lambda number, datagram: number > 0 and datagram.source == CLIENT)
    assert run_instant(Scenario(link=link, timeout=1)).client_first_message == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("sped", "snap", "dcep", "setup", "version"),
    list(itertools.product(*[(True, False)] * 3, ("passive", "active"), ("1.3", "1.2"))),
)
def test_a_ticket_saves_the_signalling_round_trip(sped, snap, dcep, setup, version):
    client = Config(sped=sped, snap=snap).replace(dtls__versions=(version,))
    scenario = Scenario(client=client, server=Config.server(setup=setup), dcep=dcep, audio=True)
    ordinary, instant = run_call(scenario), run_instant(scenario)
    assert instant.features == ordinary.features
    assert instant.both_messages == pytest.approx(ordinary.both_messages - 0.2, abs=0.035)


def test_it_connects_under_heavy_loss():
    scenario = Scenario(link=Link(loss=0.25))
    assert all(run_instant(scenario, seed).both_messages for seed in range(30))


def test_a_stolen_answer_connects_no_other_certificate():
    simulation = InstantSimulation(Scenario(timeout=5))
    answer = simulation.answer

    def answer_then_swap(offer):
        simulation.client.transport.certificate = Certificate.generate()
        return answer(offer)

    simulation.answer = answer_then_swap
    run = simulation.connect()
    assert run.server_first_message is None
    assert simulation.server.reason.code == "fingerprint-mismatch"


def replay(simulation, payload, source=ELSEWHERE, times=1):
    """Returns the bytes that it drew to `source`."""
    network, seen = simulation.network, len(simulation.network.sent)
    for _ in range(times):
        network.inject(source, SERVER, payload)
    network.run(8)
    drawn = [sent.datagram for sent in network.sent[seen:]]
    return sum(len(datagram.payload) for datagram in drawn if datagram.destination == source)


def test_a_replay_starts_no_second_call_and_moves_no_live_one():
    simulation = InstantSimulation()
    first = simulation.connect(linger=2).datagrams[0].payload
    server, heard = simulation.server, []
    assert replay(simulation, first, times=20) == 0
    assert list(simulation.server_host.endpoint) == [server]
    assert server.transport.path.remote == CLIENT

    simulation.client_host.on_event = lambda _, event: heard.append(event)
    server.send(simulation.channels[server], "still here", simulation.network.now)
    simulation.server_host.endpoint.wake(server)
    simulation.network.run(1)
    assert [e.message for e in heard if isinstance(e, MessageReceived)] == ["still here"]

    server.close(simulation.network.now)
    simulation.server_host.endpoint.wake(server)
    simulation.network.run(1)
    assert replay(simulation, first) == 0
    assert simulation.admission.outcomes["admitted"] == 1
    assert len(simulation.server_host.endpoint) == 0


def test_a_copy_that_arrives_first_does_not_take_the_call():
    def copy_first(number, datagram):
        if number == 0:
            simulation.network.inject(ELSEWHERE, SERVER, datagram.payload)
        return False

    simulation = InstantSimulation(Scenario(link=Link(drop=copy_first)))
    run = simulation.connect(linger=2)
    assert run.both_messages
    assert simulation.server.transport.path.remote == CLIENT
    drawn = [s.datagram.payload for s in run.sent if s.datagram.destination == ELSEWHERE]
    assert sum(map(len, drawn)) <= 3 * len(run.datagrams[0].payload)


@pytest.mark.parametrize("sped", [True, False])
def test_after_a_restart_a_replay_gets_one_half_open_call_and_three_times_its_size(sped):
    first = run_instant(Scenario(client=Config(sped=sped))).datagrams[0].payload
    restarted = InstantSimulation(seed=1)
    assert 0 < replay(restarted, first) <= 3 * len(first)
    assert replay(restarted, first, ("192.0.2.67", 1)) == 0
    assert restarted.admission.outcomes == {"admitted": 1}
    assert not restarted.server.transport.connected
    assert restarted.admission.overdue(10) == list(restarted.server.ufrags)


def test_forged_first_packets_create_no_state():
    simulation = InstantSimulation(record=False)
    admission: Admission = simulation.admission
    endpoint, generator = simulation.server_host.endpoint, random.Random(0)
    seen = issue(admission.issuer, now=0).identity.ice.ufrag
    route_key = admission.issuer.keys.route_keys[0]

    def forged(number):
        noise = generator.randbytes(12).hex()
        altered = seen[:40] + noise + seen[64:]
        ufrags = (noise, altered, add_hint(route_key, Route(), altered[HINT_LENGTH:]), seen)
        return packet(ufrags[number % 4], noise, OFFER.transport.ice.ufrag, number.to_bytes(12))

    def blocks_after(count):
        for number in range(count):
            endpoint.receive(forged(number), (f"10.0.0.{number >> 16}", number & 0xFFFF), SERVER, 0)
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(100)
    assert blocks_after(MANY) - before < 500
    each = (MANY + 100) // 4
    assert admission.outcomes == {"malformed": each, "corrupt": 2 * each, "unauthenticated": each}
    assert not any(admission.sizes.values())
    assert len(endpoint) == 0
    simulation.network.run(1)
    assert simulation.network.bytes_sent == 0
    assert simulation.connect().both_messages


def test_after_a_restart_a_replay_can_read_early_data_and_nothing_else():
    """What the draft's §7.3 warns of: a recorded check, then the replayer's own handshake."""
    recorded = run_instant(Scenario(client=Config(sped=False))).datagrams[0].payload
    restarted = InstantSimulation(seed=1)
    network, read = restarted.network, []
    replay(restarted, recorded)
    server = restarted.server
    server.send(restarted.channels[server], "secret", network.now)
    replayer = dtls.Connection(
        is_client=True,
        certificate=Certificate.generate(),
        fingerprints=[server.transport.certificate.fingerprint()],
    )
    for _ in range(6):
        seen = len(network.sent)
        while transmission := replayer.poll_transmit(network.now):
            for datagram in transmission.datagrams:
                network.inject(ELSEWHERE, SERVER, datagram)
        network.inject(ELSEWHERE, SERVER, recorded)
        network.run(0.2)
        for sent in network.sent[seen:]:
            read += replayer.receive(sent.datagram.payload, network.now)
    assert b"hello" in b"".join(read)
    assert b"secret" not in b"".join(read)
    assert server.reason.code == "fingerprint-mismatch"
