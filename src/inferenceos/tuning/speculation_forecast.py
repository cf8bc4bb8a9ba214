"""Simulates every speculation setting on the baseline's own answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from inferenceos.cards import ChosenBy, Situation
from inferenceos.cards.draft import Drafting, method_of
from inferenceos.cards.ngram import combines_methods
from inferenceos.errors import EngineFailure
from inferenceos.measure.quality.probes import force
from inferenceos.measure.runner import batch_curve
from inferenceos.measure.statistics import MINIMUM_GAIN
from inferenceos.measure.trial import Trial, figures_by_class
from inferenceos.models import Model
from inferenceos.prediction.cost import CURVE_SIZES, Curve, Objective, Shape
from inferenceos.prediction.siblings import ASSUMED_AGREEMENT, imagined_run, sibling_of
from inferenceos.prediction.speculation import (
    DraftRun,
    Forecast,
    Guess,
    PassCost,
    Simulator,
    Speculation,
    rank,
)
from inferenceos.setup import Value
from inferenceos.store.tune_result import Policy
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.offers import offered_changes
from inferenceos.tuning.search_log import SearchLog

_TOLERATED_LOSS = 0.98  # A class predicted to lose more would be shown slower, and veto.
_PAIRED_LOOKUPS = 10
_DRAFTERS_CANDIDATES = 10  # The engine's drafter weighs its best token against this many.
_WORTH_A_DOWNLOAD = 1.1


def pass_cost(trial: Trial, situation: Situation) -> PassCost:
    model = situation.model
    share = min(0.5, model.output_bytes / model.bytes_per_token)
    return PassCost(Curve(trial.batch_seconds), share, situation.computes_on_cpu)


@dataclass
class SpeculationForecaster:
    inputs: TuneInputs
    search_log: SearchLog
    policy: Policy
    objective: Objective
    observed: Trial
    """The plain setup on the search prompts, with its transcripts and batch-cost curve."""
    situation: Situation
    replays: list[Speculation] = field(default_factory=list)
    pays: bool = False
    untold: list[Mapping[str, Value]] = field(default_factory=list)
    """Settings that no replay can judge: heads that read the model's hidden state."""

    def __post_init__(self) -> None:
        self._simulator = Simulator(self.observed.transcripts)

    @property
    def has_trials(self) -> bool:
        return self.pays or bool(self.untold)

    def simulate(self) -> None:
        skipped = self.inputs.options.skipped_cards
        found, passed_over = offered_changes(self.situation, skipped, ChosenBy.SIMULATION)
        self.search_log.skip_all(passed_over)
        if self.objective.goal in ("latency", "memory"):
            for option in found:
                self.search_log.skip(
                    option.card.id, f"it cannot help the goal, {self.objective.goal}"
                )
            return
        for draft in self.inputs.drafts:
            if method_of(draft) == "draft-simple" and any(o.card.id == "draft" for o in found):
                self._force(draft)
        self.search_log.runner.dialogue.status(
            "Simulating speculation", self.search_log.seconds_left
        )
        for card, offer, _ in found:
            assert offer.value is not None
            changes = {card.id: offer.value}
            if self._can_replay(changes):
                self.replays.append(self._simulator.replay(changes))
            elif card.id != "draft" or Drafting.of(changes["draft"]).length is None:
                self.untold.append(changes)
        self.replays += self._pairs([each.changes for each in self.replays if each.draft])
        best = self._admissible(self.observed)
        # A replay is an estimate, not a hope like a card's, so less of it is needed.
        self.pays = bool(best) and best[0].gain >= min(self.policy.worthwhile_gain, MINIMUM_GAIN)
        for card_id in {option.card.id for option in found}:
            most = max(
                (each.gain for each in best if card_id in each.speculation.changes), default=1
            )
            self.search_log.skip(
                card_id, f"simulated: {most:.2f} times at best without slowing a class"
            )
        self._suggest_a_draft(best[0].gain if best else 1.0)

    def _can_replay(self, changes: Mapping[str, Value]) -> bool:
        if "draft" in changes and Drafting.of(changes["draft"]).path not in self._simulator.drafts:
            return False
        return changes.keys() <= {"ngram", "draft"}

    def _pairs(self, drafts: Sequence[Mapping[str, Value]]) -> list[Speculation]:
        if not drafts or not combines_methods(self.situation.build):
            return []
        ranked = self._ranked([each for each in self.replays if not each.draft], self.observed)
        best = [each.speculation.changes for each in ranked[:_PAIRED_LOOKUPS]]
        return [self._simulator.replay({**lookup, **draft}) for lookup in best for draft in drafts]

    def _force(self, draft: Model) -> None:
        """One load of the draft alone gives its guess at every place in the baseline's answers."""
        if not self.search_log.affords(self.observed.seconds / 2):
            self.search_log.skip("draft", "no time was left")
            return
        runner = self.search_log.runner
        runner.dialogue.status(
            f"Following the baseline's answers with {draft.name}", self.search_log.seconds_left
        )
        try:
            with runner.load(
                self.observed.setup.defaults().model_copy(update={"flags": ()}), model=draft
            ) as server:
                guesses, reading = [], []
                for each in self.observed.transcripts:
                    reading.append(server.read_seconds(each.prompt) / len(each.prompt))
                    guesses.append(
                        list(map(_guess, force(server, each.prompt, each.answer), each.answer))
                    )
                curve = Curve(batch_curve(server, CURVE_SIZES))
        except EngineFailure as error:
            self.search_log.skip("draft", f"{draft.name} does not run: {error}")
            return
        self._simulator.drafts[str(draft.path)] = DraftRun(guesses, curve, fmean(reading))

    def _suggest_a_draft(self, gain_without: float) -> None:
        sibling = sibling_of(self.inputs.model)
        if self.inputs.drafts or "draft" in self.inputs.options.skipped_cards or not sibling:
            return
        curve, transcripts = Curve(self.observed.batch_seconds), self.observed.transcripts
        self._simulator.drafts[sibling.name] = imagined_run(
            sibling, self.inputs.model, curve, transcripts
        )
        drafts = [{"draft": str(Drafting(sibling.name, length, 0))} for length in (1, 2, 3, 7)]
        imagined = [*map(self._simulator.replay, drafts), *self._pairs(drafts)]
        gain = self._ranked(imagined, self.observed)[0].gain / gain_without
        if gain >= _WORTH_A_DOWNLOAD:
            self.search_log.note(
                f"A GGUF of {sibling.name} as --draft is predicted to give a further {gain:.2f} "
                f"times, if it guesses {ASSUMED_AGREEMENT:.0%} of the tokens."
            )

    def _ranked(self, replays: Sequence[Speculation], trial: Trial) -> list[Forecast]:
        plain = figures_by_class(trial, self.observed)
        return rank(replays, plain, pass_cost(trial, self.situation), self.objective)

    def _admissible(self, trial: Trial) -> list[Forecast]:
        ranked = self._ranked(self.replays, trial) if trial.batch_seconds else []
        return [each for each in ranked if each.worst >= _TOLERATED_LOSS and each.gain > 1]

    def outlook(self, trial: Trial) -> Shape:
        best = self.forecasts(trial)
        return best[0].shape if best else figures_by_class(trial, self.observed)

    def forecasts(self, plain: Trial) -> list[Forecast]:
        """For the setup of `plain`, the best first."""
        return self._admissible(plain) if self.pays else []

    def forecast_for(self, changes: Mapping[str, Value], plain: Trial) -> Forecast:
        """On just the prompts that `plain` holds."""
        left = {name: len(replies) for name, replies in plain.replies.items()}
        places = []
        for place, transcript in enumerate(self.observed.transcripts):
            left[transcript.class_name] -= 1
            places += [place] if left[transcript.class_name] >= 0 else []
        return self._ranked([self._simulator.replay(changes, places)], plain)[0]


def _guess(likely: Mapping[int, float], token: int) -> Guess:
    top = sorted(likely.values(), reverse=True)[:_DRAFTERS_CANDIDATES]
    return Guess(likely.get(token) == top[0], top[0] / sum(top)) if top else Guess(False, 0.0)
