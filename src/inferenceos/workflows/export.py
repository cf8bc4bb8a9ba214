"""The `export` command."""

from inferenceos.dialogue import Dialogue
from inferenceos.engines.installed import open_build
from inferenceos.errors import BadInput
from inferenceos.machine import assumed_power_source
from inferenceos.report.export import FORMATS, Document, Export, exported
from inferenceos.resolve.runnable import runnable_setup
from inferenceos.resolve.saved import find_tuned
from inferenceos.settings import Settings
from inferenceos.store import open_store


def export(settings: Settings, dialogue: Dialogue, form: str | None = None) -> Document:
    if form and form.lower() not in FORMATS:
        raise BadInput(f"--format is {form!r}. It is one of {', '.join(FORMATS)}.")
    cache = settings.cache_dir
    with open_store(settings.data_dir) as store:
        model, in_use = find_tuned(settings.setup_request(), store, cache, dialogue)
    if not (saved := in_use.saved_for_engine):
        dialogue.say("That tune saved nothing, so this is the setup that it kept.")
    elif saved.subject.power_source != assumed_power_source():
        dialogue.say(
            f"This setup was tuned on {saved.subject.power_source} power. None is saved for the "
            "current power source."
        )
    builds = [open_build(in_use.setup.engine, cache)]
    setup, builds = runnable_setup(
        in_use.setup, saved, model, builds, settings.engine, cache, dialogue
    )
    subject = Export(model, builds[0], setup, settings.port, cache)
    document = exported(subject, form and form.lower())
    for note in subject.notes:
        dialogue.say(note)
    return document
