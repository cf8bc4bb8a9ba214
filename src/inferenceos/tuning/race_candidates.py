"""Decides which change the race tries next, and remembers those that it has tried."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import geometric_mean

from inferenceos.cards import ChosenBy, Situation, card_named
from inferenceos.errors import Unsupported
from inferenceos.prediction.cost import ClassTimings, CostModel
from inferenceos.setup import ENGINE, Changes, Setup, changes_text
from inferenceos.store import StepOutcome
from inferenceos.store.tune_result import Policy
from inferenceos.tuning.gpu_placement import CHOSEN_WITH_PLACEMENT
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.offers import applied, offered_changes, without_speculation
from inferenceos.tuning.search_hints import SearchHints
from inferenceos.tuning.search_log import SearchLog

MIN_RACE_GAIN = 1.025  # A smaller gain counts as a tie, which the leader normally wins.
CLEAR_GAIN = 1.3  # A smaller lead may be noise, so both setups are timed again.
ALMOST_AS_FAST = 0.99
_ASSUMED_GAIN = 1.1  # A candidate with no predicted gain is ranked as if it had this one.
_COMBINATION_GAIN = 1.03
# Once the race has gained this much, a further change must promise twice the usual gain. The user
# would otherwise wait minutes more for a few percent.
_HUGE_GAIN = 2.0


@dataclass(frozen=True)
class Candidate:
    setup: Setup
    why: str
    predicted: float | None = None
    reviewed: bool = False
    is_placement: bool = False


@dataclass
class RaceCandidates:
    """The changes that the race can still try. Each `situation` argument is the leader's."""

    inputs: TuneInputs
    search_log: SearchLog
    policy: Policy
    hints: SearchHints
    costs: CostModel
    """The cost model at the leader's speeds."""
    placement_kept: bool = False
    _leader_gain: float = 1.0
    _leader_changed: bool = False
    _tried: set[str] = field(default_factory=set)
    _near_misses: list[Changes] = field(default_factory=list)
    """The changes that were not kept, but were at least almost as fast as the leader."""

    def most_promising(self, situation: Situation) -> Candidate | None:
        """Pick a reviewed profile first, then a fix for a finding, then the highest gain."""

        def priority(candidate: Candidate) -> tuple[bool, bool, float]:
            changes = candidate.setup.changes_from(situation.setup)
            earlier = self.search_log.earlier_gain(changes)
            # A gain that earlier tunes measured has twice the weight of the prediction.
            gain = geometric_mean(
                [candidate.predicted or _ASSUMED_GAIN, *([earlier] * 2 if earlier else [])]
            )
            return candidate.reviewed, any(card_id in self.hints.cards for card_id in changes), gain

        return max(self._remaining(situation)[0], key=priority, default=None)

    def mark_tried(self, changes: Changes) -> None:
        self._tried.add(changes_text(changes))

    def mark_rejected(self, changes: Changes, gain: float | None) -> None:
        if gain and gain >= ALMOST_AS_FAST:
            self._near_misses.append(changes)

    def mark_kept(self, old: Setup, new: Setup, gain: float, new_timings: ClassTimings) -> None:
        self._leader_changed, self._leader_gain = True, self._leader_gain * gain
        self.costs = replace(self.costs, timings=new_timings)
        self.mark_tried(old.changes_from(new))  # Do not go back to the leader that just lost.
        # A rejected change gets another try if it depends on a card that has just changed.
        for step in self.search_log.steps:
            depends_on = {each for key in step.changes for each in card_named(key).recheck_after}
            if step.outcome != StepOutcome.KEPT and depends_on & new.changes_from(old).keys():
                self._tried.discard(changes_text(step.changes))

    def log_what_was_not_tried(self, situation: Situation) -> None:
        untried, passed_over = self._remaining(situation)
        for candidate in untried:
            self.search_log.ran_out_of_time = True
            for card_id in candidate.setup.changes_from(situation.setup):
                self.search_log.skipped.pop(card_id, None)
                self.search_log.skip(card_id, "no time was left")
        self.search_log.skip_all(passed_over)

    def _remaining(self, situation: Situation) -> tuple[list[Candidate], dict[str, str]]:
        """Return the candidates still worth trying, and the reason for skipping other cards."""
        leader = situation.setup
        offered, passed_over = self._offered_by_cards(situation)
        candidates = [*self._whole_setups(leader), *self._combinations(situation), *offered]
        done = self._tried | self._settled_changes(leader)
        untried = [
            each
            for each in candidates
            if (changes := changes_text(each.setup.changes_from(leader))) and changes not in done
        ]
        return untried, passed_over

    def _settled_changes(self, leader: Setup) -> set[str]:
        # Steps with no prediction (pilot trials, changes of engine and whole setups) are not
        # repeated, unless they were too close to call.
        settled = {
            changes_text(step.changes)
            for step in self.search_log.steps
            if step.predicted is None and step.outcome != StepOutcome.TOO_CLOSE
        }
        # Do not go back to the starting setup on the same engine. It is the leader, or has lost in
        # a pilot trial or in the race. Its speculation settings, if any, are timed after the race.
        if self.inputs.start.engine == leader.engine:
            settled.add(changes_text(self.inputs.start.changes_from(leader)))
        return settled

    def _offered_by_cards(self, situation: Situation) -> tuple[list[Candidate], dict[str, str]]:
        skipped, candidates, small_gains = self.inputs.options.skipped_cards, [], dict[str, float]()
        changes, passed_over = offered_changes(situation, skipped, ChosenBy.RACE)
        enough = 1 + (self.policy.worthwhile_gain - 1) * (
            2 if self._leader_gain >= _HUGE_GAIN else 1
        )
        for card, offer, setup in changes:
            if self._returns_to_beaten_engine(setup, situation.setup):
                continue
            predicted = self.costs.gain(card, offer)
            chosen_with_placement = card.id in CHOSEN_WITH_PLACEMENT and self.placement_kept
            is_hinted = card.id in self.hints.cards and predicted >= MIN_RACE_GAIN
            is_worthwhile = is_hinted or predicted >= enough
            if self.policy.tries_everything or (is_worthwhile and not chosen_with_placement):
                candidates.append(Candidate(setup, offer.why, predicted))
            elif chosen_with_placement:
                passed_over.setdefault(card.id, "chosen together with the GPU placement")
            else:
                small_gains[card.id] = max(predicted - 1, small_gains.get(card.id, 0))
        for card_id, gain in small_gains.items():
            passed_over.setdefault(card_id, f"predicted to gain {gain:.0%} at most")
        return candidates, passed_over

    def _returns_to_beaten_engine(self, setup: Setup, leader: Setup) -> bool:
        """Return whether the setup goes back to the starting engine, after another has beaten it.

        There is one exception. The starting engine still races if it takes flags, is not of the
        leader's kind, and lost narrowly, since the pilot did not count its gain from speculation.
        """
        if setup.engine == leader.engine or setup.engine != self.inputs.start.engine:
            return False
        build = self.inputs.build_of(setup)
        is_other_kind = build.kind != self.inputs.build_of(leader).kind
        gains = (step.measured or 1 for step in self.search_log.steps if ENGINE in step.changes)
        lost_narrowly = max(gains, default=1) < CLEAR_GAIN
        return not (is_other_kind and build.capabilities.takes_flags and lost_narrowly)

    def _whole_setups(self, leader: Setup) -> Iterator[Candidate]:
        """Yield the complete setups to try: a reviewed profile, the defaults and the user's own."""
        if not self._leader_changed:  # Later, these would discard the changes that were kept.
            if reviewed := self.hints.reviewed:
                yield Candidate(without_speculation(reviewed), "a reviewed profile", reviewed=True)
            yield Candidate(self.inputs.defaults_of(leader), "the engine's defaults")
        if self.inputs.users_own.settings and self.inputs.users_own != self.inputs.start:
            yield Candidate(without_speculation(self.inputs.users_own), "your own flags")

    def _combinations(self, situation: Situation) -> Iterator[Candidate]:
        """Yield pairs of near misses whose cards declare that they work together."""
        for one, other in itertools.permutations(self._near_misses, 2):
            partners = {partner for card_id in one for partner in card_named(card_id).combines_with}
            if partners & other.keys() and not one.keys() & other.keys():
                with contextlib.suppress(Unsupported):
                    both = applied(situation, {**one, **other})
                    yield Candidate(both, "these may work together", _COMBINATION_GAIN)
