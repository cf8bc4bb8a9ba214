"""The first look: one short request, to find a setup that loads and to get off one that crawls."""

from collections.abc import Iterator
from dataclasses import replace

from inferenceos.cards import ChosenBy, all_cards, supported_part
from inferenceos.errors import EngineFailure
from inferenceos.measure.plan import Plan
from inferenceos.measure.trial import Trial
from inferenceos.measure.workloads.documents import document
from inferenceos.measure.workloads.workload import Pace, ask
from inferenceos.setup import ENGINE, Setup, changes_text
from inferenceos.store import Step, StepOutcome
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.offers import offered_changes
from inferenceos.tuning.search_log import SearchLog

_REQUEST = ask(f"{document('pilot', 420)}\nWhat happened here?", 16, ignore_eos=True)
PILOT = Plan("pilot", {"pilot": [[(_REQUEST,)]]})
# One short request can settle only a large difference. Smaller ones are left to the race.
_LARGE_PROMISE, _LARGE_GAIN = 2.0, 1.4
# On a GPU the pilot's prompt is mostly the fixed cost of a pass, which could have held far more.
_GPU_PASS_SLACK, _REAL_GPU_PACE = 4, 5
_LEAN = {"micro_batch": 128, "slots": 1, "host_cache": 0}


def pilot_seconds(trial: Trial) -> float:
    """At its full length, since not every engine can be made to write on past its end."""
    (reply,) = trial.replies["pilot"]
    return reply.seconds + (_REQUEST.max_tokens - reply.tokens) * (reply.token_seconds or 0)


def pace_of(trial: Trial) -> Pace:
    replies = [reply for each in trial.replies.values() for reply in each]
    reading = sum(reply.first_token_seconds for reply in replies)
    writing = sum(reply.seconds for reply in replies) - reading
    read = sum(reply.prompt_tokens - reply.cached_tokens for reply in replies)
    generating = max(1, sum(reply.tokens - 1 for reply in replies)) / max(writing, 1e-6)
    if trial.loaded.device_bytes and generating > _REAL_GPU_PACE and "pilot" in trial.replies:
        read *= _GPU_PASS_SLACK
    return Pace(
        reading=read / reading,
        generating=generating,
        characters_per_token=trial.characters_per_token or 4.0,
    )


def first_that_loads(inputs: TuneInputs, search_log: SearchLog) -> Trial:
    failures: list[str] = []
    for setup in dict.fromkeys(_fallbacks(inputs)):
        trial = search_log.trial(setup, PILOT, "Loading the current setup")
        if not trial.failure:
            if failures:
                changes = changes_text(setup.changes_from(inputs.start))
                search_log.note(
                    f"The current setup does not run. {failures[0]} The baseline is: {changes}."
                )
            _remark_on(trial, search_log)
            return trial
        failures.append(trial.failure)
    raise EngineFailure(f"No setup that was tried can run {inputs.model.label}. {failures[0]}")


def _fallbacks(inputs: TuneInputs) -> Iterator[Setup]:
    yield inputs.start
    yield inputs.defaults_of(inputs.start)
    defaults = inputs.start.defaults()
    yield defaults
    for values in ({}, _LEAN, {"device": "none"}):
        for build in inputs.builds:
            yield supported_part(defaults.changed(values), build)[0]


def _remark_on(trial: Trial, search_log: SearchLog) -> None:
    for path in trial.loaded.config_files:
        search_log.note(f"The engine also takes settings from {path}, in every trial.")
    check = trial.cache_check
    if check.verdict == "mismatch":
        search_log.note(
            f"The engine allocated {check.reported_bytes:,} bytes of cache, and `model-info` "
            f"predicts {check.predicted_bytes:,}. The engine's figure is the one used."
        )


def fix_large_faults(inputs: TuneInputs, search_log: SearchLog, baseline: Trial) -> Trial:
    """The pilot trial of the best setup that is plainly faster, or the baseline's own."""
    best, tried = baseline, {baseline.setup}
    while search_log.affords(best.seconds):
        (reply,) = best.replies["pilot"]
        situation = inputs.situation(
            best.setup, best.loaded, reply.prompt_tokens, reply.token_seconds
        )
        promising = {
            option.setup: option.offer.why
            for option in offered_changes(
                situation, inputs.options.skipped_cards, ChosenBy.RACE
            ).changes
            if min(option.offer.reading, option.offer.generating) >= _LARGE_PROMISE
        }
        promising.setdefault(inputs.defaults_of(best.setup), "the engine's defaults")
        if (setup := next((each for each in promising if each not in tried), None)) is None:
            break
        tried.add(setup)
        changes = setup.changes_from(best.setup)
        plan = replace(
            PILOT, limits={"pilot": 3 * pilot_seconds(best) + 1}, load_limit=load_limit(best)
        )
        trial = search_log.trial(setup, plan, f"Trying {changes_text(changes)}")
        gain = None if trial.failure else pilot_seconds(best) / pilot_seconds(trial)
        if gain is None:
            outcome = StepOutcome.FAILED
            if ENGINE in changes:
                search_log.note(
                    f"{inputs.build_of(setup).name} does not run this model. {trial.failure}"
                )
        elif gain > 1 / _LARGE_GAIN and _cards_for(inputs, setup) > _cards_for(inputs, best.setup):
            outcome = (
                StepOutcome.KEPT
            )  # It has more to tune, and confirmation still has the last word.
        elif 1 / _LARGE_GAIN < gain < _LARGE_GAIN:
            outcome = StepOutcome.TOO_CLOSE
        else:
            outcome = StepOutcome.KEPT if gain > 1 else StepOutcome.SLOWER
        search_log.record(
            Step(
                changes=changes,
                why=promising[setup],
                outcome=outcome,
                verdict=trial.failure or "",
                measured=gain,
            )
        )
        best = trial if outcome == StepOutcome.KEPT else best
    return best


def _cards_for(inputs: TuneInputs, setup: Setup) -> int:
    return sum(inputs.build_of(setup).kind in card.spellings for card in all_cards().values())


def load_limit(known: Trial) -> float:
    """Copying weights can take many times as long as mapping them."""
    return 20 + 10 * known.seconds
