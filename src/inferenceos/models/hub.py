"""Fetches a model from the Hugging Face Hub, unless it is already here."""

import re
from collections.abc import Iterable
from pathlib import Path

from inferenceos.atomic import staged
from inferenceos.dialogue import Dialogue
from inferenceos.errors import BadInput, InferenceOSError
from inferenceos.models.library import files_under, hub_cache, matching
from inferenceos.models.model import SHARD_NAME

STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
REFERENCE = re.compile(r"(?:hf\.co/)?([\w][\w.-]*/[\w][\w.-]*)(?::([\w.-]+))?", re.ASCII)

_CONVERTIBLE = re.compile(r"HuggingFaceTB/(SmolLM2-(?:135M|360M|1\.7B)-Instruct)")
_CONVERTED_QUANTS = ("Q8_0", "Q4_0")
_USUAL_QUANT = "Q4_K_M"  # This is llama.cpp's default too.
_MAX_TIMEOUT_SECONDS = 7 * 24 * 3600


def fetch(repository: str, quant: str | None, cache: Path, dialogue: Dialogue) -> Path:
    if convertible := _CONVERTIBLE.fullmatch(repository):
        if (kind := (quant or _CONVERTED_QUANTS[0]).upper()) not in _CONVERTED_QUANTS:
            raise BadInput(
                f"{repository} is not available as {quant}. Use {' or '.join(_CONVERTED_QUANTS)}."
            )
        return _converted(repository, convertible[1], kind, cache, dialogue)
    folder = f"models--{repository.replace('/', '--')}"
    for hub in (hub_cache(), cache / "hub"):
        for snapshot in matching(hub, f"{folder}/snapshots/*"):
            names = [path.relative_to(snapshot).as_posix() for path in files_under(snapshot)]
            files = pick_files(names, quant or _USUAL_QUANT)
            if files and all(name in names for name in files):
                return snapshot / files[0]
    files = _published_files(repository, quant)
    return _download(repository, files, cache, dialogue) / files[0]


def pick_files(names: Iterable[str], quant: str | None) -> list[str]:
    """Return all shards of the first model with this quantization, or with any if it is None."""
    label = re.compile(rf"(^|[-_./]){re.escape(quant)}[-./]" if quant else "", re.IGNORECASE)
    models = [n for n in sorted(names) if n.lower().endswith(".gguf") and "mmproj" not in n.lower()]
    first = next(filter(label.search, models), None)
    if first and (shard := SHARD_NAME.fullmatch(first)):
        return [f"{shard[1]}-{n + 1:05d}-of-{shard[3]}{shard[4]}" for n in range(int(shard[3]))]
    return [first] if first else []


def _published_files(repository: str, quant: str | None) -> list[str]:
    import huggingface_hub

    try:
        names = huggingface_hub.list_repo_files(repository)
    except Exception as error:  # The library passes on whatever its HTTP client raises.
        raise BadInput(
            f"{repository} is not a local file or an Ollama model, and Hugging Face did not "
            f"list it ({str(error).splitlines()[0]}). Check the name, or log in for a gated model."
        ) from error
    files = pick_files(names, quant or _USUAL_QUANT) or pick_files(names, quant)
    if not files:
        offered = ", ".join(name for name in names if name.endswith(".gguf"))
        problem = f"no {quant} file, only: {offered}" if offered else "no GGUF file"
        raise BadInput(f"{repository} has {problem}. Name a GGUF that exists, as owner/repo:quant.")
    return files


def _download(repository: str, files: Iterable[str], cache: Path, dialogue: Dialogue) -> Path:
    from huggingface_hub import constants, hf_hub_download

    # Behind a mirror, these may be set to years. The HTTP client overflows beyond 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    dialogue.say(f"Downloading {repository} from Hugging Face.")
    try:
        paths = {name: hf_hub_download(repository, name, cache_dir=cache / "hub") for name in files}
    except Exception as error:
        reason = str(error).splitlines()[0]
        raise InferenceOSError(f"Could not download {repository}: {reason}") from error
    name, path = paths.popitem()
    return Path(path).parents[name.count("/")]


def _converted(repository: str, name: str, quant: str, cache: Path, dialogue: Dialogue) -> Path:
    target = cache / "models" / f"{name}-{quant}.gguf"
    if not target.exists():
        from inferenceos.models import convert

        checkpoint = _download(repository, convert.SOURCE_FILES, cache, dialogue)
        dialogue.status(f"Writing {target.name}")
        with staged(target) as path:
            convert.write_gguf(checkpoint, name, quant, path)
    return target
