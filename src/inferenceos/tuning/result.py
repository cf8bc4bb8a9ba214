"""What a tune reports, and stores."""

from inferenceos.measure.statistics import Interval, Outcome
from inferenceos.record import Record, Report
from inferenceos.settings import Goal
from inferenceos.setup import Setup
from inferenceos.store import Step
from inferenceos.tuning.confirm import Verdict
from inferenceos.tuning.payoff import Payoff
from inferenceos.tuning.policy import Policy, State


class Accounts(Record):
    policy: Policy
    estimated_seconds: float
    search_seconds: float
    trials: int
    resumed_trials: int
    retries: int


class TuneResult(Report):
    outcome: Outcome
    reason: str
    speedup: Interval | None
    """Against the setup that the tune started from, on the goal."""
    saved: bool
    loads: int
    seconds: float
    model: str
    workload: str
    goal: Goal
    state: State
    start: Setup
    setup: Setup
    """The better setup if one was found, else the one that is kept."""
    engine_gain: float | None
    """From the engine build alone, as the search measured it."""
    settings_speedup: Interval | None
    """From the settings alone, confirmed on one engine build."""
    bandwidth_share: float | None
    verdicts: tuple[Verdict, ...]
    steps: tuple[Step, ...]
    skipped: dict[str, str]
    notes: tuple[str, ...]
    accounts: Accounts
    payoff: Payoff | None = None
