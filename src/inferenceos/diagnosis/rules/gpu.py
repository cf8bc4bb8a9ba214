"""Causes in how the GPU is used."""

import math

from inferenceos.cards import PLACING_CARDS
from inferenceos.diagnosis.evidence import Evidence
from inferenceos.diagnosis.rules._rule import Suspicion, rule
from inferenceos.models.memory import DEFAULT_MICRO_BATCH
from inferenceos.units import GIB, MIB, size_text

_ENGINES_FITTING = dict.fromkeys((*PLACING_CARDS, "device", "fit_margin", "cache_on_gpu"))
_MODEST_GPU = 150e9  # Bytes a second; nearly every card with memory of its own has more.
_ROOM = 1.5 * GIB  # The engine's own fitting leaves 1 GiB.
_HEALTHY_SPLITS = 8  # A whole offload logs 2, and a few more with several GPUs.
_SPILLED = 256 * MIB
_LARGE_PASS = 2048


def _gain_from_moving(seen: Evidence, share: float) -> float | None:
    """If that share of what a token reads from the host were read from the GPU."""
    ceiling, now = seen.ceiling.generating, seen.plain_speeds.generating
    if not (seen.bandwidth and seen.model and now) or all(g.unified_memory for g in seen.gpus):
        return None
    host_seconds = seen.host_bytes / seen.bandwidth
    saved = share * host_seconds * (1 - seen.bandwidth / (seen.gpu_bandwidth or _MODEST_GPU))
    whole = 1 / min(now, ceiling or now)
    launching = share * seen.launch_seconds * (seen.host_share == 1)
    return whole / (whole - min(saved, 0.95 * whole) + launching)


def _room_share(seen: Evidence) -> float:
    """The part of the host's weights that the GPU's free memory could take."""
    total = max((gpu.memory_bytes or 0 for gpu in seen.gpus), default=0)
    free = seen.gpu_free_bytes if seen.gpu_free_bytes is not None else total
    on_host = (seen.host_share or 0) * (seen.model.weight_bytes if seen.model else 0)
    return min(1.0, max(0.0, free - GIB) / on_host) if on_host else 0.0


@rule("The GPU is idle")
def gpu_unused(seen: Evidence) -> Suspicion | None:
    if not seen.gpus or seen.host_share != 1:
        return None
    evidence = [f"the {seen.gpus[0].name} holds none of the weights"]
    gain = _gain_from_moving(seen, _room_share(seen))
    if seen.engine_sees_gpu is False:
        return Suspicion(
            (*evidence, "the engine sees no GPU: it lacks the backend, or the driver failed"),
            "Use an engine with this GPU's backend. If this one had it, restart the driver.",
            remedy={"engine": seen.better_engine} if seen.better_engine else None,
            cost=gain,
            command=("tune",) if seen.better_engine else ("tune", "--build-engine"),
        )
    evidence += [
        f"{key} is {seen.settings[key]}" for key in _ENGINES_FITTING if key in seen.settings
    ]
    return Suspicion(
        tuple(evidence), "Let the engine use the GPU.", remedy=_ENGINES_FITTING, cost=gain
    )


@rule("The GPU has room for more of the model")
def gpu_underused(seen: Evidence) -> Suspicion | None:
    share, free = seen.host_share or 0, seen.gpu_free_bytes or 0
    if not 0 < share < 1 or free < _ROOM:
        return None
    return Suspicion(
        (f"{share:.0%} of the weights are on the host", f"the GPU has {size_text(free)} free"),
        "Put more of the model on the GPU.",
        remedy=_ENGINES_FITTING,
        cost=_gain_from_moving(seen, _room_share(seen)),
    )


@rule("The model does not fit in the GPU's free memory")
def vram_limited(seen: Evidence) -> Suspicion | None:
    share, free = seen.host_share or 0, seen.gpu_free_bytes
    if not 0 < share < 1 or (free or 0) >= _ROOM:
        return None
    parts = "experts" if seen.model and seen.model.expert_share < 1 else "feed-forward tensors"
    return Suspicion(
        (f"{share:.0%} of the weights are on the host", f"the GPU has {size_text(free)} free"),
        f"Keep attention on the GPU and only {parts} on the host, and free the GPU's memory.",
        cost=_gain_from_moving(seen, 1),
    )


