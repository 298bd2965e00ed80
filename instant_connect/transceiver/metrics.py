"""What a transceiver adds to its server's metrics. The hot paths keep plain numbers."""

import itertools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from instant_connect.relay.config import Fleet, Watched
from instant_connect.transceiver.gateway import Gateway
from instant_connect.transceiver.pacer import LATENESS_BUCKETS, Pacer


class TransceiverMetrics:
    def __init__(
        self, registry: CollectorRegistry, fleet: Watched[Fleet], gateway: Gateway, pacer: Pacer
    ) -> None:
        self._fleet, self._gateway, self._pacer = fleet, gateway, pacer
        registry.register(self)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"warp_{name}", text, labels, registry=registry)

        self.links = Gauge("warp_backend_links", "Open links", ["backend"], registry=registry)
        self.failures = counter("backend_failures", "Links that broke or never opened", "backend")
        self.errors = counter("backend_errors", "Messages from a backend that were refused")
        self.dropped = counter("input_frames_dropped", "Frames that a backend was too slow for")
        self.handovers = counter("handovers", "Handovers", "outcome")
        self.forwarded = counter(
            "forwarded_requests", "Requests for another transceiver", "outcome"
        )
        self.accept = Histogram(
            "warp_backend_accept_seconds",
            "From dialling a backend to its accept",
            registry=registry,
        )

    def collect(self) -> Iterator[Metric]:
        bounds = map(floatToGoString, LATENESS_BUCKETS)
        yield HistogramMetricFamily(
            "warp_frame_lateness_seconds",
            "How long after it was due each frame left",
            list(zip(bounds, itertools.accumulate(self._pacer.lateness), strict=True)),
            self._pacer.total_lateness,
        )
        yield CounterMetricFamily("warp_packets", "Datagrams received", self._gateway.received)
        yield CounterMetricFamily(
            "warp_packets_refused", "Datagrams with no genuine header", self._gateway.refused
        )
        switches = GaugeMetricFamily(
            "warp_switch_percent", "Each switch's share", labels=["switch"]
        )
        for name, percent in self._fleet.value.switches.items():
            switches.add_metric([name], percent)
        yield switches
        yield GaugeMetricFamily(
            "warp_config_valid", "0 while an edit is ignored", self._fleet.valid
        )
