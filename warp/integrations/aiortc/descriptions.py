"""What WARP adds to SDP, and aiortc's parser would drop; and aiortc's parameters as ours."""

import base64
from dataclasses import dataclass
from typing import Self

from aiortc import RTCSessionDescription
from aiortc.rtcpeerconnection import get_bundle_mids, is_rejected
from aiortc.sdp import MediaDescription, SessionDescription

from warp.parameters import SPED_OPTIONS, Fingerprint, IceCredentials, TransportParameters
from warp.sdp.sections import read_init

_OPTIONS, _INIT = "a=ice-options:", "a=sctp-init:"


@dataclass(frozen=True, slots=True)
class Extensions:
    sped: tuple[str, ...] = ()
    """The ICE options that stand for SPED."""
    init: bytes | None = None

    @classmethod
    def read(cls, sdp: str) -> Self:
        """Raises `ValueError` for an `a=sctp-init` that holds no INIT."""
        options: set[str] = set()
        init = None
        for number, line in enumerate(map(str.strip, sdp.splitlines()), 1):
            if line.startswith(_OPTIONS):
                options.update(line.removeprefix(_OPTIONS).split())
            elif line.startswith(_INIT) and init is None:
                init = read_init(number, line.removeprefix(_INIT))
        return cls(tuple(option for option in SPED_OPTIONS if option in options), init)

    def add_to(self, description: RTCSessionDescription) -> RTCSessionDescription:
        """`description` is as aiortc writes it. Options that it already has are left alone."""
        lines, options = [], self.sped and _OPTIONS not in description.sdp
        init = self.init and _INIT + base64.b64encode(self.init).decode()
        for line in description.sdp.splitlines():
            lines.append(line)
            if options and line.startswith("a=ice-pwd:"):
                lines.append(_OPTIONS + " ".join(self.sped))
            elif init and line.startswith(("a=sctp-port:", "a=sctpmap:")):
                lines.append(init)
        return RTCSessionDescription("\r\n".join([*lines, ""]), description.type)


def live_sections(description: SessionDescription) -> list[MediaDescription]:
    """The BUNDLE-tagged one is first, since it speaks for the transport (RFC 9143 §7.1.3)."""
    tag = get_bundle_mids(description)[:1]
    live = [media for media in description.media if not is_rejected(media)]
    return sorted(live, key=lambda media: media.rtp.muxId not in tag)


def rejects(description: SessionDescription, mid: str | None) -> bool:
    return any(media.rtp.muxId == mid and is_rejected(media) for media in description.media)


def is_bundled(description: SessionDescription) -> bool:
    """Whether one transport can carry all of it."""
    mids = {media.rtp.muxId for media in live_sections(description)}
    return len(mids) < 2 or mids <= set(get_bundle_mids(description))


def credentials(media: MediaDescription) -> IceCredentials:
    assert media.ice and media.ice.usernameFragment and media.ice.password  # aiortc has checked.
    return IceCredentials(media.ice.usernameFragment, media.ice.password)


def transport_parameters(media: MediaDescription, sped: tuple[str, ...]) -> TransportParameters:
    assert media.ice
    fingerprints = [
        Fingerprint(given.algorithm.lower(), bytes.fromhex(given.value.replace(":", "")))
        for given in (media.dtls.fingerprints if media.dtls else ())
    ]
    return TransportParameters(
        credentials(media), tuple(fingerprints), lite=media.ice.iceLite, options=sped
    )
