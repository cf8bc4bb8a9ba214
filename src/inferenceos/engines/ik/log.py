"""Parses ik_llama.cpp's log."""

import re

from inferenceos.engines.llamacpp import log as llamacpp_log
from inferenceos.engines.records import Buffer, Loaded

# Each pattern is rewritten as llama.cpp would log the same fact.
_REWRITES = {
    r"n_threads=(\d+) n_threads_batch=-1": r"system_info: n_threads = \1 n_threads_batch = \1",
    r"n_threads=(\d+) n_threads_batch=(\d+)": r"system_info: n_threads = \1 n_threads_batch = \2",
    r"(flash_attn += )1": r"\1enabled",
    r"(flash_attn += )0": r"\1disabled",
    r"(llm_load_tensors: +\S+) buffer size": r"\1 model buffer size",
    r"loading DRAFT model": "loading draft model",
    r".*using device CPU.*": "",
}


def parse_load_log(log: str) -> Loaded:
    for pattern, replacement in _REWRITES.items():
        log = re.sub(pattern, replacement, log)
    loaded = llamacpp_log.parse_load_log(log)
    repacked = re.search(r"(?m)^=+ Repacked [1-9]", log.partition("loading draft model")[0])
    return loaded.model_copy(
        update={
            "buffers": tuple(map(_as_repacked, loaded.buffers)) if repacked else loaded.buffers,
            "speculating": "speculative decoding context initialized" in log,
            "unified_cache": False,
        }
    )


def _as_repacked(buffer: Buffer) -> Buffer:
    """This engine repacks in place, so its log does not name the buffers that it has repacked."""
    is_repacked = buffer.use == "weights" and buffer.place == "CPU" and not buffer.draft
    return buffer.model_copy(update={"place": "CPU_REPACK"}) if is_repacked else buffer


def cpu_features(log: str) -> tuple[str, ...] | None:
    line = re.search(r'system_info="(.*)"', log)
    return tuple(re.findall(r"(\w+) = 1", line[1])) if line else None