@rule("The driver has moved GPU memory into system RAM")
def vram_spill(seen: Evidence) -> Suspicion | None:
    usage = seen.usage
    # The engine's own pinned buffers are counted as shared too.
    pinned = sum(b.size_bytes for b in seen.loaded.buffers if b.place.endswith("_Host"))
    spilled = (usage.gpu_spilled_bytes or 0) - pinned if seen.loaded.buffers else 0
    starved = (usage.gpu_busy or 0) > 0.9 and (usage.gpu_memory_busy or 1) < 0.05
    full = seen.gpu_free_bytes is not None and seen.gpu_free_bytes < 2 * _SPILLED
    if not full or not (spilled > _SPILLED or starved) or any(g.unified_memory for g in seen.gpus):
        return None
    signal = (
        f"{size_text(spilled)} of the engine's GPU memory is in system RAM"
        if spilled > _SPILLED
        else f"the GPU is {usage.gpu_busy:.0%} busy, and its memory {usage.gpu_memory_busy:.0%}"
    )
    return Suspicion(
        (signal, f"the GPU has {size_text(seen.gpu_free_bytes)} free"),
        "Put less on the GPU, so that some of its memory stays free.",
        remedy=_ENGINES_FITTING,
        explains=math.inf,
    )


@rule("Some operations fall back to the CPU")
def cpu_fallback(seen: Evidence) -> Suspicion | None:
    splits, types = seen.loaded.graph_splits or 0, seen.loaded.cache_types
    if seen.host_share != 0 or splits <= _HEALTHY_SPLITS:
        return None
    cache = [f"the cache is {'/'.join(types)}"] if types else []
    return Suspicion(
        (f"all weights are on the GPU, yet a pass changes backend {splits} times", *cache),
        "Use an f16 cache, and let the engine decide on flash attention.",
        remedy=dict.fromkeys(("kv_type", "flash_attention", "cache_on_gpu")),
        explains=math.inf,
    )


@rule("Prompts are read in passes that are too small")
def small_micro_batch(seen: Evidence) -> Suspicion | None:
    size, share = seen.loaded.micro_batch or _LARGE_PASS, seen.host_share
    travels = share is not None and 0 < share < 1
    wanted = min(_LARGE_PASS, seen.loaded.context or 0) if travels else DEFAULT_MICRO_BATCH
    if size * (2 if travels else 8) > wanted:
        return None
    why = "sends the host's weights to the GPU" if travels else "reads all the weights"
    return Suspicion(
        (f"the micro-batch is {size} tokens, and each pass {why}",),
        f"Use a micro-batch of {wanted}, with a batch at least as large.",
        remedy={"micro_batch": wanted if travels else None, "batch": None},
        explains=4,
    )


@rule("Vulkan reads this AMD card's memory slowly")
def slow_gpu_memory(seen: Evidence) -> Suspicion | None:
    cards = [
        g for g in seen.gpus if not g.unified_memory and ("AMD" in g.name or "Radeon" in g.name)
    ]
    on_vulkan = any(device.id.startswith("Vulkan") for device in seen.loaded.devices)
    if (
        not (cards and on_vulkan and seen.model and seen.plain_speeds.generating)
        or seen.host_share != 0
    ):
        return None
    moved = seen.model.bytes_per_token * seen.plain_speeds.generating
    # A small model is bound by launching kernels, whatever the memory.
    if moved > _MODEST_GPU or seen.model.bytes_per_token < GIB:
        return None
    return Suspicion(
        (f"generation reads {moved / 1e9:.0f} GB/s from the {cards[0].name}",),
        "Turn Resizable BAR on in the firmware, or keep Vulkan out of host-visible memory.",
        remedy={"vulkan_private_memory": True},
        cost=_MODEST_GPU / moved,
    )


@rule("The GPU is slower than the CPU")
def weak_gpu(seen: Evidence) -> Suspicion | None:
    now = seen.plain_speeds.generating
    if not (seen.loaded.device_bytes and seen.model and seen.bandwidth and now):
        return None
    alone = 0.5 * seen.bandwidth / seen.model.bytes_per_token
    if alone < 1.5 * now or any(not gpu.unified_memory for gpu in seen.gpus):
        return None
    return Suspicion(
        (f"the CPU alone should write {alone:.0f} tokens/s or more",),
        "Run on the CPU alone.",
        remedy={**_ENGINES_FITTING, "device": "none"},
        cost=alone / now,
    )
