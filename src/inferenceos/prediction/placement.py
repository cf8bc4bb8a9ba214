"""Predicts the GPU memory and the speed of a placement of the model's weights and KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from inferenceos.cards import Layout, Situation, has_explicit_placement
from inferenceos.cards.kv_type import key_and_value
from inferenceos.models import Model
from inferenceos.models.memory import (
    DEFAULT_MICRO_BATCH,
    CacheShape,
    layer_cache_bytes,
)
from inferenceos.prediction.cost import ClassTimings
from inferenceos.setup import Setup
from inferenceos.units import MIB

# These constants stand in for figures that one load of the model cannot measure. They are used only
# to rank the candidates, which are then timed.
_DEVICE_OVER_HOST = 10.0  # The ratio of GPU to host memory bandwidth.
_PINNED_OVER_PAGED = 3.0  # How much faster pinned host memory is copied to the GPU.
_PINNED_DECODE_COST = 1.02  # The CPU read pinned weights this much more slowly beside an H100.
# The decode cost of a byte of KV cache on the host, relative to a byte of weights there, from runs
# on an H100. The first is for a layer on the CPU, and the second for a layer on the GPU.
_CPU_ATTENTION_COST, _GPU_LAYER_HOST_CACHE_COST = 4.0, 10.0
_QUANTISED_PREFILL_COST = 1.03
# On an H100, a quantised KV cache added about this much to each layer's time for one token.
_QUANTISED_LAYER_SECONDS = 30e-6
_TYPICAL_LINK_BANDWIDTH = 10e9  # A typical host-to-GPU bandwidth, in bytes a second.


def cache_by_layer(model: Model, setup: Setup) -> list[int]:
    slots = setup.get("slots")
    cache = CacheShape(
        setup.context,
        *key_and_value(setup.get("kv_type") or "f16"),
        slots=int(slots or 4),
        unified=slots is None,
        micro_batch=micro_batch_of(setup),
        full_window=bool(setup.get("full_window")),
    )
    return layer_cache_bytes(model, cache)


def micro_batch_of(setup: Setup) -> int:
    return int(setup.get("micro_batch") or DEFAULT_MICRO_BATCH)


def growth_bytes(model: Model, setup: Setup) -> int:
    """Estimate the scratch memory that the backend allocates on the first large batch.

    No log shows this memory. The constant is from an H100, and only has to be close, because the
    stress test measures the real use.
    """
    used = model.number("expert_used_count") * model.number("embedding_length")
    return 144 * MIB + 2 * micro_batch_of(setup) * max(used, model.number("feed_forward_length"))


@dataclass(frozen=True)
class Memory:
    """Computes the GPU memory that a setup's weights and KV cache take."""

    model: Model

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.model)

    def by_layer(self, setup: Setup) -> list[int]:
        """Return the GPU bytes of weights and KV cache for each layer, with the output last."""
        placed, first = self.layout.on_device(setup), self.layout.first_gpu_layer(setup)
        keeps_cache = setup.get("cache_on_gpu") is not False
        caches = cache_by_layer(self.model, setup)
        blocks = (
            sum(layer) + caches[n] * (keeps_cache and n >= first)
            for n, layer in enumerate(placed.layers)
        )
        return [*blocks, placed.output]

    def device_bytes(self, setup: Setup) -> int:
        return sum(self.by_layer(setup))

    def split(self, setup: Setup, free_bytes: Sequence[int]) -> str:
        """Return a tensor split that fills each device to the same share of its free memory.

        The engine's own split counts layers, and ignores that they differ in size.
        """
        sizes = self.by_layer(setup)[self.layout.first_gpu_layer(setup) :]
        middles = [end - size / 2 for size, end in zip(sizes, accumulate(sizes), strict=True)]
        borders = [sum(sizes) * end / sum(free_bytes) for end in accumulate(free_bytes)]
        counts = [sum(middle <= border for middle in middles) for border in borders]
        return ",".join(str(b - a) for a, b in zip([0, *counts], counts, strict=False))


