"""The `knowledge` command."""

from inferenceos.dialogue import Dialogue
from inferenceos.digests import files_digest
from inferenceos.models.find import find_model
from inferenceos.settings import Settings
from inferenceos.store import knowledge as history


def knowledge(settings: Settings, dialogue: Dialogue) -> history.Knowledge:
    cache = settings.cache_dir
    model = find_model(settings.model, cache, dialogue) if settings.model else None
    return history.knowledge(settings.data_dir, files_digest(model.files, cache) if model else None)
