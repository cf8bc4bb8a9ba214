"""Chooses what goes on the GPU, and proposes a few setups that are estimated to fit there."""

import contextlib
import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from inferenceos.cards import (
    ALL_LAYERS,
    PLACING_CARDS,
    ChosenBy,
    Situation,
    card_named,
    has_explicit_placement,
)
from inferenceos.engines import Estimate
from inferenceos.errors import Unsupported
from inferenceos.measure.runner import TrialRunner
from inferenceos.models.memory import DEFAULT_BATCH, DEFAULT_MICRO_BATCH
from inferenceos.prediction.cost import ClassTimings, Objective, generation_gain, generation_penalty
from inferenceos.prediction.placement import (
    Memory,
    SpeedModel,
    growth_bytes,
    micro_batch_of,
)
from inferenceos.setup import Changes, Setup, Value
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.offers import applied, offered_changes

# Each of these cards moves weights between the GPU and the CPU, one layer at a time.
_OFFLOAD_CARDS = ("cpu_experts", "cpu_ffn", "gpu_layers")
# The best values of these cards depend on the placement, so they are chosen together with it.
CHOSEN_WITH_PLACEMENT = ("micro_batch", "kv_type", "load_mode")
_MAX_CANDIDATES = 3
_MAX_CORRECTIONS = 3
# Each setting counts as 0.5% more time, so that the simpler setup wins a tie.
_PENALTY_PER_SETTING = 1.005


class Placements(NamedTuple):
    setups: list[tuple[Setup, float]]
    """The setups, best first, each with its predicted gain over the measured setup."""
    passed_over: dict[str, str]
    """The reason for not trying each card, by card id."""