@dataclass(frozen=True)
class SpeedModel:
    """Predicts another placement's speeds from one measured load."""

    memory: Memory
    situation: Situation
    timings: ClassTimings

    def predict(self, setup: Setup) -> ClassTimings:
        measured, loaded = self.situation.setup, self.situation.loaded
        old_host_weights = self._measured_host_weights
        new_host_weights = self._host_weights(setup)
        host_cache_share = loaded.size_of("cache", on_host=True) / max(loaded.size_of("cache"), 1)
        caches = [sum(cache_by_layer(self.memory.model, each)) for each in (measured, setup)]
        device_cache = self.memory.device_bytes(setup) - self.memory.layout.on_device(setup).total
        # This is 1 if `setup` newly quantises the KV cache, and -1 if it stops doing so.
        quantises = bool(setup.get("kv_type")) - bool(measured.get("kv_type"))
        cache_seconds = quantises * _QUANTISED_LAYER_SECONDS * self.memory.model.layer_count
        predicted = {}
        for name, figures in self.timings.items():
            depth = min(1.0, (figures.prefill_tokens + figures.decode_tokens / 2) / setup.context)
            before = self._decode_cost(
                measured, old_host_weights[0], caches[0] * depth, host_cache_share
            )
            after = self._decode_cost(
                setup, new_host_weights[0], caches[1] * depth, 1 - device_cache / max(caches[1], 1)
            )
            transfer_seconds = self._measured_transfer_seconds * _micro_batches(
                figures.prefill_tokens, loaded.micro_batch or DEFAULT_MICRO_BATCH
            )
            compute_seconds = max(
                figures.first_token_seconds - transfer_seconds, 0.05 * figures.first_token_seconds
            )
            compute_seconds *= _QUANTISED_PREFILL_COST**quantises
            predicted[name] = figures._replace(
                token_seconds=max(figures.token_seconds * after / before + cache_seconds, 0),
                first_token_seconds=compute_seconds
                + self._transfer_seconds(setup, new_host_weights[1])
                * _micro_batches(figures.prefill_tokens, micro_batch_of(setup)),
            )
        return predicted

    @cached_property
    def _measured_host_weights(self) -> tuple[float, float]:
        """Return `_host_weights` for the measured load.

        If the engine fitted the model itself, it left experts on the host first, then whole layers.
        """
        layout, model = self.memory.layout, self.memory.model
        if has_explicit_placement(self.situation.setup):
            return self._host_weights(self.situation.setup)
        on_host = max(0, layout.total - self.situation.loaded.size_of("weights", on_host=False))
        experts = min(on_host, sum(layer.experts for layer in layout.layers))
        return experts * model.active_expert_share + on_host - experts, on_host

    def _host_weights(self, setup: Setup) -> tuple[float, float]:
        """Return two sizes, in bytes, of the weights that stay in host memory.

        The first is what decode reads for each token. The second is what prefill copies to the GPU
        for each ubatch.
        """
        whole, placed = self.memory.layout, self.memory.layout.on_device(setup)
        experts = sum(
            a.experts - b.experts for a, b in zip(whole.layers, placed.layers, strict=True)
        )
        on_host = whole.total - placed.total
        read = on_host - experts * (1 - self.memory.model.active_expert_share)
        return read, on_host - (whole.output - placed.output)

    def _decode_cost(
        self, setup: Setup, host_weights: float, cache: float, host_share: float
    ) -> float:
        """Return one token's decode time, as the bytes that the host could read in that time."""
        cost = (
            _GPU_LAYER_HOST_CACHE_COST
            if setup.get("cache_on_gpu") is False
            else _CPU_ATTENTION_COST
        )
        weight_cost = _PINNED_DECODE_COST if setup.get("load_mode") == "none" else 1
        on_host = weight_cost * host_weights + cost * cache * host_share
        on_device = self.memory.model.bytes_per_token - host_weights + cache * (1 - host_share)
        return on_host + on_device / _DEVICE_OVER_HOST

    @cached_property
    def _measured_transfer_seconds(self) -> float:
        """The time that each ubatch of the measured load spent copying weights to the GPU."""
        if self.situation.machine.unified_memory:
            return 0.0
        overhead, size = (
            self.situation.batch_overhead_tokens,
            self.situation.loaded.micro_batch or DEFAULT_MICRO_BATCH,
        )
        longest = max(self.timings.values(), key=lambda each: each.prefill_tokens)
        passes = _micro_batches(longest.prefill_tokens, size)
        measured = (
            longest.first_token_seconds * overhead / (longest.prefill_tokens + passes * overhead)
        )
        guessed = self._measured_host_weights[1] / _TYPICAL_LINK_BANDWIDTH
        return measured or min(guessed, 0.8 * longest.first_token_seconds / passes)

    def _transfer_seconds(self, setup: Setup, host_bytes: float) -> float:
        """Predict the time that each ubatch of `setup` spends copying weights to the GPU."""
        pinned = [each.get("load_mode") == "none" for each in (self.situation.setup, setup)]
        seconds = (
            self._measured_transfer_seconds * host_bytes / max(self._measured_host_weights[1], 1)
        )
        return seconds / _PINNED_OVER_PAGED ** (pinned[1] - pinned[0])


def _micro_batches(tokens: float, micro_batch: int) -> float:
    return -(-tokens // micro_batch)
