import base64
import io
import json
import re
import textwrap
from dataclasses import replace
from urllib.parse import quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.sdp.helpers import SAMPLES, line_of, sample, with_value, without
from warp import sdp
from warp.parameters import (
    Candidate,
    Codec,
    DataSection,
    Description,
    Fingerprint,
    IceCredentials,
    MediaSection,
    TransportParameters,
)
from warp.sdp.document import MAX_SECTIONS
from warp.sdp.reader import MAX_CANDIDATES, MAX_FINGERPRINTS, MAX_OPTIONS
from warp.sdp.sections import MAX_FEEDBACK, MAX_SSRCS

OFFER = sample("chromium-warp-offer")
AS_JSON = json.dumps({"type": "offer", "sdp": OFFER})


def error_of(text):
    with pytest.raises(sdp.SdpError) as caught:
        sdp.parse(text)
    assert caught.value.line is None or f"line {caught.value.line}:" in str(caught.value)
    return caught.value


def test_chromium_offer():
    offer = sdp.parse(OFFER)
    audio, data = offer.sections
    assert offer.transport.ice == IceCredentials("Kq3g", "2UjvcVizkMpPi313jGjj/4pt")
    assert offer.transport.sped
    assert offer.transport.candidates == (Candidate("3832685077", 2122260223, "192.0.2.1", 56736),)
    opus = Codec(111, "opus", 48000, 2, "minptime=10;useinbandfec=1", ("transport-cc",))
    assert (audio.codecs[0], audio.ssrcs, audio.cname) == (opus, (2734943046,), "m+sVyn7Rhy4NmqQx")
    init = base64.b64decode("AQAAHm45xXcAUAAA/////wntk1vAAAAEgAgABoLA")
    assert data == DataSection("1", 5000, 262144, init)


def test_a_bundle_only_section_is_not_rejected():
    assert len(sdp.parse(sample("firefox-chromium-offer")).live) == 2


def test_credentials_and_fingerprint_at_session_level_are_inherited():
    names = "ice-ufrag|ice-pwd|fingerprint|setup|ice-options"
    lines = "".join(dict.fromkeys(re.findall(rf"a=(?:{names}):.*\n", OFFER)))
    moved = without(OFFER, f"(?:{names})").replace("m=audio", lines + "m=audio")
    assert sdp.parse(moved) == sdp.parse(OFFER)


def test_a_section_overrides_the_session():
    text = OFFER.replace("m=audio", "a=ice-ufrag:other\r\na=recvonly\r\nm=audio")
    assert sdp.parse(text) == sdp.parse(OFFER)
    assert sdp.parse(without(text, "sendrecv")).sections[0].direction == "recvonly"


@pytest.mark.parametrize("name", ["fingerprint", "ice-ufrag", "ice-pwd"])
def test_a_missing_attribute_names_its_section(name):
    error = error_of(without(OFFER, name))
    assert (error.line, error.code) == (line_of(OFFER, "m=audio"), f"missing-{name}")


@pytest.mark.parametrize(("group", "ufrag"), [("0 1", "first"), ("1 0", "Kq3g")])
def test_the_first_bundled_section_gives_the_credentials(group, ufrag):
    text = OFFER.replace("ufrag:Kq3g", "ufrag:first", 1).replace("BUNDLE 0 1", f"BUNDLE {group}")
    assert sdp.parse(text).transport.ice.ufrag == ufrag


