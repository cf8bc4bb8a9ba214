"""What a tune stores and reports. Old rows must keep parsing, so a new field needs a default."""

from typing import Literal

from inferenceos.measure.comparison import Comparison
from inferenceos.measure.quality import Quality
from inferenceos.measure.statistics import Interval, Outcome
from inferenceos.measure.stress import Stress
from inferenceos.options import HARD_CAP_SECONDS, Effort, Goal
from inferenceos.record import Record, Report
from inferenceos.setup import Setup
from inferenceos.store.step import Step

State = Literal["normal", "degraded", "severely degraded", "unknown"]
"""How a setup's pilot time compares with its stored baseline. It is "unknown" without one."""


class Policy(Record):
    effort: Effort
    state: State
    limit_seconds: float
    """The time limit for the search. Confirmation and the quality gate always finish."""
    hard_cap_seconds: float = HARD_CAP_SECONDS
    worthwhile_gain: float
    """A change is tried if it is predicted to gain this much."""
    pass_seconds: float
    """The time allowed for one task of each class. See `Workload.sized`."""
    confirming_pass_seconds: float
    """Like `pass_seconds`, but for confirmation. A short time limit does not reduce it."""
    speculation_trials: int
    """Sets how many speculation settings are timed. See `SpeculationTrials.choices`."""
    sustained_seconds: float

    @property
    def tries_everything(self) -> bool:
        return self.effort == "thorough"


class Verdict(Record):
    setup: Setup
    outcome: Literal["improved", "retained", "inconclusive", "quality_regression"]
    reason: str
    quality: Quality | None = None
    comparison: Comparison | None = None
    """The comparison with the baseline."""
    against_defaults: Comparison | None = None
    sustained_gain: float | None = None
    trade_offs: tuple[str, ...] = ()
    stress: Stress | None = None
    shortfall_bytes: int = 0
    """The GPU memory that the setup lacked with its context full."""
    pilot_seconds: float | None = None


class Payoff(Record):
    verdict: Literal["beneficial", "overhead-dominant", "neutral", "insufficient evidence"]
    metric: str | None
    gain: float | None
    overhead: float
    """Our CPU time outside timed requests, divided by the run's time less any wait for the user."""
    distortion: float
    """Our CPU time during timed requests, as a share of their time. `overhead` excludes it."""
    break_even_requests: int | None


class SearchSpending(Record):
    policy: Policy
    estimated_seconds: float
    search_seconds: float
    trials: int
    resumed_trials: int
    retries: int


class RestoreTiming(Record):
    """The time to the first token of a short new turn, in an engine that has lost its cache."""

    prompt_tokens: int
    size_bytes: int
    cold_seconds: float
    restored_seconds: float
    """This includes checking and loading the prompt cache's file."""

    @property
    def gain(self) -> float:
        return self.cold_seconds / self.restored_seconds


class TuneResult(Report):
    outcome: Outcome
    reason: str
    speedup: Interval | None
    """The gain on the goal, against the baseline."""
    saved: bool
    loads: int
    seconds: float
    model: str
    workload: str
    goal: Goal
    state: State
    start: Setup
    setup: Setup
    """The better setup if one was found, or else the baseline."""
    engine_gain: float | None
    """The part of `speedup` that the engine build gave, apart from the settings."""
    settings_speedup: Interval | None
    """The gain from the settings alone, confirmed on one engine build."""
    bandwidth_share: float | None
    verdicts: tuple[Verdict, ...]
    steps: tuple[Step, ...]
    skipped: dict[str, str]
    notes: tuple[str, ...]
    accounts: SearchSpending
    """The time, trials and retries that were spent. The name is part of the report format."""
    ran_out_of_time: bool = False
    """Whether the search ran out of time while a change was still worth trying."""
    payoff: Payoff | None = None
    prompt_cache: RestoreTiming | None = None
    """What the prompt cache would gain, if the workload is an agent's and the cache was off."""

    def has_kept(self, step: Step) -> bool:
        """Return whether the step gained, and its change is part of the final setup."""
        is_change = self.setup != self.start and self.setup.changed(step.changes) == self.setup
        return step.has_gained and is_change

    def verdict_on(self, step: Step) -> str:
        """A later step, the quality gate or confirmation can overrule a step that gained."""
        if not step.has_gained or self.has_kept(step):
            return step.detail
        is_partly_kept = step.changes.items() & self.setup.changes_from(self.start).items()
        return f"{'partly' if is_partly_kept else 'not'} in the final setup"
