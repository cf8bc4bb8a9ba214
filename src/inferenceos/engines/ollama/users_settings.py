"""Reads how the user has configured their own Ollama. Nothing here changes it."""

import contextlib
import json
import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

import psutil

from inferenceos.engines.process import output_of
from inferenceos.errors import EngineFailure
from inferenceos.models import Model
from inferenceos.models.library import ollama_layers

CARD_VARIABLES = ("OLLAMA_FLASH_ATTENTION", "OLLAMA_KV_CACHE_TYPE", "OLLAMA_NUM_PARALLEL")
DEVICE_VARIABLES = (
    "OLLAMA_GPU_OVERHEAD OLLAMA_LLM_LIBRARY OLLAMA_MULTIUSER_CACHE OLLAMA_NEW_ENGINE "
    "OLLAMA_SCHED_SPREAD OLLAMA_VULKAN CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES "
    "ROCR_VISIBLE_DEVICES GGML_VK_VISIBLE_DEVICES HSA_OVERRIDE_GFX_VERSION"
).split()
"""These choose the devices and the runner. No card tunes them, so every launch inherits them."""
_CONTEXT = "OLLAMA_CONTEXT_LENGTH"
_MODELS = "OLLAMA_MODELS"


def users_variables() -> dict[str, str]:
    """The variables of the user's Ollama service, with those of this process on top."""
    variables = {**(_of_running_service() or _of_systemd_unit()), **os.environ}
    names = (_CONTEXT, *CARD_VARIABLES, *DEVICE_VARIABLES)
    return {name: variables[name].strip("\"' ") for name in names if name in variables}


def configured_context(model: Model) -> int | None:
    """From the Modelfile, else from the variables. None leaves it to Ollama's default."""
    for kind, blob in ollama_layers(Path(model.manifest)) if model.manifest else ():
        if kind == "params" and (tokens := json.loads(blob.read_bytes()).get("num_ctx")):
            return int(tokens)
    text = users_variables().get(_CONTEXT, "")
    return int(text) or None if text.isdecimal() else None


def _of_running_service() -> Mapping[str, str]:
    for process in psutil.process_iter(["name"]):
        with contextlib.suppress(psutil.Error):  # Another user's process cannot be read.
            is_ollama = (process.info["name"] or "").removesuffix(".exe") == "ollama"
            if is_ollama and process.cmdline()[1:2] == ["serve"] and _is_users(process.environ()):
                return process.environ()
    return {}


def _of_systemd_unit() -> Mapping[str, str]:
    """Ollama's installer for Linux runs it as another user, whose unit anyone may read."""
    if not (systemctl := shutil.which("systemctl")):
        return {}
    command = [systemctl, "show", "ollama.service", "--property=Environment", "--value"]
    with contextlib.suppress(EngineFailure, ValueError):
        words = shlex.split(output_of(command, os.environ, 5))
        variables = dict(word.split("=", 1) for word in words)
        return variables if _is_users(variables) else {}
    return {}


def _is_users(variables: Mapping[str, str]) -> bool:
    """Whether that service has the user's models, and is not one that InferenceOS started."""
    if not (folder := variables.get(_MODELS)):
        ours = os.environ.get(_MODELS)
        return not ours or Path(ours).parts[-2:] == (".ollama", "models")  # Its default folder.
    is_the_same = os.path.realpath(os.environ.get(_MODELS) or folder) == os.path.realpath(folder)
    return is_the_same and Path(folder).parent.suffix != ".scratch"
