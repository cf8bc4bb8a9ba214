"""Rules about how the GPU is used."""

import math

from inferenceos.cards import PLACING_CARDS
from inferenceos.diagnosis.evidence import Evidence
from inferenceos.diagnosis.rules._rule import Suspicion, rule
from inferenceos.models.memory import DEFAULT_MICRO_BATCH
from inferenceos.units import GIB, MIB, size_text

# Unsetting these cards lets the engine place the weights itself.
_AUTOMATIC_PLACEMENT = dict.fromkeys((*PLACING_CARDS, "device", "fit_margin", "cache_on_gpu"))
_LOW_GPU_BANDWIDTH = 150e9  # Nearly every discrete GPU reads more bytes a second than this.
_SPARE_GPU_BYTES = 1.5 * GIB  # The engine's automatic placement leaves 1 GiB free.
_HEALTHY_SPLITS = 8  # A full offload logs 2, and a few more with several GPUs.
_SPILLED = 256 * MIB
_LARGE_MICRO_BATCH = 2048


def _gain_from_moving(evidence: Evidence, share: float) -> float | None:
    """Predict the gain from moving `share` of the bytes read from the host to the GPU."""
    ceiling, speed = evidence.ceiling.generating, evidence.plain_speeds.generating
    if not (evidence.bandwidth and evidence.model and speed) or all(
        g.unified_memory for g in evidence.gpus
    ):
        return None
    host_seconds = evidence.host_bytes / evidence.bandwidth
    saved = (
        share
        * host_seconds
        * (1 - evidence.bandwidth / (evidence.gpu_bandwidth or _LOW_GPU_BANDWIDTH))
    )
    token_seconds = 1 / min(speed, ceiling or speed)
    launching = share * evidence.launch_seconds * (evidence.host_share == 1)
    return token_seconds / (token_seconds - min(saved, 0.95 * token_seconds) + launching)


def _room_share(evidence: Evidence) -> float:
    """Return the fraction of the host's weights that would fit in free GPU memory."""
    total = max((gpu.memory_bytes or 0 for gpu in evidence.gpus), default=0)
    free = evidence.gpu_free_bytes if evidence.gpu_free_bytes is not None else total
    on_host = (evidence.host_share or 0) * (evidence.model.weight_bytes if evidence.model else 0)
    return min(1.0, max(0.0, free - GIB) / on_host) if on_host else 0.0


@rule("The GPU is idle")
def gpu_unused(evidence: Evidence) -> Suspicion | None:
    if not evidence.gpus or evidence.host_share != 1:
        return None
    signals = [f"the {evidence.gpus[0].name} holds none of the weights"]
    gain = _gain_from_moving(evidence, _room_share(evidence))
    if evidence.engine_sees_gpu is False:
        return Suspicion(
            (*signals, "the engine sees no GPU: it lacks the backend, or the driver failed"),
            "Use an engine with this GPU's backend. If this one has it, restart the driver.",
            remedy={"engine": evidence.better_engine} if evidence.better_engine else None,
            cost=gain,
            command=("tune",) if evidence.better_engine else ("tune", "--build-engine"),
        )
    signals += [
        f"{key} is {evidence.settings[key]}"
        for key in _AUTOMATIC_PLACEMENT
        if key in evidence.settings
    ]
    return Suspicion(
        tuple(signals), "Let the engine use the GPU.", remedy=_AUTOMATIC_PLACEMENT, cost=gain
    )


@rule("The GPU has room for more of the model")
def gpu_underused(evidence: Evidence) -> Suspicion | None:
    share, free = evidence.host_share or 0, evidence.gpu_free_bytes or 0
    if not 0 < share < 1 or free < _SPARE_GPU_BYTES:
        return None
    return Suspicion(
        (f"{share:.0%} of the weights are on the host", f"the GPU has {size_text(free)} free"),
        "Put more of the model on the GPU.",
        remedy=_AUTOMATIC_PLACEMENT,
        cost=_gain_from_moving(evidence, _room_share(evidence)),
    )


@rule("The model does not fit in the GPU's free memory")
def vram_limited(evidence: Evidence) -> Suspicion | None:
    share, free = evidence.host_share or 0, evidence.gpu_free_bytes
    if not 0 < share < 1 or (free or 0) >= _SPARE_GPU_BYTES:
        return None
    parts = (
        "experts" if evidence.model and evidence.model.expert_share < 1 else "feed-forward tensors"
    )
    return Suspicion(
        (f"{share:.0%} of the weights are on the host", f"the GPU has {size_text(free)} free"),
        f"Keep attention on the GPU and only {parts} on the host, and free the GPU's memory.",
        cost=_gain_from_moving(evidence, 1),
    )


