"""Tries the offered changes one at a time, best first, on short requests."""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from statistics import geometric_mean

from inferenceos.cards import ChosenBy, Situation, card_named
from inferenceos.errors import EngineFailure, Unsupported
from inferenceos.measure.effect import NO_EFFECT, idle_cards
from inferenceos.measure.experiment import CLASS_LOSS
from inferenceos.measure.pairing import part_for, require_same_requests
from inferenceos.measure.plan import Plan
from inferenceos.measure.trial import Trial, cost, figures_by_class
from inferenceos.prediction.cost import CostModel, Shape
from inferenceos.setup import Changes, Setup, changes_text
from inferenceos.store import Step
from inferenceos.tuning.bench import Bench
from inferenceos.tuning.ledger import Ledger
from inferenceos.tuning.options import applied, options, without_speculation
from inferenceos.tuning.placer import SOLVED_TOO, Placer
from inferenceos.tuning.policy import Policy
from inferenceos.tuning.scout import TOO_CLOSE, load_limit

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


@dataclass
class Race:
    bench: Bench
    ledger: Ledger
    policy: Policy
    plan: Plan
    costs: CostModel
    placer: Placer
    situation_of: Callable[[Trial], Situation]
    outlook: Callable[[Trial], Shape]
    """A trial's speeds at full length, with the speculation that would suit it best."""
    reserve_seconds: float
    leads: Collection[str] = ()
    """Cards that a finding names, which go first."""
    reviewed: Setup | None = None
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
        placements = self.placer.candidates(
            self.situation_of(first),
            figures_by_class(first, first),
            self.costs.objective,
            self.ledger.skip,
        )
        # `first` may have sent other requests, but it says whether there is anything to race.
        if not (placements or self._next()) or not self._affords(2, first.seconds / 3):
            self.ledger.ran_out = bool(placements)
            self._skip_the_rest()
            return first.setup
        leader = part_for(self.plan, first, sent, self.bench.workload.is_users_own)
        if self.plan.batch_sizes or not leader:
            leader = self.ledger.trial(first.setup, self.plan, "Timing the setup to beat")
        self.leaders = [leader]
        if failure := self.leaders[0].failure:
            raise EngineFailure(failure)
        needed = max(_LEAST_GAIN, self.policy.worthwhile_gain**0.5)
        self._place(placements, needed)
        kept: list[Changes] = []
        while self._affords(1) and (entry := self._next()):
            before = self.best
            # Once something must change, the defaults win a tie: confirmation would demand it.
            simpler = entry.setup == self.bench.defaults_of(before) and before != self.bench.start
            if self._challenge(entry, _TIE if simpler else needed):
                kept.append(before.changes_from(self.best))
        self._skip_the_rest()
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
        return self.ledger.affords(seconds + self.reserve_seconds)

    def _next(self) -> _Entry | None:
        def promise(entry: _Entry) -> tuple[bool, bool, float]:
            changes = entry.setup.changes_from(self.best)
            earlier = self.ledger.earlier_gain(changes)
            gain = geometric_mean([entry.predicted or 1.1, *([earlier] * 2 if earlier else [])])
            return entry.reviewed, any(card_id in self.leads for card_id in changes), gain

        return max(self._entries(), key=promise, default=None)

    def _entries(self) -> Iterator[_Entry]:
        situation = self.situation_of(self.leaders[0])
        entries = list(self._whole_setups(situation)) + list(self._combinations(situation))
        for option in options(situation, self.bench.skipped, ChosenBy.RACE, self.ledger.skip):
            if option.setup.engine == self.bench.start.engine != self.best.engine:
                continue  # The search has left that build behind.
            predicted = self.costs.gain(option.card, option.offer)
            solved = option.card.id in SOLVED_TOO and self._placed
            named = option.card.id in self.leads and predicted >= _LEAST_GAIN
            if self.policy.tries_everything or (
                (named or predicted >= self.policy.worthwhile_gain) and not solved
            ):
                entries.append(_Entry(option.setup, option.offer.why, predicted))
            elif solved:
                self.ledger.skip(option.card.id, "solved together with the placement")
            else:
                self.ledger.skip(
                    option.card.id, f"predicted to gain {max(predicted - 1, 0):.0%} at most"
                )
        settled = {
            changes_text(step.changes)
            for step in self.ledger.steps
            if step.predicted is None and step.verdict != TOO_CLOSE
        }
        for entry in entries:
            key = changes_text(entry.setup.changes_from(self.best))
            if key and key not in self._tried and key not in settled:
                yield entry

    def _whole_setups(self, situation: Situation) -> Iterator[_Entry]:
        """The defaults, and the user's own flags, are candidates like any other."""
        if self.gain == 1 and self.reviewed:
            yield _Entry(without_speculation(self.reviewed), "a reviewed profile", reviewed=True)
        if self.gain == 1:
            yield _Entry(self.bench.defaults_of(self.best), "the engine's defaults")
        if self.bench.users_own.settings and self.bench.users_own != self.bench.start:
            yield _Entry(without_speculation(self.bench.users_own), "your own flags")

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
        trials = [self.ledger.trial(entry.setup, plan, title)]
        gain, verdict = self._judge(trials, needed)
        if gain and gain * _SURPRISE < (entry.predicted or 0) and self._affords(1):
            # So far below the arithmetic, the machine may have stumbled. It gets one more turn.
            trials = [self.ledger.trial(entry.setup, plan, title)]
            gain, verdict = self._judge(trials, needed)
        if gain and needed <= gain < _PLAIN_GAIN and self._affords(2):
            # A small lead is often noise, so both run again, the other way round.
            trials.append(self.ledger.trial(entry.setup, plan, title))
            again = self.ledger.trial(self.best, self.plan, title)
            self.leaders += [] if again.failure else [again]
            gain, verdict = self._judge(trials, needed)
        self.ledger.record(
            Step(
                changes=changes,
                why=entry.why,
                verdict=verdict,
                predicted=entry.predicted,
                measured=gain,
            )
        )
        if gain and verdict.startswith("slows"):
            self.trade_offs[entry.setup] = self.gain * gain
        if verdict != "kept":
            self._near_misses += [changes] if (gain or 0) >= _NEARLY else []
            return False
        self._tried.add(changes_text(self.best.changes_from(entry.setup)))  # Its undoing.
        self.leaders, self.gain = trials, self.gain * (gain or 1.0)
        self.costs = replace(self.costs, shape=self.outlook(trials[0]))
        self._reopen(changes)
        return True

    def _reopen(self, changes: Changes) -> None:
        """Cards whose inputs just changed may be tried again."""
        for step in self.ledger.steps:
            inputs = {
                each for card_id in step.changes for each in card_named(card_id).recheck_after
            }
            if (
                step.verdict != "kept"
                and inputs & changes.keys()
                and step is not self.ledger.steps[-1]
            ):
                self._tried.discard(changes_text(step.changes))

    def _judge(self, trials: list[Trial], needed: float) -> tuple[float | None, str]:
        if failure := next((trial.failure for trial in trials if trial.failure), None):
            return None, failure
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
            return gain, "slower" if gain < CLASS_LOSS else "no gain"
        if idle_cards(self.leaders[:1], trials[:1]):
            return gain, NO_EFFECT
        return gain, f"slows {name}" if worst < CLASS_LOSS else "kept"

    def _plan_against(self, leader: Trial) -> Plan:
        limits = {}
        for name, replies in leader.replies.items():
            tokens = max(turn.max_tokens for task in self.plan.rounds[name][0] for turn in task)
            slowest = max(
                r.first_token_seconds + tokens * (r.token_seconds or r.seconds) for r in replies
            )
            limits[name] = _LOSER_FACTOR * slowest + _HICCUP_SECONDS
        return replace(self.plan, limits=limits, load_limit=load_limit(leader))

    def _skip_the_rest(self) -> None:
        for entry in self._entries():
            self.ledger.ran_out = True
            for card_id in entry.setup.changes_from(self.best):
                self.ledger.skipped.pop(card_id, None)
                self.ledger.skip(card_id, "no time was left")
