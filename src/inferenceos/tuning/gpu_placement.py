"""Turns the placement cards' offers into a few whole setups that the engine says will fit."""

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
    is_placed,
)
from inferenceos.engines import Estimate
from inferenceos.errors import Unsupported
from inferenceos.measure.runner import TrialRunner
from inferenceos.models.memory import DEFAULT_BATCH, DEFAULT_MICRO_BATCH
from inferenceos.prediction.cost import Objective, Shape
from inferenceos.prediction.placement import (
    Memory,
    SpeedModel,
    growth_bytes,
    micro_batch_of,
)
from inferenceos.setup import Changes, Setup, Value
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.offers import applied, offered_changes

_LADDERS = ("cpu_experts", "cpu_ffn", "gpu_layers")
SOLVED_TOO = ("micro_batch", "kv_type", "load_mode")
_CANDIDATES = 3
_CORRECTIONS = 3


class Placements(NamedTuple):
    setups: list[tuple[Setup, float]]
    """The best first, each with its predicted gain over the measured load."""
    passed_over: dict[str, str]


@dataclass
class GpuPlacer:
    memory: Memory
    skipped: frozenset[str]
    reserve_bytes: int
    estimate: Callable[[Setup], Estimate | None]
    """The engine's own, which loads no weights."""
    _estimates: dict[Setup, Estimate | None] = field(default_factory=dict)

    def candidates(
        self,
        situation: Situation,
        shape: Shape,
        objective: Objective,
    ) -> Placements:
        offered: dict[str, list[Value | None]] = {}
        changes, passed_over = offered_changes(situation, self.skipped, ChosenBy.PLACEMENT)
        for card, offer, _ in changes:
            offered.setdefault(card.id, []).append(offer.value)
        if "gpu_layers" not in offered:
            return Placements([], passed_over)
        speeds, gains = SpeedModel(self.memory, situation, shape), {}
        for base in self._bases(situation, offered):
            room = self._room(base, situation.free_device_bytes) - self._compute_bytes(
                base, situation
            )
            for card_id in filter(offered.__contains__, _LADDERS):
                if setup := self._first_within(room, base, card_id):
                    gain = objective.seconds(shape) / objective.seconds(speeds.predict(setup))
                    gains[setup] = gain
        # The simpler setup wins a tie, and each candidate differs from those before in a way that
        # the arithmetic may have got wrong.
        best: dict[object, Setup] = {}
        for setup in sorted(gains, key=lambda each: 1.005 ** len(each.settings) / gains[each]):
            kind = (self._ladder_of(setup), setup.get("kv_type"), setup.get("cache_on_gpu"))
            best.setdefault(kind, setup)
        passed_over |= dict.fromkeys(offered, "another placement is predicted to be faster")
        ranked = [(setup, gains[setup]) for setup in list(best.values())[:_CANDIDATES]]
        return Placements(ranked, passed_over)

    def _bases(
        self, situation: Situation, offered: dict[str, list[Value | None]]
    ) -> Iterator[Setup]:
        """Every mix of the settings that trade memory for speed, with nothing yet off the GPU."""
        now, whole = (
            situation.setup,
            dict.fromkeys((*PLACING_CARDS, "cache_on_gpu", "tensor_split")),
        )
        choices: list[list[Changes]] = [
            [{}, {key: offered[key][0]}] for key in ("cpu_output", "cache_on_gpu") if key in offered
        ]
        for card_id in SOLVED_TOO:
            card = card_named(card_id)
            if card_id not in self.skipped and card.applies(situation):
                found = [
                    each
                    for each in card.offers(situation)
                    if card_id == "kv_type" or each.reading > 1
                ]
                choices.append([{}, *({**each.together, card_id: each.value} for each in found)])
        if "slots" not in self.skipped and not now.get("slots"):
            choices.append([{}, {"slots": situation.demand.concurrency}])
        for mix in itertools.product(*choices):
            changes = {
                **whole,
                "gpu_layers": ALL_LAYERS,
                **{k: v for each in mix for k, v in each.items()},
            }
            with contextlib.suppress(Unsupported):
                yield applied(situation, changes)

    def _ladder(self, setup: Setup, card_id: str) -> list[Setup]:
        layers = len(self.memory.layout.layers)
        counts = range(layers, 0, -1) if card_id == "gpu_layers" else range(1, layers + 1)
        top = setup.changed({card_id: ALL_LAYERS if card_id == "gpu_layers" else None})
        return [top, *(setup.changed({card_id: count}) for count in counts)]

    def _ladder_of(self, setup: Setup) -> str:
        if self.memory.layout.first_gpu_layer(setup):
            return "gpu_layers"
        return "cpu_experts" if self.memory.model.number("expert_count") > 1 else "cpu_ffn"

    def _first_within(self, room_bytes: int, setup: Setup, card_id: str) -> Setup | None:
        """Each rung of the ladder puts less on the GPU than the one before."""
        ladder = self._ladder(setup, card_id)
        at = bisect_left(ladder, True, key=lambda rung: self.memory.held(rung) <= room_bytes)
        return ladder[at] if at < len(ladder) else None

    def _room(self, setup: Setup, free_bytes: Sequence[int]) -> int:
        margin = self.reserve_bytes + growth_bytes(self.memory.model, setup)
        return sum(free - margin for free in free_bytes)

    def _compute_bytes(self, setup: Setup, situation: Situation) -> int:
        """What the measured load held besides weights and cache; it grows with the micro-batch."""
        loaded = situation.loaded
        compute = loaded.size_of("compute", on_host=False)
        others = sum(b.size_bytes for b in loaded.buffers if b.draft and not b.on_host)
        size = micro_batch_of(setup)
        probe = situation.setup.changed({"micro_batch": size, "batch": max(size, DEFAULT_BATCH)})
        if (
            size != loaded.micro_batch
            and (seen := self._estimated(probe))
            and (was := self._estimated(situation.setup))
        ):
            cache = self.memory.held(probe) - self.memory.held(situation.setup)
            return others + compute + sum(seen.needed_bytes) - sum(was.needed_bytes) - cache
        return others + compute * size // (loaded.micro_batch or DEFAULT_MICRO_BATCH)

    def _estimated(self, setup: Setup) -> Estimate | None:
        if setup not in self._estimates:
            self._estimates[setup] = self.estimate(setup)
        return self._estimates[setup]

    def fitted(self, setup: Setup, shortfall_bytes: int = 0, grow: bool = False) -> Setup:
        """The setup, with no more on the GPU than the engine's estimate leaves room for.

        The estimate counts a draft model and a projector. A shortfall is what a real run lacked.
        """
        card_id = self._ladder_of(setup)
        if not is_placed(setup) or card_id in self.skipped:
            return setup
        most = None if grow else self.memory.held(setup) - shortfall_bytes
        for _ in range(_CORRECTIONS):
            estimate = self._estimated(setup)
            room = self.memory.held(setup)
            if estimate:
                spare = min(free - needed for free, needed in zip(*estimate, strict=True))
                room += self._room(setup, [spare] * len(estimate.free_bytes))
            room = room if most is None else min(room, most)
            if not grow and room >= self.memory.held(setup):
                break
            rung = self._first_within(room, setup, card_id)
            if rung and estimate and len(estimate.free_bytes) > 1:
                rung = rung.changed({"tensor_split": self.memory.split(rung, estimate.free_bytes)})
            if rung in (None, setup):
                break
            # From here on it may only shrink, so that two estimates cannot send it to and fro.
            setup, most = rung, self.memory.held(rung)
        return setup


def placer_for(inputs: TuneInputs, runner: TrialRunner) -> GpuPlacer:
    reserve = inputs.options.reserve_bytes
    return GpuPlacer(Memory(inputs.model), inputs.options.skipped_cards, reserve, runner.estimate)
