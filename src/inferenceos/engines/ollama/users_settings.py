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
    """Return the variables of the user's Ollama service, overridden by this process's own."""
    variables = {**(_running_service_variables() or _systemd_unit_variables()), **os.environ}
    names = (_CONTEXT, *CARD_VARIABLES, *DEVICE_VARIABLES)
    return {name: variables[name].strip("\"' ") for name in names if name in variables}


def configured_context(model: Model) -> int | None:
    """Return the context from the Modelfile, else from OLLAMA_CONTEXT_LENGTH, else None."""
    for kind, blob in ollama_layers(Path(model.manifest)) if model.manifest else ():
        if kind == "params" and (tokens := json.loads(blob.read_bytes()).get("num_ctx")):
            return int(tokens)
    text = users_variables().get(_CONTEXT, "")
    return int(text) or None if text.isdecimal() else None


def _running_service_variables() -> Mapping[str, str]:
    for process in psutil.process_iter(["name"]):
        with contextlib.suppress(psutil.Error):  # Another user's process cannot be read.
            is_ollama = (process.info["name"] or "").removesuffix(".exe") == "ollama"
            if (
                is_ollama
                and process.cmdline()[1:2] == ["serve"]
                and _is_users_service(process.environ())
            ):
                return process.environ()
    return {}


def _systemd_unit_variables() -> Mapping[str, str]:
    """Read the variables from Ollama's systemd unit.

    The Linux installer runs Ollama as another user, so its process's environment is unreadable.
    """
    if not (systemctl := shutil.which("systemctl")):
        return {}
    command = [systemctl, "show", "ollama.service", "--property=Environment", "--value"]
    with contextlib.suppress(EngineFailure, ValueError):
        words = shlex.split(output_of(command, os.environ, 5))
        variables = dict(word.split("=", 1) for word in words)
        return variables if _is_users_service(variables) else {}
    return {}


def _is_users_service(variables: Mapping[str, str]) -> bool:
    """Whether that service has the user's models, and is not one that InferenceOS started."""
    if not (folder := variables.get(_MODELS)):
        ours = os.environ.get(_MODELS)
        # The service uses Ollama's default folder.
        return not ours or Path(ours).parts[-2:] == (".ollama", "models")
    is_the_same = os.path.realpath(os.environ.get(_MODELS) or folder) == os.path.realpath(folder)
    return is_the_same and Path(folder).parent.suffix != ".scratch"
