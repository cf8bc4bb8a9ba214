"""A temporary model store for our Ollama. It links to the user's files and never changes them."""

import contextlib
import json
import os
import shutil
from pathlib import Path

from inferenceos.digests import text_digest
from inferenceos.engines.connection import Connection
from inferenceos.errors import EngineFailure
from inferenceos.machine import host
from inferenceos.models import Model
from inferenceos.models.header import read_header
from inferenceos.models.library import ollama_layers

ORIGINAL = "original"
_WEIGHTS = ("model", "projector", "adapter")


class OllamaModelStore:
    """Holds placeholders for the weights until the model is created, and links to them after.

    Creating a model resets its files' modification times, which must not happen to the user's. A
    placeholder is a sparse file of the right size that holds only the GGUF header.
    """

    def __init__(self, folder: Path, model: Model) -> None:
        if len(model.files) > 1:
            raise EngineFailure("Ollama cannot load a model that is split over several files.")
        self.folder, self._model = folder, model
        self._source_by_placeholder: dict[Path, Path] = {}
        (folder / "blobs").mkdir(parents=True, exist_ok=True)

    def add_original(self, http: Connection) -> None:
        if manifest := self._model.manifest:
            self._copy(Path(manifest))
            return
        digest = text_digest(self._model.path)
        self._add_placeholder(self._model.path, f"sha256-{digest}")
        files = {"model.gguf": f"sha256:{digest}"}
        http.post("/api/create", model=ORIGINAL, files=files, stream=False)
        shown = http.post("/api/show", model=ORIGINAL)
        unknown = shown.get("template") == "{{ .Prompt }}" and "RENDERER" not in shown["modelfile"]
        if unknown and "tokenizer.chat_template" in self._model.metadata:
            raise EngineFailure(
                "Ollama does not know this file's chat template. Import it with a Modelfile that "
                "has a TEMPLATE, and pass that model's name."
            )

    def link_weights(self) -> None:
        for blob, source in self._source_by_placeholder.items():
            blob.unlink()
            # Windows allows symlinks only in developer mode, and hard links only within one drive.
            for link in (os.symlink, os.link):
                with contextlib.suppress(OSError):
                    link(source, blob)
                    break
            else:
                shutil.copyfile(source, blob)

    def _copy(self, manifest: Path) -> None:
        config = json.loads(manifest.read_bytes())["config"]["digest"].replace(":", "-")
        small = [self._model.path.with_name(Path(config).name)]
        for kind, blob in ollama_layers(manifest):
            if kind in _WEIGHTS:
                self._add_placeholder(blob, blob.name)
            else:
                small.append(blob)
        for blob in small:
            shutil.copyfile(blob, self.folder / "blobs" / blob.name)
        place = self.folder / "manifests/registry.ollama.ai/library" / ORIGINAL
        place.mkdir(parents=True)
        shutil.copyfile(manifest, place / "latest")

    def _add_placeholder(self, source: Path, name: str) -> None:
        blob = self.folder / "blobs" / name
        with source.open("rb") as file, blob.open("wb") as placeholder:
            placeholder.write(file.read(read_header(source).size_bytes))
            host.make_sparse(placeholder)
            placeholder.seek(source.stat().st_size - 1)
            placeholder.write(b"\0")
        self._source_by_placeholder[blob] = source
