"""The analyser's entry points: from a stream of datagrams, or a capture file, to an `Analysis`."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import BinaryIO

from warp.parameters import Description
from warp.trace.capture import Capture
from warp.trace.facts import Facts
from warp.trace.findings import ranked
from warp.trace.grouping import MAX_CALLS, MAX_FLOWS, CallFrames, Grouper
from warp.trace.keys import KeyLog
from warp.trace.model import Analysis, Finding, Frame, Peer, Session
from warp.trace.report import report
from warp.wire import Datagram

MAX_LADDERS = 150
"""Sessions that get their steps: this many that connected, and as many that did not."""

_LIVE = 30.0
"""A session that was heard this soon before a damaged file ends may have been cut by it."""


def analyse(
    datagrams: Iterable[Datagram | Frame],
    *,
    offer: Description | None = None,
    answer: Description | None = None,
    keylog: str = "",
) -> Analysis:
    """Find the calls among `datagrams`, which are numbered from 1 unless they are frames.

    The descriptions apply to the call that has their ufrags. `keylog` is in the format of
    SSLKEYLOGFILE. No packet, however malformed, raises an exception.
    """
    return _Analyser(offer, answer, keylog).run(_numbered(datagrams))


def analyse_file(
    file: str | os.PathLike[str] | BinaryIO,
    *,
    offer: Description | None = None,
    answer: Description | None = None,
    keylog: str = "",
    progress: Callable[[int], None] | None = None,
) -> Analysis:
    """`analyse` for a pcap or pcapng file, with the secrets embedded in it.

    Raises `CaptureError` if it is no capture. `progress` is told how many bytes have been read.
    """
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as opened:
            return analyse_file(
                opened, offer=offer, answer=answer, keylog=keylog, progress=progress
            )
    capture = Capture(file, progress=progress)
    analysis = _Analyser(offer, answer, keylog, capture.keylogs).run(capture)
    return _with_damage(analysis, capture)


class _Analyser:
    def __init__(
        self,
        offer: Description | None,
        answer: Description | None,
        keylog: str,
        embedded: Sequence[str] = (),
    ) -> None:
        """`embedded` holds the capture's own key logs, and grows as it is read."""
        self._descriptions = offer, answer
        self._keylog = KeyLog()
        self._keylog.add(keylog)
        self._keys_given = bool(keylog.strip())
        self._embedded = embedded
        self._blocks_read = 0
        self._results: list[tuple[Session, CallFrames, tuple[int, int]]] = []
        self._outcomes: Counter[bool] = Counter()
        self._described = self._keyed = False

    def run(self, frames: Iterable[Frame]) -> Analysis:
        grouper = Grouper(self._retire)
        grouper.read(frames)
        grouper.finish()
        sessions = [_with_totals(*result) for result in self._results]
        return Analysis(
            sessions=tuple(sorted(sessions, key=lambda session: session.first_frame)),
            findings=tuple(self._findings(grouper)),
            datagrams=grouper.datagrams,
            unrelated=grouper.unrelated,
        )

    def _retire(self, call: CallFrames) -> None:
        for block in self._embedded[self._blocks_read :]:
            self._keylog.add(block)
            self._blocks_read += 1
        facts = Facts(call, self._keylog, *self._descriptions)
        session = report(
            facts,
            ladder_if_connected=self._outcomes[True] < MAX_LADDERS or facts.offerer is not None,
            ladder_otherwise=self._outcomes[False] < MAX_LADDERS or facts.offerer is not None,
        )
        self._outcomes[session.outcome == "connected"] += 1
        self._described |= facts.offerer is not None
        self._keyed |= bool(facts.handshake.secrets)
        self._results.append((session, call, facts.order))

    def _findings(self, grouper: Grouper) -> Iterator[Finding]:
        harmless = self._outcomes[True] and not self._outcomes[False]
        yield from grouper.allocations.findings("info" if harmless else "warning")
        if not self._results:
            yield Finding(
                "no-sessions",
                "warning",
                f"There is no ICE check and no DTLS among the {grouper.datagrams:,} datagrams.",
                "Start capturing before the call, on every interface (tcpdump -i any). "
                "TURN over TLS hides both.",
            )
            return
        if grouper.first_refused is not None:
            yield Finding(
                "too-many-sessions",
                "warning",
                f"Calls beyond {MAX_CALLS:,}, or {MAX_FLOWS // 2:,} address pairs, were skipped.",
                "Split the capture with editcap, or filter it by address.",
                (grouper.first_refused,),
            )
        if any(self._descriptions) and not self._described:
            message = "The SDP belongs to no session in the capture, and was not used."
            advice = "Each call has its own ufrags: give the descriptions of the captured one."
            yield Finding("sdp-mismatch", "warning", message, advice)
        if self._keys_given and not self._keyed:
            message = "The key log has no entry for any ClientHello in the capture."
            if not self._keylog:
                message = "The key log has no line that SSLKEYLOGFILE's format would have."
            advice = "Log the keys of the same run, and capture from before the handshake."
            yield Finding("keylog-mismatch", "warning", message, advice)


def _numbered(datagrams: Iterable[Datagram | Frame]) -> Iterator[Frame]:
    for number, item in enumerate(datagrams, 1):
        yield item if isinstance(item, Frame) else Frame(number, *item, len(item.payload))


def _with_totals(session: Session, call: CallFrames, order: tuple[int, int]) -> Session:
    """Add what was only counted, which may have gone on since the call was analysed."""

    def totals(peer: Peer, side: int) -> Peer:
        flows = [flow for flow in call.flows if flow.side == side]
        return replace(
            peer, packets=sum(f.packets for f in flows), bytes=sum(f.bytes for f in flows)
        )

    return replace(
        session,
        peers=(totals(session.peers[0], order[0]), totals(session.peers[1], order[1])),
        last_frame=max(session.last_frame, *(flow.last_number for flow in call.flows)),
        duration=max(session.duration, call.last_time - session.start),
    )


def _with_damage(analysis: Analysis, capture: Capture) -> Analysis:
    advice = "The analysis covers the rest."
    found = [
        Finding("skipped-frames", "warning", _as_sentence(w), advice) for w in capture.warnings
    ]
    sessions = analysis.sessions
    if capture.damage:
        damage = Finding(
            "truncated-capture",
            "warning",
            _as_sentence(capture.damage),
            "All that precedes it is analysed. Stop a capture with Ctrl-C, and copy it afterwards.",
            (capture.frames_read,) if capture.frames_read else (),
        )
        found.insert(0, damage)
        end = max((session.start + session.duration for session in sessions), default=0)
        sessions = tuple(
            replace(session, findings=tuple(ranked([*session.findings, damage])))
            if session.start + session.duration > end - _LIVE
            else session
            for session in sessions
        )
    return replace(analysis, sessions=sessions, findings=(*found, *analysis.findings))


def _as_sentence(text: str) -> str:
    return text[:1].upper() + text[1:].rstrip(".") + "."
