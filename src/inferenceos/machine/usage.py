"""Measures the CPU, memory, disk and GPU use of an engine and the machine while requests run."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import psutil

from inferenceos.machine.host import host
from inferenceos.machine.readings import Meter, Reading, repeatedly, sampling
from inferenceos.record import Record

_MEMORY_INTERVAL_SECONDS = 0.1


class Usage(Record):
    """Resource use over a period. Shares are of that period, and None means unreadable."""

    busy_by_cpu: tuple[float, ...] = ()
    engine_cpus: float | None = None
    foreign_load: float | None = None
    throttled: float | None = None
    faults_per_second: float | None = None
    disk_bytes_per_second: float | None = None
    memory_stall: float | None = None
    available_memory_bytes: int | None = None
    sampled_peak_bytes: int | None = None
    peak_memory_bytes: int | None = None
    """The sampled peak, or the peak that the system recorded if that is higher."""
    final_memory_bytes: int | None = None
    efficiency_mode: bool | None = None
    gpu_busy: float | None = None
    """The utilisation of the busiest GPU. The next two fields are for the same GPU."""
    gpu_memory_busy: float | None = None
    gpu_free_bytes: int | None = None
    gpu_spilled_bytes: int | None = None
    readings: tuple[Reading, ...] = ()


def process_tree(process: psutil.Process) -> list[psutil.Process]:
    """Return the process and its descendants, since an engine may do its work in a child."""
    with contextlib.suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def _total(
    processes: Iterable[psutil.Process], read: Callable[[psutil.Process], float | None]
) -> float | None:
    values = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            values.append(read(process))
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def resident_bytes(processes: Iterable[psutil.Process]) -> int | None:
    return int(_total(processes, lambda each: each.memory_info().rss) or 0) or None


def cpu_seconds(processes: Iterable[psutil.Process]) -> float | None:
    return _total(processes, lambda each: sum(each.cpu_times()[:2]))


def peak_memory_bytes(process: psutil.Process) -> int | None:
    peak = _total(
        process_tree(process), lambda p: host.peak_memory_bytes(p.pid) or p.memory_info().rss
    )
    return int(peak or 0) or None


class _Counters(NamedTuple):
    cpu: float | None
    faults: float | None
    disk: float | None
    stalled: float | None

    @classmethod
    def of(cls, engine: Sequence[psutil.Process]) -> "_Counters":
        return cls(
            cpu_seconds(engine),
            _total(engine, lambda each: host.page_ins(each.pid).faults),
            _total(engine, lambda each: host.page_ins(each.pid).read_bytes),
            host.memory_stall_seconds(),
        )


@contextlib.contextmanager
def watching(process: psutil.Process | None) -> Iterator[Callable[[], Usage]]:
    """Sample while the block runs, and yield a function that returns the usage so far.

    Without the engine's process, foreign load cannot be told from its own, and is left unknown.
    """
    engine = process_tree(process) if process else []
    started, before, meter = time.perf_counter(), _Counters.of(engine), Meter(engine)
    psutil.cpu_percent(percpu=True)

    def usage() -> Usage:
        seconds, overall, final = (
            time.perf_counter() - started,
            meter.read(),
            resident_bytes(engine),
        )
        cpu, faults, disk, stalled = (
            None if old is None or new is None else max(0.0, new - old) / seconds
            for old, new in zip(before, _Counters.of(engine), strict=True)
        )
        sampled = max(filter(None, [*resident_sizes, final]), default=None)
        recorded = peak_memory_bytes(process) if process else None
        by_gpu = zip(*(each.gpus for each in (*readings, overall)), strict=False)
        gpu = max(by_gpu, key=lambda samples: sum(each.busy or 0 for each in samples), default=())
        spilled = _total(engine, lambda each: host.spilled_gpu_bytes(each.pid))
        return Usage(
            busy_by_cpu=tuple(share / 100 for share in psutil.cpu_percent(percpu=True)),
            engine_cpus=cpu,
            foreign_load=None if cpu is None else overall.foreign_load,
            throttled=overall.throttled if engine else None,
            faults_per_second=faults,
            disk_bytes_per_second=disk,
            memory_stall=stalled,
            available_memory_bytes=host.available_memory_bytes(),
            sampled_peak_bytes=sampled,
            peak_memory_bytes=max(filter(None, (sampled, recorded)), default=None),
            final_memory_bytes=final,
            efficiency_mode=host.in_efficiency_mode(process.pid) if process else None,
            gpu_busy=_mean(each.busy for each in gpu),
            gpu_memory_busy=_mean(each.memory_busy for each in gpu),
            gpu_free_bytes=gpu[-1].free_bytes if gpu else None,
            gpu_spilled_bytes=None if spilled is None else int(spilled),
            readings=tuple(readings) if cpu is not None else (),
        )

    with (
        sampling(engine) as readings,
        repeatedly(lambda: resident_bytes(engine), _MEMORY_INTERVAL_SECONDS) as resident_sizes,
    ):
        yield usage


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
