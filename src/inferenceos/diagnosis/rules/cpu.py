"""Causes in the CPU, its limits, and the engine's build."""

import math

from inferenceos.diagnosis.evidence import WORTH_NAMING, Evidence
from inferenceos.diagnosis.rules._rule import Suspicion, rule

_THROTTLED = 0.1
_FOREIGN_CPUS, _FOREIGN_SHARE = 0.3, 0.1


@rule("The engine runs more threads than it has CPUs")
def too_many_threads(seen: Evidence) -> Suspicion | None:
    threads = max(seen.loaded.threads or 0, seen.loaded.prompt_threads or 0)
    if not (seen.machine and seen.on_cpu) or threads <= seen.machine.usable_threads:
        return None
    machine, best = seen.machine, seen.machine.working_threads
    evidence = [f"{threads} threads share {len(machine.allowed_cpus)} CPUs"]
    if quota := machine.limits.cpu_quota:
        evidence = [f"{threads} threads share a quota of {quota:g} CPUs"]
        if seen.usage.throttled:
            evidence.append("the quota stopped the engine during the requests")
    by_default = sum(core.fast for core in machine.cores)
    return Suspicion(
        tuple(evidence),
        f"Set the threads to {best}: one that waits for a CPU holds up all the others.",
        remedy={"threads": None if best == by_default else best, "prompt_threads": None},
        explains=math.inf,
    )


@rule("A CPU quota holds the engine back")
def cpu_quota(seen: Evidence) -> Suspicion | None:
    quota = seen.machine and seen.machine.limits.cpu_quota
    if not (seen.machine and quota) or (seen.usage.throttled or 0) < _THROTTLED:
        return None
    # With more threads than whole CPUs, the waiting is theirs until a run with fewer says not.
    threads = seen.loaded.threads or 1
    wanted = min(threads, len(seen.machine.allowed_cpus))
    if too_many_threads(seen) and seen.controls.get("too_many_threads", math.inf) >= WORTH_NAMING:
        return None
    return Suspicion(
        (f"the quota is {quota:g} CPUs, and {wanted} could work", "the engine was throttled"),
        "Raise the container's or the service's CPU limit.",
        cost=wanted / quota,
        command=None,
    )


@rule("The engine was built without this CPU's instructions")
def engine_missing_cpu_features(seen: Evidence) -> Suspicion | None:
    if not (seen.missing_cpu_features and seen.on_cpu):
        return None
    return Suspicion(
        (f"the CPU has {', '.join(seen.missing_cpu_features[:5])}, and the build does not",),
        "Use an engine that was built for this CPU. No flag can make up for it.",
        remedy={"engine": seen.better_engine} if seen.better_engine else None,
        explains=8,
        command=("tune",) if seen.better_engine else ("tune", "--build-engine"),
    )


@rule("Other programs are taking the CPU")
def cpu_contention(seen: Evidence) -> Suspicion | None:
    share = seen.usage.foreign_load or 0
    taken = share * len(seen.machine.allowed_cpus) if seen.machine else 0
    if not (seen.machine and seen.on_cpu) or taken < _FOREIGN_CPUS or share < _FOREIGN_SHARE:
        return None
    left = max(1, seen.machine.working_threads - math.ceil(taken))
    return Suspicion(
        (f"other programs took {share:.0%} of the CPU during the requests",),
        "Close or pause the busy program, or leave it a core by using fewer threads.",
        relief={"threads": left, "prompt_threads": None},
        explains=math.inf,
        command=("external",),
    )


@rule("Windows runs the engine in efficiency mode")
def efficiency_mode(seen: Evidence) -> Suspicion | None:
    if not seen.usage.efficiency_mode:
        return None
    return Suspicion(
        ("the engine's process has power throttling on",),
        "Turn its efficiency mode off in Task Manager, or let InferenceOS start the engine.",
        explains=math.inf,
        command=("start",),
    )


@rule("Threads wait for slow or shared cores")
def slow_cores(seen: Evidence) -> Suspicion | None:
    machine, threads = seen.machine, seen.loaded.threads or 0
    if not (
        machine and seen.on_cpu and len(machine.fast_cores) < threads <= machine.usable_threads
    ):
        return None
    fast = len(machine.fast_cores)
    return Suspicion(
        (f"{threads} threads run on {fast} fast cores and on efficiency cores or siblings",),
        f"Generate with {fast} threads.",
        remedy={"threads": fast, "prompt_threads": seen.loaded.prompt_threads},
        explains=2,
    )


@rule("The weights are far from some of the cores")
def numa_placement(seen: Evidence) -> Suspicion | None:
    nodes = (seen.machine and seen.machine.numa_nodes) or 1
    if nodes < 2 or not seen.on_cpu or "numa" in seen.settings:
        return None
    return Suspicion(
        (f"there are {nodes} memory nodes, and the engine was given no NUMA policy",),
        "Spread the engine over the nodes. Cached pages stay where they are until a restart.",
        relief={"numa": "distribute"},
        explains=2,
    )


@rule("A BLAS library's threads compete with the engine's")
def blas_backend(seen: Evidence) -> Suspicion | None:
    # Apple's library has a matrix unit to itself.
    if not (seen.loaded.blas and seen.on_cpu and seen.machine) or seen.machine.system == "darwin":
        return None
    return Suspicion(
        ("the engine has loaded a BLAS backend",),
        "Use an engine that was built without BLAS.",
        explains=1.5,
        command=("engine", "build"),
    )
