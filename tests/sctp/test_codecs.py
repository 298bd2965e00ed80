import base64
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warp.sctp import Association, Chunk, ChunkType, Init, Packet, SctpConfig, dcep, parse_init
from warp.sctp.chunks import Data, ForwardTsn, ResetRequest, ResetResponse, Sack, decode_reconfig
from warp.sctp.packet import encode_parameters, unwrap
from warp.wire import DecodeError

DRAFT_INIT = base64.b64decode("AQAAHols3R0AUAAA/////+B5ZR3AAAAEgAgABoLA")

u8, u16, u32 = (st.integers(0, (1 << bits) - 1) for bits in (8, 16, 32))
some = st.binary(max_size=40)


def several(items, **sizes):
    return st.lists(items, max_size=5, **sizes).map(tuple)


pairs = several(st.tuples(u16, u16))
inits = st.builds(
    Init,
    tag=u32.filter(bool),
    tsn=u32,
    window=st.integers(1500, 2**32 - 1),
    streams=st.tuples(u16.filter(bool), u16.filter(bool)),
    extensions=several(u8, unique=True),
    cookie=st.none() | some,
)


def test_the_drafts_init_is_read_and_written():
    init = Init(tag=0x896CDD1D, tsn=0xE079651D, window=0x500000)
    assert parse_init(DRAFT_INIT) == parse_init(DRAFT_INIT + bytes(2)) == init
    assert init.encode() == DRAFT_INIT


def test_our_init_depends_only_on_config_tag_and_tsn():
    config = SctpConfig(receive_window=0x500000)
    assert Association(config, tag=0x896CDD1D, tsn=0xE079651D, mtu=600).init == DRAFT_INIT


@pytest.mark.parametrize(
    "chunk",
    [
        b"",
        DRAFT_INIT[:-1],
        DRAFT_INIT + bytes(2) + DRAFT_INIT,
        Init(1, 1, 1500, cookie=b"c").encode(),
        Init(0, 1, 1500).encode(),
        Init(1, 1, 1499).encode(),
        Init(1, 1, 1500, (0, 1)).encode(),
        Init(1, 1, 1500, (1, 0)).encode(),
    ],
)
def test_an_invalid_init_is_an_error(chunk):
    with pytest.raises(DecodeError):
        parse_init(chunk)
    with pytest.raises(DecodeError):
        Association().start(0, remote_init=chunk)


@pytest.mark.parametrize("bits", range(4))
def test_the_top_bits_of_an_unknown_parameter_are_obeyed(bits):
    unknown = (bits << 14 | 0x123, b"x")
    value = DRAFT_INIT[4:20] + encode_parameters([unknown, (0xC000, b"")])
    init = Init.decode(Chunk(ChunkType.INIT, 0, value))
    assert init.unknown == ((unknown,) if bits & 1 else ())
    assert init.extensions == ((ChunkType.FORWARD_TSN,) if bits & 2 else ())


@given(st.builds(Packet, u16, u16, u32, several(st.builds(Chunk, u8, u8, some), min_size=1)), u16)
def test_packets_round_trip_and_the_checksum_covers_every_bit(packet, bit):
    data = bytearray(packet.encode())
    assert len(data) % 4 == 0
    assert Packet.decode(bytes(data)) == packet
    data[bit // 8 % len(data)] ^= 1 << bit % 8
    with pytest.raises(DecodeError):
        Packet.decode(bytes(data))


@given(
    inits
    | st.builds(Data, u8, u32, u16, u16, u32, some)
    | st.builds(Sack, u32, u32, pairs, several(u32))
    | st.builds(ForwardTsn, u32, pairs)
)
def test_chunks_round_trip(value):
    assert type(value).decode(value.chunk()) == value


@given(st.builds(ResetRequest, u32, u32, u32, several(u16)) | st.builds(ResetResponse, u32, u32))
def test_reconfigurations_round_trip(value):
    assert decode_reconfig(value.chunk()) == [value]


@given(st.text(max_size=9), st.text(max_size=9), st.booleans(), st.integers(0, 2), u32, u16)
def test_open_round_trips(label, protocol, ordered, policy, limit, priority):
    limits = [(None, None), (limit, None), (None, limit / 1000)][policy]
    message = dcep.Open(label, protocol, ordered, *limits, priority)
    assert dcep.Open.decode(message.encode()) == message


@given(st.binary(max_size=60))
def test_codecs_raise_only_decode_error(data):
    for decode in Init.decode, Data.decode, Sack.decode, ForwardTsn.decode, decode_reconfig:
        with contextlib.suppress(DecodeError):
            decode(Chunk(ChunkType.INIT, 0, data))
    for decode in parse_init, dcep.Open.decode, lambda data: Packet.decode(data, verify=False):
        with contextlib.suppress(DecodeError):
            decode(data)


@given(st.integers(0, 2**40), st.integers(-(2**31), 2**31 - 1))
def test_tsns_unwrap(near, distance):
    assert unwrap((near + distance) % 2**32, near) == near + distance


@pytest.mark.parametrize(
    "change",
    [{"max_message_size": 0}, {"sack_delay": 0.6}, {"timeout": 0}, {"congestion": "none"}],
)
def test_a_bad_config_names_its_field(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        SctpConfig(**change)
