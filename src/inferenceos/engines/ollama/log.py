"""Reads the applied settings from Ollama's log, since Ollama may accept a parameter and ignore
it.
"""

import re
from typing import Literal

from inferenceos.engines.llamacpp.log import cause_of_exit, parse_load_log
from inferenceos.engines.process import Child
from inferenceos.engines.records import Buffer, Device, Loaded
from inferenceos.machine.gpus import without_gpu_uuids
from inferenceos.units import GIB, KIB, MIB

_UNITS = {"B": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB}
_USES: dict[str, Literal["weights", "cache", "compute"]] = {
    "model weights": "weights",
    "kv cache": "cache",
    "compute graph": "compute",
}
_BUFFER = re.compile(rf'msg="({"|".join(_USES)})" device=(\S+) size="([\d.]+) (\w+)"')
_DEVICE = re.compile(
    r'msg="inference compute".* name=(\S+) description=("[^"]*"|\S+).* available="([\d.]+) (\w+)"'
)


def parse_log(log: str) -> Loaded:
    """Parse both log formats: some models run on llama.cpp's code, and others on Ollama's own."""
    llama_log = parse_load_log(log)
    commits = re.findall(r'request="\{Operation:commit (.*)', log)
    requested = dict(re.findall(r"(\w+):(\w+)", commits[-1])) if commits else {}
    sizes = {(use, place): _size(*size) for use, place, *size in _BUFFER.findall(log)}
    ollama_buffers = [
        Buffer(place=place, use=_USES[use], size_bytes=n) for (use, place), n in sizes.items()
    ]
    buffers, cache = llama_log.buffers or tuple(ollama_buffers), requested.get("KvCacheType", "f16")
    booleans = {"Enabled": True, "true": True, "Disabled": False, "false": False}
    return Loaded(
        slots=int(requested.get("Parallel", 0)) or None,
        unified_cache=False,
        threads=int(requested.get("NumThreads", 0)) or None,
        micro_batch=llama_log.micro_batch or int(requested.get("BatchSize", 0)) or None,
        flash_attention=booleans.get(
            requested.get("FlashAttention", ""), llama_log.flash_attention
        ),
        cache_types=llama_log.cache_types or ((cache, cache) if requested else None),
        mapped=booleans.get(requested.get("UseMmap", "")),
        devices=tuple(d for d in devices(log) if any(b.place == d.id for b in buffers)),
        buffers=buffers,
        graph_splits=llama_log.graph_splits,
    )


def devices(log: str) -> list[Device]:
    return [
        Device(id=id_, name=name.strip('"'), free_bytes=_size(*free))
        for id_, name, *free in _DEVICE.findall(log)
        if id_ != "cpu"
    ]


def cause(child: Child, status: int) -> str:
    return without_gpu_uuids(cause_of_exit(child, status))


def _size(number: str, unit: str) -> int:
    return round(float(number) * _UNITS.get(unit, 1))
