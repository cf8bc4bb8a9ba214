"""The `report` command."""

from inferenceos.dialogue import Dialogue
from inferenceos.errors import BadInput
from inferenceos.report.export import Document
from inferenceos.report.page import page
from inferenceos.resolve.saved import matching_tune
from inferenceos.settings import Settings
from inferenceos.store import open_store, parsed
from inferenceos.store.tune_result import TuneResult


def report(settings: Settings, dialogue: Dialogue, form: str = "html") -> Document:
    if (form := form.lower()) not in ("html", "markdown"):
        raise BadInput(f"--format is {form!r}. It is html or markdown.")
    with open_store(settings.data_dir) as store:
        request = settings.setup_request()
        _, tune = matching_tune(request, store, settings.cache_dir, dialogue, unapproved=True)
        if not (found := store.last_search(tune)):
            raise BadInput("No tune of that model has finished. Run `inferenceos tune` first.")
        subject, result, trials = found
        return page(parsed(TuneResult, result), subject, trials, form)
