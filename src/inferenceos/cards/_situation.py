"""The facts that a card can use to decide which values to offer."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from inferenceos.engines import Build, Device, Loaded
from inferenceos.machine import Machine
from inferenceos.models import Model
from inferenceos.options import Goal
from inferenceos.setup import Setup

_MAX_NEEDLESS_SHARE = 0.9


@dataclass(frozen=True)
class Demand:
    """What the workload asks of the engine."""

    longest_prompt: int
    reuses_prompts: bool = False
    concurrency: int = 1
    goal: Goal = "speed"
    reserve_bytes: int = 0
    """The GPU memory that the user wants left free."""
    clients_may_drop_turns: bool = False
    """Whether conversations may drop their old turns. Those in the built-in workloads never do."""
    conversations: int = 0
    """How many conversations take turns, in an agent's traffic."""
    needless_prefill_share: float | None = None
    """The share of prefill that this setup spent on tokens that it had seen, if that is known."""

    def gain_from_caching(self, if_unknown: float) -> float:
        """Predict the speedup of prefill, if no earlier turn had to be prefilled again."""
        share = self.needless_prefill_share
        return if_unknown if share is None else 1 / (1 - min(share, _MAX_NEEDLESS_SHARE))


@dataclass(frozen=True)
class Situation:
    """The machine, the model, the workload, and the setup that the search wants to improve."""

    machine: Machine
    model: Model
    setup: Setup
    build: Build
    loaded: Loaded
    demand: Demand
    free_memory_bytes: int
    builds: tuple[Build, ...] = ()
    """All the builds that the search may use."""
    drafts: tuple[Model, ...] = ()
    """The models that could serve as a draft model."""
    batch_overhead_tokens: float = 0.0
    """The fixed cost of one ubatch, as the number of prompt tokens that take equally long."""
    attention_share: float = 0.0
    """The share of decode time that goes to attention, and so grows with the prompt's length."""
    cpu_alone_gain: float = 1.0
    """The decode speedup expected from not using the GPU, estimated from host memory bandwidth."""
    bandwidth_at: Callable[[int], float] = lambda _: 1.0
    """Measures the host's memory bandwidth with this many threads."""

    @property
    def devices(self) -> tuple[Device, ...]:
        return self.loaded.devices

    @property
    def free_device_bytes(self) -> list[int]:
        """Each device's free memory before the load. Unified memory caps it at free host memory."""
        pool = self.free_memory_bytes if self.machine.unified_memory else math.inf
        return [int(min(device.free_bytes, pool)) for device in self.devices]

    def uses_backend(self, name: str) -> bool:
        return any(device.id.startswith(name) for device in self.devices)

    @property
    def splits_model(self) -> bool:
        """Whether there is a GPU, but some of the weights or KV cache are in host memory."""
        cache_on_host = self.loaded.size_of("cache", on_host=True) > 0
        return bool(self.devices) and (self.computes_on_cpu or cache_on_host)

    @property
    def uses_gpu(self) -> bool:
        return self.loaded.size_of("weights", on_host=False) > 0

    @property
    def computes_on_cpu(self) -> bool:
        """Whether any layer runs on the CPU.

        The input embedding table does not count: it always stays on the host, and is only indexed.
        """
        table = self.model.input_table_bytes
        return not self.uses_gpu or self.loaded.size_of("weights", on_host=True) > table * 1.05

    @property
    def thread_counts(self) -> list[int]:
        """Thread counts to try, best guess first: the fast cores, all cores, and two lower counts.

        Lower counts can win because threads busy-wait, so each needs a core to itself.
        """
        fast, cores = len(self.machine.fast_cores), len(self.machine.allowed_cores)
        counts = [fast, cores, fast - max(1, fast // 8), fast // 2]
        limit = self.machine.usable_threads
        return list(dict.fromkeys(max(1, min(count, limit)) for count in counts))
