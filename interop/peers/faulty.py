"""Peers with one deliberate fault each, which prove that the harness can fail.

All three complete ordinary calls, so a test that looked only at the messages would pass them.
"""

import dataclasses
import re
import sys

import aiortc

from interop.contract import Options
from interop.peers.aiortc_peer import AIORTC_FEATURES, AIORTC_VERSION, AiortcCall
from interop.peers.serve import serve
from interop.peers.warp_peer import WARP_FEATURES, WarpCall


class EchoesSctpInit(AiortcCall):
    """It claims SNAP, but only copies the attribute that it does not know into its answer."""

    async def answer(self, sdp: str) -> str:
        answer = await super().answer(sdp)
        init = re.search(r"a=sctp-init:\S+\r\n", sdp)
        return answer.replace("a=sctp-port:", f"{init[0]}a=sctp-port:") if init else answer


class DropsSped(WarpCall):
    """It announces SPED, and then neither sends nor reads the attributes."""

    def __init__(self, options: Options) -> None:
        super().__init__(dataclasses.replace(options, use=options.use - {"sped"}))
        self._option = "sped " * ("sped" in options.use)

    async def offer(self, restart: bool) -> str:
        return self._announce(await super().offer(restart))

    async def answer(self, sdp: str) -> str:
        return self._announce(await super().answer(sdp))

    def _announce(self, sdp: str) -> str:
        return sdp.replace("a=ice-options:", f"a=ice-options:{self._option}")


def main(fault: str) -> None:
    match fault:
        case "echoes-sctp-init":
            serve(AIORTC_VERSION, (*AIORTC_FEATURES, "snap"), EchoesSctpInit)
        case "drops-sped":
            serve("faulty", WARP_FEATURES - {"tickets"}, DropsSped)
        case "skips-fingerprint":
            transport = aiortc.RTCDtlsTransport
            transport._validate_peer_identity = lambda *_: None  # type: ignore[method-assign]
            serve(AIORTC_VERSION, AIORTC_FEATURES, AiortcCall)


if __name__ == "__main__":
    main(sys.argv[1])
