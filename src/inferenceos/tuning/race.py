"""Tries the offered changes one at a time, best first, on short requests."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from statistics import geometric_mean
from typing import NamedTuple

from inferenceos.cards import ChosenBy, Situation, card_named
from inferenceos.errors import EngineFailure, Unsupported
from inferenceos.measure.effect import had_no_effect
from inferenceos.measure.experiment import CLASS_LOSS
from inferenceos.measure.pairing import part_for, require_same_requests
from inferenceos.measure.plan import Plan
from inferenceos.measure.trial import Trial, cost, figures_by_class
from inferenceos.prediction.cost import CostModel, Shape
from inferenceos.setup import Changes, Setup, changes_text
from inferenceos.store import Step, StepOutcome
from inferenceos.store.tune_result import Policy
from inferenceos.tuning.gpu_placement import SOLVED_TOO, GpuPlacer
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.offers import applied, offered_changes, without_speculation
from inferenceos.tuning.pilot import load_limit
from inferenceos.tuning.search_hints import SearchHints
from inferenceos.tuning.search_log import SearchLog

_LEAST_GAIN = 1.025  # Below this a change is a tie, and the simpler setup stays.
_PLAIN_GAIN = 1.3  # Above this one trial is evidence enough for the search.
_NEARLY = 0.99
_TIE = 1 / _LEAST_GAIN
_SURPRISE = 2.0
_MODEL_ERROR = 1.1
# A request is abandoned at this multiple of the leader's time, plus room for a hiccup.
_LOSER_FACTOR, _HICCUP_SECONDS = 1.8, 0.5


@dataclass(frozen=True)
class _Entry:
    setup: Setup
    why: str
    predicted: float | None = None
    reviewed: bool = False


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
    outlook: Callable[[Trial], Shape]
    """A trial's speeds at full length, with the speculation that would suit it best."""
    reserve_seconds: float
    hints: SearchHints
    leaders: list[Trial] = field(default_factory=list)
    """Trials of the best setup so far."""
    gain: float = 1.0
    trade_offs: dict[Setup, float] = field(default_factory=dict)
    """Setups that were faster overall but slowed a class, with their whole gain."""
    _tried: set[str] = field(default_factory=set)
    _placed: bool = False
    _near_misses: list[Changes] = field(default_factory=list)

    @property
    def best(self) -> Setup:
        return self.leaders[0].setup

    def run(self, first: Trial, sent: Plan) -> Setup:
        """`first` is a trial of the setup to beat, which was sent the requests of `sent`."""
        self.leaders = [first]
        placements, passed_over = self.placer.candidates(
            self.situation_of(first),
            figures_by_class(first, first),
            self.costs.objective,
        )
        self.search_log.skip_all(passed_over)
        # `first` may have sent other requests, but it says whether there is anything to race.
        if not (placements or self._next()) or not self._affords(2, first.seconds / 3):
            self.search_log.ran_out = bool(placements)
            self._log_what_was_not_tried()
            return first.setup
        leader = part_for(self.plan, first, sent, self.inputs.workload.is_users_own)
        if self.plan.batch_sizes or not leader:
            leader = self.search_log.trial(first.setup, self.plan, "Timing the setup to beat")
        self.leaders = [leader]
        if failure := self.leaders[0].failure:
            raise EngineFailure(failure)
        needed = max(_LEAST_GAIN, self.policy.worthwhile_gain**0.5)
        self._place(placements, needed)
        kept: list[Changes] = []
        while self._affords(1) and (entry := self._next()):
            before = self.best
            # Once something must change, the defaults win a tie: confirmation would demand it.
            simpler = entry.setup == self.inputs.defaults_of(before) and before != self.inputs.start
            if self._challenge(entry, _TIE if simpler else needed):
                kept.append(before.changes_from(self.best))
        self._log_what_was_not_tried()
        # A later change may have taken over an earlier one's work.
        for undo in kept[:-1]:
            if self._affords(1) and all(value is None for value in undo.values()):
                self._challenge(
                    _Entry(self.best.changed(undo), "does it pull its weight?", 1.0), _NEARLY
                )
        return self.best

    def _place(self, placements: list[tuple[Setup, float]], needed: float) -> None:
        """A runner-up gets a load only if it could beat what the leader has delivered."""
        for setup, predicted in placements:
            worthwhile = predicted * _MODEL_ERROR / self.gain >= self.policy.worthwhile_gain
            if (worthwhile or self.policy.tries_everything) and self._affords(1):
                setup = self.placer.fitted(setup, grow=True)
                entry = _Entry(setup, "the cost model's placement", predicted / self.gain)
                self._placed |= self._challenge(entry, needed)

    def _affords(self, trials: int, each: float | None = None) -> bool:
        seconds = trials * (each or self.leaders[-1].seconds)
        return self.search_log.affords(seconds + self.reserve_seconds)

    def _next(self) -> _Entry | None:
        def promise(entry: _Entry) -> tuple[bool, bool, float]:
            changes = entry.setup.changes_from(self.best)
            earlier = self.search_log.earlier_gain(changes)
            gain = geometric_mean([entry.predicted or 1.1, *([earlier] * 2 if earlier else [])])
            return entry.reviewed, any(card_id in self.hints.cards for card_id in changes), gain

        return max(self._entries()[0], key=promise, default=None)

    def _entries(self) -> tuple[list[_Entry], dict[str, str]]:
        """List what is still worth trying, and why each of the other cards is not."""
        situation = self.situation_of(self.leaders[0])
        entries = [*self._whole_setups(situation), *self._combinations(situation)]
        skipped = self.inputs.options.skipped_cards
        changes, passed_over = offered_changes(situation, skipped, ChosenBy.RACE)
        for card, offer, setup in changes:
            if setup.engine == self.inputs.start.engine != self.best.engine:
                continue  # The search has already found a faster build than that one.
            predicted = self.costs.gain(card, offer)
            is_placed = card.id in SOLVED_TOO and self._placed
            is_hinted = card.id in self.hints.cards and predicted >= _LEAST_GAIN
            if self.policy.tries_everything or (
                (is_hinted or predicted >= self.policy.worthwhile_gain) and not is_placed
            ):
                entries.append(_Entry(setup, offer.why, predicted))
            elif is_placed:
                passed_over.setdefault(card.id, "solved together with the placement")
            else:
                most = max(predicted - 1, 0)
                passed_over.setdefault(card.id, f"predicted to gain {most:.0%} at most")
        settled = {
            changes_text(step.changes)
            for step in self.search_log.steps
            if step.predicted is None and step.outcome != StepOutcome.TOO_CLOSE
        }
        done = {"", *self._tried, *settled}
        untried = [e for e in entries if changes_text(e.setup.changes_from(self.best)) not in done]
        return untried, passed_over

    def _whole_setups(self, situation: Situation) -> Iterator[_Entry]:
        """The defaults, and the user's own flags, are candidates like any other."""
        if self.gain == 1 and (reviewed := self.hints.reviewed):
            yield _Entry(without_speculation(reviewed), "a reviewed profile", reviewed=True)
        if self.gain == 1:
            yield _Entry(self.inputs.defaults_of(self.best), "the engine's defaults")
        if self.inputs.users_own.settings and self.inputs.users_own != self.inputs.start:
            yield _Entry(without_speculation(self.inputs.users_own), "your own flags")

    def _combinations(self, situation: Situation) -> Iterator[_Entry]:
        """Pairs that the cards declare, of changes that fell just short alone."""
        for one, other in itertools.permutations(self._near_misses, 2):
            partners = {partner for card_id in one for partner in card_named(card_id).combines_with}
            if partners & other.keys() and not one.keys() & other.keys():
                try:
                    yield _Entry(
                        applied(situation, {**one, **other}), "these may work together", 1.03
                    )
                except Unsupported:
                    continue

    def _challenge(self, entry: _Entry, needed: float) -> bool:
        self._tried.add(changes_text(entry.setup.changes_from(self.best)))
        entry = replace(entry, setup=self.placer.fitted(entry.setup))
        if not (changes := entry.setup.changes_from(self.best)):
            return False
        title, plan = f"Trying {changes_text(changes)}", self._plan_against(self.leaders[0])
        trials = [self.search_log.trial(entry.setup, plan, title)]
        gain, outcome, detail = self._judge(trials, needed)
        if gain and gain * _SURPRISE < (entry.predicted or 0) and self._affords(1):
            # So far below the arithmetic, the machine may have stumbled. It gets one more turn.
            trials = [self.search_log.trial(entry.setup, plan, title)]
            gain, outcome, detail = self._judge(trials, needed)
        if gain and needed <= gain < _PLAIN_GAIN and self._affords(2):
            # A small lead is often noise, so both run again, the other way round.
            trials.append(self.search_log.trial(entry.setup, plan, title))
            again = self.search_log.trial(self.best, self.plan, title)
            self.leaders += [] if again.failure else [again]
            gain, outcome, detail = self._judge(trials, needed)
        self.search_log.record(
            Step(
                changes=changes,
                why=entry.why,
                outcome=outcome,
                verdict=detail,
                predicted=entry.predicted,
                measured=gain,
            )
        )
        if gain and outcome == StepOutcome.SLOWS_A_CLASS:
            self.trade_offs[entry.setup] = self.gain * gain
        if outcome != StepOutcome.KEPT:
            self._near_misses += [changes] if (gain or 0) >= _NEARLY else []
            return False
        self._tried.add(changes_text(self.best.changes_from(entry.setup)))  # Its undoing.
        self.leaders, self.gain = trials, self.gain * (gain or 1.0)
        self.costs = replace(self.costs, shape=self.outlook(trials[0]))
        self._reopen(changes)
        return True

    def _reopen(self, changes: Changes) -> None:
        """Cards whose inputs just changed may be tried again."""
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

    def _judge(self, trials: list[Trial], needed: float) -> _Judgement:
        if failure := next((trial.failure for trial in trials if trial.failure), None):
            return _Judgement(None, StepOutcome.FAILED, failure)
        require_same_requests(*self.leaders, *trials)
        old, new = ([self.outlook(trial) for trial in side] for side in (self.leaders, trials))
        # Disturbances only ever slow a trial, so each side is judged by its best.
        weights, goal = self.costs.objective.weights, self.costs.objective.goal
        before, after = (
            min(cost(trial, shape, weights, goal) for trial, shape in zip(*side, strict=True))
            for side in ((self.leaders, old), (trials, new))
        )
        gain = before / after
        worst, name = min(
            (
                min(each[name].seconds for each in old) / min(each[name].seconds for each in new),
                name,
            )
            for name in old[0]
        )
        if gain < needed:
            return _Judgement(
                gain, StepOutcome.SLOWER if gain < CLASS_LOSS else StepOutcome.NO_GAIN
            )
        if had_no_effect(self.leaders[0], trials[0]):
            return _Judgement(gain, StepOutcome.NO_EFFECT)
        if worst < CLASS_LOSS:
            return _Judgement(gain, StepOutcome.SLOWS_A_CLASS, f"slows {name}")
        return _Judgement(gain, StepOutcome.KEPT)

    def _plan_against(self, leader: Trial) -> Plan:
        limits = {}
        for name, replies in leader.replies.items():
            tokens = max(turn.max_tokens for task in self.plan.rounds[name][0] for turn in task)
            slowest = max(
                r.first_token_seconds + tokens * (r.token_seconds or r.seconds) for r in replies
            )
            limits[name] = _LOSER_FACTOR * slowest + _HICCUP_SECONDS
        return replace(self.plan, limits=limits, load_limit=load_limit(leader))

    def _log_what_was_not_tried(self) -> None:
        untried, passed_over = self._entries()
        for entry in untried:
            self.search_log.ran_out = True
            for card_id in entry.setup.changes_from(self.best):
                self.search_log.skipped.pop(card_id, None)
                self.search_log.skip(card_id, "no time was left")
        self.search_log.skip_all(passed_over)
