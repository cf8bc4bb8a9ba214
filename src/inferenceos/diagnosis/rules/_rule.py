"""What a rule is, and how one is registered."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from inferenceos.diagnosis.evidence import Evidence
from inferenceos.setup import Changes


@dataclass(frozen=True)
class Suspicion:
    """A signal was seen. Only a comparison can show that it costs anything."""

    evidence: tuple[str, ...]
    fix: str
    remedy: Changes | None = None
    """Removes the cause, so a run with it measures the cost. Empty means a plain reload."""
    relief: Changes | None = None
    """Leaves the cause, but may suffer less from it."""
    cost: float | None = None
    """By the rule's own arithmetic."""
    cost_is_measured: bool = False
    explains: float | None = None
    """Otherwise it is charged with the gap to the ceiling, up to this factor."""
    command: tuple[str, ...] | None = ("tune",)


Test = Callable[[Evidence], Suspicion | None]


class Rule(NamedTuple):
    title: str
    test: Test


RULES: dict[str, Rule] = {}


def rule(title: str) -> Callable[[Test], Test]:
    """The function's name is the finding's id."""

    def register(test: Test) -> Test:
        RULES[test.__name__] = Rule(title, test)
        return test

    return register
