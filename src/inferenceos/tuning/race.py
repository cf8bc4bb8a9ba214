"""Tries one change at a time against the leader.

The leader is the fastest setup so far, after a penalty for slowing generation.
The most promising changes go first, and the answers are kept short.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from inferenceos.cards import Situation
from inferenceos.errors import EngineFailure
from inferenceos.measure.comparison import SLOWER_BELOW
from inferenceos.measure.pairing import reusable_part
from inferenceos.measure.plan import Plan
from inferenceos.measure.trial import Trial, figures_by_class
from inferenceos.prediction.cost import ClassTimings
from inferenceos.setup import ENGINE, Changes, Setup, changes_text
from inferenceos.store import Step, StepOutcome
from inferenceos.tuning.gpu_placement import GpuPlacer
from inferenceos.tuning.pilot import load_limit
from inferenceos.tuning.race_candidates import (
    ALMOST_AS_FAST,
    CLEAR_GAIN,
    MIN_RACE_GAIN,
    Candidate,
    RaceCandidates,
)
from inferenceos.tuning.race_judge import Judgement, RaceJudge

# The engine's defaults can replace the leader even if they are this much slower.
_TIE_WITH_DEFAULTS = 1 / MIN_RACE_GAIN
# Beside an H100, single trials of equally fast setups often differed by up to 10% in decode speed.
# The race acts only on a larger loss, and leaves a smaller one for confirmation to find.
_CLEARLY_SLOWER_GENERATION = 0.9
_RETRY_FACTOR = 2.0  # A trial is repeated if the predicted gain is this many times the measured.
_COST_MODEL_MARGIN = 1.1  # The cost model may underestimate a placement by this factor.
# A trial of the race's short answers takes about this share of a trial of full-length ones.
_RACE_TRIAL_SHARE = 1 / 3
# A request is abandoned at this multiple of the leader's time, plus a margin for brief stalls.
_TIMEOUT_FACTOR, _TIMEOUT_MARGIN_SECONDS = 1.8, 0.5


@dataclass
class Race:
    candidates: RaceCandidates
    plan: Plan
    placer: GpuPlacer
    situation_of: Callable[[Trial], Situation]
    projected_timings: Callable[[Trial], ClassTimings]
    """Projects a trial's speeds to full-length answers, with its best simulated speculation."""
    reserve_seconds: float
    """The time that the race must leave for the speculation trials."""
    leader_trials: list[Trial] = field(default_factory=list)
    """Trials of the best setup so far."""
    gain: float = 1.0
    """The leader's gain over the setup that the race started from."""
    trade_offs: dict[Setup, float] = field(default_factory=dict)
    """The setups that were faster overall but slowed a class or generation, with their gains."""

    def __post_init__(self) -> None:
        self._inputs, self._policy = self.candidates.inputs, self.candidates.policy
        self._search_log, self._objective = (
            self.candidates.search_log,
            self.candidates.costs.objective,
        )
        # If a change is tried at a predicted gain of 8%, it is kept at a measured gain of 4%.
        self._required_gain = max(MIN_RACE_GAIN, self._policy.worthwhile_gain**0.5)

    @property
    def leader(self) -> Setup:
        return self.leader_trials[0].setup

    @property
    def _situation(self) -> Situation:
        return self.situation_of(self.leader_trials[0])

    def run(self, first: Trial, first_plan: Plan) -> Setup:
        """Return the final leader. `first` is the setup to beat, timed on `first_plan`."""
        self.leader_trials = [first]
        timings = figures_by_class(first)
        placements, passed_over = self.placer.candidates(self._situation, timings, self._objective)
        self._search_log.skip_all(passed_over)
        has_candidates = placements or self.candidates.most_promising(self._situation)
        if not (has_candidates and self._has_time_for(2, first.seconds * _RACE_TRIAL_SHARE)):
            self._search_log.ran_out_of_time |= bool(placements)
            self.candidates.log_what_was_not_tried(self._situation)
            return self.leader
        self.leader_trials = [self._time_first_leader(first, first_plan)]
        start_timings, concurrency = (
            self.projected_timings(self.leader_trials[0]),
            self._inputs.options.concurrency,
        )
        self._judge = RaceJudge(self._objective, self.projected_timings, start_timings, concurrency)
        undo_changes: list[Changes] = []
        if self._try_reviewed_profile():
            undo_changes.append(first.setup.changes_from(self.leader))
            timings = figures_by_class(self.leader_trials[0], lengths_from=first)
            placements, _ = self.placer.candidates(self._situation, timings, self._objective)
        self._try_placements(placements)
        self._win_back_generation_speed()
        undo_changes += self._try_changes()
        self.candidates.log_what_was_not_tried(self._situation)
        # The last change that was kept is exempt, since no later one can have made it needless.
        self._drop_needless_changes(undo_changes[:-1])
        if self.leader == first.setup and self.gain >= CLEAR_GAIN:
            # The kept changes led back to the first setup, so their gains were not real.
            self._search_log.note(
                f"The same setup ran {self.gain:.1f} times as fast later in the search, so the "
                "machine's speed changed. Tune again when nothing else is running."
            )
            self.gain = 1.0
        return self.leader

    def _time_first_leader(self, first: Trial, first_plan: Plan) -> Trial:
        """Return a trial of the first setup on the race's requests, reusing `first` if it can."""
        trial = reusable_part(self.plan, first, first_plan, self._inputs.workload.is_users_own)
        if self.plan.batch_sizes or not trial:
            trial = self._search_log.run_trial(
                first.setup, self.plan, "Timing short answers for the race"
            )
        if trial.failure:
            raise EngineFailure(trial.failure)
        return trial

    def _try_reviewed_profile(self) -> bool:
        """Return whether a profile took the lead. It replaces the whole setup, so it goes first."""
        candidate = self.candidates.most_promising(self._situation)
        return bool(candidate and candidate.reviewed and self._try(candidate))

    def _try_placements(self, placements: list[tuple[Setup, float]]) -> None:
        """Try each GPU placement that could beat the leader, allowing for prediction error."""
        gain_before_placing = self.gain
        for setup, gain in placements:
            # An earlier placement may have taken the lead since this gain was predicted.
            predicted = gain * gain_before_placing / self.gain
            worthwhile = predicted * _COST_MODEL_MARGIN >= self._policy.worthwhile_gain
            if (worthwhile or self._policy.tries_everything) and self._has_time_for(1):
                fitted, why = self.placer.fitted(setup, grow=True), "the cost model's placement"
                if self._try(Candidate(fitted, why, predicted, is_placement=True)):
                    self.candidates.placement_kept = True

    def _win_back_generation_speed(self) -> None:
        """If the fastest placement slows generation, try variants of it that may not."""
        if self._leader_slows_generation():
            fastest = self.leader
        elif self.trade_offs and not self.candidates.placement_kept:
            fastest = max(self.trade_offs, key=self.trade_offs.__getitem__)
        else:
            return
        for setup in self.placer.middle_grounds(fastest, self._inputs.start):
            candidate = Candidate(setup, "it may keep more of the generation speed")
            if self._has_time_for(1) and self._try(candidate):
                self.candidates.placement_kept = True
                if not self._leader_slows_generation():
                    return

    def _leader_slows_generation(self) -> bool:
        return self._judge.generation_gain(self.leader_trials) < _CLEARLY_SLOWER_GENERATION

    def _try_changes(self) -> list[Changes]:
        """Try candidates while there is time. Return the change that undoes each kept one."""
        undo_changes: list[Changes] = []
        while self._has_time_for(1) and (
            candidate := self.candidates.most_promising(self._situation)
        ):
            before = self.leader
            # A leader that only ties with the engine's defaults would fail confirmation, where it
            # must beat them. So the defaults win a tie, unless the leader is the starting setup.
            wins_ties = (
                candidate.setup == self._inputs.defaults_of(before) and before != self._inputs.start
            )
            if self._try(candidate, _TIE_WITH_DEFAULTS if wins_ties else None):
                undo_changes.append(before.changes_from(self.leader))
        return undo_changes

    def _drop_needless_changes(self, undo_changes: list[Changes]) -> None:
        """Go back to a default wherever a later change has made an earlier one unnecessary."""
        for undo in undo_changes:
            restores_defaults = all(value is None for value in undo.values())
            if restores_defaults and self._has_time_for(1):
                why = "checking whether it is as fast without this setting"
                self._try(Candidate(self.leader.changed(undo), why, 1.0), ALMOST_AS_FAST)

    def _has_time_for(self, trials: int, trial_seconds: float | None = None) -> bool:
        seconds = trials * (trial_seconds or self.leader_trials[-1].seconds)
        return self._search_log.has_time_for(seconds + self.reserve_seconds)

    def _try(self, candidate: Candidate, required_gain: float | None = None) -> bool:
        """Time the candidate and log the result. Return whether it became the leader."""
        self.candidates.mark_tried(candidate.setup.changes_from(self.leader))
        setup = self.placer.fitted(candidate.setup)
        if not (changes := setup.changes_from(self.leader)):
            return False
        # The engine card's gain is only a placeholder that sets the race's order. Without a
        # prediction, the step is not repeated for falling short of one, nor offered again later.
        predicted = None if ENGINE in changes else candidate.predicted
        candidate = replace(candidate, setup=setup, predicted=predicted)
        trials, (gain, outcome, detail) = self._time(
            candidate, required_gain or self._required_gain
        )
        self._search_log.record(
            Step(
                changes=changes,
                why=candidate.why,
                outcome=outcome,
                detail=detail,
                predicted=predicted,
                measured=gain,
            )
        )
        if gain and outcome == StepOutcome.KEPT:
            self._take_the_lead(trials, gain)
            return True
        if gain and outcome == StepOutcome.SLOWS_A_CLASS:
            self.trade_offs[setup] = self.gain * gain
        self.candidates.mark_rejected(changes, gain)
        return False

    def _time(self, candidate: Candidate, required_gain: float) -> tuple[list[Trial], Judgement]:
        """Run one trial of the candidate, and more if its result may be noise."""
        title = f"Trying {changes_text(candidate.setup.changes_from(self.leader))}"
        plan = self._plan_with_timeouts(self.leader_trials[0])
        trials = [self._search_log.run_trial(candidate.setup, plan, title)]
        result = self._judge.compare(self.leader_trials, trials, required_gain)
        if _is_far_below(result.gain, candidate.predicted) and self._has_time_for(1):
            trials = [self._search_log.run_trial(candidate.setup, plan, title)]
            result = self._judge.compare(self.leader_trials, trials, required_gain)
        # Between two placements that both beat the start clearly, a wrong choice costs little.
        is_low_stakes = candidate.is_placement and self.gain >= CLEAR_GAIN
        if _leads_narrowly(result, required_gain) and not is_low_stakes and self._has_time_for(2):
            # Both setups are timed again, in the opposite order.
            trials.append(self._search_log.run_trial(candidate.setup, plan, title))
            leader_again = self._search_log.run_trial(
                self.leader, self.plan, "Timing the fastest setup so far again"
            )
            self.leader_trials += [] if leader_again.failure else [leader_again]
            result = self._judge.compare(self.leader_trials, trials, required_gain)
        return trials, result

    def _take_the_lead(self, trials: list[Trial], gain: float) -> None:
        if gain < SLOWER_BELOW:  # The old leader was faster overall, but generated more slowly.
            self.trade_offs[self.leader] = self.gain
        self.candidates.mark_kept(
            self.leader, trials[0].setup, gain, self.projected_timings(trials[0])
        )
        self.leader_trials, self.gain = trials, self.gain * gain

    def _plan_with_timeouts(self, leader: Trial) -> Plan:
        """Return the race's plan, with limits that abandon a candidate far behind the leader."""
        limits = {}
        for name, replies in leader.replies.items():
            tokens = max(turn.max_tokens for task in self.plan.rounds[name][0] for turn in task)
            slowest = max(
                r.first_token_seconds + tokens * (r.token_seconds or r.seconds) for r in replies
            )
            limits[name] = _TIMEOUT_FACTOR * slowest + _TIMEOUT_MARGIN_SECONDS
        return replace(self.plan, limits=limits, load_limit=load_limit(leader))


def _is_far_below(measured: float | None, predicted: float | None) -> bool:
    return bool(measured and predicted and measured * _RETRY_FACTOR < predicted)


def _leads_narrowly(result: Judgement, required_gain: float) -> bool:
    if not result.gain or result.gain >= CLEAR_GAIN:
        return False
    return result.outcome == StepOutcome.KEPT or result.gain >= required_gain
