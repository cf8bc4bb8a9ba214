"""How much time a tune may spend. No effort level touches a safety or quality rule."""

from typing import NamedTuple

from inferenceos.options import HARD_CAP_SECONDS, Effort
from inferenceos.store.tune_result import Policy, State

# One short request varies by up to a quarter on a shared machine, so less is no evidence.
_DEGRADED, _SEVERELY_DEGRADED = 0.75, 0.5
_URGENCY: dict[State, float] = {"normal": 1, "unknown": 1, "degraded": 1.5, "severely degraded": 2}


class _Level(NamedTuple):
    seconds: float
    trials: int
    """A model that is slow to load gets the time for this many, up to `most_seconds`."""
    most_seconds: float
    worthwhile: float
    pass_seconds: float
    speculation_trials: int


_LEVELS: dict[Effort, _Level] = {
    "quick": _Level(60, 7, 300, 0.08, 9, 1),
    "balanced": _Level(130, 12, 900, 0.03, 15, 2),
    "thorough": _Level(900, 40, HARD_CAP_SECONDS, 0.0, 40, 6),
}


def performance_state(share_of_baseline: float | None) -> State:
    if share_of_baseline is None:
        return "unknown"
    if share_of_baseline < _SEVERELY_DEGRADED:
        return "severely degraded"
    return "degraded" if share_of_baseline < _DEGRADED else "normal"


def policy_for(
    effort: Effort, state: State, time: float | None = None, trial_seconds: float = 0.0
) -> Policy:
    level, urgency = _LEVELS[effort], _URGENCY[state]
    usual = min(max(level.seconds, level.trials * trial_seconds), level.most_seconds)
    limit = min(time or usual * urgency, HARD_CAP_SECONDS)
    return Policy(
        effort=effort,
        state=state,
        limit_seconds=limit,
        worthwhile_gain=1 + level.worthwhile / urgency,
        pass_seconds=min(level.pass_seconds, limit / 6),
        confirming_pass_seconds=level.pass_seconds,
        speculation_trials=level.speculation_trials,
        sustained_seconds=60 if effort == "thorough" else 0,
    )
