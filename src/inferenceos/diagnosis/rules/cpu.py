"""Rules about the CPU, its limits, and the engine's build."""

import math

from inferenceos.diagnosis.evidence import SIGNIFICANT_COST, Evidence
from inferenceos.diagnosis.rules._rule import Suspicion, rule

_THROTTLED = 0.1
_FOREIGN_CPUS, _FOREIGN_SHARE = 0.3, 0.1


@rule("The engine runs more threads than it has CPUs")
def too_many_threads(evidence: Evidence) -> Suspicion | None:
    threads = max(evidence.loaded.threads or 0, evidence.loaded.prompt_threads or 0)
    if not (evidence.machine and evidence.on_cpu) or threads <= evidence.machine.usable_threads:
        return None
    machine, best = evidence.machine, evidence.machine.working_threads
    signals = [f"{threads} threads share {len(machine.allowed_cpus)} CPUs"]
    if quota := machine.limits.cpu_quota:
        signals = [f"{threads} threads share a quota of {quota:g} CPUs"]
        if evidence.usage.throttled:
            signals.append("the quota stopped the engine during the requests")
    by_default = sum(core.fast for core in machine.cores)
    return Suspicion(
        tuple(signals),
        f"Set the threads to {best}: a thread that waits for a CPU stalls all the others.",
        remedy={"threads": None if best == by_default else best, "prompt_threads": None},
        explains=math.inf,
    )


@rule("A CPU quota holds the engine back")
def cpu_quota(evidence: Evidence) -> Suspicion | None:
    quota = evidence.machine and evidence.machine.limits.cpu_quota
    if not (evidence.machine and quota) or (evidence.usage.throttled or 0) < _THROTTLED:
        return None
    # If there are too many threads, blame those, unless a control run with fewer did not help.
    threads = evidence.loaded.threads or 1
    wanted = min(threads, len(evidence.machine.allowed_cpus))
    if (
        too_many_threads(evidence)
        and evidence.controls.get("too_many_threads", math.inf) >= SIGNIFICANT_COST
    ):
        return None
    return Suspicion(
        (f"the quota is {quota:g} CPUs, and {wanted} could work", "the engine was throttled"),
        "Raise the container's or the service's CPU limit.",
        cost=wanted / quota,
        command=None,
    )


@rule("The engine was built without this CPU's instructions")
def engine_missing_cpu_features(evidence: Evidence) -> Suspicion | None:
    if not (evidence.missing_cpu_features and evidence.on_cpu):
        return None
    return Suspicion(
        (f"the CPU has {', '.join(evidence.missing_cpu_features[:5])}, and the build does not",),
        "Use an engine that was built for this CPU. No flag can make up for it.",
        remedy={"engine": evidence.better_engine} if evidence.better_engine else None,
        explains=8,
        command=("tune",) if evidence.better_engine else ("tune", "--build-engine"),
    )


@rule("Other programs are taking the CPU")
def cpu_contention(evidence: Evidence) -> Suspicion | None:
    share = evidence.usage.foreign_load or 0
    taken = share * len(evidence.machine.allowed_cpus) if evidence.machine else 0
    if (
        not (evidence.machine and evidence.on_cpu)
        or taken < _FOREIGN_CPUS
        or share < _FOREIGN_SHARE
    ):
        return None
    left = max(1, evidence.machine.working_threads - math.ceil(taken))
    return Suspicion(
        (f"other programs took {share:.0%} of the CPU during the requests",),
        "Close or pause the busy program, or leave it a core by using fewer threads.",
        relief={"threads": left, "prompt_threads": None},
        explains=math.inf,
        command=("external",),
    )


@rule("Windows runs the engine in efficiency mode")
def efficiency_mode(evidence: Evidence) -> Suspicion | None:
    if not evidence.usage.efficiency_mode:
        return None
    return Suspicion(
        ("the engine's process has power throttling on",),
        "Turn its efficiency mode off in Task Manager, or let InferenceOS start the engine.",
        explains=math.inf,
        command=("start",),
    )


@rule("Threads wait for slow or shared cores")
def slow_cores(evidence: Evidence) -> Suspicion | None:
    machine, threads = evidence.machine, evidence.loaded.threads or 0
    if not (
        machine and evidence.on_cpu and len(machine.fast_cores) < threads <= machine.usable_threads
    ):
        return None
    fast = len(machine.fast_cores)
    return Suspicion(
        (f"{threads} threads run on {fast} fast cores and on efficiency cores or siblings",),
        f"Use {fast} threads for decode.",
        remedy={"threads": fast, "prompt_threads": evidence.loaded.prompt_threads},
        explains=2,
    )


@rule("The weights are far from some of the cores")
def numa_placement(evidence: Evidence) -> Suspicion | None:
    nodes = (evidence.machine and evidence.machine.numa_nodes) or 1
    if nodes < 2 or not evidence.on_cpu or "numa" in evidence.settings:
        return None
    return Suspicion(
        (f"there are {nodes} memory nodes, and the engine was given no NUMA policy",),
        "Spread the engine over the NUMA nodes. Cached pages do not move until a restart.",
        relief={"numa": "distribute"},
        explains=2,
    )


@rule("A BLAS library's threads compete with the engine's")
def blas_backend(evidence: Evidence) -> Suspicion | None:
    # Apple's BLAS runs on a separate matrix unit, so it does not compete for the cores.
    if (
        not (evidence.loaded.blas and evidence.on_cpu and evidence.machine)
        or evidence.machine.system == "darwin"
    ):
        return None
    return Suspicion(
        ("the engine has loaded a BLAS backend",),
        "Use an engine that was built without BLAS.",
        explains=1.5,
        command=("engine", "build"),
    )
