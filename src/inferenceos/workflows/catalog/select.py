"""The commands `catalog select` and `catalog activate`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from inferenceos.catalog import codec
from inferenceos.catalog.benchmark import read_benchmark
from inferenceos.catalog.binding import bind
from inferenceos.catalog.format import load
from inferenceos.catalog.select import MAX_OVERRIDES_BYTES, NO_OVERRIDES, Overrides
from inferenceos.dialogue import Dialogue
from inferenceos.engines.installed import named_or_all_builds
from inferenceos.machine import describe_machine
from inferenceos.resolve.reviewed import Reviewed, model_for, reviewed_setup
from inferenceos.serving.service import Service
from inferenceos.settings import Settings
from inferenceos.workflows.serve import serve_chosen


def select_here(
    path: Path,
    overrides: Path | None,
    evidence: Sequence[Path],
    settings: Settings,
    dialogue: Dialogue,
) -> Reviewed:
    catalog, records = load(path), list(map(read_benchmark, evidence))
    limits = codec.read(Overrides, overrides, MAX_OVERRIDES_BYTES) if overrides else NO_OVERRIDES
    cache, wanted = settings.cache_dir, settings.profile_request
    model = model_for(catalog, settings.model, cache, dialogue)
    builds = named_or_all_builds(settings.engine, cache, dialogue)
    binding = bind(catalog, model, builds, describe_machine(), wanted, cache, limits, records)
    return Reviewed(path, model, binding)


def activate(
    reviewed: Reviewed, assessment: Path | None, settings: Settings, dialogue: Dialogue
) -> contextlib.AbstractContextManager[Service]:
    wanted = settings.profile_request
    served = reviewed_setup(reviewed, assessment, wanted, settings.cache_dir, dialogue)
    return serve_chosen(lambda: served, settings, dialogue)
