"""Finds the model that the user named, or offers a choice if they named none."""

import os
from pathlib import Path

from inferenceos.dialogue import Dialogue
from inferenceos.errors import BadInput
from inferenceos.models import hub
from inferenceos.models.library import local_models, ollama_models, unreadable_ollama_path
from inferenceos.models.model import Model, open_model

_OLLAMA_ADVICE = "Get read access to Ollama's folder; on Linux, join the group `ollama`."


def find_model(reference: str, cache: Path, dialogue: Dialogue) -> Model:
    """Try the reference as a path, then an Ollama name, then a Hugging Face
    `owner/repo[:quant]`.
    """
    path = Path(reference).expanduser()
    # Unlike Path.exists, this raises no error in a folder that we may not read.
    if os.path.exists(path) or path.is_absolute() or path.suffix.lower() == ".gguf":  # noqa: PTH110
        return _open(path)
    installed = {model.name.lower(): model for model in ollama_models()}
    if named := installed.get(reference.lower()) or installed.get(f"{reference.lower()}:latest"):
        return _open(named.path, named.manifest)
    if not (published := hub.REFERENCE.fullmatch(reference)):
        raise BadInput(
            f"{reference!r} is not a file, a Hugging Face owner/repo[:quant], or an installed "
            f"Ollama model ({', '.join(installed) or 'none was found'}). "
            + (_unreadable_ollama_advice() or "Check the name.")
        )
    try:
        return _open(hub.fetch(published[1], published[2], cache, dialogue))
    except BadInput as error:  # An Ollama model can be named owner/model too.
        raise BadInput(f"{error} {_unreadable_ollama_advice()}".strip()) from error


def _open(path: Path, manifest: str | None = None) -> Model:
    try:
        return open_model(path, manifest)
    except OSError as error:
        advice = f" {_OLLAMA_ADVICE}" if manifest and isinstance(error, PermissionError) else ""
        raise BadInput(f"Cannot read {path}: {error.strerror}.{advice}") from error


def _unreadable_ollama_advice() -> str:
    if path := unreadable_ollama_path():
        return f"Ollama's models may be in {path}, which you may not read. {_OLLAMA_ADVICE}"
    return ""


def offer_model(cache: Path, dialogue: Dialogue) -> Model:
    """Let the user pick a local model. Use the starter if there is none, or nobody to ask."""
    if found := local_models(cache):
        names = [*(model.name for model in found), f"the starter, {hub.STARTER}"]
        choice = dialogue.choose("Which model?", names)
        if choice is not None and choice < len(found):
            return _open(found[choice].path, found[choice].manifest)
    dialogue.say(f"Using the starter model, {hub.STARTER}. --model names another.")
    return find_model(hub.STARTER, cache, dialogue)
