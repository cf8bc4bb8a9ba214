"""The `model-info` command."""

from inferenceos.dialogue import Dialogue
from inferenceos.models import Model
from inferenceos.models.find import find_model
from inferenceos.models.info import ModelInfo, describe_model
from inferenceos.settings import Settings


def model_info(settings: Settings, kv_type: str, dialogue: Dialogue) -> ModelInfo:
    if settings.model:
        model = find_model(settings.model, settings.cache_dir, dialogue)
    else:
        model = _model_that_start_would_serve(settings, dialogue)
    return describe_model(model, settings.context, kv_type.lower())


def _model_that_start_would_serve(settings: Settings, dialogue: Dialogue) -> Model:
    # These imports are slow, and are not needed when the user names the model.
    from inferenceos.resolve.given import default_model
    from inferenceos.resolve.saved import latest_tune
    from inferenceos.store import open_store

    with open_store(settings.data_dir) as store:
        tune = latest_tune(store, settings.setup_request())
    return default_model(tune, settings.cache_dir, dialogue)
