"""What a trial is to send."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from inferenceos.digests import text_digest
from inferenceos.engines import Chat
from inferenceos.errors import BadInput
from inferenceos.measure.workloads.workload import Purpose, Task, Workload

_MOST_SENT = 80  # Ten blocks of eight.


@dataclass(frozen=True)
class Plan:
    purpose: str
    rounds: Mapping[str, list[list[Task]]]
    """By class. The tasks of one round are sent at the same time."""
    primers: Mapping[str, Chat] = field(default_factory=dict)
    """By class, a request that is sent first and not timed."""
    batch_sizes: tuple[int, ...] = ()
    transcribe: bool = False
    limits: Mapping[str, float] = field(default_factory=dict)
    """Seconds, by class, after which a request shows the setup to be a clear loser."""
    load_limit: float | None = None
    warm_seconds: float = 0.0
    """How long to keep the engine busy before anything is timed."""
    must_fit: Mapping[str, Chat] = field(default_factory=dict)
    """By class, a request that is not sent, but must fit in the context."""
    stress: bool = False
    """Whether to end by filling the context in every slot, if the setup uses a GPU."""

    @property
    def digest(self) -> str:
        return text_digest(
            self.rounds, self.primers, self.batch_sizes, self.warm_seconds, self.stress
        )

    def turns(self, class_name: str) -> list[Chat]:
        """One class's requests, in the order of their replies."""
        return [turn for tasks in self.rounds[class_name] for task in tasks for turn in task]

    def shortened(self, tokens: int) -> "Plan":
        """The first round of each class, with answers cut to that length."""

        def cut(task: Task) -> Task:
            return tuple(
                turn.model_copy(update={"max_tokens": min(turn.max_tokens, tokens)})
                for turn in task
            )

        rounds = {name: [list(map(cut, each[0]))] for name, each in self.rounds.items()}
        return replace(self, rounds=rounds, transcribe=False)


def longest_turns(workload: Workload) -> dict[str, Chat]:
    """Among all that a tune may send, so that a prompt too long is found before the search."""
    return {
        each.name: max(
            (
                each.task(purpose, index)[-1]
                for purpose, count in each.distinct.items()
                for index in range(min(count, _MOST_SENT))
            ),
            key=lambda turn: len(str(turn.messages)),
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
    """Each block takes up the prompts where the one before left off."""
    planned = {}
    for each in workload.classes:
        wanted = rounds if isinstance(rounds, int) else rounds[each.name]
        count = max(1, min(wanted, each.distinct[purpose] // concurrency))
        first = block * count * concurrency
        tasks = [each.task(purpose, first + index) for index in range(count * concurrency)]
        if len({repr(task[0].messages) for task in tasks}) < len(tasks):
            raise BadInput(
                f"--concurrency {concurrency} needs at least {3 * concurrency} distinct prompts in "
                f"each class of the workload, and {each.name!r} has fewer."
            )
        planned[each.name] = [
            tasks[at : at + concurrency] for at in range(0, len(tasks), concurrency)
        ]
    return Plan(purpose, planned, {c.name: c.primer for c in workload.classes if c.primer})
