"""Predicts the gain of each speculative decoding setting by replaying the observed answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from inferenceos.cards import ChosenBy, Situation, card_named
from inferenceos.cards.draft import Drafting, method_of
from inferenceos.cards.ngram import combines_methods
from inferenceos.errors import EngineFailure
from inferenceos.measure.quality.probes import teacher_force
from inferenceos.measure.runner import batch_curve
from inferenceos.measure.statistics import MIN_CONFIRMED_GAIN
from inferenceos.measure.trial import Trial, figures_by_class
from inferenceos.models import Model
from inferenceos.prediction.cost import CURVE_SIZES, ClassTimings, Curve, Objective
from inferenceos.prediction.draft_policies import MIN_REQUEST_GAIN, DraftPolicyComposer
from inferenceos.prediction.pass_cost import Forecast, PassCost, rank
from inferenceos.prediction.siblings import DraftToDownload, assumed_draft_run, sibling_of
from inferenceos.prediction.speculation import DraftRun, Guess, Simulator, Speculation
from inferenceos.setup import Value
from inferenceos.store.tune_result import Policy
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.offers import offered_changes
from inferenceos.tuning.search_log import SearchLog

# A setting is dropped if any class's predicted gain is below this, since that risks a trade-off.
_MIN_PREDICTED_CLASS_GAIN = 0.98
# `Policy.worthwhile_gain` is set for the cards' best-case estimates. A simulated gain is realistic,
# so that threshold is lowered by this factor, but never past the gain that confirmation needs.
_SIMULATION_DISCOUNT = 1.03
_NGRAM_SETTINGS_TO_PAIR = 10
_DRAFT_TOP_K = 10  # The engine normalises a draft token's probability over this many top tokens.
# A draft model is offered only if it is predicted to add this gain in some class.
_WORTH_A_DOWNLOAD = 1.1


def pass_cost(trial: Trial, situation: Situation) -> PassCost:
    """Return the model of what it costs to verify a batch of draft tokens on this setup."""
    model = situation.model
    output_share = min(0.5, model.output_bytes / model.bytes_per_token)
    return PassCost(Curve(trial.batch_seconds), output_share, situation.computes_on_cpu)


@dataclass
class _Options:
    """The speculation settings that one engine build offers."""

    replays: list[Speculation] = field(default_factory=list)
    draft_policy_composer: DraftPolicyComposer | None = None
    not_simulated: list[Mapping[str, Value]] = field(default_factory=list)
    """Settings that only a trial can judge, such as heads that read the model's hidden state."""


