"""Tries one change at a time against the leader, which is the fastest setup so far.

The most promising changes go first, and the answers are kept short.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from statistics import geometric_mean
from typing import NamedTuple

from inferenceos.cards import ChosenBy, Situation, card_named
from inferenceos.errors import EngineFailure, Unsupported
from inferenceos.measure.effect import had_no_effect
from inferenceos.measure.experiment import MIN_CLASS_GAIN
from inferenceos.measure.pairing import require_same_requests, reusable_part
from inferenceos.measure.plan import Plan
from inferenceos.measure.trial import Trial, cost, figures_by_class
from inferenceos.prediction.cost import ClassSpeeds, CostModel, generation_penalty
from inferenceos.setup import ENGINE, Changes, Setup, changes_text
from inferenceos.store import Step, StepOutcome
from inferenceos.store.tune_result import Policy
from inferenceos.tuning.gpu_placement import CHOSEN_WITH_PLACEMENT, GpuPlacer
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.offers import applied, offered_changes, without_speculation
from inferenceos.tuning.pilot import load_limit
from inferenceos.tuning.search_hints import SearchHints
from inferenceos.tuning.search_log import SearchLog

_MIN_GAIN = 1.025  # A smaller gain counts as a tie, and the simpler setup stays.
_CLEAR_GAIN = 1.3  # A gain this large needs no second trial in the search.
_ALMOST_AS_FAST = 0.99
_TIE_WITH_DEFAULTS = 1 / _MIN_GAIN  # A setup that wins ties may even be this much slower.
_GENERATION_NOISE = 0.02
_CLEAR_PENALTY = 1.1  # At this penalty, generation is about 4% slower than before the race.
_RETRY_FACTOR = 2.0  # A trial is repeated if the predicted gain is this many times the measured.
_COST_MODEL_MARGIN = 1.1  # The cost model may underestimate a placement by this factor.
_ASSUMED_GAIN = 1.1  # A candidate with no predicted gain is ranked as if it had this one.
# A request is abandoned at this multiple of the leader's time, plus a margin for brief stalls.
_TIMEOUT_FACTOR, _TIMEOUT_MARGIN_SECONDS = 1.8, 0.5


@dataclass(frozen=True)
class _Candidate:
    setup: Setup
    why: str
    predicted: float | None = None
    reviewed: bool = False
    is_placement: bool = False


class _Judgement(NamedTuple):
    gain: float | None
    outcome: StepOutcome
    detail: str = ""


@dataclass
class Race:
    inputs: TuneInputs
    search_log: SearchLog
    policy: Policy
    plan: Plan
    costs: CostModel
    placer: GpuPlacer
    situation_of: Callable[[Trial], Situation]
    projected_speeds: Callable[[Trial], ClassSpeeds]
    """Projects a trial's speeds to full-length answers, with its best simulated speculation."""
    reserve_seconds: float
    """The time that the race must leave for the speculation trials."""
    hints: SearchHints
    leader_trials: list[Trial] = field(default_factory=list)
    """Trials of the best setup so far."""
    gain: float = 1.0
    """The leader's gain over the setup that the race started from."""
    trade_offs: dict[Setup, float] = field(default_factory=dict)
    """The setups that were faster overall but slowed a class, each with its total gain."""
    _tried: set[str] = field(default_factory=set)
    _placement_kept: bool = False
    _start_speeds: ClassSpeeds = field(default_factory=dict)
    _near_misses: list[Changes] = field(default_factory=list)
    """The changes that were not kept, but were at least almost as fast as the leader."""

    @property
    def best(self) -> Setup:
        return self.leader_trials[0].setup

    def run(self, first: Trial, first_plan: Plan) -> Setup:
        """Return the fastest setup found. `first` is the setup to beat, timed on `first_plan`."""
        self.leader_trials = [first]
        placements, passed_over = self.placer.candidates(
            self.situation_of(first),
            figures_by_class(first, first),
            self.costs.objective,
        )
        self.search_log.skip_all(passed_over)
        # `first` may not have sent the race's requests. It is still enough to tell whether there is
        # anything to try, before time is spent on timing the baseline again.
        if not (placements or self._next_candidate()) or not self._has_time_for(
            2, first.seconds / 3
        ):
            self.search_log.ran_out_of_time = bool(placements)
            self._log_what_was_not_tried()
            return first.setup
        leader = reusable_part(self.plan, first, first_plan, self.inputs.workload.is_users_own)
        if self.plan.batch_sizes or not leader:
            leader = self.search_log.trial(
                first.setup, self.plan, "Timing the baseline for the search"
            )
        self.leader_trials = [leader]
        if failure := self.leader_trials[0].failure:
            raise EngineFailure(failure)
        self._start_speeds = self.projected_speeds(leader)
        required_gain = max(_MIN_GAIN, self.policy.worthwhile_gain**0.5)
        self._try_placements(placements, required_gain)
        undo_changes: list[Changes] = []
        while self._has_time_for(1) and (candidate := self._next_candidate()):
            before = self.best
            # Confirmation requires any new setup to beat the engine's defaults. So once the leader
            # differs from the starting setup, the defaults need only tie with it.
            simpler = (
                candidate.setup == self.inputs.defaults_of(before) and before != self.inputs.start
            )
            if self._try_candidate(candidate, _TIE_WITH_DEFAULTS if simpler else required_gain):
                undo_changes.append(before.changes_from(self.best))
        self._log_what_was_not_tried()
        # A later change may have made an earlier one unnecessary. Try the leader without each
        # earlier change that had replaced a default.
        for undo in undo_changes[:-1]:
            if self._has_time_for(1) and all(value is None for value in undo.values()):
                self._try_candidate(
                    _Candidate(
                        self.best.changed(undo),
                        "checking whether it is as fast without this setting",
                        1.0,
                    ),
                    _ALMOST_AS_FAST,
                )
        return self.best

    def _try_placements(self, placements: list[tuple[Setup, float]], required_gain: float) -> None:
        """Try each GPU placement that is predicted to beat the leader's measured gain."""
        for setup, predicted in placements:
            worthwhile = predicted * _COST_MODEL_MARGIN / self.gain >= self.policy.worthwhile_gain
            if (worthwhile or self.policy.tries_everything) and self._has_time_for(1):
                setup = self.placer.fitted(setup, grow=True)
                why = "the cost model's placement"
                candidate = _Candidate(setup, why, predicted / self.gain, is_placement=True)
                self._placement_kept |= self._try_candidate(candidate, required_gain)
        if self._penalty(self.leader_trials) > _CLEAR_PENALTY:
            fastest = self.best
        elif not self._placement_kept and self.trade_offs:
            fastest = max(self.trade_offs, key=self.trade_offs.__getitem__)
        else:
            return
        for setup in self.placer.middle_grounds(fastest, self.inputs.start):
            candidate = _Candidate(setup, "it may keep more of the generation speed")
            if self._has_time_for(1) and self._try_candidate(candidate, required_gain):
                self._placement_kept = True
                if self._penalty(self.leader_trials) <= _CLEAR_PENALTY:
                    return

    def _penalty(self, trials: list[Trial]) -> float:
        if self.inputs.options.concurrency > 1:  # Each request gets only a share of the speed.
            return 1.0
        speeds = map(self.projected_speeds, trials)
        return min(
            generation_penalty(self._start_speeds, each, _GENERATION_NOISE) for each in speeds
        )

    def _has_time_for(self, trials: int, trial_seconds: float | None = None) -> bool:
        seconds = trials * (trial_seconds or self.leader_trials[-1].seconds)
        return self.search_log.has_time_for(seconds + self.reserve_seconds)

    def _next_candidate(self) -> _Candidate | None:
        """Pick a reviewed profile first, then a fix for a finding, then the highest gain."""

        def priority(candidate: _Candidate) -> tuple[bool, bool, float]:
            changes = candidate.setup.changes_from(self.best)
            earlier = self.search_log.earlier_gain(changes)
            # A gain that earlier tunes measured has twice the weight of the prediction.
            gain = geometric_mean(
                [candidate.predicted or _ASSUMED_GAIN, *([earlier] * 2 if earlier else [])]
            )
            return candidate.reviewed, any(card_id in self.hints.cards for card_id in changes), gain

        return max(self._candidates()[0], key=priority, default=None)

    def _candidates(self) -> tuple[list[_Candidate], dict[str, str]]:
        """Return the candidates still worth trying, and the reason for skipping other cards."""
        situation = self.situation_of(self.leader_trials[0])
        candidates = [*self._whole_setups(situation), *self._combinations(situation)]
        skipped = self.inputs.options.skipped_cards
        changes, passed_over = offered_changes(situation, skipped, ChosenBy.RACE)
        for card, offer, setup in changes:
            if setup.engine != self.best.engine and self._has_lost(setup):
                continue
            predicted = self.costs.gain(card, offer)
            is_placed = card.id in CHOSEN_WITH_PLACEMENT and self._placement_kept
            is_hinted = card.id in self.hints.cards and predicted >= _MIN_GAIN
            if self.policy.tries_everything or (
                (is_hinted or predicted >= self.policy.worthwhile_gain) and not is_placed
            ):
                candidates.append(_Candidate(setup, offer.why, predicted))
            elif is_placed:
                passed_over.setdefault(card.id, "chosen together with the GPU placement")
            else:
                best_gain = max(predicted - 1, 0)
                passed_over.setdefault(card.id, f"predicted to gain {best_gain:.0%} at most")
        # A change that was tried with no prediction, as in the pilot trials, is tried again only if
        # its result was too close to call.
        settled = {
            changes_text(step.changes)
            for step in self.search_log.steps
            if step.predicted is None and step.outcome != StepOutcome.TOO_CLOSE
        }
        done = {"", *self._tried, *settled}
        if self.inputs.start.engine == self.best.engine:  # The start leads, or has clearly lost.
            done.add(changes_text(self.inputs.start.changes_from(self.best)))
        untried = [
            each
            for each in candidates
            if changes_text(each.setup.changes_from(self.best)) not in done
        ]
        return untried, passed_over

    def _has_lost(self, setup: Setup) -> bool:
        """Return whether the setup is on the starting build, and the search has left that for good.

        A pilot trial says nothing of speculation, so two families that it found close still race.
        """
        build, leader = self.inputs.build_of(setup), self.inputs.build_of(self.best)
        lead = max(
            (step.measured or 1 for step in self.search_log.steps if ENGINE in step.changes),
            default=1,
        )
        is_rival = build.kind != leader.kind and build.capabilities.takes_flags
        return setup.engine == self.inputs.start.engine and not (is_rival and lead < _CLEAR_GAIN)

    def _whole_setups(self, situation: Situation) -> Iterator[_Candidate]:
        """Yield the complete setups to try: a reviewed profile, the defaults and the user's own."""
        # The first two are tried only while the race has kept no change, so its gain is still 1.
        if self.gain == 1 and (reviewed := self.hints.reviewed):
            yield _Candidate(without_speculation(reviewed), "a reviewed profile", reviewed=True)
        if self.gain == 1:
            yield _Candidate(self.inputs.defaults_of(self.best), "the engine's defaults")
        if self.inputs.users_own.settings and self.inputs.users_own != self.inputs.start:
            yield _Candidate(without_speculation(self.inputs.users_own), "your own flags")

    def _combinations(self, situation: Situation) -> Iterator[_Candidate]:
        """Yield pairs of near misses whose cards declare that they work together."""
        for one, other in itertools.permutations(self._near_misses, 2):
            partners = {partner for card_id in one for partner in card_named(card_id).combines_with}
            if partners & other.keys() and not one.keys() & other.keys():
                try:
                    yield _Candidate(
                        applied(situation, {**one, **other}), "these may work together", 1.03
                    )
                except Unsupported:
                    continue

    def _try_candidate(self, candidate: _Candidate, required_gain: float) -> bool:
        """Time the candidate and log the result. Return whether it became the leader."""
        self._tried.add(changes_text(candidate.setup.changes_from(self.best)))
        candidate = replace(candidate, setup=self.placer.fitted(candidate.setup))
        if not (changes := candidate.setup.changes_from(self.best)):
            return False
        title, plan = (
            f"Trying {changes_text(changes)}",
            self._plan_with_timeouts(self.leader_trials[0]),
        )
        trials = [self.search_log.trial(candidate.setup, plan, title)]
        gain, outcome, detail = self._judge(trials, required_gain)
        # An engine's predicted gain only puts it first in the race.
        predicted = None if ENGINE in changes else candidate.predicted
        if gain and predicted and gain * _RETRY_FACTOR < predicted and self._has_time_for(1):
            # A result this far below the prediction may be noise, so the trial is repeated once.
            trials = [self.search_log.trial(candidate.setup, plan, title)]
            gain, outcome, detail = self._judge(trials, required_gain)
        # Between two placements that both beat the start clearly, a wrong choice costs little.
        may_err = candidate.is_placement and self.gain >= _CLEAR_GAIN
        leads = gain and (outcome == StepOutcome.KEPT or gain >= required_gain)
        if gain and leads and gain < _CLEAR_GAIN and not may_err and self._has_time_for(2):
            # A small lead is often noise, so both setups are timed again, in the opposite order.
            trials.append(self.search_log.trial(candidate.setup, plan, title))
            leader_again = self.search_log.trial(self.best, self.plan, title)
            self.leader_trials += [] if leader_again.failure else [leader_again]
            gain, outcome, detail = self._judge(trials, required_gain)
        self.search_log.record(
            Step(
                changes=changes,
                why=candidate.why,
                outcome=outcome,
                verdict=detail,
                predicted=predicted,
                measured=gain,
            )
        )
        if gain and outcome == StepOutcome.SLOWS_A_CLASS:
            self.trade_offs[candidate.setup] = self.gain * gain
        if outcome != StepOutcome.KEPT:
            self._near_misses += [changes] if (gain or 0) >= _ALMOST_AS_FAST else []
            return False
        if gain and gain < MIN_CLASS_GAIN:  # The old leader was faster, but generated more slowly.
            self.trade_offs[self.best] = self.gain
        # Mark the reverse change as tried, since it has just lost.
        self._tried.add(changes_text(self.best.changes_from(candidate.setup)))
        self.leader_trials, self.gain = trials, self.gain * (gain or 1.0)
        self.costs = replace(self.costs, speeds=self.projected_speeds(trials[0]))
        self._allow_retries(changes)
        return True

    def _allow_retries(self, changes: Changes) -> None:
        """Let a rejected change be tried again if it depends on a card that just changed."""
        for step in self.search_log.steps:
            depends_on = {
                each for card_id in step.changes for each in card_named(card_id).recheck_after
            }
            if (
                step.outcome != StepOutcome.KEPT
                and depends_on & changes.keys()
                and step is not self.search_log.steps[-1]
            ):
                self._tried.discard(changes_text(step.changes))

    def _judge(self, trials: list[Trial], required_gain: float) -> _Judgement:
        """Compare a candidate's trials with the leader's."""
        if failure := next((trial.failure for trial in trials if trial.failure), None):
            return _Judgement(None, StepOutcome.FAILED, failure)
        require_same_requests(*self.leader_trials, *trials)
        old, new = (
            [self.projected_speeds(trial) for trial in side]
            for side in (self.leader_trials, trials)
        )
        # Noise can only slow a trial, so each setup is judged by its fastest trial.
        weights, goal = self.costs.objective.weights, self.costs.objective.goal
        before, after = (
            min(cost(trial, speeds, weights, goal) for trial, speeds in zip(*side, strict=True))
            for side in ((self.leader_trials, old), (trials, new))
        )
        gain = before / after
        worst_gain, name = min(
            (
                min(each[name].seconds for each in old) / min(each[name].seconds for each in new),
                name,
            )
            for name in old[0]
        )
        relief = self._penalty(self.leader_trials) / self._penalty(trials)
        if gain * relief < required_gain <= gain:
            return _Judgement(gain, StepOutcome.SLOWS_A_CLASS, "slows generation")
        if gain * relief < required_gain:
            return _Judgement(
                gain, StepOutcome.SLOWER if gain < MIN_CLASS_GAIN else StepOutcome.NO_GAIN
            )
        if had_no_effect(self.leader_trials[0], trials[0]):
            return _Judgement(gain, StepOutcome.NO_EFFECT)
        # A setup that restores the generation speed may give back part of the leader's gain.
        if worst_gain * max(1, relief) < MIN_CLASS_GAIN:
            return _Judgement(gain, StepOutcome.SLOWS_A_CLASS, f"slows {name}")
        return _Judgement(gain, StepOutcome.KEPT)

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

    def _log_what_was_not_tried(self) -> None:
        untried, passed_over = self._candidates()
        for candidate in untried:
            self.search_log.ran_out_of_time = True
            for card_id in candidate.setup.changes_from(self.best):
                self.search_log.skipped.pop(card_id, None)
                self.search_log.skip(card_id, "no time was left")
        self.search_log.skip_all(passed_over)
