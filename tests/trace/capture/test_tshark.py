"""Frame numbers, times, ports and payloads are those that Wireshark shows."""

import io
import struct

import pytest

from tests import needs
from tests.trace.capture import build
from tests.trace.capture.build import A6, B6, block, check, interface, packet_block, section, udp
from warp.trace.capture import Capture

FIELDS = (
    "frame.number",
    "frame.time_epoch",
    "udp.srcport",
    "udp.payload",
    "icmp.type",
    "icmpv6.type",
)


def compare(data):
    capture = Capture(io.BytesIO(data))
    frames = list(capture)
    rows = {int(number): rest for number, *rest in build.tshark(data, *FIELDS)}
    assert (capture.frames_read, capture.damage, capture.warnings) == (len(rows), None, [])
    for frame in frames:
        time, port, payload, *_ = rows[frame.number]
        if time:
            assert frame.time == pytest.approx(float(time), abs=3e-7, rel=0)
        if frame.transport == "udp":
            assert (frame.source[1], frame.payload.hex()) == (int(port), payload)
        elif frame.transport == "turn":
            assert frame.payload.hex() in payload
    theirs = {number for number, (_, port, _, *icmp) in rows.items() if port and not any(icmp)}
    assert {frame.number for frame in frames if frame.transport in ("udp", "turn")} == theirs
    return frames


def test_every_link_type_clock_and_block_in_one_file():
    parts = []
    for order in "<>":
        parts.append(section(order))
        for index, (link, wrap) in enumerate(build.LINKS.values()):
            if (link, order) == (239, ">"):  # NFLOG from a big-endian host is not read.
                link, wrap = build.LINKS["raw"]
            resolution, rate = [(None, 10**6), (9, 10**9), (3, 10**3), (0x94, 2**20)][index % 4]
            parts.append(interface(link, order, resolution, offset=index % 3 * 1000 or None))
            for packet in udp(check(index)), udp(check(index), A6, B6):
                parts.append(packet_block(wrap(packet), 1_700_000_000 * rate + 777, index, order))
    frame = build.ethernet(udp(check()))
    parts += section(), interface(1), build.secrets(b"# none\n"), block(4, bytes(4))
    parts += block(5, bytes(12)), block(0xBAD, struct.pack("<I", 32473) + b"data"), block(0x99, b"")
    parts.append(block(2, struct.pack("<HH4I", 0, 0, 1, 2, len(frame), len(frame)) + frame))
    parts.append(block(3, struct.pack("<I", len(frame)) + frame))
    for ends in (build.A, build.B), (A6, B6):
        pieces = build.fragments(check() * 70, 1200, *ends)
        parts += (packet_block(build.ethernet(piece), 5) for piece in reversed(pieces))
    assert len(compare(b"".join(parts))) == 4 * len(build.LINKS) + 4


def test_public_captures():
    paths = sorted(needs.shared("public-captures").glob("*.pcap*"))
    assert all(compare(path.read_bytes()) for path in paths) and paths


@pytest.mark.parametrize("name", ["format-sll2", "format-pcapng-two-interfaces"])
def test_recorded_captures(name):
    (path,) = needs.shared(f"captures/{name}").glob("capture.*")
    assert len(compare(path.read_bytes())) > 300
