import io

import pytest

from tests.trace.capture.build import A6, B6, A, B, tshark
from warp.pcapng import Writer, write_pcapng
from warp.trace.capture import Capture
from warp.wire import Datagram

DATAGRAMS = [
    Datagram(0.0, A, B, b""),
    Datagram(0.123456789, B, A, b"odd"),
    Datagram(1_700_000_000.25, A6, B6, b"\xff" * 1200),
    Datagram(1_700_000_001.5, A, B, bytes(65507)),
]


def written(datagrams, keylog=""):
    file = io.BytesIO()
    write_pcapng(file, datagrams, keylog)
    return file.getvalue()


def test_it_reads_back_the_same():
    capture = Capture(io.BytesIO(written(DATAGRAMS, "CLIENT_RANDOM 00 11")))
    assert [Datagram(*frame[1:5]) for frame in capture] == DATAGRAMS
    assert (capture.keylog, capture.damage) == ("CLIENT_RANDOM 00 11\n", None)


def test_tshark_finds_the_times_and_good_checksums():
    fields = "frame.time_epoch", "ip.checksum.status", "udp.checksum.status"
    options = "-oip.check_checksum:TRUE", "-oudp.check_checksum:TRUE"
    rows = tshark(written(DATAGRAMS, "# secrets"), *fields, options=options)
    assert rows == [[f"{d.time:.9f}", "" if d.source == A6 else "1", "1"] for d in DATAGRAMS]


@pytest.mark.parametrize(
    ("datagram", "reason"),
    [
        (Datagram(-1, A, B, b""), "negative"),
        (Datagram(0, A, B6, b""), "family"),
        (Datagram(0, A, B, bytes(65508)), "do not fit"),
        (Datagram(0, ("example.test", 1), B, b""), "address"),
    ],
)
def test_what_cannot_be_written_leaves_the_file_whole(datagram, reason):
    file = io.BytesIO()
    writer = Writer(file)
    with pytest.raises(ValueError, match=reason):
        writer.write(datagram)
    assert file.getvalue() == written([])
