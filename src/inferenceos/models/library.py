"""The models that are already on this machine.

These folders belong to other programs, and we may not be allowed into them. `glob` and `os.path`
skip unreadable paths, whereas the methods of `Path` raise an error.
"""

import contextlib
import glob
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import platformdirs

from inferenceos.digests import files_digest
from inferenceos.errors import BadInput
from inferenceos.models.header import has_vocabulary_sample, vocabulary_sample
from inferenceos.models.model import SHARD_NAME, Model, open_model

_OLLAMA_REGISTRY = "registry.ollama.ai/"


class LocalModel(NamedTuple):
    name: str
    path: Path
    manifest: str | None = None


def local_models(cache: Path) -> list[LocalModel]:
    """List the models by their file names. No GGUF is opened, so some may not be valid models."""
    files = [path for folder in _gguf_folders(cache) for path in _ggufs(files_under(folder))]
    found = [LocalModel(path.name, path) for path in files] + list(ollama_models())
    readable = (model for model in found if _is_readable_file(model.path))
    return list({os.path.realpath(model.path): model for model in readable}.values())


def neighbours(path: Path, cache: Path) -> list[Path]:
    """List the model files in the same folder as `path`, and then those in the usual folders."""
    known = [model.path for model in local_models(cache)]
    beside = filter(_is_readable_file, _ggufs(matching(path.parent, "*")))
    return list(dict.fromkeys([*beside, *known]))


def matching(folder: Path, pattern: str) -> list[Path]:
    """List what matches the pattern, in those folders that we may read."""
    names = glob.glob(pattern, root_dir=folder, include_hidden=True)  # noqa: PTH207
    return sorted(folder / name for name in names)


def files_under(folder: Path) -> list[Path]:
    """List the files at any depth, in those folders that we may read."""
    return sorted(Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _is_readable_file(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113


def find_by_digest(
    digest: str, file_bytes: int, near: Path, cache: Path, first: Sequence[Path] = ()
) -> Model | None:
    for path in (*first, *neighbours(near, cache)):
        with contextlib.suppress(BadInput, OSError):
            if path.stat().st_size == file_bytes:
                model = open_model(path)
                if files_digest(model.files, cache) == digest:
                    return model
    return None


def drafts_for(model: Model, cache: Path) -> Iterator[Model]:
    """Yield the possible draft models, smallest first.

    They have the same tokenizer, and at most about a third of the bytes that `model` reads per
    token.
    """
    if model.vocabulary is None:
        return
    sizes, sample = {}, vocabulary_sample(model.path, model.vocabulary)
    for path in set(neighbours(model.path, cache)) - {model.path}:
        with contextlib.suppress(OSError):
            sizes[path] = path.stat().st_size
    for path in sorted(sizes, key=lambda each: (sizes[each], each)):
        if 0 < sizes[path] * 3 <= model.bytes_per_token * 1.1:
            with contextlib.suppress(BadInput, OSError):
                if has_vocabulary_sample(path, sample) and model.shares_tokenizer(
                    draft := open_model(path)
                ):
                    yield draft


def hub_cache() -> Path:
    """Find the Hugging Face cache as huggingface_hub does, without the cost of importing it."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = Path(os.environ.get("HF_HOME") or caches / "huggingface")
    return Path(os.environ.get("HF_HUB_CACHE") or home / "hub")


def _gguf_folders(cache: Path) -> list[Path]:
    llama_cpp = platformdirs.user_cache_path("llama.cpp", appauthor=False, opinion=False)
    return [
        *matching(hub_cache(), "models--*/snapshots"),
        Path(os.environ.get("LLAMA_CACHE") or llama_cpp),
        Path.home() / ".lmstudio/models",
        Path.home() / ".cache/lm-studio/models",
        *matching(cache, "hub/models--*/snapshots"),
        cache / "models",
    ]


def _ggufs(paths: Iterable[Path]) -> Iterator[Path]:
    for path in (each for each in paths if each.suffix.lower() == ".gguf"):
        shard = SHARD_NAME.fullmatch(path.name)
        later_shard = shard and int(shard[2]) > 1
        if not later_shard and "mmproj" not in path.name.lower() and path.parent.name != ".partial":
            yield path


def _ollama_stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    usual = [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]
    return [Path(chosen)] if chosen else usual


def unreadable_ollama_path() -> Path | None:
    """Find a folder or manifest of Ollama's that we may not read, and that may hide a model."""
    for store in _ollama_stores():
        errors: list[OSError] = []
        for parent, _, names in os.walk(store / "manifests", onerror=errors.append):
            for manifest in (Path(parent, name) for name in names):
                if not os.access(manifest, os.R_OK):
                    return manifest
        if denied := next((each for each in errors if isinstance(each, PermissionError)), None):
            return Path(denied.filename)
    return None


def ollama_models() -> Iterator[LocalModel]:
    damaged = (ValueError, KeyError, TypeError, AttributeError, StopIteration)
    for store in _ollama_stores():
        for manifest in filter(_is_readable_file, matching(store, "manifests/*/*/*/*")):
            with contextlib.suppress(OSError, *damaged):
                path = next(blob for kind, blob in ollama_layers(manifest) if kind == "model")
                yield LocalModel(ollama_name(manifest), path, str(manifest))


def ollama_name(manifest: Path) -> str:
    name = "/".join(manifest.parts[-4:-1]).removeprefix(_OLLAMA_REGISTRY).removeprefix("library/")
    return f"{name}:{manifest.name}"


def ollama_layers(manifest: Path) -> list[tuple[str, Path]]:
    """List an Ollama model's parts, such as "model", "template" or "system", with their files."""
    blobs = manifest.parents[4] / "blobs"
    return [
        (each["mediaType"].rpartition(".")[2], blobs / Path(each["digest"].replace(":", "-")).name)
        for each in json.loads(manifest.read_bytes())["layers"]
    ]
