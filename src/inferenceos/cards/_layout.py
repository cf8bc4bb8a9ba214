"""Which of a model's bytes a setup puts on the GPU, and whether the engine did the same."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from inferenceos.engines import Loaded
from inferenceos.models import Model
from inferenceos.models.model import EXPERT_TENSOR
from inferenceos.setup import Setup
from inferenceos.units import MIB

ALL_LAYERS = 999
PLACING_CARDS = ("gpu_layers", "cpu_experts", "cpu_ffn", "cpu_output")
DENSE_FFN = r"ffn_(up|down|gate)\."
_TOLERANCE = 0.02


class Layer(NamedTuple):
    experts: int
    ffn: int
    rest: int


@dataclass(frozen=True)
class Layout:
    layers: tuple[Layer, ...]
    output: int

    @classmethod
    def of(cls, model: Model) -> "Layout":
        sizes = [[0, 0, 0] for _ in range(model.layer_count)]
        for tensor in model.tensors:
            if (block := re.match(r"blk\.(\d+)\.", tensor.name)) and int(block[1]) < len(sizes):
                dense = re.match(DENSE_FFN, tensor.name[block.end() :])
                part = 0 if EXPERT_TENSOR.match(tensor.name) else 1 if dense else 2
                sizes[int(block[1])][part] += tensor.size_bytes
        return cls(tuple(Layer(*each) for each in sizes), model.output_bytes)

    @property
    def total(self) -> int:
        return sum(map(sum, self.layers)) + self.output

    def first_gpu_layer(self, setup: Setup) -> int:
        """The output layer goes first, then blocks from the last backwards."""
        count = setup.get("gpu_layers")
        return max(0, len(self.layers) + 1 - (ALL_LAYERS if count is None else int(count)))

    def on_device(self, setup: Setup) -> "Layout":
        first = self.first_gpu_layer(setup)
        experts, ffn = (int(setup.get(key) or 0) for key in ("cpu_experts", "cpu_ffn"))
        layers = (
            Layer(each.experts * (n >= experts), each.ffn * (n >= ffn), each.rest)
            if n >= first
            else Layer(0, 0, 0)
            for n, each in enumerate(self.layers)
        )
        has_output = first <= len(self.layers) and not setup.get("cpu_output")
        return Layout(tuple(layers), self.output * has_output)


def is_placed(setup: Setup) -> bool:
    """Any of these turns the engine's own fitting off."""
    return any(setup.get(card_id) is not None for card_id in PLACING_CARDS)


def misplacement(setup: Setup, model: Model, loaded: Loaded) -> str | None:
    """From the buffers. The log's "offloaded" line says the same with no GPU at all."""
    if (
        not loaded.buffers
        or setup.get("gpu_layers") is None
        or {"-ot", "--override-tensor"} & {*setup.flags}
    ):
        return None
    layout = Layout.of(model)
    meant, found = layout.on_device(setup).total, loaded.size_of("weights", on_host=False)
    slack = (
        _TOLERANCE * meant
        + MIB
        + sum(map(sum, layout.layers[len(layout.layers) - model.head_layers :]))
    )
    if layout.first_gpu_layer(setup):  # Older builds count blocks only, and add the output last.
        slack += max(layout.output, *map(sum, layout.layers))
    if abs(found - meant) <= slack:
        return None
    return (
        f"The GPU was to hold {meant // MIB} MiB of weights, and its buffers hold {found // MIB}."
    )
