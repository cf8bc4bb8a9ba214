"""Attributes a bottleneck to other programs. It observes them and never changes them."""

import time
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean, median
from typing import Literal, NamedTuple

import psutil

from inferenceos.diagnosis.evidence import SIGNIFICANT_COST
from inferenceos.diagnosis.findings import Finding
from inferenceos.machine.gpu_readings import gpu_bytes_by_process
from inferenceos.record import Record
from inferenceos.units import MIB

Resource = Literal["cpus", "memory_bytes", "gpu_bytes"]
_CONTESTED: dict[str, Resource] = {
    "cpu_contention": "cpus",
    "memory_pressure": "memory_bytes",
    "paging": "memory_bytes",
    "vram_limited": "gpu_bytes",
    "vram_spill": "gpu_bytes",
}
_NOTABLE: dict[Resource, float] = {"cpus": 0.1, "memory_bytes": 256 * MIB, "gpu_bytes": 128 * MIB}
_LEAST_SHARE, _LEAST_PERIODS, _LISTED = 0.1, 3, 10


class SuggestionCard(NamedTuple):
    """An action that the user could take. InferenceOS never applies it."""

    text: str
    eases: tuple[Resource, ...]


SUGGESTIONS = {
    "close_program": SuggestionCard("Close it", ("cpus", "memory_bytes", "gpu_bytes")),
    "lower_priority": SuggestionCard("Lower its priority", ("cpus",)),
    "suspend_program": SuggestionCard("Suspend it while the model works", ("cpus",)),
    "enlarge_swap": SuggestionCard("Enlarge the page file or swap", ("memory_bytes",)),
}


class Identity(NamedTuple):
    pid: int
    started: float
    name: str


class Use(NamedTuple):
    cpus: float = 0.0
    memory_bytes: int = 0
    gpu_bytes: int = 0


class Period(NamedTuple):
    """One request's decode speed, and what other programs used during it."""

    generating: float | None
    others: Mapping[Identity, Use]


class Program(Record):
    pid: int
    name: str
    cpus: float
    memory_bytes: int
    gpu_bytes: int
    slowdown: float | None
    """The model's speed while this program was quiet, divided by its speed while it was busy."""
    bottleneck: str | None = None
    share: float | None = None
    """This program's share of all other programs' use of the contested resource."""
    suggestions: tuple[str, ...] = ()
    """The suggested actions. It is empty if the program is listed only for information."""


class ProcessCounter:
    """Measures each process's resource use since the last count. It reads no command lines."""

    def __init__(self, ours: Collection[int]) -> None:
        self._ours = {0, *ours}  # Windows counts idle time as process 0.
        self._spent: dict[Identity, float] = {}
        self._at = time.perf_counter()
        self.count()

    def count(self) -> dict[Identity, Use]:
        before, self._spent, uses = self._spent, {}, {}
        seconds, self._at = time.perf_counter() - self._at, time.perf_counter()
        on_gpu = gpu_bytes_by_process()
        for process in psutil.process_iter(["name", "create_time", "cpu_times", "memory_info"]):
            info = process.info
            if process.pid not in self._ours and info["cpu_times"] and info["memory_info"]:
                identity = Identity(process.pid, info["create_time"], info["name"] or "")
                self._spent[identity] = sum(info["cpu_times"][:2])
                cpus = (self._spent[identity] - before.get(identity, 0.0)) / max(seconds, 1e-3)
                uses[identity] = Use(cpus, info["memory_info"].rss, on_gpu[process.pid])
        return uses


def attribute(periods: Sequence[Period], bottlenecks: Sequence[Finding]) -> list[Program]:
    """Return the programs with notable resource use, those behind a bottleneck first."""
    everyone = {identity for period in periods for identity in period.others}
    programs = [_program(identity, periods) for identity in sorted(everyone)]
    notable = [p for p in programs if any(getattr(p, k) >= v for k, v in _NOTABLE.items())]
    if finding := next((each for each in bottlenecks if each.id in _CONTESTED), None):
        resource = _CONTESTED[finding.id]
        total = sum(getattr(each, resource) for each in programs)
        notable = [_blamed(each, finding.id, resource, total) for each in notable]
    return sorted(notable, key=lambda p: (-(p.share or 0), -p.cpus, -p.memory_bytes))[:_LISTED]


def _program(identity: Identity, periods: Sequence[Period]) -> Program:
    uses = [period.others.get(identity, Use()) for period in periods]
    high = max(_NOTABLE["cpus"], max(use.cpus for use in uses) / 2)
    timed = [(use.cpus, s.generating) for use, s in zip(uses, periods, strict=True) if s.generating]
    busy = [speed for cpus, speed in timed if cpus >= high]
    quiet = [speed for cpus, speed in timed if cpus < _NOTABLE["cpus"]]
    can_compare = min(len(busy), len(quiet)) >= _LEAST_PERIODS
    return Program(
        pid=identity.pid,
        name=identity.name,
        cpus=fmean(use.cpus for use in uses),
        memory_bytes=max(use.memory_bytes for use in uses),
        gpu_bytes=max(use.gpu_bytes for use in uses),
        slowdown=median(quiet) / median(busy) if can_compare else None,
    )


def _blamed(program: Program, finding: str, resource: Resource, total: float) -> Program:
    used = getattr(program, resource)
    cleared = resource == "cpus" and (program.slowdown or SIGNIFICANT_COST) < SIGNIFICANT_COST
    if cleared or used < max(_NOTABLE[resource], _LEAST_SHARE * total):
        return program
    cards = tuple(key for key, card in SUGGESTIONS.items() if resource in card.eases)
    return program.model_copy(
        update={"bottleneck": finding, "share": used / total, "suggestions": cards}
    )
