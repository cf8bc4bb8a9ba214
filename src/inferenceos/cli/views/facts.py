"""How the machine, models, engines and the policy are shown."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from inferenceos.cli.layout import View, plain, table
from inferenceos.units import duration_text, size_text

if TYPE_CHECKING:
    from inferenceos.models.info import ModelInfo
    from inferenceos.report.export import Document
    from inferenceos.workflows.policy_in_force import PolicyInForce
    from inferenceos.workflows.profile import Engines, Profile


def _sizes(sizes: dict[str, int]) -> str:
    return "\n".join(f"{size_text(size)} {name}" for name, size in sizes.items())


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items)) or "none"


def model_info(info: ModelInfo) -> View:
    kinds = (("windowed", info.windowed_layers), ("recurrent", info.recurrent_layers))
    yield plain(info.name, "bold")
    yield table(
        (),
        [
            ("Files", "\n".join(info.files)),
            (
                "Architecture",
                f"{info.architecture}, {info.parameters / 1e9:.2f} billion parameters",
            ),
            (
                "Layers",
                _listed([info.layers, *(f"{count} {kind}" for kind, count in kinds if count)]),
            ),
            ("Heads", f"{info.heads}; for keys and values, {_listed(sorted(set(info.kv_heads)))}"),
            ("Head size", f"{info.key_size} for keys, {info.value_size} for values"),
            ("Experts", info.experts or "none"),
            ("Vocabulary", info.vocabulary),
            ("Context limit", info.context_limit),
            (
                "Weights",
                f"{size_text(info.weight_bytes)}; a token reads {size_text(info.bytes_per_token)}",
            ),
            ("  by role", _sizes(info.bytes_by_role)),
            ("  by type", _sizes(info.bytes_by_type)),
            (
                "KV cache",
                f"{size_text(info.kv_cache_bytes)} as {info.kv_type} at {info.context} tokens "
                "(predicted)",
            ),
        ],
    )


def profile(result: Profile) -> View:
    machine, load = result.machine, result.load.foreign_load
    cores = f"{len(machine.cores)}, of which {sum(core.fast for core in machine.cores)} fast"
    gpus = [
        f"{gpu.name}: {gpu.runtime}, {size_text(gpu.memory_bytes)}, driver "
        f"{gpu.driver or 'unknown'}"
        for gpu in machine.gpus
    ]
    limit = machine.limits.memory_bytes
    yield table(
        (),
        [
            ("Processor", f"{machine.cpu} ({machine.system}, {machine.architecture})"),
            ("Instructions", _listed(machine.cpu_features)),
            ("Cores", f"{cores}; {len(machine.allowed_cpus)} logical CPUs allowed"),
            (
                "Limits",
                f"CPU {machine.limits.cpu_quota or 'none'}, memory "
                f"{size_text(limit) if limit else 'none'}",
            ),
            (
                "Memory",
                f"{size_text(machine.memory_bytes)}, {size_text(result.available_memory_bytes)} "
                "free",
            ),
            ("Memory nodes", machine.numa_nodes),
            ("Bandwidth", f"{result.memory_bandwidth_bytes_per_second / 1e9:.1f} GB/s (measured)"),
            ("GPUs", "\n".join(gpus) or "none"),
            *(("Adapter", f"{a.name}, driver {a.driver or 'unknown'}") for a in machine.adapters),
            (
                "Power",
                f"{machine.power_source or 'unknown'}; plan {machine.power_plan or 'unknown'}",
            ),
            ("Other load", None if load is None else f"{load:.0%} of the CPU"),
        ],
    )
    yield plain("")
    yield from engines(result)


def engines(result: Engines | Profile) -> View:
    if not result.engines:
        yield plain("No engine is installed. `inferenceos engine install` or `tune` gets one.")
    for each in result.engines:
        yield plain(f"Engine {each.name}", "bold")
        yield plain(f"  {each.program}")
        for device in each.devices:
            yield plain(f"  {device.id}: {device.name}, {size_text(device.free_bytes)} free")
        if each.missing_cpu_features:
            lacks = _listed(each.missing_cpu_features[:4])
            yield plain(f"  Lacks this CPU's {lacks}: see `inferenceos engine build`.", "yellow")
        if each.unseen_gpus:
            yield plain(f"  Does not see {_listed(each.unseen_gpus)}.", "yellow")


def policy(result: PolicyInForce) -> View:
    tried = "every card that applies"
    if not result.tries_everything:
        tried = f"changes predicted to gain {result.worthwhile_gain - 1:.1%}"
    yield table(
        (),
        [
            ("Effort", result.effort),
            ("Performance", result.state),
            (
                "Search limit",
                f"{duration_text(result.limit_seconds)}; more for a model that loads slowly",
            ),
            ("Hard cap", duration_text(result.hard_cap_seconds)),
            ("Tries", tried),
            (
                "Sustained run",
                duration_text(result.sustained_seconds) if result.sustained_seconds else "no",
            ),
            (
                "Keeps",
                f"a gain of {result.minimum_gain - 1:.0%}, at {1 - result.false_gain_risk:.0%} "
                "confidence",
            ),
            (
                "Rejects",
                f"a request class that is measurably slower, or predicted to lose "
                f"{1 - result.worst_class_gain:.0%}",
            ),
            ("Divergence", f"at most {result.max_divergence}"),
            ("Validity", "\n".join(f"{name} = {value}" for name, value in result.validity.items())),
        ],
    )


def document(result: Document) -> View:
    yield plain(result.text.rstrip("\n"))


VIEWS = {
    "Document": document,
    "ModelInfo": model_info,
    "Profile": profile,
    "Engines": engines,
    "PolicyInForce": policy,
}