@rule("The driver has moved GPU memory into system RAM")
def vram_spill(evidence: Evidence) -> Suspicion | None:
    usage = evidence.usage
    # The engine's own pinned buffers are counted as shared too.
    pinned = sum(b.size_bytes for b in evidence.loaded.buffers if b.place.endswith("_Host"))
    spilled = (usage.gpu_spilled_bytes or 0) - pinned if evidence.loaded.buffers else 0
    starved = (usage.gpu_busy or 0) > 0.9 and (usage.gpu_memory_busy or 1) < 0.05
    full = evidence.gpu_free_bytes is not None and evidence.gpu_free_bytes < 2 * _SPILLED
    if (
        not full
        or not (spilled > _SPILLED or starved)
        or any(g.unified_memory for g in evidence.gpus)
    ):
        return None
    signal = (
        f"{size_text(spilled)} of the engine's GPU memory is in system RAM"
        if spilled > _SPILLED
        else f"the GPU is {usage.gpu_busy:.0%} busy, and its memory {usage.gpu_memory_busy:.0%}"
    )
    return Suspicion(
        (signal, f"the GPU has {size_text(evidence.gpu_free_bytes)} free"),
        "Put less on the GPU, so that some of its memory stays free.",
        remedy=_AUTOMATIC_PLACEMENT,
        explains=math.inf,
    )


@rule("Some operations fall back to the CPU")
def cpu_fallback(evidence: Evidence) -> Suspicion | None:
    splits, types = evidence.loaded.graph_splits or 0, evidence.loaded.cache_types
    if evidence.host_share != 0 or splits <= _HEALTHY_SPLITS:
        return None
    cache = [f"the cache is {'/'.join(types)}"] if types else []
    return Suspicion(
        (f"all weights are on the GPU, yet a pass changes backend {splits} times", *cache),
        "Use an f16 cache, and let the engine decide on flash attention.",
        remedy=dict.fromkeys(("kv_type", "flash_attention", "cache_on_gpu")),
        explains=math.inf,
    )


@rule("Prompts are read in passes that are too small")
def small_micro_batch(evidence: Evidence) -> Suspicion | None:
    size, share = evidence.loaded.micro_batch or _LARGE_MICRO_BATCH, evidence.host_share
    is_split = share is not None and 0 < share < 1
    wanted = (
        min(_LARGE_MICRO_BATCH, evidence.loaded.context or 0) if is_split else DEFAULT_MICRO_BATCH
    )
    if size * (2 if is_split else 8) > wanted:
        return None
    why = "sends the host's weights to the GPU" if is_split else "reads all the weights"
    return Suspicion(
        (f"the micro-batch is {size} tokens, and each pass {why}",),
        f"Use a micro-batch of {wanted}, with a batch at least as large.",
        remedy={"micro_batch": wanted if is_split else None, "batch": None},
        explains=4,
    )


@rule("Vulkan reads this AMD card's memory slowly")
def slow_gpu_memory(evidence: Evidence) -> Suspicion | None:
    cards = [
        g for g in evidence.gpus if not g.unified_memory and ("AMD" in g.name or "Radeon" in g.name)
    ]
    on_vulkan = any(device.id.startswith("Vulkan") for device in evidence.loaded.devices)
    if (
        not (cards and on_vulkan and evidence.model and evidence.plain_speeds.generating)
        or evidence.host_share != 0
    ):
        return None
    moved = evidence.model.bytes_per_token * evidence.plain_speeds.generating
    # A small model is limited by kernel launches, so it says nothing about memory speed.
    if moved > _LOW_GPU_BANDWIDTH or evidence.model.bytes_per_token < GIB:
        return None
    return Suspicion(
        (f"generation reads {moved / 1e9:.0f} GB/s from the {cards[0].name}",),
        "Turn Resizable BAR on in the firmware, or keep Vulkan out of host-visible memory.",
        remedy={"vulkan_private_memory": True},
        cost=_LOW_GPU_BANDWIDTH / moved,
    )


@rule("The GPU is slower than the CPU")
def weak_gpu(evidence: Evidence) -> Suspicion | None:
    speed = evidence.plain_speeds.generating
    if not (evidence.loaded.device_bytes and evidence.model and evidence.bandwidth and speed):
        return None
    cpu_speed = 0.5 * evidence.bandwidth / evidence.model.bytes_per_token
    if cpu_speed < 1.5 * speed or any(not gpu.unified_memory for gpu in evidence.gpus):
        return None
    return Suspicion(
        (f"the CPU alone should write {cpu_speed:.0f} tokens/s or more",),
        "Run on the CPU alone.",
        remedy={**_AUTOMATIC_PLACEMENT, "device": "none"},
        cost=cpu_speed / speed,
    )
