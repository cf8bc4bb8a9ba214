"""Uses one short request to find a setup that loads, and to replace one that is very slow."""

from collections.abc import Iterator
from dataclasses import replace

from inferenceos.cards import ChosenBy, supported_part
from inferenceos.engines import Build
from inferenceos.errors import EngineFailure
from inferenceos.measure.comparison import SLOWER_BELOW
from inferenceos.measure.plan import Plan
from inferenceos.measure.trial import CacheMatch, Trial
from inferenceos.measure.workloads.documents import document
from inferenceos.measure.workloads.workload import Pace, ask
from inferenceos.setup import ENGINE, Setup, changes_text
from inferenceos.store import Step, StepOutcome
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.offers import offered_changes
from inferenceos.tuning.search_log import SearchLog

_REQUEST = ask(f"{document('pilot', 420)}\nWhat happened here?", 16, ignore_eos=True)
PILOT = Plan("pilot", {"pilot": [[(_REQUEST,)]]})
# One short request can show only a large difference. Smaller ones are left to the race.
_MIN_PREDICTED_GAIN, LARGE_GAIN = 2.0, 1.4
# Two pilot times that differ by this factor probably differ by more than noise.
_BEYOND_NOISE = 1.15
_STEADY_SECONDS = 2.0  # A request this long evens out brief stalls.
# On a GPU, the pilot's short prompt mostly measures the fixed cost of one batch, so longer prompts
# prefill several times as fast. The pilot's prefill speed is therefore multiplied by this factor,
# unless decode is slower than this many tokens a second.
_GPU_PREFILL_FACTOR, _MIN_GPU_TOKENS_PER_SECOND = 4, 5
_LOW_MEMORY_SETTINGS = {"micro_batch": 128, "slots": 1, "host_cache": 0}


def pilot_request_seconds(trial: Trial) -> float:
    """Return the pilot request's time, extrapolated to its full number of tokens.

    The answer may have ended early, since not every engine can ignore the end-of-sequence token.
    """
    (reply,) = trial.replies["pilot"]
    return reply.seconds + (_REQUEST.max_tokens - reply.tokens) * (reply.token_seconds or 0)


def pace_of(trial: Trial) -> Pace:
    """Return the trial's prefill and decode speeds, in tokens per second.

    For a pilot trial on a GPU, the prefill speed is scaled up to what longer prompts would get.
    """
    replies = [reply for each in trial.replies.values() for reply in each]
    prefill_seconds = sum(reply.first_token_seconds for reply in replies)
    decode_seconds = sum(reply.seconds for reply in replies) - prefill_seconds
    prefill_tokens = sum(reply.prompt_tokens - reply.cached_tokens for reply in replies)
    decode_speed = max(1, sum(reply.tokens - 1 for reply in replies)) / max(decode_seconds, 1e-6)
    if (
        trial.loaded.device_bytes
        and decode_speed > _MIN_GPU_TOKENS_PER_SECOND
        and "pilot" in trial.replies
    ):
        prefill_tokens *= _GPU_PREFILL_FACTOR
    return Pace(
        prefill=prefill_tokens / prefill_seconds,
        decode=decode_speed,
        characters_per_token=trial.characters_per_token or 4.0,
    )


def first_that_loads(inputs: TuneInputs, search_log: SearchLog) -> Trial:
    """Return the pilot trial of the starting setup, or of the first fallback that runs."""
    failures: list[str] = []
    for setup in dict.fromkeys(_fallbacks(inputs)):
        title = "Loading a fallback setup" if failures else "Loading the current setup"
        trial = search_log.run_trial(setup, PILOT, title)
        if not trial.failure:
            if failures:
                changes = changes_text(setup.changes_from(inputs.start))
                search_log.note(
                    f"The current setup does not run. {failures[0]} The baseline is: {changes}."
                )
            _note_load_warnings(trial, search_log)
            return trial
        failures.append(trial.failure)
    raise EngineFailure(f"No setup that was tried can run {inputs.model.label}. {failures[0]}")


def _fallbacks(inputs: TuneInputs) -> Iterator[Setup]:
    """Yield the starting setup, and then ever more conservative setups."""
    yield inputs.start
    yield inputs.defaults_of(inputs.start)  # This keeps the user's slots and skipped cards.
    defaults = inputs.start.defaults()  # This resets those too.
    yield defaults
    for values in ({}, _LOW_MEMORY_SETTINGS, {"device": "none"}):
        for build in inputs.builds:
            yield supported_part(defaults.changed(values), build)[0]


