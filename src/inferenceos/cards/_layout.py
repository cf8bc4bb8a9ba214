"""Works out which weights a setup puts on the GPU, and checks the engine's buffers against that."""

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
_TOLERANCE = 0.02  # The share by which the GPU's buffers may differ from the predicted size.


class Layer(NamedTuple):
    """The bytes in one transformer block: expert tensors, dense feed-forward, and the rest."""

    experts: int
    ffn: int
    rest: int


@dataclass(frozen=True)
class Layout:
    """The sizes of a model's weights in bytes, for each block and for the output layer."""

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
        """Return the index of the first block on the GPU.

        The engine offloads the output layer first, and then blocks from the last one backwards.
        """
        count = setup.get("gpu_layers")
        return max(0, len(self.layers) + 1 - (ALL_LAYERS if count is None else int(count)))

    def on_device(self, setup: Setup) -> "Layout":
        """Return the part of this layout that the setup puts on the GPU."""
        first = self.first_gpu_layer(setup)
        cpu_experts, cpu_ffn = (int(setup.get(key) or 0) for key in ("cpu_experts", "cpu_ffn"))
        layers = (
            Layer(
                layer.experts * (index >= cpu_experts), layer.ffn * (index >= cpu_ffn), layer.rest
            )
            if index >= first
            else Layer(0, 0, 0)
            for index, layer in enumerate(self.layers)
        )
        has_output = first <= len(self.layers) and not setup.get("cpu_output")
        return Layout(tuple(layers), self.output * has_output)


def has_explicit_placement(setup: Setup) -> bool:
    """Whether the setup sets the GPU placement itself, which turns off the engine's `--fit`."""
    return any(setup.get(card_id) is not None for card_id in PLACING_CARDS)


def placement_mismatch(setup: Setup, model: Model, loaded: Loaded) -> str | None:
    """Return an error message if the GPU does not hold the weights that the setup puts there.

    This compares buffer sizes, because the log prints "offloaded" even when there is no GPU.
    """
    if (
        not loaded.buffers
        or setup.get("gpu_layers") is None
        or {"-ot", "--override-tensor"} & {*setup.flags}
    ):
        return None
    layout = Layout.of(model)
    expected, actual = layout.on_device(setup).total, loaded.size_of("weights", on_host=False)
    # The engine may or may not load the multi-token prediction heads.
    head_bytes = sum(map(sum, layout.layers[len(layout.layers) - model.head_layers :]))
    slack = _TOLERANCE * expected + MIB + head_bytes
    if layout.first_gpu_layer(setup):  # Older builds count blocks only, and add the output last.
        slack += max(layout.output, *map(sum, layout.layers))
    if abs(actual - expected) <= slack:
        return None
    return f"The GPU should hold {expected // MIB} MiB of weights, but holds {actual // MIB} MiB."
