"""The commands `cache list` and `cache clear`."""

from datetime import UTC, datetime

from inferenceos.dialogue import Dialogue
from inferenceos.errors import InferenceOSError
from inferenceos.models.find import find_model
from inferenceos.record import Record
from inferenceos.resolve.digests import weights_digest
from inferenceos.settings import Settings
from inferenceos.store.prompt_files import (
    Snapshot,
    all_snapshots,
    enabled_marks,
    prompts_dir,
    remove_all,
)


class CachedPrompt(Record):
    model: str
    tokens: int
    size_bytes: int
    used_at: datetime
    is_opening: bool


class CacheListing(Record):
    folder: str
    enabled_for: tuple[str, ...]
    max_bytes: int
    prompts: tuple[CachedPrompt, ...]
    """The most recently used comes first."""


class CacheCleared(Record):
    removed: int
    size_bytes: int


def list_cache(settings: Settings, model: str | None, dialogue: Dialogue) -> CacheListing:
    root = prompts_dir(settings.data_dir)
    prompts = (
        CachedPrompt(
            model=each.manifest.model,
            tokens=each.manifest.tokens,
            size_bytes=each.manifest.size_bytes,
            used_at=datetime.fromtimestamp(each.used_at, UTC),
            is_opening=each.manifest.is_opening,
        )
        for each in _snapshots_of(model, settings, dialogue)
    )
    return CacheListing(
        folder=str(root),
        enabled_for=[mark.read_text("utf-8", "replace") for mark in enabled_marks(root)],
        max_bytes=round(settings.service_options.prompt_cache_limits.max_bytes),
        prompts=sorted(prompts, key=lambda each: each.used_at, reverse=True),
    )


def clear_cache(settings: Settings, model: str | None, dialogue: Dialogue) -> CacheCleared:
    snapshots = _snapshots_of(model, settings, dialogue)
    for snapshot in snapshots:
        snapshot.remove()
    if not model:
        remove_all(prompts_dir(settings.data_dir))
    if left := next((each.path for each in snapshots if each.path.exists()), None):
        raise InferenceOSError(f"Could not remove {left}. Stop any service, and try again.")
    size_bytes = sum(each.manifest.size_bytes for each in snapshots)
    return CacheCleared(removed=len(snapshots), size_bytes=size_bytes)


def _snapshots_of(model: str | None, settings: Settings, dialogue: Dialogue) -> list[Snapshot]:
    cache, snapshots = settings.cache_dir, all_snapshots(prompts_dir(settings.data_dir))
    digest = model and weights_digest(find_model(model, cache, dialogue), cache)
    return [each for each in snapshots if not digest or each.manifest.model_digest == digest]
