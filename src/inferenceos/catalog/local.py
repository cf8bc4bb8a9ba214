"""Describes this machine, its model and its engines in catalog terms. Selection trusts this."""

import re
from collections.abc import Sequence

from inferenceos.catalog.format import Catalog, Hardware
from inferenceos.catalog.select import Capability
from inferenceos.catalog.values import slug
from inferenceos.engines import Build
from inferenceos.engines.origin import attested_digests
from inferenceos.machine import Machine
from inferenceos.models import Model

CONTRACT, FORMAT = "provider-runtime-backend-v1", "gguf"
_SIZED_CLASS = re.compile(r"(nvidia-cuda|apple-silicon|\w+-cpu)-(\d+)gb")
_INSTRUCTIONS = ("AVX512", "AVX2", "MATMUL_INT8", "NEON")
# The labels of general.file_type that differ from the name of the commonest tensor type.
_MIXED_TYPES = {
    11: "q3_k_s", 12: "q3_k_m", 13: "q3_k_l", 14: "q4_k_s", 15: "q4_k_m", 16: "q5_k_s",
    17: "q5_k_m", 21: "q2_k_s", 22: "iq3_xs", 27: "iq3_m", 29: "iq2_m", 38: "mxfp4_moe",
}  # fmt: skip


def discover(machine: Machine, gpu_number: int = 0) -> Hardware:
    """Return this machine's own hardware class, with all of its accelerator memory."""
    real = [gpu for gpu in machine.gpus if not gpu.emulated]
    usable = [g for g in real if g.runtime == "cuda"][gpu_number:] or [
        g for g in real if g.runtime == "metal" or not g.unified_memory
    ]
    gpu, memory = next(iter(usable), None), machine.usable_memory_bytes
    widest = next((name for name in _INSTRUCTIONS if name in machine.cpu_features), "basic")
    return Hardware.model_validate(
        {
            "class": f"{slug(gpu.name if gpu else f'cpu {widest}')}-{machine.working_threads}t",
            "os": machine.system,
            "architecture": "amd64" if machine.architecture == "x64" else machine.architecture,
            "accelerator_kind": gpu.runtime if gpu else "cpu",
            "minimum_accelerator_memory_bytes": (gpu.memory_bytes if gpu else None) or memory,
            "unified_memory": gpu.unified_memory if gpu else True,
        }
    )


def belongs_to(ours: Hardware, theirs: Hardware) -> bool:
    """Whether this machine is in the class `theirs`, and has at least its memory.

    That class may be the machine's own, or a general one such as nvidia-cuda-8gb.
    """
    memory = ours.minimum_accelerator_memory_bytes
    general = {"cuda": "nvidia-cuda", "metal": "apple-silicon", "cpu": f"{ours.os}-cpu"}
    sized = _SIZED_CLASS.fullmatch(theirs.class_)
    in_class = theirs.class_ == ours.class_ or bool(
        sized and sized[1] == general.get(ours.accelerator_kind)
    )
    same = ("os", "architecture", "accelerator_kind", "unified_memory")
    return (
        in_class
        and all(getattr(ours, name) == getattr(theirs, name) for name in same)
        and theirs.minimum_accelerator_memory_bytes <= memory
    )


def classes_met(ours: Hardware, catalog: Catalog) -> tuple[Hardware, ...]:
    met = (each.hardware for each in catalog.profiles if belongs_to(ours, each.hardware))
    return tuple(dict.fromkeys((ours, *met)))


def quantization(model: Model) -> str:
    file_type = model.metadata.get("general.file_type")
    label = _MIXED_TYPES.get(file_type) if isinstance(file_type, int) else None
    return label or slug(model.main_type)


def attest(
    builds: Sequence[Build], model: Model, hardware: Sequence[Hardware], budget_bytes: int
) -> dict[Capability, Build]:
    """Return a capability, with its build, for each engine digest that can be verified here."""
    found: dict[str, tuple[Capability, Build]] = {}
    for build in builds:
        offloads = hardware[0].accelerator_kind != "cpu" and bool(build.devices())
        for digest in attested_digests(build):
            capability = Capability(
                backend_id=build.capabilities.backend_id,
                contract_version=CONTRACT,
                artifact_digest=f"sha256:{digest}",
                objection=build.why_cannot_serve(model),
                formats=(FORMAT,),
                quantizations=(quantization(model),),
                hardware_classes=tuple(sorted({each.class_ for each in hardware})),
                maximum_context_tokens=min(model.context_limit or 1 << 20, 1 << 20),
                maximum_batch_size=4096,
                maximum_parallelism=build.capabilities.max_profile_slots,
                maximum_memory_bytes=max(1, budget_bytes),
                gpu_offload=offloads,
            )
            found.setdefault(digest, (capability, build))
    return dict(found.values())
