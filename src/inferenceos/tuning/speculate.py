"""Chooses speculation by simulation, and spends loads only on the best few settings."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, geometric_mean
from typing import NamedTuple

from inferenceos.cards import ChosenBy, Situation
from inferenceos.cards.draft import Drafting, method_of
from inferenceos.cards.ngram import combines_methods
from inferenceos.errors import EngineFailure, Unsupported
from inferenceos.measure.experiment import CLASS_LOSS
from inferenceos.measure.lab import batch_curve
from inferenceos.measure.plan import Plan
from inferenceos.measure.quality.probes import force
from inferenceos.measure.trial import Trial, figures_by_class
from inferenceos.models import Model
from inferenceos.prediction.cost import CURVE_SIZES, Curve, Objective, Shape, worst_class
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
from inferenceos.setup import Setup, Value, changes_text
from inferenceos.store import Step
from inferenceos.tuning.bench import Bench
from inferenceos.tuning.ledger import Ledger
from inferenceos.tuning.options import applied, options, without_speculation
from inferenceos.tuning.policy import Policy
from inferenceos.tuning.scout import load_limit

_TOLERATED_LOSS = 0.985  # A class predicted to lose more would be shown slower, and veto.
_CAUTIOUS_LOSS = 0.998
_PAIRED_LOOKUPS = 10
_DRAFTERS_CANDIDATES = 10  # The engine's drafter weighs its best token against this many.
_SHORTLIST = 40
_WORTH_A_DOWNLOAD = 1.1


class Choice(NamedTuple):
    setup: Setup
    gain: float


def pass_cost(trial: Trial, situation: Situation) -> PassCost:
    model = situation.model
    share = min(0.5, model.output_bytes / model.bytes_per_token)
    return PassCost(Curve(trial.batch_seconds), share, situation.computes_on_cpu)


@dataclass
class Speculator:
    bench: Bench
    ledger: Ledger
    policy: Policy
    objective: Objective
    observed: Trial
    """The plain setup on the search prompts, with its transcripts and batch-cost curve."""
    situation: Situation
    replays: list[Speculation] = field(default_factory=list)
    shortlist: list[Speculation] = field(default_factory=list)
    _untold: list[Mapping[str, Value]] = field(default_factory=list)
    """Settings that no replay can judge: heads that read the model's hidden state."""

    def __post_init__(self) -> None:
        self._simulator = Simulator(self.observed.transcripts)

    @property
    def has_trials(self) -> bool:
        return bool(self.shortlist or self._untold)

    def simulate(self) -> None:
        found = list(
            options(self.situation, self.bench.skipped, ChosenBy.SIMULATION, self.ledger.skip)
        )
        if self.objective.goal != "speed":
            for option in found:
                self.ledger.skip(option.card.id, f"it cannot help the goal, {self.objective.goal}")
            return
        for draft in self.bench.drafts:
            if method_of(draft) == "draft-simple" and any(o.card.id == "draft" for o in found):
                self._force(draft)
        self.ledger.lab.dialogue.status("Simulating speculation", self.ledger.seconds_left)
        for card, offer, _ in found:
            changes = {
                card.id: str(offer.value) if card.id != "draft_heads" else int(offer.value or 0)
            }
            if self._can_replay(changes):
                self.replays.append(self._simulator.replay(changes))
            elif card.id != "draft" or Drafting.of(changes["draft"]).length is None:
                self._untold.append(changes)
        self.replays += self._pairs([each.changes for each in self.replays if each.draft])
        best = self._admissible(self.observed)
        if best and (best[0].gain >= self.policy.worthwhile_gain or self.policy.tries_everything):
            self.shortlist = [each.speculation for each in best[:_SHORTLIST]]
        for card_id in {option.card.id for option in found}:
            most = max(
                (each.gain for each in best if card_id in each.speculation.changes), default=1
            )
            self.ledger.skip(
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
        if not self.ledger.affords(self.observed.seconds / 2):
            self.ledger.skip("draft", "no time was left")
            return
        lab = self.ledger.lab
        lab.dialogue.status(
            f"Following the baseline's answers with {draft.name}", self.ledger.seconds_left
        )
        try:
            with lab.load(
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
            self.ledger.skip("draft", f"{draft.name} does not run: {error}")
            return
        self._simulator.drafts[str(draft.path)] = DraftRun(guesses, curve, fmean(reading))

    def _suggest_a_draft(self, gain_without: float) -> None:
        sibling = sibling_of(self.bench.model)
        if self.bench.drafts or "draft" in self.bench.skipped or not sibling:
            return
        curve, transcripts = Curve(self.observed.batch_seconds), self.observed.transcripts
        self._simulator.drafts[sibling.name] = imagined_run(
            sibling, self.bench.model, curve, transcripts
        )
        drafts = [{"draft": str(Drafting(sibling.name, length, 0))} for length in (1, 2, 3, 7)]
        imagined = [*map(self._simulator.replay, drafts), *self._pairs(drafts)]
        gain = self._ranked(imagined, self.observed)[0].gain / gain_without
        if gain >= _WORTH_A_DOWNLOAD:
            self.ledger.note(
                f"A GGUF of {sibling.name} as --draft is predicted to give a further {gain:.2f} "
                f"times, if it guesses {ASSUMED_AGREEMENT:.0%} of the tokens."
            )

    def _ranked(self, replays: Sequence[Speculation], trial: Trial) -> list[Forecast]:
        plain = figures_by_class(trial, self.observed)
        return rank(replays, plain, pass_cost(trial, self.situation), self.objective)

    def _admissible(self, trial: Trial, among: Sequence[Speculation] = ()) -> list[Forecast]:
        ranked = self._ranked(among or self.replays, trial) if trial.batch_seconds else []
        return [each for each in ranked if each.worst >= _TOLERATED_LOSS and each.gain > 1]

    def outlook(self, trial: Trial) -> Shape:
        best = self._admissible(trial, self.shortlist) if self.shortlist else []
        return best[0].shape if best else figures_by_class(trial, self.observed)

    def choose(self, plain: Trial, plan: Plan, current: Setup) -> list[Choice]:
        """Speculation for the setup of `plain`: the best, then a more cautious one, then none."""
        situation = replace(
            self.situation, setup=plain.setup, build=self.ledger.lab.build_of(plain.setup)
        )
        forecasts = self._admissible(plain) if self.shortlist else []
        present = {k: v for k, v in current.changes_from(without_speculation(current)).items() if v}
        lookup = {
            k: v
            for each in forecasts[:1]
            for k, v in each.speculation.changes.items()
            if k == "ngram"
        }
        contenders: list[tuple[Mapping[str, Value], float | None]] = [
            *((each.speculation.changes, each.gain) for each in _unlike(forecasts, self.policy)),
            *(
                ({**lookup, **each}, None)
                for each in self._untold[: self.policy.speculation_trials]
            ),
            *([(present, None)] if present else []),
        ]
        gains: dict[Setup, float] = {}
        for changes, predicted in contenders:
            with contextlib.suppress(Unsupported):
                if (setup := applied(situation, changes)) not in gains:
                    gains[setup] = self._verify(setup, changes, predicted, plain, plan)
        if present and (own := plain.setup.changed(present)) in gains:
            # What the user has now is the thing to beat, and wins a tie.
            now = max(gains[own], 1e-3)
            gains = {setup: gain / now for setup, gain in gains.items()} | {plain.setup: 1 / now}
        best = max(gains, key=gains.__getitem__, default=plain.setup)
        floor = gains.setdefault(plain.setup, 1.0)
        choices = [Choice(best, gains[best])] if gains[best] > floor else []
        for each in forecasts:
            if each.worst >= _CAUTIOUS_LOSS and not present:
                with contextlib.suppress(Unsupported):
                    if (setup := applied(situation, each.speculation.changes)) not in gains:
                        choices.append(Choice(setup, each.gain))
                break
        return [*choices, Choice(plain.setup, floor)]

    def _verify(
        self,
        setup: Setup,
        changes: Mapping[str, Value],
        predicted: float | None,
        plain: Trial,
        plan: Plan,
    ) -> float:
        """The gain to expect; 0 if the setting is not to be used."""
        if not self.ledger.affords(plain.load_seconds or 0) or not self.ledger.affords(
            self._seconds(plan)
        ):
            return predicted or 0.0  # Confirmation will judge it.
        plan = replace(
            plan, load_limit=load_limit(plain), limits=dict.fromkeys(plan.rounds, 3 * plain.seconds)
        )
        trial = self.ledger.trial(setup, plan, f"Trying {changes_text(changes)}")
        step = Step(
            changes=changes,
            why="the simulation's choice" if predicted else "it cannot be simulated",
            verdict=trial.failure or "",
            predicted=predicted,
        )
        if trial.failure:
            self.ledger.record(step)
            return 0.0
        counts = {
            name: plain.replies[name][: len(replies)] for name, replies in trial.replies.items()
        }
        same = plain.model_copy(update={"replies": counts})
        before, after = figures_by_class(same, same), figures_by_class(trial, same)
        gain = self.objective.seconds(before) / self.objective.seconds(after)
        worst, name = worst_class(before, after)
        # One request a class is noisy, so only a plain loss counts here.
        loses = worst < CLASS_LOSS**3
        replies = [reply for each in trial.replies.values() for reply in each]
        drafted = sum(reply.drafted for reply in replies)
        outcome = {
            "verdict": f"slows {name}" if loses else "faster" if gain > 1 else "no gain",
            "measured": gain,
            "measured_acceptance": sum(reply.accepted for reply in replies) / drafted
            if drafted
            else None,
            "predicted_acceptance": self._simulator.replay(changes, self._sent(trial)).acceptance
            if predicted
            else None,
        }
        self.ledger.record(step.model_copy(update=outcome))
        # The simulation saw more prompts than this trial did, so both have a say.
        return 0.0 if loses else geometric_mean([gain, predicted or gain])

    def _seconds(self, plan: Plan) -> float:
        replies = self.observed.replies
        return (self.observed.load_seconds or 0) + sum(
            reply.seconds
            for name, rounds in plan.rounds.items()
            for reply in replies[name][: len(rounds) * len(rounds[0][0])]
        )

    def _sent(self, trial: Trial) -> Iterator[int]:
        """The places of the transcripts whose prompts this trial sent too."""
        left = {name: len(replies) for name, replies in trial.replies.items()}
        for index, transcript in enumerate(self.observed.transcripts):
            left[transcript.class_name] -= 1
            if left[transcript.class_name] >= 0:
                yield index


def _guess(likely: Mapping[int, float], token: int) -> Guess:
    top = sorted(likely.values(), reverse=True)[:_DRAFTERS_CANDIDATES]
    return Guess(likely.get(token) == top[0], top[0] / sum(top)) if top else Guess(False, 0.0)


def _unlike(forecasts: Sequence[Forecast], policy: Policy) -> list[Forecast]:
    """The best of each mix of methods: a second load is wasted on a near twin."""
    best: dict[object, Forecast] = {}
    for each in forecasts:
        best.setdefault((each.speculation.methods, each.speculation.draft is None), each)
    return list(best.values())[: policy.speculation_trials]
