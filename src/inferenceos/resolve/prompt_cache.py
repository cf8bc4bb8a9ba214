"""Decides whether a service keeps prompts on disk, and remembers that for each model."""

from dataclasses import replace
from pathlib import Path

from inferenceos.cards import has_explicit_placement, supported_part
from inferenceos.dialogue import Dialogue
from inferenceos.errors import BadInput
from inferenceos.machine import host
from inferenceos.models import Model
from inferenceos.models.memory import CacheShape, cache_bytes, windowed_layers
from inferenceos.resolve.digests import weights_digest
from inferenceos.resolve.serving import ServedSetup
from inferenceos.store.prompt_files import enabled_mark, enabled_marks, prompts_dir
from inferenceos.units import size_text

_SLIDING_WINDOW_SETTINGS = {"full_window": True, "host_cache": 0}


def keeps_prompts(model: Model, data_dir: Path, cache_dir: Path) -> bool:
    # An enabled model has a marker file, named by its size and digest. Match the size first, to
    # avoid hashing the weights.
    root, size = prompts_dir(data_dir), model.path.stat().st_size
    marks = enabled_marks(root, size)
    return bool(marks) and enabled_mark(root, size, weights_digest(model, cache_dir)) in marks


def cards_set_by_prompt_cache(model: Model, data_dir: Path, cache_dir: Path) -> frozenset[str]:
    """Return the cards that a tune must leave alone, since `inferenceos start` sets them."""
    sets_them = any(windowed_layers(model)) and keeps_prompts(model, data_dir, cache_dir)
    return frozenset(_SLIDING_WINDOW_SETTINGS if sets_them else ())


def remember_choice(model: Model, wanted: bool, data_dir: Path, cache_dir: Path) -> None:
    root = prompts_dir(data_dir)
    mark = enabled_mark(root, model.path.stat().st_size, weights_digest(model, cache_dir))
    try:
        if not wanted:
            return mark.unlink(missing_ok=True)
        for folder in (root, mark.parent):
            folder.mkdir(mode=0o700, exist_ok=True)
        mark.touch(mode=0o600)
        mark.write_text(model.label, encoding="utf-8", errors="replace")
    except OSError as error:
        raise BadInput(f"Cannot change the prompt cache in {root}: {error.strerror}.") from error
    return None


def with_prompt_cache(
    served: ServedSetup, wanted: bool | None, data_dir: Path, cache_dir: Path, dialogue: Dialogue
) -> ServedSetup:
    """Apply the user's choice. With `wanted` None, apply the one that is remembered."""
    model = served.model
    if wanted is not None:
        remember_choice(model, wanted, data_dir, cache_dir)
    if wanted is False:
        dialogue.say("The prompt cache is off. `inferenceos cache clear` removes what it kept.")
    if not keeps_prompts(model, data_dir, cache_dir):
        return served
    dialogue.say(
        f"The prompt cache keeps this model's conversations in {prompts_dir(data_dir)}. "
        "--no-prompt-cache turns it off."
    )
    return with_full_window(replace(served, keeps_prompts=True), dialogue)


def with_full_window(served: ServedSetup, dialogue: Dialogue) -> ServedSetup:
    """Add the settings that the prompt cache needs for a sliding-window model, if there is room.

    For such a model, llama.cpp reuses a slot that was restored from disk only with a full-size KV
    cache (`full_window`). Its own cache of prompts in RAM (`host_cache`) is turned off too: a
    restored slot lacks the tokens before the window, and could be reused for a prompt that needs
    them.
    """
    model, setup = served.model, served.setup
    wanted = setup.changed(_SLIDING_WINDOW_SETTINGS)
    if not any(windowed_layers(model)) or supported_part(wanted, served.build)[1]:
        return served
    sizes = [cache_bytes(model, CacheShape(setup.context, full_window=f)) for f in (True, False)]
    extra = 0 if setup.get("full_window") else (sizes[0] - sizes[1]) * int(setup.get("slots") or 1)
    # The engine's own fitting makes room on a GPU, but a tuned placement has none to spare.
    if extra and (has_explicit_placement(setup) or extra > host.available_memory_bytes() / 2):
        return served
    if wanted != setup:
        dialogue.say(
            "For this model's sliding window, the prompt cache turns off the engine's host cache"
            + (f", and needs {size_text(extra)} more memory." if extra else ".")
        )
    return replace(served, setup=wanted)
