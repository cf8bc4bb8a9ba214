"""Turns what the user typed, or nothing, into a model."""

from pathlib import Path

from inferenceos.dialogue import Dialogue
from inferenceos.errors import BadInput
from inferenceos.models import hub
from inferenceos.models.library import local_models, ollama_models
from inferenceos.models.model import Model, open_model


def find_model(reference: str, cache: Path, dialogue: Dialogue) -> Model:
    """A path, else an installed Ollama name, else a Hugging Face `owner/repo[:quant]`."""
    path = Path(reference).expanduser()
    if path.exists() or path.is_absolute() or path.suffix.lower() == ".gguf":
        return open_model(path)
    installed = {model.name.lower(): model for model in ollama_models()}
    if named := installed.get(reference.lower()) or installed.get(f"{reference.lower()}:latest"):
        return open_model(named.path, named.manifest)
    if published := hub.REFERENCE.fullmatch(reference):
        return open_model(hub.fetch(published[1], published[2], cache, dialogue))
    raise BadInput(
        f"{reference!r} is not a file, a Hugging Face owner/repo[:quant], or an installed Ollama "
        f"model ({', '.join(installed) or 'none is installed'}). Check the name."
    )


def offer_model(cache: Path, dialogue: Dialogue) -> Model:
    """Lets the user pick among the models here; with none, or no user, takes the starter."""
    if found := local_models(cache):
        names = [*(model.name for model in found), f"the starter, {hub.STARTER}"]
        choice = dialogue.choose("Which model?", names)
        if choice is not None and choice < len(found):
            return open_model(found[choice].path, found[choice].manifest)
    dialogue.say(f"Using the starter model, {hub.STARTER}. --model names another.")
    return find_model(hub.STARTER, cache, dialogue)