@dataclass
class GpuPlacer:
    memory: Memory
    skipped: frozenset[str]
    reserve_bytes: int
    estimate: Callable[[Setup], Estimate | None]
    """Asks the engine to estimate a setup's GPU memory, without loading the weights."""
    _estimates: dict[Setup, Estimate | None] = field(default_factory=dict)

    def candidates(
        self,
        situation: Situation,
        timings: ClassTimings,
        objective: Objective,
    ) -> Placements:
        """Return the few placements that the cost model predicts to be fastest."""
        offered: dict[str, list[Value | None]] = {}
        changes, passed_over = offered_changes(situation, self.skipped, ChosenBy.PLACEMENT)
        for card, offer, _ in changes:
            offered.setdefault(card.id, []).append(offer.value)
        if "gpu_layers" not in offered:
            return Placements([], passed_over)
        speed_model, gains, penalties = SpeedModel(self.memory, situation, timings), {}, {}
        for base in self._all_on_gpu_variants(situation, offered):
            usable_bytes = self._usable_bytes(base, situation.free_device_bytes)
            room_bytes = usable_bytes - self._overhead_bytes(base, situation)
            for card_id in filter(offered.__contains__, _OFFLOAD_CARDS):
                if setup := self._largest_that_fits(room_bytes, base, card_id):
                    predicted = speed_model.predict(setup)
                    gains[setup] = objective.seconds(timings) / objective.seconds(predicted)
                    penalties[setup] = generation_penalty(generation_gain(timings, predicted))
                    penalties[setup] *= _PENALTY_PER_SETTING ** len(setup.settings)
        # Group the setups by what they move to the CPU, their KV cache type and the cache's place,
        # and keep the best of each group. The cost model is most likely to be wrong about the
        # differences between groups, so those are worth measuring.
        best: dict[object, Setup] = {}
        for setup in sorted(gains, key=lambda each: penalties[each] / gains[each]):
            kind = (self._offload_card_of(setup), setup.get("kv_type"), setup.get("cache_on_gpu"))
            best.setdefault(kind, setup)
        passed_over |= dict.fromkeys(offered, "another placement is predicted to be faster")
        ranked = [(setup, gains[setup]) for setup in list(best.values())[:_MAX_CANDIDATES]]
        return Placements(ranked, passed_over)

    def middle_grounds(self, setup: Setup, start: Setup) -> list[Setup]:
        """Return variants of a placement that give up some prefill speed to generate faster.

        One halves the ubatch, which leaves room for more weights on the GPU. The other restores the
        starting `load_mode`, since some hosts decode faster from mapped weights than pinned ones.
        """
        if not has_explicit_placement(setup):
            return []
        variants = []
        if (half := micro_batch_of(setup) // 2) >= micro_batch_of(start):
            variants.append(self.fitted(setup.changed({"micro_batch": half}), grow=True))
        variants.append(setup.changed({"load_mode": start.get("load_mode")}))
        return [each for each in variants if each != setup]

    def _all_on_gpu_variants(
        self, situation: Situation, offered: dict[str, list[Value | None]]
    ) -> Iterator[Setup]:
        """Yield each mix of the settings that trade memory for speed, with all layers on GPU."""
        current = situation.setup
        cleared = dict.fromkeys((*PLACING_CARDS, "cache_on_gpu", "tensor_split"))
        choices: list[list[Changes]] = [
            [{}, {key: offered[key][0]}] for key in ("cpu_output", "cache_on_gpu") if key in offered
        ]
        for card_id in CHOSEN_WITH_PLACEMENT:
            card = card_named(card_id)
            if card_id not in self.skipped and card.applies(situation):
                offers = [
                    each
                    for each in card.offers(situation)
                    if card_id == "kv_type" or each.prefill > 1
                ]
                choices.append([{}, *({**each.together, card_id: each.value} for each in offers)])
        if "slots" not in self.skipped and not current.get("slots"):
            choices.append([{}, {"slots": situation.demand.concurrency}])
        for mix in itertools.product(*choices):
            changes = {
                **cleared,
                "gpu_layers": ALL_LAYERS,
                **{k: v for each in mix for k, v in each.items()},
            }
            with contextlib.suppress(Unsupported):
                yield applied(situation, changes)

    def _offload_steps(self, setup: Setup, card_id: str) -> list[Setup]:
        """List the setup at each value of the card, from the most on the GPU to the least."""
        layers = len(self.memory.layout.layers)
        counts = range(layers, 0, -1) if card_id == "gpu_layers" else range(1, layers + 1)
        all_on_gpu = setup.changed({card_id: ALL_LAYERS if card_id == "gpu_layers" else None})
        return [all_on_gpu, *(setup.changed({card_id: count}) for count in counts)]

    def _offload_card_of(self, setup: Setup) -> str:
        """Return the id of the card that controls how much of this setup is on the GPU."""
        if self.memory.layout.first_gpu_layer(setup):
            return "gpu_layers"
        return "cpu_experts" if self.memory.model.number("expert_count") > 1 else "cpu_ffn"

    def _largest_that_fits(self, room_bytes: int, setup: Setup, card_id: str) -> Setup | None:
        """Set the card to put the most on the GPU within `room_bytes`, or return None."""
        steps = self._offload_steps(setup, card_id)
        index = bisect_left(
            steps, True, key=lambda step: self.memory.device_bytes(step) <= room_bytes
        )
        return steps[index] if index < len(steps) else None

    def _usable_bytes(self, setup: Setup, free_bytes: Sequence[int]) -> int:
        """Return the GPUs' total free memory, less the reserve and scratch memory on each."""
        margin = self.reserve_bytes + growth_bytes(self.memory.model, setup)
        return sum(free - margin for free in free_bytes)

    def _overhead_bytes(self, setup: Setup, situation: Situation) -> int:
        """Estimate the GPU memory that the setup needs besides its weights and KV cache.

        It starts from the draft and compute buffers of the setup that was measured. Compute buffers
        grow with the ubatch size. The engine's estimates give that growth, and without them the
        buffers are scaled in proportion to the ubatch size.
        """
        loaded = situation.loaded
        compute = loaded.size_of("compute", on_host=False)
        draft_bytes = sum(b.size_bytes for b in loaded.buffers if b.draft and not b.on_host)
        micro_batch = micro_batch_of(setup)
        resized = situation.setup.changed(
            {"micro_batch": micro_batch, "batch": max(micro_batch, DEFAULT_BATCH)}
        )
        if (
            micro_batch != loaded.micro_batch
            and (resized_estimate := self._estimated(resized))
            and (current_estimate := self._estimated(situation.setup))
        ):
            # The engine's estimate includes the KV cache, which `device_bytes` already counts.
            cache_growth = self.memory.device_bytes(resized) - self.memory.device_bytes(
                situation.setup
            )
            growth = sum(resized_estimate.needed_bytes) - sum(current_estimate.needed_bytes)
            return draft_bytes + compute + growth - cache_growth
        return draft_bytes + compute * micro_batch // (loaded.micro_batch or DEFAULT_MICRO_BATCH)

    def _estimated(self, setup: Setup) -> Estimate | None:
        if setup not in self._estimates:
            self._estimates[setup] = self.estimate(setup)
        return self._estimates[setup]

    def fitted(self, setup: Setup, shortfall_bytes: int = 0, grow: bool = False) -> Setup:
        """Move weights to the CPU until the setup fits, according to the engine's estimate.

        The estimate includes any draft model and projector. `shortfall_bytes` is the GPU memory
        that a real run lacked. With `grow`, weights may also move to the GPU if there is room.
        """
        card_id = self._offload_card_of(setup)
        if not has_explicit_placement(setup) or card_id in self.skipped:
            return setup
        max_bytes = None if grow else self.memory.device_bytes(setup) - shortfall_bytes
        for _ in range(_MAX_CORRECTIONS):
            estimate = self._estimated(setup)
            room_bytes = self.memory.device_bytes(setup)
            if estimate:
                # Add the spare memory, assuming that every GPU has as little as the fullest one.
                spare = min(free - needed for free, needed in zip(*estimate, strict=True))
                room_bytes += self._usable_bytes(setup, [spare] * len(estimate.free_bytes))
            room_bytes = room_bytes if max_bytes is None else min(room_bytes, max_bytes)
            if not grow and room_bytes >= self.memory.device_bytes(setup):
                break
            step = self._largest_that_fits(room_bytes, setup, card_id)
            if step and estimate and len(estimate.free_bytes) > 1:
                step = step.changed({"tensor_split": self.memory.split(step, estimate.free_bytes)})
            if step in (None, setup):
                break
            # After the first step the setup may only shrink, so that it cannot oscillate.
            setup, max_bytes = step, self.memory.device_bytes(step)
        return setup


def placer_for(inputs: TuneInputs, runner: TrialRunner) -> GpuPlacer:
    reserve = inputs.options.reserve_bytes
    return GpuPlacer(Memory(inputs.model), inputs.options.skipped_cards, reserve, runner.estimate)
