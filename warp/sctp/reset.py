"""Resetting streams, which is how a data channel closes (RFC 6525 §5, RFC 8831 §6.7)."""

from collections import OrderedDict, deque

from warp.rtt import RttEstimator
from warp.sctp.chunks import (
    Init,
    OtherRequest,
    ResetRequest,
    ResetResponse,
    ResetResult,
    decode_reconfig,
)
from warp.sctp.events import Event, IncomingReset, OutgoingReset
from warp.sctp.outbox import Outbox, Stream
from warp.sctp.packet import TSN_MASK, Chunk, ChunkType, unwrap
from warp.sctp.receiver import Receiver
from warp.sctp.sender import Sender
from warp.sctp.timer import Retry

_MAX_STREAMS = 128
"""In one request, which then fits the smallest packet."""


class Resets:
    """One request at a time in each direction."""

    __slots__ = (
        "_asked",
        "_events",
        "_expected",
        "_request",
        "_result",
        "_sequence",
        "_supported",
        "retry",
    )

    def __init__(self, events: deque[Event], tsn: int, peer: Init) -> None:
        self._events = events
        self._supported = ChunkType.RE_CONFIG in peer.extensions
        self._sequence = tsn
        self._asked: tuple[Stream, ...] = ()
        self._request = b""
        self.retry = Retry()
        self._expected = peer.tsn
        self._result = ResetResult.BAD_SEQUENCE_NUMBER
        """Of the peer's last request, should it come again."""

    def poll(
        self,
        wanted: OrderedDict[Stream, None],
        outbox: Outbox,
        sender: Sender,
        now: float,
        rtt: RttEstimator,
    ) -> bytes:
        """The request to send now, if any, for some of the streams in `wanted`."""
        if not self._supported:
            self._asked = _take_ready(wanted, outbox, sender.cumulative, len(wanted))
            if self._asked:
                self._finish(performed=False)
        elif not self._asked:
            self._asked = _take_ready(wanted, outbox, sender.cumulative, _MAX_STREAMS)
            if self._asked:
                self._ask(sender.cumulative)
        if not self.retry.due:
            return b""
        self.retry.sent(now, rtt)
        return self._request

    def receive(self, chunk: Chunk, receiver: Receiver, now: float) -> list[Chunk]:
        """Returns the responses."""
        responses = []
        for item in decode_reconfig(chunk):
            if isinstance(item, ResetResponse):
                self._on_response(item, now)
            else:
                responses.append(
                    ResetResponse(item.sequence, self._on_request(item, receiver)).chunk()
                )
        return responses

    def _ask(self, last_tsn: int) -> None:
        # All their data is at or before `last_tsn`, so other streams' losses do not hold it up.
        streams = tuple(stream.id for stream in self._asked)
        answered = (self._expected - 1) & TSN_MASK
        request = ResetRequest(self._sequence, answered, last_tsn & TSN_MASK, streams)
        self._request = request.chunk().encode()
        self.retry.start()

    def _on_response(self, response: ResetResponse, now: float) -> None:
        if not self._asked or response.sequence != self._sequence:
            return
        if response.result in (ResetResult.IN_PROGRESS, ResetResult.ALREADY_IN_PROGRESS):
            self.retry.since = now
        else:
            self._sequence = (self._sequence + 1) & TSN_MASK
            self._finish(performed=response.result <= ResetResult.PERFORMED)

    def _finish(self, *, performed: bool) -> None:
        if performed:
            for stream in self._asked:
                stream.sequence = 0
        self._events.append(OutgoingReset(tuple(stream.id for stream in self._asked), performed))
        self._asked, self._request = (), b""
        self.retry.stop()

    def _on_request(self, request: ResetRequest | OtherRequest, receiver: Receiver) -> ResetResult:
        if request.sequence == (self._expected - 1) & TSN_MASK:
            if self._result is ResetResult.IN_PROGRESS:
                self._result = self._perform(request, receiver)
            return self._result
        if request.sequence != self._expected:
            return ResetResult.BAD_SEQUENCE_NUMBER
        self._expected = (self._expected + 1) & TSN_MASK
        self._result = self._perform(request, receiver)
        return self._result

    def _perform(self, request: ResetRequest | OtherRequest, receiver: Receiver) -> ResetResult:
        """A reset that overtook its data happens when the peer asks again, not when the data comes.

        dcSCTP asks again under a new number, which would otherwise reset the streams twice.
        """
        if isinstance(request, OtherRequest):
            return ResetResult.DENIED
        if unwrap(request.last_tsn, receiver.cumulative) > receiver.cumulative:
            return ResetResult.IN_PROGRESS
        receiver.reassembly.reset(request.streams)
        self._events.append(IncomingReset(request.streams))
        return ResetResult.PERFORMED


def _take_ready(
    wanted: OrderedDict[Stream, None], outbox: Outbox, acknowledged: int, most: int
) -> tuple[Stream, ...]:
    """Not every peer defers a reset, so a stream waits until all its data is acknowledged."""
    ready = []
    for _ in range(min(len(wanted), most)):
        stream = wanted.popitem(last=False)[0]
        if stream.last_tsn <= acknowledged and stream not in outbox.queues:
            ready.append(stream)
        else:
            wanted[stream] = None
    return tuple(ready)
