"""Sets up the prompt cache for an engine that has just loaded, or says why there can be none."""

import contextlib
import math
import os
import re
from pathlib import Path

from inferenceos.dialogue import Dialogue
from inferenceos.digests import files_digest, text_digest
from inferenceos.engines import Loaded, Server, SlotFiles
from inferenceos.errors import EngineFailure
from inferenceos.options import PromptCacheLimits, ServiceOptions
from inferenceos.resolve.digests import weights_digest
from inferenceos.resolve.serving import ServedSetup
from inferenceos.serving.prompt_cache.cache import PromptCache
from inferenceos.serving.prompt_cache.check import Costs, check_restores, time_restore
from inferenceos.serving.prompt_cache.snapshots import Snapshots, is_windowed
from inferenceos.store.prompt_files import SnapshotFolder, prompts_dir
from inferenceos.store.tune_result import RestoreTiming

PAUSE_FOLDER = "paused"
_CHECKED = "checked.json"
_LAYOUT = ("context", "slots", "unified_cache", "cache_types", "flash_attention", "full_window")
# These change what a slot holds, or whether it can be restored. Threads and the like do not.
_CARDS = ("chunk_reuse", "checkpoints", "draft", "draft_heads")
# A pause saves and restores once, whatever that costs, so it needs no measurements.
_PAUSE_COSTS = Costs(prefill_token_seconds=1, bytes_per_token=1)
_PAUSE_LIMITS = PromptCacheLimits(math.inf, math.inf, 0)


def open_prompt_cache(
    server: Server, served: ServedSetup, options: ServiceOptions, dialogue: Dialogue
) -> PromptCache | None:
    """Without the user's consent, return a cache that holds files only during a pause."""
    try:
        return _open(server, served, options, dialogue)
    except (EngineFailure, OSError) as error:
        if served.keeps_prompts:
            reason = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
            dialogue.say(f"Serving without the prompt cache: {reason}.")
        return None


def _open(
    server: Server, served: ServedSetup, options: ServiceOptions, dialogue: Dialogue
) -> PromptCache:
    model, loaded, files = served.model, server.loaded, _usable_slot_files(server, served)
    if not served.keeps_prompts:
        identity = text_digest(served.build.digest, _layout(loaded))
        folder = SnapshotFolder(files.folder / PAUSE_FOLDER, identity, _PAUSE_LIMITS)
        snapshots = Snapshots(server, files, model, folder, "")
        return PromptCache(snapshots, loaded, _PAUSE_COSTS, dialogue, lasting=False)
    digest = weights_digest(model, options.cache_dir)
    flags = served.setup.flags
    adapters = files_digest(_files_named_in(flags), options.cache_dir)
    cards = [served.setup.get(card_id) for card_id in _CARDS]
    identity = text_digest(digest, served.build.digest, _layout(loaded), cards, flags, adapters)
    folder = SnapshotFolder(prompts_dir(options.data_dir), identity, options.prompt_cache_limits)
    folder.make_room()
    snapshots = Snapshots(server, files, model, folder, digest)
    costs = _checked_once(server, snapshots, dialogue)
    return PromptCache(snapshots, loaded, costs, dialogue, lasting=True)


def try_prompt_cache(server: Server, served: ServedSetup, characters: int) -> RestoreTiming:
    """Check and time a restore with made-up text, in the engine's own folder."""
    files = _usable_slot_files(server, served)
    folder = SnapshotFolder(files.folder / "tried", "tried", _PAUSE_LIMITS)
    snapshots = Snapshots(server, files, served.model, folder, "")
    check_restores(server, snapshots)
    return time_restore(server, snapshots, characters)


def _usable_slot_files(server: Server, served: ServedSetup) -> SlotFiles:
    if not (files := server.slot_files):
        raise EngineFailure(
            f"{served.build.name} cannot save its slots, or your flags give it a folder for them"
        )
    is_safe = server.loaded.full_window and server.loaded.host_cache_mib == 0
    if is_windowed(served.model) and not (files.saves_whole_state or is_safe):
        raise EngineFailure(
            "a model with a sliding window needs `-- --swa-full --cache-ram 0`, which takes more "
            "memory than this setup leaves"
        )
    return files


def _checked_once(server: Server, snapshots: Snapshots, dialogue: Dialogue) -> Costs:
    record = snapshots.folder.path / _CHECKED
    with contextlib.suppress(OSError, ValueError):
        return Costs.model_validate_json(record.read_bytes())
    dialogue.status("Checking that a restored conversation gives the same answers")
    costs = check_restores(server, snapshots)
    record.touch(mode=0o600)
    record.write_text(costs.model_dump_json())
    return costs


def _layout(loaded: Loaded) -> list[object]:
    return [getattr(loaded, name) for name in _LAYOUT]


def _files_named_in(flags: tuple[str, ...]) -> list[Path]:
    """Find adapters and the like, which a flag may list as `a.gguf:0.5,b.gguf:1`."""
    names = (re.sub(r":-?[\d.]+$", "", name) for word in flags for name in (word, *word.split(",")))
    return [Path(name) for name in dict.fromkeys(names) if os.path.isfile(name)]  # noqa: PTH113
