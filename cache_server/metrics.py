"""Count requests for Prometheus, and show the most wanted misses. No client can add series without end."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest
from starlette.responses import Response

from dsprebuild.misses.progress import Progress

from .paths import Kind

_MEDIA_TYPE = "text/plain; version=0.0.4"


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        hits = self._counter("hits", "Requests for a file that the cache has.", "kind")
        misses = self._counter("misses", "Requests for a file that the cache lacks, and ops that nodes missed.", "kind")
        self.hits = {kind: hits.labels(kind.label) for kind in Kind}
        self.misses = {kind: misses.labels(kind.label) for kind in Kind}
        self.missed_ops = misses.labels("op")
        self.uploads = self._counter("uploads", "Valid uploads.", "kind", "result")
        self.refusals = self._counter("refusals", "Requests refused for their token, method, size or body.", "status")
        self.faults = self._counter("faults", "Requests that failed because of the storage or the server's disk.")

    def response(self, misses: Sequence[Progress], url: str) -> Response:
        return Response(generate_latest(self._registry) + generate_latest(_gauges(misses, url)), media_type=_MEDIA_TYPE)

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(name, description, labels, namespace="dsprebuild", registry=self._registry)


def _gauges(misses: Sequence[Progress], url: str) -> CollectorRegistry:
    """They are made anew for each request, so the series of a miss ends when its report expires."""
    registry = CollectorRegistry()

    def gauge(name: str, description: str, *more: str) -> Gauge:
        labels = ("id", "op", "environment", "hardware", *more)
        return Gauge(name, description, labels, namespace="dsprebuild_miss", registry=registry)

    count = gauge("reports", "How often nodes have reported this miss.")
    last = gauge("last_seen_timestamp_seconds", "When a node last reported it.")
    built = gauge("built", "Whether the cache has a build for it by now.")
    info = gauge("info", "Its state, and the command that builds it.", "state", "command")
    for progress in misses:
        report = progress.report
        labels = report.key, report.op, report.software, report.hardware
        count.labels(*labels).set(report.times)
        last.labels(*labels).set(report.last)
        built.labels(*labels).set(bool(progress.artifacts))
        info.labels(*labels, progress.state, progress.command(url)).set(1)
    return registry
