"""RTP, RTCP, Opus's table of contents, and the streams that count, forward and report on them."""

import contextlib

from warp import rtp
from warp.negotiation import DEFAULT_CODECS, MediaAgreement
from warp.wire import DecodeError, Reader, vector

_MEDIA = (
    MediaAgreement("0", "audio", tuple(DEFAULT_CODECS["audio"]), True, True, 1, (2,)),
    MediaAgreement("1", "video", tuple(DEFAULT_CODECS["video"]), True, True, 3),
)


def run(data: bytes) -> None:
    """The input is a series of packets, each after one byte of length."""
    streams, srtp = rtp.Streams("name", bytes), rtp.Srtp(7, bytes(28), bytes(28))
    streams.configure(_MEDIA, 0)
    reader, now = Reader(data), 0.0
    while reader:
        packet = reader.take(min(reader.uint(1), len(reader)))
        now += 0.3
        with contextlib.suppress(DecodeError):
            rtp.opus_samples(packet)
        srtp.unprotect_rtp(packet)
        srtp.unprotect_rtcp(packet)
        if media := streams.receive_rtp(packet, now):
            assert rtp.RtpPacket.decode(media[1].encode()) == media[1]
            if echo := streams.send_packet(*media, now):
                srtp.protect_rtp(echo)
        reports = streams.receive_rtcp(packet, now)
        assert rtp.decode_rtcp(rtp.encode_rtcp(reports)) == reports
        if report := streams.poll_rtcp(now):
            srtp.protect_rtcp(report)


def seeds() -> list[bytes]:
    block = rtp.ReportBlock(1, 0, -1, 5, 0, 1, 1)
    compound: list[rtp.RtcpPacket] = [
        rtp.SenderReport(2, 1 << 32, 0, 1, 3, (block,)),
        rtp.ReceiverReport(2, (block,)),
        rtp.SourceDescription(((2, b"name"),)),
        rtp.Feedback(False, 1, 2, 1, bytes(4)),
        rtp.Goodbye((2,), b"bye"),
    ]
    packets = [rtp.RtpPacket(111, n, 960 * n, 2, b"\xf8\xff\xfe").encode() for n in (1, 3, 2)]
    packets.append(rtp.RtpPacket(96, 1, 0, 9, b"x", True, (5,), (0xBEDE, bytes(4))).encode())
    packets.append(rtp.encode_rtcp(compound))
    return [b"".join(vector(1, packet) for packet in packets * 2)]
