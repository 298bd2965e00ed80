"""Properties of the small codecs. The large ones have theirs beside their other tests."""

from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from warp import sdp
from warp.parameters import Candidate
from warp.rtp.opus import opus_samples
from warp.sdp.candidate import write_candidate
from warp.sped import ACK, DATA, Sped
from warp.stun import Class, Message, attribute_size

hosts = st.ip_addresses().filter(lambda ip: ip.version == 4 or int(ip) >> 48).map(str)
addresses = st.tuples(hosts, st.integers(0, 65535))
flights = st.lists(
    st.binary(min_size=13, max_size=300).map(b"\x16".__add__), min_size=1, max_size=6, unique=True
)


@given(addresses, st.binary(min_size=12, max_size=12))
def test_a_mapped_address_round_trips(address, transaction):
    message = Message(Class.SUCCESS, transaction)
    message.set_address(address)
    assert Message.decode(message.encode()).address() == address


@given(addresses, st.none() | addresses, st.integers(0, 2**32 - 1))
def test_a_candidate_round_trips(address, related, priority):
    candidate = Candidate("f", priority, *address, "srflx" if related else "host", related)
    assert sdp.parse_candidate(write_candidate(candidate)) == candidate


@given(st.integers(0, 11), st.text(max_size=20))
def test_a_damaged_candidate_raises_only_sdp_error(index, text):
    fields = ["1", "1", "udp", "5", "::1", "9", "typ", "srflx", "raddr", "0.0.0.0", "rport", "0"]
    fields[index] = text
    with suppress(sdp.SdpError):
        candidate = sdp.parse_candidate(" ".join(fields))
        assert 0 <= candidate.port <= 65535


@given(flights, st.lists(st.booleans(), max_size=30), st.integers(340, 1200))
def test_sped_delivers_a_flight_whatever_is_lost_and_keeps_to_its_room(flight, losses, room):
    sender, receiver, arrived = Sped(), Sped(), set()
    sender.set_flight(flight)
    fates = iter(losses)
    for _ in range(100):
        attributes = sender.outgoing(room)
        assert sum(attribute_size(len(value)) for value in attributes.values()) <= room
        if not next(fates, False):
            arrived.add(receiver.incoming(attributes))
        if not next(fates, False):
            sender.incoming(receiver.outgoing(room))
        assert arrived >= set(flight) - set(sender.pending)
    assert not sender.pending


@given(flights, st.binary(max_size=40), st.binary(max_size=40))
def test_sped_takes_any_attributes(flight, ack, data):
    side = Sped()
    side.set_flight(flight)
    assert side.incoming({ACK: ack, DATA: data}) in (None, data)
    assert side.pending == tuple(flight)


@given(st.binary(max_size=4))
def test_an_opus_packet_lasts_a_valid_time_or_is_refused(packet):
    with suppress(ValueError):
        assert opus_samples(packet) in range(120, 5761, 120)