@dataclass
class SpeculationForecaster:
    inputs: TuneInputs
    search_log: SearchLog
    policy: Policy
    objective: Objective
    observed: Trial
    """A trial without speculation, with its transcripts and its time for each batch size."""
    situation: Situation
    predicts_gain: bool = False
    """Whether a setting is predicted to be worth a trial on the observed engine build."""

    def __post_init__(self) -> None:
        self._simulator = Simulator(self.observed.transcripts)
        self._options: dict[str, _Options] = {}
        self._can_help = self.objective.goal not in ("latency", "memory")

    def has_candidates(self, plain_trial: Trial) -> bool:
        return bool(self.forecasts(plain_trial) or self.not_simulated(plain_trial))

    def not_simulated(self, plain_trial: Trial) -> list[Mapping[str, Value]]:
        return self._options_of(plain_trial).not_simulated

    def simulate(self) -> None:
        """Replay each offered setting, and decide whether any is worth a trial."""
        skipped = self.inputs.options.skipped_cards
        offered, passed_over = offered_changes(self.situation, skipped, ChosenBy.SIMULATION)
        self.search_log.skip_all(passed_over)
        card_ids = {change.card.id for change in offered}
        if not self._can_help:
            reason = f"it cannot help with --goal {self.objective.goal}"
            self.search_log.skip_all(dict.fromkeys(card_ids, reason))
            return
        for draft in self.inputs.drafts if "draft" in card_ids else ():
            if method_of(draft) == "draft-simple":
                self._run_draft_model(draft)
        self.search_log.runner.dialogue.status(
            "Simulating speculation", self.search_log.seconds_left
        )
        best = self._admissible(self.observed)
        worthwhile = self.policy.worthwhile_gain
        enough = min(worthwhile, max(MIN_CONFIRMED_GAIN, worthwhile / _SIMULATION_DISCOUNT))
        self.predicts_gain = bool(best) and best[0].gain >= enough
        unsimulated = {key for each in self.not_simulated(self.observed) for key in each}
        for card_id in card_ids - unsimulated:
            best_gain = max(
                (each.gain for each in best if card_id in each.speculation.changes), default=1
            )
            self.search_log.skip(
                card_id, f"simulated: at best {best_gain:.2f} times as fast without slowing a class"
            )

    def _options_of(self, trial: Trial) -> _Options:
        if (engine := trial.setup.engine) not in self._options:
            build = self.inputs.build_of(trial.setup)
            situation = replace(self.situation, setup=trial.setup, build=build)
            self._options[engine] = self._replay_offers(situation) if self._can_help else _Options()
        return self._options[engine]

    def _replay_offers(self, situation: Situation) -> _Options:
        skipped, options = self.inputs.options.skipped_cards, _Options()
        replayable: list[Mapping[str, Value]] = []
        for card, offer, _ in offered_changes(situation, skipped, ChosenBy.SIMULATION).changes:
            assert offer.value is not None
            changes = {card.id: offer.value}
            if self._can_replay(changes):
                replayable.append(changes)
            elif not _is_standalone_draft_model(card.id, offer.value):
                # Only a trial can judge it. A standalone draft model that cannot be replayed has
                # already failed to load or run out of time, so it gets no trial.
                options.not_simulated.append(changes)
        drafts = [each for each in replayable if "draft" in each]
        takes_length_per_request = situation.build.capabilities.draft_fields is not None
        if takes_length_per_request and "draft_policy" not in skipped:
            # This engine can follow a draft policy, so policies take the place of fixed settings.
            paths = dict.fromkeys(Drafting.of(each["draft"]).path for each in drafts)
            options.draft_policy_composer = DraftPolicyComposer(
                self._simulator, with_ngram=len(replayable) > len(drafts), draft_paths=paths
            )
            return options
        # Replay fixed settings, since the engine cannot follow a draft policy or that card is
        # skipped. In the second case, the engine caps all drafting methods at the same length.
        options.replays = [
            self._simulator.replay(each, methods_share_length=takes_length_per_request)
            for each in replayable
        ]
        if combines_methods(situation.build):
            options.replays += self._replay_with_ngrams(drafts, options.replays)
        return options

    def _can_replay(self, changes: Mapping[str, Value]) -> bool:
        if "draft" in changes and Drafting.of(changes["draft"]).path not in self._simulator.drafts:
            return False
        return changes.keys() <= {"ngram", "draft"}

    def _replay_with_ngrams(
        self, drafts: Sequence[Mapping[str, Value]], replays: Sequence[Speculation]
    ) -> list[Speculation]:
        """Replay each draft setting together with each of the best n-gram settings."""
        ngrams = [each for each in replays if drafts and not each.draft]
        best = self._ranked(ngrams, self.observed)[:_NGRAM_SETTINGS_TO_PAIR]
        return [
            self._simulator.replay({**ngram.speculation.changes, **draft})
            for ngram in best
            for draft in drafts
        ]

    def _run_draft_model(self, draft: Model) -> None:
        """Load the draft model alone, and record its guess at each token of the answers."""
        if not self.search_log.has_time_for(self.observed.seconds / 2):
            self.search_log.skip("draft", "no time was left")
            self.search_log.ran_out_of_time = True
            return
        runner = self.search_log.runner
        runner.dialogue.status(
            f"Measuring how well {draft.name} predicts the model's answers",
            self.search_log.seconds_left,
        )
        try:
            setup = self.observed.setup
            inherited = {key: setup.get(key) for key in ("threads", "repack")}
            with runner.load(
                setup.defaults().with_flags(()).changed(inherited), model=draft
            ) as server:
                guesses, prefill_token_seconds = [], []
                for each in self.observed.transcripts:
                    prefill_token_seconds.append(
                        server.prefill_seconds(each.prompt) / len(each.prompt)
                    )
                    guesses.append(
                        list(
                            map(
                                _guess, teacher_force(server, each.prompt, each.answer), each.answer
                            )
                        )
                    )
                curve = Curve(batch_curve(server, CURVE_SIZES))
        except EngineFailure as error:
            self.search_log.skip("draft", f"{draft.name} does not run: {error}")
            return
        self._simulator.drafts[str(draft.path)] = DraftRun(
            guesses, curve, fmean(prefill_token_seconds)
        )

    def draft_to_download(self) -> DraftToDownload | None:
        """Return a small model of the same family that is worth downloading as a draft, if any."""
        inputs, sibling = self.inputs, sibling_of(self.inputs.model)
        if not (sibling and self._can_help and self.observed.batch_seconds):
            return None
        has_small_draft = any(each.weight_bytes < 2 * sibling.size_bytes for each in inputs.drafts)
        can_draft = self.situation.build.kind in card_named("draft").spellings
        if has_small_draft or not can_draft or "draft" in inputs.options.skipped_cards:
            return None
        best = self._admissible(self.observed)
        without = best[0].timings if best else figures_by_class(self.observed)
        curve, transcripts = Curve(self.observed.batch_seconds), self.observed.transcripts
        self._simulator.drafts[sibling.name] = assumed_draft_run(
            sibling, self.inputs.model, curve, transcripts
        )
        drafts = [{"draft": str(Drafting(sibling.name, length, 0))} for length in (1, 2, 3, 7)]
        options = self._options_of(self.observed)
        if options.draft_policy_composer:
            replays = self._best_draft_policies(
                DraftPolicyComposer(self._simulator, with_ngram=True, draft_paths=[sibling.name]),
                self.observed,
            )
        else:
            replays = list(map(self._simulator.replay, drafts))
            replays += self._replay_with_ngrams(drafts, options.replays)
        timings = self._ranked(replays, self.observed)[0].timings
        gain, name = max((without[name].seconds / timings[name].seconds, name) for name in timings)
        pays = self.objective.seconds(timings) < self.objective.seconds(without)
        return DraftToDownload(sibling, gain, name) if pays and gain >= _WORTH_A_DOWNLOAD else None

    def _ranked(self, replays: Sequence[Speculation], trial: Trial) -> list[Forecast]:
        timings = figures_by_class(trial, lengths_from=self.observed)
        return rank(replays, timings, pass_cost(trial, self.situation), self.objective)

    def _best_draft_policies(
        self, composer: DraftPolicyComposer, trial: Trial
    ) -> list[Speculation]:
        timings = figures_by_class(trial, lengths_from=self.observed)
        return composer.best(timings, pass_cost(trial, self.situation), self.objective)

    def _admissible(self, trial: Trial) -> list[Forecast]:
        """Rank the settings that are predicted to gain overall, and to slow no class or request."""
        if not trial.batch_seconds:
            return []
        options = self._options_of(trial)
        replays = (
            self._best_draft_policies(options.draft_policy_composer, trial)
            if options.draft_policy_composer
            else options.replays
        )
        return [
            each
            for each in self._ranked(replays, trial)
            if each.gain > 1
            and each.worst_class_gain >= _MIN_PREDICTED_CLASS_GAIN
            and each.worst_request_gain >= MIN_REQUEST_GAIN
        ]

    def projected_timings(self, trial: Trial) -> ClassTimings:
        """Project the trial's speeds to full-length answers, with its best speculation if any."""
        best = self.forecasts(trial)
        return best[0].timings if best else figures_by_class(trial, lengths_from=self.observed)

    def forecasts(self, plain_trial: Trial) -> list[Forecast]:
        """Return the forecasts for adding speculation to the trial's setup, best first."""
        may_gain = self.predicts_gain or plain_trial.setup.engine != self.observed.setup.engine
        return self._admissible(plain_trial) if may_gain else []

    def forecast_for(self, changes: Mapping[str, Value], plain_trial: Trial) -> Forecast:
        """Forecast one setting on only the prompts that `plain_trial` sent."""
        remaining = {name: len(replies) for name, replies in plain_trial.replies.items()}
        indices = []
        for index, transcript in enumerate(self.observed.transcripts):
            remaining[transcript.class_name] -= 1
            indices += [index] if remaining[transcript.class_name] >= 0 else []
        methods_share_length = (
            self.inputs.build_of(plain_trial.setup).capabilities.draft_fields is not None
        )
        replay = self._simulator.replay(changes, indices, methods_share_length)
        return self._ranked([replay], plain_trial)[0]


def _is_standalone_draft_model(card_id: str, value: Value) -> bool:
    """Tell a standalone draft model from a trained draft head, such as EAGLE-3.

    The `draft` card gives a draft length to standalone models, and none to heads.
    """
    return card_id == "draft" and Drafting.of(value).length is not None


def _guess(probabilities: Mapping[int, float], token: int) -> Guess:
    """Return whether the draft model's top choice is `token`, and that choice's probability."""
    top = sorted(probabilities.values(), reverse=True)[:_DRAFT_TOP_K]
    return (
        Guess(probabilities.get(token) == top[0], top[0] / sum(top)) if top else Guess(False, 0.0)
    )
