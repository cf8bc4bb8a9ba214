"""After a tune on an agent's traffic, measures what the prompt cache would gain, and offers it."""

import contextlib
from dataclasses import replace

from inferenceos.cards import launch_for
from inferenceos.errors import EngineFailure
from inferenceos.machine.owned import owned_path, remove, sweep
from inferenceos.measure.fingerprint import Fingerprint
from inferenceos.measure.plan import longest_turns
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.workloads.workload import Pace
from inferenceos.resolve.prompt_cache import keeps_prompts, remember_choice, with_full_window
from inferenceos.resolve.serving import ServedSetup
from inferenceos.serving.control import keys_dir
from inferenceos.serving.prompt_cache.startup import try_prompt_cache
from inferenceos.setup import Setup
from inferenceos.store.prompt_files import prompts_dir
from inferenceos.store.tune_result import RestoreTiming
from inferenceos.units import size_text
from inferenceos.workflows.job import Job

_MAX_PREFILL_SECONDS, _MAX_CONTEXT_SHARE, _MIN_TOKENS = 10, 0.7, 256
_WORTH_OFFERING = 1.5


def offer_prompt_cache(
    job: Job, runner: TrialRunner, setup: Setup, pace: Pace
) -> RestoreTiming | None:
    """Time the prompt cache on the setup that `inferenceos start` will serve, and ask to use it.

    The cache keeps prompts on disk, so `--yes` does not count as consent.
    """
    settings, model, dialogue = job.settings, job.inputs.model, job.dialogue
    data_dir, cache_dir = settings.data_dir, settings.cache_dir
    is_decided = settings.prompt_cache is not None or keeps_prompts(model, data_dir, cache_dir)
    if is_decided or not job.inputs.workload.conversations:
        return None
    dialogue.status("Timing the prompt cache")
    try:
        timing = _measure(job, runner, setup, _test_prompt_characters(job, pace))
    except (EngineFailure, OSError) as error:
        reason = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
        dialogue.say(f"The prompt cache is not offered: {reason}.")
        return None
    if timing.gain < _WORTH_OFFERING:
        return timing
    dialogue.say(
        f"After a restart, a conversation of {timing.prompt_tokens:,} tokens waits "
        f"{timing.cold_seconds:.1f} s for its first token. With the prompt cache it waits "
        f"{timing.restored_seconds:.2f} s, and takes {size_text(timing.size_bytes)} of disk."
    )
    if dialogue.ask(f"Keep this model's prompts and answers in {prompts_dir(data_dir)}?"):
        remember_choice(model, True, data_dir, cache_dir)
        dialogue.note_change("The prompt cache was turned on.")
    else:
        dialogue.say("`inferenceos start --prompt-cache` turns it on.")
    return timing


def _test_prompt_characters(job: Job, pace: Pace) -> int:
    """Return the length of the workload's longest prompt, capped by time and by the context."""
    turns = longest_turns(job.inputs.workload, 1).values()
    longest = max(Fingerprint.of(turn).characters for turn in turns)
    affordable = max(_MIN_TOKENS, pace.prefill * _MAX_PREFILL_SECONDS)
    tokens = min(affordable, _MAX_CONTEXT_SHARE * job.start.context)
    return min(longest, round(tokens * pace.characters_per_token))


def _measure(job: Job, runner: TrialRunner, setup: Setup, characters: int) -> RestoreTiming:
    """Time a restore of made-up text, since the user has not agreed to have prompts on disk."""
    model, build = job.inputs.model, job.inputs.build_of(setup)
    served = with_full_window(ServedSetup(model, build, setup, "", tuned=False), job.dialogue)
    # The keys folder holds each process's private files. First remove those of ended processes.
    sweep(folder := keys_dir(job.settings.data_dir))
    with contextlib.ExitStack() as stack:
        (scratch := owned_path(folder, ".scratch")).mkdir(mode=0o700)
        stack.callback(remove, scratch)
        launch = replace(launch_for(served.setup, build, model, setup.context), scratch=scratch)
        load = stack.enter_context(runner.loader.load(build, launch, runner.timeouts, fresh=True))
        return try_prompt_cache(load.server, served, characters)
