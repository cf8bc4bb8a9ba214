"""The `export` command."""

from inferenceos.dialogue import Dialogue
from inferenceos.engines.installed import open_build
from inferenceos.engines.process import LOOPBACK
from inferenceos.errors import BadInput
from inferenceos.machine import assumed_power_source
from inferenceos.models import open_model
from inferenceos.models.find import find_model
from inferenceos.report.clients import CLIENTS, Served
from inferenceos.report.export import FORMATS, Document, Export, exported, plain_name
from inferenceos.resolve.runnable import runnable_setup
from inferenceos.resolve.saved import NoTune, find_tuned
from inferenceos.settings import Settings
from inferenceos.store import open_store


def export(settings: Settings, dialogue: Dialogue, form: str | None = None) -> Document:
    if form and form.lower() not in (known := [*FORMATS, *CLIENTS]):
        raise BadInput(f"--format is {form!r}. It is one of {', '.join(known)}.")
    if form and form.lower() in CLIENTS:
        return _agent_settings(form.lower(), settings, dialogue)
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


def _agent_settings(form: str, settings: Settings, dialogue: Dialogue) -> Document:
    client = CLIENTS[form]
    served = _running_now(settings, dialogue) or _served_later(settings, dialogue)
    dialogue.say(
        f"These settings belong in {client.file}. They need `inferenceos start` at {served.url}, "
        f"with --context {served.context}. Give it --prompt-cache and --api-key-file FILE, and set "
        f"{client.key_variable} to the key in that file."
    )
    if served.context < client.min_context:
        dialogue.say(
            f"A context of {served.context:,} tokens is too small for {form}. Serve with --context "
            f"{client.min_context} or more."
        )
    return Document(format=form, text=client.settings(served))


def _running_now(settings: Settings, dialogue: Dialogue) -> Served | None:
    """Describe the newest service that agrees with the options that the user gave."""
    from inferenceos.serving.control import running_services

    named = find_model(settings.model, settings.cache_dir, dialogue) if settings.model else None
    port = f":{settings.port}" if "port" in settings.model_fields_set else ""
    for remote, status in running_services(settings.data_dir, settings.timeouts):
        model = open_model(status.served.model_path, status.served.manifest)
        context = status.served.setup.context
        is_named = named is None or named.path == model.path
        if is_named and remote.url.endswith(port) and settings.context in (None, context):
            return Served(plain_name(model), remote.url, context)
    return None


def _served_later(settings: Settings, dialogue: Dialogue) -> Served:
    cache, url = settings.cache_dir, f"http://{LOOPBACK}:{settings.port}"
    if settings.model and settings.context:
        model = find_model(settings.model, cache, dialogue)
        return Served(plain_name(model), url, settings.context)
    try:
        with open_store(settings.data_dir) as store:
            model, in_use = find_tuned(settings.setup_request(), store, cache, dialogue)
    except NoTune:
        raise BadInput(
            "No running service or tune matches the model, context and port. Run `inferenceos "
            "start` first and leave those options out, or give both --model and --context."
        ) from None
    return Served(plain_name(model), url, in_use.setup.context)