def test_a_rejected_section_does_not_give_the_credentials():
    text = OFFER.replace("ufrag:Kq3g", "ufrag:first", 1).replace("audio 56736", "audio 0")
    assert sdp.parse(text).transport.ice.ufrag == "Kq3g"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("setup", "holdconn"),
        ("fingerprint", "sha-256 AB:CD"),
        ("fingerprint", "sha-256 XY"),
        ("fingerprint", "md5 " + ":".join(["00"] * 16)),
        ("ice-ufrag", "abc"),
        ("ice-ufrag", "ab:cd"),
        ("ice-ufrag", "a" * 257),
        ("ice-pwd", "short"),
        ("candidate", "1 1 udp 1 192.0.2.1 65536 typ host"),
        ("candidate", "1 1 udp -1 192.0.2.1 1 typ host"),
        ("candidate", "1 1 udp"),
        ("sctp-port", "\u0665000"),
        ("max-message-size", "9" * 5000),
        ("sctp-init", "!!!!"),
        ("sctp-init", "é"),
        ("sctp-init", "AAAA"),
        ("rtpmap", "111 opus"),
        ("ssrc", "4294967296 cname:x"),
        ("fmtp", "111 x\ra=ice-lite"),
        ("group", "BUNDLE 0 7"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_value_names_its_line(name, value):
    text = with_value(OFFER, name, value)
    if name == "rtpmap":
        text = OFFER.replace("opus/48000/2", "opus")
    assert error_of(text).line == line_of(OFFER, f"a={name}:")


def test_errors_hold_no_password_and_no_terminal_escape():
    assert "secret" not in str(error_of(with_value(OFFER, "ice-pwd", "secret")))
    assert "\x1b" not in str(error_of(with_value(OFFER, "setup", "\x1b[2J")))


def test_repair_streams_are_not_media():
    extra = "a=ssrc-group:FID 2734943046 7\r\na=ssrc:7 cname:x\r\n"
    text = OFFER.replace("m=application", extra + "m=application")
    assert sdp.parse(text).sections[0].ssrcs == (2734943046,)


PASTED = {
    "lf": OFFER.replace("\r\n", "\n"),
    "cr": OFFER.replace("\r\n", "\r"),
    "doubled cr": OFFER.replace("\r\n", "\r\r\n"),
    "blank lines": OFFER.replace("\r\n", "\r\n\r\n"),
    "no last break": OFFER.rstrip(),
    "trailing spaces": OFFER.replace("\r\n", " \t\r\n"),
    "bom": "\ufeff" + OFFER,
    "title": "Offer from Chrome (v=156):\n\n" + OFFER + "\nThanks!\n",
    "fenced": f"```sdp\n{OFFER}```\n",
    "indented": textwrap.indent(OFFER, "    "),
    "quoted mail": textwrap.indent(OFFER, "> "),
    "coloured": textwrap.indent(OFFER, "\x1b[1;32m"),
    "upper case names": re.sub(r"(?m)^a=[a-z-]+", lambda m: m[0].upper(), OFFER),
    "webrtc-internals": "type: offer, sdp: " + OFFER,
    "json": AS_JSON,
    "indented json": json.dumps({"sdp": OFFER, "type": "offer"}, indent=2),
    "php json": AS_JSON.replace("/", "\\/"),
    "dotnet json": AS_JSON.replace("+", "\\u002B"),
    "json in a log": f"12:00:01 received {json.dumps({'event': 1, 'data': json.loads(AS_JSON)})}",
    "json in json": json.dumps({"data": AS_JSON}),
    "json string": json.dumps(OFFER),
    "escaped": OFFER.replace("\r\n", "\\r\\n"),
    "escaped and broken": OFFER.replace("\r\n", "\\r\\n\n"),
    "python": f"RTCSessionDescription(sdp={OFFER!r}, type='offer')",
    "node": " +\n  ".join(map(repr, OFFER.splitlines(keepends=True))),
    "template literal": f"const sdp = `{OFFER}`;",
    "in quotes": f'"{OFFER.rstrip()}"',
    "chrome's console": OFFER.replace("\r\n", "\r↵"),
    "chrome's console, broken": OFFER.replace("\r\n", "\n↵"),
    "cat -A": OFFER.replace("\r\n", "^M$\n"),
    "syslog": "Dec 26 12:00:01 host app[7]: " + OFFER.replace("\r\n", "#015#012"),
    "a prefix on each line": textwrap.indent(OFFER, "web-1  | 12:00:01.250 INFO "),
    "numbered": "".join(f"{n:4}  {line}\n" for n, line in enumerate(OFFER.splitlines(), 1)),
    "in a box": "".join(f"│ {line:150} │\n" for line in OFFER.splitlines()),
    "docker's records": "\n".join(
        json.dumps({"log": line, "stream": "stdout"}) for line in OFFER.splitlines(keepends=True)
    ),
    "echoed unquoted": OFFER.replace("\r\n", " "),
    "wrapped at 80": "\n".join(
        line[at : at + 80] for line in OFFER.splitlines() for at in range(0, len(line), 80)
    ),
    "no-break spaces": OFFER.replace(" ", "\xa0"),
    "html": OFFER.replace("\r\n", "<br>"),
    "entities": OFFER.replace("\r\n", "&#13;&#10;"),
    "a form": "sdp=" + quote_plus(OFFER),
    "base64": base64.b64encode(AS_JSON.encode()).decode(),
}


@pytest.mark.parametrize("form", PASTED)
def test_pasted_text_reads_like_the_original(form):
    assert sdp.parse(PASTED[form]) == sdp.parse(OFFER)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"])
def test_files_as_windows_saves_them(encoding):
    assert sdp.parse(sdp.read_text(io.BytesIO(OFFER.encode(encoding)))) == sdp.parse(OFFER)


def test_one_very_long_line_is_not_taken_for_the_width_of_a_terminal():
    assert error_of("v=0\no=-\n" + "x" * 400_000 + "\ny" * 16_000).line == 3


def test_line_numbers_count_the_title():
    text = "A title\n\n" + with_value(OFFER, "setup", "x")
    assert error_of(text).line == line_of(text, "a=setup")


def test_json_gives_the_type():
    assert (sdp.parse(AS_JSON).type, sdp.parse(OFFER).type) == ("offer", None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("<html>", "not SDP"),
        (OFFER.replace("\r\n", ""), "line breaks"),
        (OFFER + "Answer:\n" + OFFER, "second description"),
        (AS_JSON + AS_JSON, "second description"),
        (OFFER.replace(" typ host", "\r\ntyp host"), "wrapped"),
        (OFFER[: OFFER.index("m=")], "no m= section"),
        (OFFER.replace("a=mid:1", "a=mid:0"), "two sections"),
        (OFFER[OFFER.index("m=") :], "start has been lost"),
        (OFFER[:900] + "…", "cut the description short"),
    ],
    ids=range(10),
)
def test_what_is_ambiguous_or_damaged_gets_its_cause(text, cause):
    assert cause in str(error_of(text))


