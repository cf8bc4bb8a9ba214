"""Samples the machine's load during a run, cheaply enough not to disturb the run."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import psutil

from inferenceos import clock
from inferenceos.machine.gpu_readings import read_gpus
from inferenceos.machine.host import host
from inferenceos.machine.platform import GpuReading, PowerSource
from inferenceos.record import Record

INTERVAL_SECONDS = 0.5
T = TypeVar("T")


class Reading(Record):
    """The machine's state over one interval. Loads are shares of the CPUs that we may use."""

    power_source: PowerSource | None = None
    clock_ratio: float | None = None
    foreign_load: float | None = None
    """The CPU load from programs other than InferenceOS and its engine."""
    steal: float | None = None
    throttled: float | None = None
    gpus: tuple[GpuReading, ...] = ()


@dataclass(frozen=True)
class _Counters:
    at: float
    busy: float
    ours: float
    stolen: float | None
    throttled: float | None


class Meter:
    """Takes readings, each of which covers the time since the previous one.

    The CPU time of this process and of `ours` does not count as foreign load.
    """

    def __init__(self, ours: Sequence[psutil.Process] = ()) -> None:
        self._ours = [psutil.Process(), *ours]
        self._pid = ours[0].pid if ours else None
        self._cpus = host.allowed_cpus()
        self._last = self._counters()

    def read(self) -> Reading:
        before, now = self._last, self._counters()
        self._last = now
        elapsed = now.at - before.at

        def share(start: float | None, end: float | None, cpus: int) -> float | None:
            if start is None or end is None:
                return None
            return round(max(0.0, (end - start) / elapsed / cpus), 3)

        return Reading(
            power_source=host.power_source(),
            clock_ratio=host.clock_ratio(),
            foreign_load=share(before.busy - before.ours, now.busy - now.ours, len(self._cpus)),
            steal=share(before.stolen, now.stolen, len(self._cpus)),
            throttled=share(before.throttled, now.throttled, 1),
            gpus=tuple(read_gpus()),
        )

    def _counters(self) -> _Counters:
        times = [t for cpu, t in enumerate(psutil.cpu_times(percpu=True)) if cpu in self._cpus]
        ours = 0.0
        for process in self._ours:
            with contextlib.suppress(psutil.Error):
                ours += sum(process.cpu_times()[:2])
        steals = [t._asdict()["steal"] for t in times if "steal" in t._fields]
        return _Counters(
            at=time.perf_counter(),
            busy=sum(t.user + t.system + getattr(t, "nice", 0.0) for t in times),
            ours=ours,
            stolen=sum(steals) if steals else None,
            throttled=host.throttled_seconds(self._pid),
        )


def read_idle() -> Reading:
    meter = Meter()
    clock.sleep(INTERVAL_SECONDS)
    return meter.read()


def sampling(ours: Sequence[psutil.Process]) -> contextlib.AbstractContextManager[list[Reading]]:
    return repeatedly(Meter(ours).read, INTERVAL_SECONDS)


@contextlib.contextmanager
def repeatedly(read: Callable[[], T], seconds: float) -> Iterator[list[T]]:
    """Call `read` at this interval while the block runs, and append the results to the list."""
    done, readings = threading.Event(), list[T]()

    def sample() -> None:
        while not done.wait(seconds):
            readings.append(read())

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()
