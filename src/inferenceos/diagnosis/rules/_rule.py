"""The types of a diagnosis rule, and the decorator that registers one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from inferenceos.diagnosis.evidence import Evidence
from inferenceos.setup import Changes


@dataclass(frozen=True)
class Suspicion:
    """A possible cause that a rule has detected. It is not yet known to cost any speed."""

    evidence: tuple[str, ...]
    fix: str
    remedy: Changes | None = None
    """Changes that remove the cause, for a control run. If empty, a plain reload removes it."""
    relief: Changes | None = None
    """Changes that leave the cause in place, but may reduce its effect."""
    cost: float | None = None
    """The slowdown factor, if the rule can compute it."""
    cost_is_measured: bool = False
    explains: float | None = None
    """With no other cost, the gap to the expected speed is used, capped at this factor."""
    command: tuple[str, ...] | None = ("tune",)


Test = Callable[[Evidence], Suspicion | None]


class Rule(NamedTuple):
    title: str
    test: Test


RULES: dict[str, Rule] = {}


def rule(title: str) -> Callable[[Test], Test]:
    """Register a rule. The function's name becomes the finding's id."""

    def register(test: Test) -> Test:
        RULES[test.__name__] = Rule(title, test)
        return test

    return register