@pytest.mark.parametrize(
    ("line", "room"),
    [
        ("m=video 0 RTP/AVP 0\r\na=mid:x{}", MAX_SECTIONS - 2),
        ("a=candidate:{} 1 udp 1 192.0.2.1 9 typ host", MAX_CANDIDATES - 1),
        ("a=ssrc:{} cname:x", MAX_SSRCS - 1),
        ("a=fingerprint:other-{} 00", MAX_FINGERPRINTS - 1),
        ("a=ice-options:other-{}", MAX_OPTIONS - len(sdp.parse(OFFER).transport.options)),
    ],
)
def test_limits(line, room):
    def with_lines(count):
        extra = "".join(line.format(n) + "\r\n" for n in range(count))
        return OFFER.replace("m=application", extra + "m=application")

    assert sdp.parse(with_lines(room)).transport.ice.ufrag == "Kq3g"
    assert error_of(with_lines(room + 1)).code == "too-large"


def test_size_limit():
    assert sdp.parse(OFFER.ljust(sdp.MAX_SIZE)) == sdp.parse(OFFER)
    assert error_of(OFFER.ljust(sdp.MAX_SIZE + 1)).code == "too-large"
    assert error_of(sdp.read_text(io.BytesIO(b"v" * 5 * sdp.MAX_SIZE))).code == "too-large"


def test_feedback_for_every_codec_does_not_multiply():
    text = OFFER.replace("m=application", "a=rtcp-fb:* nack\r\n" * 1000 + "m=application")
    assert sdp.parse(text).sections[0].codecs[1].feedback == ("nack",) * MAX_FEEDBACK


def test_a_field_cannot_add_a_line():
    offer = sdp.parse(OFFER)
    with pytest.raises(ValueError, match="line break"):
        sdp.write(replace(offer, sections=(DataSection("0\r\na=ice-lite"),)))


@pytest.mark.parametrize("prefix", ["", "candidate:", "a=candidate:"])
def test_a_trickled_candidate(prefix):
    line = "7 1 TCP 5 2001:DB8:0::1 9 typ srflx raddr 0.0.0.0 rport 0 tcptype active ufrag x\r\n"
    expected = Candidate("7", 5, "2001:db8::1", 9, "srflx", ("0.0.0.0", 0), "tcp", 1, "active")
    assert sdp.parse_candidate(prefix + line) == expected


@pytest.mark.parametrize("path", sorted(SAMPLES.iterdir()), ids=lambda path: path.stem)
def test_samples_survive_rewriting(path):
    description = sdp.parse(path.read_text())
    assert sdp.parse(sdp.write(description)) == description


def tuples(strategy, least=0, **options):
    return st.lists(strategy, min_size=least, max_size=3, **options).map(tuple)


def token(least=1):
    return st.text("abcxyz019", min_size=least, max_size=least + 8)


ports, words = st.integers(0, 0xFFFF), st.integers(0, 0xFFFFFFFF)
hosts = st.sampled_from(["192.0.2.1", "2001:db8::1", "a-1.local"])
candidates = st.builds(
    Candidate, token(), words, hosts, ports, token(), st.none() | st.tuples(hosts, ports)
)
codecs = st.builds(
    Codec, st.integers(0, 127), token(), words, st.none() | st.just(2), token(0), tuples(token())
)
sections = st.builds(
    MediaSection,
    mid=token(),
    kind=st.sampled_from(["audio", "video"]),
    codecs=tuples(codecs, 1, unique_by=lambda codec: codec.payload_type),
    direction=st.sampled_from(["sendrecv", "sendonly", "recvonly", "inactive"]),
    ssrcs=tuples(words, 1, unique=True),
    cname=token(),
    rejected=st.booleans(),
) | st.builds(
    DataSection, token(), ports, words, protocol=st.sampled_from(["DTLS/SCTP", "UDP/DTLS/SCTP"])
)
transports = st.builds(
    TransportParameters,
    st.builds(IceCredentials, token(4), token(22)),
    tuples(st.builds(Fingerprint, st.just("sha-256"), st.binary(min_size=32, max_size=32)), 1),
    st.sampled_from(["actpass", "active", "passive"]),
    st.booleans(),
    tuples(token(), unique=True),
    tuples(candidates),
    st.booleans(),
)


@given(transports, tuples(sections, unique_by=lambda section: section.mid), words)
def test_what_is_written_is_read_back(transport, some, version):
    description = Description(transport, (*some, DataSection("last")), version=version)
    assert sdp.parse(sdp.write(description)) == description


@given(st.integers(0, len(OFFER)), st.integers(0, 80), st.text(max_size=8))
def test_damage_gives_a_description_or_an_sdp_error(start, length, insert):
    try:
        assert sdp.parse(OFFER[:start] + insert + OFFER[start + length :]).sections
    except sdp.SdpError as error:
        assert error.line and str(error).isprintable()
