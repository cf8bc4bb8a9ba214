"""Solves what goes on the GPU, together with everything else that competes for its memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from inferenceos.cards import Layout, Situation, is_placed
from inferenceos.cards.kv_type import key_and_value
from inferenceos.models import Model
from inferenceos.models.memory import (
    DEFAULT_MICRO_BATCH,
    CacheShape,
    layer_cache_bytes,
)
from inferenceos.prediction.cost import Shape
from inferenceos.setup import Setup
from inferenceos.units import MIB

# These stand in for what one load cannot measure. They rank candidates; trials then judge them.
_DEVICE_OVER_HOST = 10.0  # Memory bandwidth.
_PINNED_OVER_PAGED = 3.0  # Speed of the journey to the GPU.
# A byte of host cache against a byte of host weights, from runs beside an H100: in a layer that
# is on the CPU anyway, and in one that is on the GPU.
_CPU_ATTENTION_COST, _STRANDED_CACHE_COST = 4.0, 10.0
_QUANTISED_READING_COST = 1.03
_USUAL_LINK = 10e9  # Bytes a second.


def cache_by_layer(model: Model, setup: Setup) -> list[int]:
    slots = setup.get("slots")
    shape = CacheShape(
        setup.context,
        *key_and_value(setup.get("kv_type") or "f16"),
        slots=int(slots or 4),
        unified=slots is None,
        micro_batch=micro_batch_of(setup),
        full_window=bool(setup.get("full_window")),
    )
    return layer_cache_bytes(model, shape)


def micro_batch_of(setup: Setup) -> int:
    return int(setup.get("micro_batch") or DEFAULT_MICRO_BATCH)


def growth_bytes(model: Model, setup: Setup) -> int:
    """Scratch memory that the backend takes on the first large batch, and that no log shows.

    The constant is from an H100. It only has to be close: the stress measures the truth.
    """
    used = model.number("expert_used_count") * model.number("embedding_length")
    return 144 * MIB + 2 * micro_batch_of(setup) * max(used, model.number("feed_forward_length"))


@dataclass(frozen=True)
class Memory:
    model: Model

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.model)

    def by_layer(self, setup: Setup) -> list[int]:
        """Weights and cache on the GPU, for each block and then the output layer."""
        placed, first = self.layout.on_device(setup), self.layout.first_gpu_layer(setup)
        keeps_cache = setup.get("cache_on_gpu") is not False
        caches = cache_by_layer(self.model, setup)
        blocks = (
            sum(layer) + caches[n] * (keeps_cache and n >= first)
            for n, layer in enumerate(placed.layers)
        )
        return [*blocks, placed.output]

    def held(self, setup: Setup) -> int:
        return sum(self.by_layer(setup))

    def split(self, setup: Setup, free_bytes: Sequence[int]) -> str:
        """Layer counts that fill each device alike. The engine would count layers, not bytes."""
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
    shape: Shape

    def predict(self, setup: Setup) -> Shape:
        now, loaded = self.situation.setup, self.situation.loaded
        then = self._measured_host_weights
        soon = self._host_weights(setup)
        lost_cache = loaded.size_of("cache", on_host=True) / max(loaded.size_of("cache"), 1)
        caches = [sum(cache_by_layer(self.memory.model, each)) for each in (now, setup)]
        on_device = self.memory.held(setup) - self.memory.layout.on_device(setup).total
        quantised = [each.get("kv_type") is not None for each in (now, setup)]
        predicted = {}
        for name, each in self.shape.items():
            depth = min(1.0, (each.read + each.written / 2) / setup.context)
            before = self._token_work(now, then[0], caches[0] * depth, lost_cache)
            after = self._token_work(
                setup, soon[0], caches[1] * depth, 1 - on_device / max(caches[1], 1)
            )
            journey = self._journey_seconds * _passes(
                each.read, loaded.micro_batch or DEFAULT_MICRO_BATCH
            )
            computing = max(each.first_token_seconds - journey, 0.05 * each.first_token_seconds)
            computing *= _QUANTISED_READING_COST ** (quantised[1] - quantised[0])
            predicted[name] = each._replace(
                token_seconds=each.token_seconds * after / before,
                first_token_seconds=computing
                + self._next_journey(setup, soon[1]) * _passes(each.read, micro_batch_of(setup)),
            )
        return predicted

    @cached_property
    def _measured_host_weights(self) -> tuple[float, float]:
        """The engine's fitting leaves experts behind first, and then whole layers."""
        layout, model = self.memory.layout, self.memory.model
        if is_placed(self.situation.setup):
            return self._host_weights(self.situation.setup)
        left = max(0, layout.total - self.situation.loaded.size_of("weights", on_host=False))
        experts = min(left, sum(layer.experts for layer in layout.layers))
        return experts * model.active_expert_share + left - experts, left

    def _host_weights(self, setup: Setup) -> tuple[float, float]:
        """The bytes that a token reads from the host, and those that a prompt sends to the GPU."""
        whole, placed = self.memory.layout, self.memory.layout.on_device(setup)
        experts = sum(
            a.experts - b.experts for a, b in zip(whole.layers, placed.layers, strict=True)
        )
        left = whole.total - placed.total
        read = left - experts * (1 - self.memory.model.active_expert_share)
        return read, left - (whole.output - placed.output)

    def _token_work(
        self, setup: Setup, host_weights: float, cache: float, host_share: float
    ) -> float:
        cost = _STRANDED_CACHE_COST if setup.get("cache_on_gpu") is False else _CPU_ATTENTION_COST
        on_host = host_weights + cost * cache * host_share
        on_device = self.memory.model.bytes_per_token - host_weights + cache * (1 - host_share)
        return on_host + on_device / _DEVICE_OVER_HOST

    @cached_property
    def _journey_seconds(self) -> float:
        """What each micro-batch of the measured load spent on sending weights."""
        if self.situation.machine.unified_memory:
            return 0.0
        overhead, size = (
            self.situation.batch_overhead_tokens,
            self.situation.loaded.micro_batch or DEFAULT_MICRO_BATCH,
        )
        longest = max(self.shape.values(), key=lambda each: each.read)
        passes = _passes(longest.read, size)
        measured = longest.first_token_seconds * overhead / (longest.read + passes * overhead)
        guessed = self._measured_host_weights[1] / _USUAL_LINK
        return measured or min(guessed, 0.8 * longest.first_token_seconds / passes)

    def _next_journey(self, setup: Setup, host_bytes: float) -> float:
        pinned = [each.get("load_mode") == "none" for each in (self.situation.setup, setup)]
        seconds = self._journey_seconds * host_bytes / max(self._measured_host_weights[1], 1)
        return seconds / _PINNED_OVER_PAGED ** (pinned[1] - pinned[0])


def _passes(tokens: float, micro_batch: int) -> float:
    return -(-tokens // micro_batch)
