import pytest
from aioice import stun as aioice_stun
from hypothesis import given
from hypothesis import strategies as st

from warp.stun import Attribute, Class, Message, error_value
from warp.wire import DecodeError

# RFC 5769 §2.1 to §2.3.
PASSWORD = b"VOkJxbRl1RmTxUk/WvJxBt"
REQUEST = bytes.fromhex(
    "000100582112a442b7e7a701bc34d686fa87dfae802200105354554e207465737420636c69656e74"
    "002400046e0001ff80290008932ff9b151263b36000600096576746a3a68367659202020"
    "000800149aeaa70cbfd8cb56781ef2b5b2d3f249c1b571a280280004e57a3bcf"
)
IPV4_RESPONSE = bytes.fromhex(
    "0101003c2112a442b7e7a701bc34d686fa87dfae8022000b7465737420766563746f7220"
    "002000080001a147e112a643000800142b91f599fd9e90c38c7489f92af9ba53f06be7d780280004c07d4c96"
)
IPV6_RESPONSE = bytes.fromhex(
    "010100482112a442b7e7a701bc34d686fa87dfae8022000b7465737420766563746f7220"
    "002000140002a1470113a9faa5d3f179bc25f4b5bed2b9d9"
    "00080014a382954e4be67bf11784c97c8292c275bfe3ed4180280004c8fb0b4c"
)

addresses = st.tuples(st.ip_addresses().map(str), st.integers(0, 65535)).filter(
    lambda address: "." not in address[0] or ":" not in address[0]
)
names = st.integers(0, 0xFFFF).filter(
    lambda name: name not in (Attribute.MESSAGE_INTEGRITY, Attribute.FINGERPRINT)
)
messages = st.builds(
    Message,
    st.sampled_from(Class),
    st.binary(min_size=12, max_size=12),
    st.dictionaries(names, st.binary(max_size=40), max_size=6),
    st.integers(0, 0xFFF),
)


def test_the_rfc_request():
    message = Message.decode(REQUEST)
    assert (message.kind, message.ufrags) == (Class.REQUEST, ("evtj", "h6vY"))
    assert message.attributes[Attribute.SOFTWARE] == b"STUN test client"
    assert message.verify(PASSWORD)
    assert not message.verify(PASSWORD + b"x")


@pytest.mark.parametrize(
    ("data", "host"),
    [(IPV4_RESPONSE, "192.0.2.1"), (IPV6_RESPONSE, "2001:db8:1234:5678:11:2233:4455:6677")],
)
def test_the_rfc_responses(data, host):
    message = Message.decode(data)
    assert message.kind is Class.SUCCESS
    assert message.address() == (host, 32853)
    assert message.verify(PASSWORD)


def test_any_altered_bit_is_noticed():
    for bit in range(8 * (len(REQUEST) - 8)):
        altered = bytearray(REQUEST)
        altered[bit // 8] ^= 1 << bit % 8
        try:
            assert not Message.decode(bytes(altered)).verify(PASSWORD)
        except DecodeError:
            continue


@given(messages, st.binary(min_size=1, max_size=30))
def test_round_trip(message, key):
    data = message.encode(key)
    decoded = Message.decode(data)
    assert decoded == message
    assert decoded.verify(key)
    assert len(data) == message.size


@given(addresses)
def test_aioice_writes_the_same_bytes(address):
    theirs = aioice_stun.Message(aioice_stun.Method.BINDING, aioice_stun.Class.RESPONSE)
    theirs.attributes["XOR-MAPPED-ADDRESS"] = address
    theirs.attributes["ERROR-CODE"] = (487, "Role Conflict")
    theirs.add_message_integrity(PASSWORD)
    ours = Message(Class.SUCCESS, theirs.transaction_id)
    ours.set_address(address)
    ours.attributes[Attribute.ERROR_CODE] = error_value(487, "Role Conflict")
    assert ours.encode(PASSWORD) == bytes(theirs)
    assert Message.decode(bytes(theirs)).error_code == 487


def test_aioice_verifies_a_check_that_carries_sped():
    attributes = {Attribute.USERNAME: b"a:b", Attribute.DTLS_IN_STUN_DATA: b"\x16" * 191}
    data = Message(Class.REQUEST, bytes(12), attributes).encode(PASSWORD)
    theirs = aioice_stun.parse_message(data)
    assert theirs.attributes["USERNAME"] == "a:b"
    assert theirs.check_message_integrity(PASSWORD)


def test_an_attribute_after_message_integrity_is_ignored():
    signed = Message(Class.REQUEST, bytes(12), {Attribute.USERNAME: b"a:b"}).encode(PASSWORD)[:-8]
    extended = signed + b"\xc0\x70\x00\x04\x16\xfe\xfd\x00"
    message = Message.decode(extended[:2] + (len(extended) - 20).to_bytes(2) + extended[4:])
    assert message.verify(PASSWORD)
    assert Attribute.DTLS_IN_STUN_DATA not in message.attributes
    assert message.ignored == (Attribute.DTLS_IN_STUN_DATA,)


def test_every_truncation_is_refused():
    for size in range(len(REQUEST)):
        with pytest.raises(DecodeError):
            Message.decode(REQUEST[:size])
