"""A plan lists the requests that a trial sends."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from inferenceos.digests import text_digest
from inferenceos.engines import Chat
from inferenceos.errors import BadInput
from inferenceos.measure.workloads.workload import Purpose, Task, Workload, longest_turn

_MAX_ROUNDS_SENT = 80  # Confirmation runs at most ten blocks of eight rounds.


@dataclass(frozen=True)
class Plan:
    purpose: str
    rounds: Mapping[str, list[list[Task]]]
    """The rounds of each class. The tasks of one round are sent concurrently."""
    primers: Mapping[str, Chat] = field(default_factory=dict)
    """For each class, an untimed request that is sent first to fill the engine's KV cache."""
    batch_sizes: tuple[int, ...] = ()
    """The batch sizes at which to time one forward pass, after the requests."""
    transcribe: bool = False
    """Whether to keep the token ids of the prompts and answers, to simulate speculation."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """For each class, a request timeout in seconds. A setup that exceeds it is clearly slower."""
    load_limit: float | None = None
    warms_up: bool = True
    """Whether to send an untimed request first."""
    warm_seconds: float = 0.0
    """How long to keep the engine busy before anything is timed."""
    must_fit: Mapping[str, Chat] = field(default_factory=dict)
    """For each class, a request that is not sent, but must fit in the context."""
    stress: bool = False
    """Whether to end by filling the context in every slot, if the setup uses a GPU."""
    may_reuse_load: bool = False
    """Whether the engine may have answered other requests before."""

    @property
    def digest(self) -> str:
        """Two trials with the same digest did the same timed work."""
        warm_up = self.warms_up, self.warm_seconds
        return text_digest(self.rounds, self.primers, self.batch_sizes, warm_up, self.stress)

    def turns(self, class_name: str) -> list[Chat]:
        """Return one class's requests, in the order of their replies."""
        return [turn for tasks in self.rounds[class_name] for task in tasks for turn in task]

    def shortened(self, tokens: int) -> "Plan":
        """Return a plan of each class's first round, with answers of at most `tokens`."""

        def cut(task: Task) -> Task:
            return tuple(
                turn.model_copy(update={"max_tokens": min(turn.max_tokens, tokens)})
                for turn in task
            )

        rounds = {name: [list(map(cut, each[0]))] for name, each in self.rounds.items()}
        return replace(self, rounds=rounds, transcribe=False)


def longest_turns(workload: Workload, concurrency: int) -> dict[str, Chat]:
    """Return each class's longest request, so that an overlong one is found before the search."""
    return {
        each.name: longest_turn(
            turn
            for purpose, count in each.distinct.items()
            for index in range(min(count, _MAX_ROUNDS_SENT * concurrency))
            for turn in each.task(purpose, index)
        )
        for each in workload.classes
    }


def plan_for(
    workload: Workload,
    purpose: Purpose,
    concurrency: int,
    rounds: Mapping[str, int] | int = 1,
    block: int = 0,
) -> Plan:
    """Plan the requests of one block.

    Each block continues where the last one stopped, and starts over if the user's prompts run out.
    """
    planned = {}
    for request_class in workload.classes:
        wanted = rounds if isinstance(rounds, int) else rounds[request_class.name]
        count = max(1, min(wanted, request_class.distinct[purpose] // concurrency))
        first = block * count * concurrency
        tasks = [request_class.task(purpose, first + index) for index in range(count * concurrency)]
        if len({repr(task[0].messages) for task in tasks}) < len(tasks):
            # The search gets only a third of a workload file's prompts.
            raise BadInput(
                f"--concurrency {concurrency} needs at least {3 * concurrency} distinct prompts in "
                f"each class of the workload, and {request_class.name!r} has fewer."
            )
        planned[request_class.name] = [
            tasks[start : start + concurrency] for start in range(0, len(tasks), concurrency)
        ]
    return Plan(purpose, planned, {c.name: c.primer for c in workload.classes if c.primer})
