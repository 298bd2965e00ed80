import os
import socket
import subprocess
import sys

import pytest

from interop.net import OTHER_IP, Link
from tests.interop import fixtures


@pytest.fixture
def network():
    with fixtures.network(rtt=0.02) as made:
        yield made


def udp(host):
    with host.entered():
        opened = socket.socket(type=socket.SOCK_DGRAM)
    opened.bind((host.ip, 0))
    opened.settimeout(30)
    return opened


def carry(network, payloads):
    """The payloads that get from the client to the server."""
    with udp(network.client) as client, udp(network.server) as server:
        for payload in payloads:
            client.sendto(payload, server.getsockname())
        while len(network.crossings) < len(payloads):
            os.sched_yield()
        return [server.recv(65536) for crossing in network.crossings if not crossing.lost]


def test_each_host_captures_a_datagram_when_it_passes_there(network):
    assert carry(network, [b"ping"]) == [b"ping"]
    (sent,), (received,) = network.capture(), network.capture(network.server)
    assert (sent.source[0], sent.destination[0]) == (network.client.ip, network.server.ip)
    assert received.time - sent.time == pytest.approx(0.01, abs=1e-5)


def test_the_seed_decides_the_losses(network):
    def survivors(seed):
        network.reset(Link(rtt=0, loss=0.5), seed)
        return carry(network, [bytes([number]) for number in range(40)])

    first = survivors(1)
    assert 0 < len(first) < 40
    assert survivors(1) == first != survivors(2)


def test_the_mtu_counts_ip_and_udp_headers(network):
    network.reset(Link(rtt=0, mtu=1280))
    assert carry(network, [bytes(1253), bytes(1252), bytes(4000)]) == [bytes(1252)]
    assert [crossing.lost for crossing in network.crossings] == ["mtu", None, "mtu"]


def test_a_script_drops_what_it_picks(network):
    network.reset(Link(rtt=0, drop=lambda number, datagram: number == 1))
    assert carry(network, [b"a", b"b", b"c"]) == [b"a", b"c"]


def test_bunching_lets_datagrams_arrive_only_on_the_beat(network):
    network.reset(Link(rtt=0), bunch=0.0625)
    assert carry(network, [b"a", b"b"]) == [b"a", b"b"]
    assert {crossing.arrivals[0] % 0.0625 for crossing in network.crossings} == {0}


def test_a_host_that_moves_is_reached_only_at_its_new_address(network):
    with udp(network.client) as old, udp(network.server) as server:
        old.sendto(b"before", server.getsockname())
        assert server.recv(9) == b"before"
        network.client.move(OTHER_IP)
        with pytest.raises(OSError):
            old.sendto(b"stale", server.getsockname())
        with udp(network.client) as new:
            new.sendto(b"after", server.getsockname())
            payload, address = server.recvfrom(9)
            assert (payload, address[0]) == (b"after", OTHER_IP)
            server.sendto(b"lost", old.getsockname())
            server.sendto(b"reply", address)
            assert new.recv(9) == b"reply"
    assert [datagram.payload for datagram in network.capture()] == [b"before", b"after", b"reply"]


def test_udp_can_be_blocked_and_let_through_again(network):
    network.block_udp = True
    assert carry(network, [b"a"]) == []
    assert network.crossings[0].lost == "blocked"
    network.block_udp = False
    network.reset(network.link)
    assert carry(network, [b"b"]) == [b"b"]


@pytest.mark.parametrize("blocked", [False, True])
def test_tcp_loses_nothing(network, blocked):
    network.reset(Link(rtt=0.01, loss=1))
    network.block_udp = blocked
    with network.server.entered():
        listener = socket.create_server((network.server.ip, 80))
    with listener, network.client.entered():
        with socket.create_connection(listener.getsockname(), 30) as client:
            client.sendall(b"offer")
        with listener.accept()[0] as server:
            assert server.recv(5) == b"offer"


def test_a_host_sees_no_device_of_this_machine_and_leaves_the_thread_as_it_was(network):
    before = socket.if_nameindex()
    script = "import socket; print(*(name for _, name in socket.if_nameindex()))"
    process = network.client.popen([sys.executable, "-c", script], stdout=subprocess.PIPE)
    assert b"path0" in (names := process.communicate()[0].split())
    assert b"eth0" not in names
    assert socket.if_nameindex() == before


def test_closing_ends_processes_with_their_children_and_frees_every_descriptor():
    before = set(os.listdir("/proc/self/fd"))
    with fixtures.network() as network:
        command = ["sh", "-c", "sleep 600 & echo started; wait"]
        process = network.server.popen(command, stdout=subprocess.PIPE)
        assert process.stdout.readline() == b"started\n"
    assert process.communicate(timeout=30)[0] == b""  # The child held the pipe too.
    assert set(os.listdir("/proc/self/fd")) <= before
