"""What a card may look at when it decides what to offer."""

import math
from dataclasses import dataclass

from inferenceos.engines import Build, Device, Loaded
from inferenceos.machine import Machine
from inferenceos.models import Model
from inferenceos.options import Goal
from inferenceos.setup import Setup


@dataclass(frozen=True)
class Demand:
    """What the workload asks of the engine."""

    longest_prompt: int
    reuses_prompts: bool = False
    concurrency: int = 1
    goal: Goal = "speed"
    reserve_bytes: int = 0
    may_trim_history: bool = False
    """The built-in conversations only ever grow."""


@dataclass(frozen=True)
class Situation:
    machine: Machine
    model: Model
    setup: Setup
    build: Build
    loaded: Loaded
    demand: Demand
    free_memory_bytes: int
    builds: tuple[Build, ...] = ()
    drafts: tuple[Model, ...] = ()
    batch_overhead_tokens: float = 0.0
    """What each micro-batch costs on top of its tokens, in tokens' worth of time."""
    attention_share: float = 0.0
    """The part of generation's time that grows with the prompt's depth."""
    cpu_alone_gain: float = 1.0
    """What generation would gain with no GPU, going by the host's bandwidth."""

    @property
    def devices(self) -> tuple[Device, ...]:
        return self.loaded.devices

    @property
    def free_device_bytes(self) -> list[int]:
        """Before the load. With unified memory, the host's programs draw on the same pool."""
        pool = self.free_memory_bytes if self.machine.unified_memory else math.inf
        return [int(min(device.free_bytes, pool)) for device in self.devices]

    def uses_backend(self, name: str) -> bool:
        return any(device.id.startswith(name) for device in self.devices)

    @property
    def splits_model(self) -> bool:
        """Whether a GPU is there, and some weights or cache are nonetheless off it."""
        cache_off = self.loaded.size_of("cache", on_host=True) > 0
        return bool(self.devices) and (self.computes_on_cpu or cache_off)

    @property
    def uses_gpu(self) -> bool:
        return self.loaded.size_of("weights", on_host=False) > 0

    @property
    def computes_on_cpu(self) -> bool:
        """The input table always stays on the host, and is only looked up."""
        table = self.model.input_table_bytes
        return not self.uses_gpu or self.loaded.size_of("weights", on_host=True) > table * 1.05

    @property
    def thread_counts(self) -> list[int]:
        """Fast cores, all cores, and a little less, as a spinning thread needs a core to itself."""
        fast, cores = len(self.machine.fast_cores), len(self.machine.allowed_cores)
        counts = [fast, cores, fast - max(1, fast // 8), fast // 2]
        limit = self.machine.usable_threads
        return list(dict.fromkeys(max(1, min(count, limit)) for count in counts))