def _note_load_warnings(trial: Trial, search_log: SearchLog) -> None:
    for path in trial.loaded.config_files:
        search_log.note(f"The engine also takes settings from {path}, in every trial.")
    check = trial.cache_check
    if check.verdict == CacheMatch.MISMATCH:
        search_log.note(
            f"The engine allocated {check.reported_bytes:,} bytes of KV cache, and `model-info` "
            f"predicts {check.predicted_bytes:,}. The engine's figure is the one used."
        )


def fix_large_faults(inputs: TuneInputs, search_log: SearchLog, baseline: Trial) -> Trial:
    """Try the changes that are predicted to gain a lot, and the engine's defaults.

    Return the pilot trial of the best setup, which is `baseline` if no change was kept.
    """
    best, tried = baseline, {baseline.setup}
    while search_log.has_time_for(best.seconds):
        (reply,) = best.replies["pilot"]
        situation = inputs.situation(
            best.setup, best.loaded, reply.prompt_tokens, reply.token_seconds
        )
        promising = {
            change.setup: change.offer.why
            for change in offered_changes(
                situation, inputs.options.skipped_cards, ChosenBy.RACE
            ).changes
            if min(change.offer.prefill, change.offer.decode) >= _MIN_PREDICTED_GAIN
        }
        promising.setdefault(inputs.defaults_of(best.setup), "the engine's defaults")
        if (setup := next((each for each in promising if each not in tried), None)) is None:
            break
        tried.add(setup)
        changes = setup.changes_from(best.setup)
        plan = replace(
            PILOT,
            limits={"pilot": 3 * pilot_request_seconds(best) + 1},
            load_limit=load_limit(best),
        )
        trial = search_log.run_trial(setup, plan, f"Trying {changes_text(changes)}")
        gain = None if trial.failure else pilot_request_seconds(best) / pilot_request_seconds(trial)
        if gain is None:
            outcome = StepOutcome.FAILED
            if ENGINE in changes:
                search_log.note(
                    f"{inputs.build_of(setup).name} failed its first trial. {trial.failure}"
                )
        else:
            outcome = _outcome_of_change(inputs, best, setup, gain)
        search_log.record(
            Step(
                changes=changes,
                why=promising[setup],
                outcome=outcome,
                detail=trial.failure or "",
                measured=gain,
            )
        )
        best = trial if outcome == StepOutcome.KEPT else best
    return best


def _outcome_of_change(inputs: TuneInputs, best: Trial, setup: Setup, gain: float) -> StepOutcome:
    """Judge a setup by its pilot's gain over `best`. The race retries it only after TOO_CLOSE."""
    if gain >= LARGE_GAIN or _is_better_start(
        inputs.build_of(setup), inputs.build_of(best.setup), gain
    ):
        return StepOutcome.KEPT
    # If the starting setup has no settings, going back to the defaults only undoes our own fixes,
    # such as repacking after a change of engine. Those nearly always help, so unless the defaults
    # won by more than noise, reject them here. TOO_CLOSE would make the race try them again.
    undoes_our_fixes = setup == best.setup.defaults() and not inputs.start.settings
    if undoes_our_fixes and gain < _BEYOND_NOISE:
        return StepOutcome.NO_GAIN if gain > SLOWER_BELOW else StepOutcome.SLOWER
    # The timing of a short pilot is noisier, so a setup must lose by more to count as slower.
    is_steady = pilot_request_seconds(best) > _STEADY_SECONDS
    decisive_slowdown = _BEYOND_NOISE if is_steady else LARGE_GAIN
    return StepOutcome.SLOWER if gain <= 1 / decisive_slowdown else StepOutcome.TOO_CLOSE


def _is_better_start(new: Build, old: Build, gain: float) -> bool:
    """Return whether to switch to another kind of engine, even without a large gain.

    One that takes flags replaces one that does not, even if it is somewhat slower.
    The race or confirmation still compares it with the old one.
    """
    if new.capabilities.takes_flags and not old.capabilities.takes_flags:
        return gain > 1 / LARGE_GAIN  # It has far more settings to tune.
    return new.kind != old.kind and new.capabilities.takes_flags and gain >= _BEYOND_NOISE


def load_limit(known: Trial) -> float:
    """Return the seconds that a candidate may take to load, given a trial that did load.

    The limit is generous, since copying weights can take many times as long as mapping them.
    """
    return 20 + 10 * known.seconds
