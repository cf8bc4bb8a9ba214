"""The commands `start` and `serve --deployment`."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from inferenceos.dialogue import Dialogue
from inferenceos.resolve.deployed import deployed_setup
from inferenceos.resolve.prompt_cache import with_prompt_cache
from inferenceos.resolve.serving import ServedSetup, choose_setup
from inferenceos.serving.service import Service, running_service
from inferenceos.settings import Settings
from inferenceos.store import open_store
from inferenceos.store.reports import clean_reports

Serving = contextlib.AbstractContextManager[Service]


def serve(
    settings: Settings, flags: Sequence[str], dialogue: Dialogue, record: Path | None = None
) -> Serving:
    def saved_setup() -> ServedSetup:
        request = settings.setup_request(flags)
        with open_store(settings.data_dir) as store:
            served = choose_setup(request, settings.sources, settings.timeouts, store, dialogue)
        wanted = settings.prompt_cache
        return with_prompt_cache(served, wanted, settings.data_dir, settings.cache_dir, dialogue)

    return serve_chosen(saved_setup, settings, dialogue, record)


def serve_deployment(path: Path, settings: Settings, dialogue: Dialogue) -> Serving:
    data_dir, cache = settings.data_dir, settings.cache_dir
    return serve_chosen(lambda: deployed_setup(path, data_dir, cache), settings, dialogue)


def serve_chosen(
    choose: Callable[[], ServedSetup],
    settings: Settings,
    dialogue: Dialogue,
    record: Path | None = None,
) -> Serving:
    clean_reports(settings.report_policy)
    return running_service(choose, settings.service_options, dialogue, record)
