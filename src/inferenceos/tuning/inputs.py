"""The inputs of a search and of its confirmation."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from inferenceos.cards import Demand, Situation
from inferenceos.digests import text_digest
from inferenceos.engines import Build, Loaded, build_for
from inferenceos.machine import Machine, host, throughput
from inferenceos.measure.workloads.workload import Workload
from inferenceos.models import Model
from inferenceos.options import TuneOptions
from inferenceos.setup import ENGINE, Setup

# Decode on a CPU usually takes this many times as long as memory bandwidth alone would imply.
_CPU_DECODE_OVERHEAD = 1.5


@dataclass(frozen=True)
class TuneInputs:
    machine: Machine
    model: Model
    model_digest: str
    builds: Sequence[Build]
    drafts: Sequence[Model]
    workload: Workload
    start: Setup
    """The starting setup: the saved one, or else the user's own."""
    users_own: Setup
    """The setup that the user has without InferenceOS."""
    options: TuneOptions

    @cached_property
    def bandwidth_at(self) -> Callable[[int], float]:
        return cache(throughput.measure_bandwidth)

    @property
    def bandwidth(self) -> float:
        return self.bandwidth_at(self.machine.working_threads)

    @property
    def identity(self) -> str:
        """A digest that changes with the weights, the machine, or any file named in the flags."""
        files = (Path(word).stat() for word in self.start.flags if os.path.isfile(word))  # noqa: PTH113
        file_stamps = [(file.st_size, file.st_mtime_ns) for file in files]
        return text_digest(self.model_digest, self.machine.traits(), *file_stamps)

    def build_of(self, setup: Setup) -> Build:
        return build_for(setup, self.builds)

    def defaults_of(self, setup: Setup) -> Setup:
        """Return the defaults of the setup's engine.

        Skipped cards and `slots` keep their values, if those are still the starting setup's. The
        slots are kept because their number decides how much context the engine holds.
        """
        kept = (self.options.skipped_cards | {"slots"}) - {ENGINE}
        return setup.defaults().changed(
            {key: self.start.get(key) for key in kept if self.start.get(key) == setup.get(key)}
        )

    def situation(
        self,
        setup: Setup,
        loaded: Loaded,
        longest_prompt: float,
        token_seconds: float | None = None,
    ) -> Situation:
        """Collect the facts from which the cards decide what to offer for a loaded setup."""
        options = self.options
        cpu_alone_gain = 1.0
        if token_seconds and loaded.device_bytes:
            # Estimate how many times as fast decode would be on the CPU alone.
            cpu_bytes_per_token = _CPU_DECODE_OVERHEAD * self.model.bytes_per_token
            cpu_alone_gain = token_seconds * self.bandwidth / cpu_bytes_per_token
        return Situation(
            machine=self.machine,
            model=self.model,
            setup=setup,
            build=self.build_of(setup),
            loaded=loaded,
            demand=Demand(
                round(longest_prompt),
                self.workload.reuses_prompts,
                options.concurrency,
                options.goal,
                options.reserve_bytes,
                clients_may_drop_turns=self.workload.is_users_own,
                conversations=self.workload.conversations,
            ),
            free_memory_bytes=host.available_memory_bytes(),
            builds=tuple(self.builds),
            drafts=tuple(self.drafts),
            cpu_alone_gain=cpu_alone_gain,
            bandwidth_at=self.bandwidth_at,
        )
