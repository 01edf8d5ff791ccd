"""Writes the page of metrics that Prometheus scrapes, for the runs and for this process."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bellwire.v1.run_service_pb2 import Run
from bellwire_server.rpc import calls

COUNTERS = {
    "steps": "Transitions stepped and uploaded.",
    "learned": "Transitions learned from.",
    "dropped": "Transitions that there was no time or no room for.",
    "episodes": "Training episodes finished.",
    "updates": "Batches learned from.",
}
GAUGES = {
    "waiting": "Transitions that are yet to be learned from.",
    "version": "The version that acts.",
    "mean_return": "The mean return of the last 100 training episodes.",
    "evaluation_return": "The same for the latest evaluation.",
    "paused": "1 if learning is paused.",
    "problem": "1 if something is wrong with the run.",
}


class RunMetrics(Collector):
    def __init__(self, runs: Iterable[Run]) -> None:
        self._runs = runs

    def collect(self) -> Iterator[Metric]:
        for name, text in (COUNTERS | GAUGES).items():
            kind = CounterMetricFamily if name in COUNTERS else GaugeMetricFamily
            family = kind(f"bellwire_{name}", text, labels=["run"])
            for run in self._runs:
                if name == "problem":
                    family.add_metric([run.name], bool(run.problem))
                # A run that cannot be served has no device, and no figures.
                elif run.device and (not name.endswith("return") or run.HasField(name)):
                    family.add_metric([run.name], getattr(run, name))
            yield family
        learning = GaugeMetricFamily("bellwire_learning", "The latest measurements.", labels=["run", "name"])
        for run in self._runs:
            for name, value in run.metrics.items():
                learning.add_metric([run.name, name], value)
        failed = CounterMetricFamily(
            "bellwire_failed_calls", "Calls that this process refused.", labels=["code"]
        )
        for code, count in calls.failures.items():
            failed.add_metric([code], count)
        yield from (learning, failed)


def page(runs: Iterable[Run]) -> bytes:
    registry = CollectorRegistry()
    registry.register(RunMetrics(runs))
    ProcessCollector(registry=registry)
    return generate_latest(registry)
