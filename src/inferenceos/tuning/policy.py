"""Sets how much time a tune may spend. No effort level changes a safety or quality rule."""

from typing import NamedTuple

from inferenceos.options import HARD_CAP_SECONDS, Effort
from inferenceos.store.tune_result import Policy, State

# On a shared machine one short request varies by up to 25%, so a smaller drop proves nothing.
_DEGRADED, _SEVERELY_DEGRADED = 0.75, 0.5
# A setup that has become slow gets a longer search, in which smaller gains are worth trying.
_URGENCY: dict[State, float] = {"normal": 1, "unknown": 1, "degraded": 1.5, "severely degraded": 2}


class _Level(NamedTuple):
    seconds: float
    """The usual time limit of the search."""
    trials: int
    """The limit is raised to allow this many trials of a slow model, up to `max_seconds`."""
    max_seconds: float
    min_predicted_gain: float
    """The smallest predicted gain that is worth a trial, as a fraction: 0.08 is 8%."""
    pass_seconds: float
    """The time allowed for one task of each class, in total. See `Workload.sized`."""
    speculation_trials: int


_LEVELS: dict[Effort, _Level] = {
    "quick": _Level(60, 7, 300, 0.08, 9, 1),
    "balanced": _Level(130, 12, 900, 0.05, 12, 2),
    "thorough": _Level(900, 40, HARD_CAP_SECONDS, 0.0, 40, 6),
}


def performance_state(share_of_baseline: float | None) -> State:
    """Classify a setup's speed, given as a fraction of its stored baseline speed."""
    if share_of_baseline is None:
        return "unknown"
    if share_of_baseline < _SEVERELY_DEGRADED:
        return "severely degraded"
    return "degraded" if share_of_baseline < _DEGRADED else "normal"


def policy_for(
    effort: Effort, state: State, time: float | None = None, trial_seconds: float = 0.0
) -> Policy:
    level, urgency = _LEVELS[effort], _URGENCY[state]
    usual_seconds = min(max(level.seconds, level.trials * trial_seconds), level.max_seconds)
    limit = min(time or usual_seconds * urgency, HARD_CAP_SECONDS)
    return Policy(
        effort=effort,
        state=state,
        limit_seconds=limit,
        worthwhile_gain=1 + level.min_predicted_gain / urgency,
        pass_seconds=min(level.pass_seconds, limit / 6),
        confirming_pass_seconds=level.pass_seconds,
        speculation_trials=level.speculation_trials,
        sustained_seconds=60 if effort == "thorough" else 0,
    )


def after_large_gain(policy: Policy) -> Policy:
    """In a quick tune, double the gain that a change must promise, so that 8% becomes 16%.

    It applies if fixing the large faults gained a lot, and ended on an engine's defaults. Any
    further change must be confirmed against those defaults too, which takes many blocks if its gain
    is small.
    """
    if policy.effort != "quick":
        return policy
    return policy.model_copy(update={"worthwhile_gain": 2 * policy.worthwhile_gain - 1})
