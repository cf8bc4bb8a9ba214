"""Decides which engines of another kind may replace the user's, before any is raced."""

import contextlib
import json
from dataclasses import replace

from inferenceos.digests import text_digest
from inferenceos.engines import Build
from inferenceos.errors import EngineFailure, Unsupported
from inferenceos.measure.quality.features import FEATURES, features_of
from inferenceos.measure.trial import Trial
from inferenceos.setup import ENGINE, Setup
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.offers import applied
from inferenceos.tuning.search_log import SearchLog


def with_acceptable_engines(
    inputs: TuneInputs, search_log: SearchLog, baseline: Trial
) -> tuple[TuneInputs, dict[str, list[str]]]:
    """Check the engines of other kinds than the user's, and leave out those that will not do.

    An engine is left out if it cannot run the model, or lacks a feature that the user will not give
    up. Also return the features that the user would lose with each remaining engine, by program.
    """
    own = inputs.build_of(baseline.setup)
    if ENGINE in inputs.options.skipped_cards:
        return inputs, {}
    losses, builds = {}, []
    for build in inputs.builds:
        is_users = build.program in (inputs.start.engine, inputs.users_own.engine)
        lost = (
            []
            if is_users or build.kind == own.kind
            else _losses(inputs, search_log, baseline, build)
        )
        if lost is not None:
            losses[build.program] = lost
            builds.append(build)
    return replace(inputs, builds=builds), losses


def _losses(
    inputs: TuneInputs, search_log: SearchLog, baseline: Trial, build: Build
) -> list[str] | None:
    """Return the features that this build lacks, or None if it must not be tried."""
    (reply,) = baseline.replies["pilot"]
    situation = inputs.situation(baseline.setup, baseline.loaded, 0, reply.token_seconds)
    # An engine that takes no flags (Ollama) lists its GPUs only once started, so it is not asked.
    is_cpu_only = build.capabilities.takes_flags and not build.devices()
    if situation.uses_gpu and situation.cpu_alone_gain < 1 and is_cpu_only:
        search_log.note(f"{build.name} is not tried, since it lists no GPU.")
        return None
    try:
        setup = applied(situation, {ENGINE: build.program})
        offered = _features(inputs, search_log, setup)
    except (EngineFailure, Unsupported) as error:
        search_log.note(f"{build.name} does not run this model with your settings: {error}")
        return None
    try:
        needed = _features(inputs, search_log, baseline.setup)
    except EngineFailure as error:
        search_log.note(f"{build.name} is not tried, as your engine could not be checked: {error}")
        return None
    lost = [name for name in needed if name not in offered]
    if not (essential := ", ".join(name for name in lost if FEATURES[name].is_essential)):
        return lost
    dialogue, problem = search_log.runner.dialogue, f"lacks what your engine has: {essential}"
    with search_log.paused():
        if dialogue.ask(f"{build.name} may be faster, but {problem}. Accept that trade-off?"):
            return lost
    advice = "" if dialogue.can_ask else " Run the tune in a terminal to be asked about it."
    search_log.note(f"{build.name} is passed over, since it {problem}.{advice}")
    return None


def _features(inputs: TuneInputs, search_log: SearchLog, setup: Setup) -> list[str]:
    runner, build = search_log.runner, inputs.build_of(setup)
    key = text_digest(inputs.identity, build.digest, setup, list(FEATURES))
    with contextlib.suppress(ValueError):
        return list(json.loads(runner.journal.recall(key) or ""))
    runner.dialogue.status(f"Checking what {build.name} offers to clients")
    with runner.load(setup) as server:
        features = features_of(server)
    runner.journal.remember(key, json.dumps(features))
    return features
