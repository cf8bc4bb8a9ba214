"""Parses llama-server's log. Builds differ in their line prefixes, but not in their messages."""

import re
import signal
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from inferenceos.engines.process import Child
from inferenceos.engines.records import Buffer, Device, Estimate, Loaded
from inferenceos.units import MIB

_LOAD_START = "loading model tensors"
_BUFFER = re.compile(r"(\S+) +(model|KV|RS|compute) buffer size = +([\d.]+) MiB")
_USES: dict[str, Literal["weights", "cache", "compute"]] = {
    "model": "weights",
    "KV": "cache",
    "RS": "cache",
    "compute": "compute",
}
_USING_DEVICE = re.compile(r"using device (\S+) \((.*?)\)(?: \([^()]*\))? - (\d+) MiB free")
_COMPLAINT = re.compile(
    r"failed to (?:set|mlock).*|\S+ is not supported by .*|speculative decoding not supported.*"
)
_TIMING = re.compile(r"([A-Z_0-9]+).*: \d+ x \S+ us = ([\d.e+]+) us")
_ERROR = re.compile(r"\b(error|failed|out of memory|invalid|couldn't)\b|ASSERT", re.IGNORECASE)
_KNOWN_CAUSES = {
    "it ran out of memory": r"out of memory|OutOf\w+Memory|failed to allocate|bad_alloc",
    "a GPU reported an error": r"(CUDA|ROCm|HIP|MUSA|SYCL) error|DeviceLost|command buffer .* fail",
    "an assertion failed": r"GGML_ASSERT|Assertion .* failed|: fatal error",
    "it did not catch an exception": r"^terminate called|^libc\+\+abi: terminating|^panic: ",
}
_SIGNALS = {-each.value: each.name for each in signal.Signals}


def parse_load_log(log: str) -> Loaded:
    # Drop the lines that echo the model's metadata, which could be mistaken for engine messages.
    log = re.sub(r"(?m)^.*(?:llama_model_loader|print_info): .*$", "", log)
    before_draft, has_draft, draft = log.partition("loading draft model")
    # --fit logs its dry runs first, so only the last load is the real one.
    real = before_draft[max(before_draft.rfind(_LOAD_START), 0) :]
    # Multi-token heads get a second context on the same weights.
    weights, *contexts = real.split("constructing llama_context")
    main = weights + "".join(contexts[:1])
    cache_types = re.search(r"K \((\w+)\):.*V \((\w+)\):", main)
    mapped = _word(r"(?:mmap|load_mode) = ([\w+]+)", main)
    unified = _word(r"kv_unified += (\w+)", main)
    drafters = re.findall(r"adding speculative implementation '([\w-]+)'", log)
    devices = {
        id_: Device(id=id_, name=name, free_bytes=int(free) * MIB)
        for id_, name, free in _USING_DEVICE.findall(before_draft)
    }
    return Loaded(
        devices=tuple(devices.values()),
        unified_cache=None if unified is None else unified == "true",
        threads=_number(r"system_info: n_threads = (\d+)", log),
        prompt_threads=_number(r"n_threads_batch = (\d+)", log),
        batch=_number(r"n_batch += (\d+)", main),
        micro_batch=_number(r"n_ubatch += (\d+)", main),
        flash_attention=_flash_attention(main),
        cache_types=(cache_types[1], cache_types[2]) if cache_types else None,
        full_window="using full-size SWA cache" in main,
        mapped=None if mapped is None else mapped in ("true", "mmap", "mmap+mlock"),
        host_cache_mib=_limit(r"prompt cache is (?:disabled|enabled, size limit: (\d+))", log),
        checkpoints=_limit(r"context checkpoints (?:disabled|enabled, max = (\d+))", log),
        drafters=tuple(drafters) or None,
        has_draft_model=bool(has_draft),
        buffers=(*_buffers(main, False), *_buffers("".join(contexts[1:]) + draft, True)),
        graph_splits=max(map(int, re.findall(r"splits = (\d+)", main)), default=None),
        blas=bool(re.search(r"loaded BLAS backend|\bBLAS +compute buffer|\| BLAS :", log)),
        complaints=tuple(dict.fromkeys(_COMPLAINT.findall(log))),
        config_files=tuple(re.findall(r"using config file: (.+)", log)),
    )


def parse_estimate(log: str) -> Estimate | None:
    """Parse the first memory estimate of --fit, which is for the settings before it adjusts any."""
    total = re.search(r"projected to use (\d+) MiB of device memory vs\. (\d+) MiB", log)
    if not total:
        return None
    per_device = re.findall(r"(-?\d+) used, +(-?\d+) free vs", log[: total.start()])
    free_and_needed = [(int(used) + int(left), int(used)) for used, left in per_device] or [
        (int(total[2]), int(total[1]))
    ]
    return Estimate(
        *(tuple(mib * MIB for mib in column) for column in zip(*free_and_needed, strict=True))
    )


def operation_seconds(lines: Iterable[str]) -> dict[str, float]:
    """Sum the Vulkan backend's timings by operation, ignoring the types and sizes in their
    names.
    """
    totals: Counter[str] = Counter()
    for timing in filter(None, map(_TIMING.match, lines)):
        totals[timing[1]] += round(float(timing[2]) * 1000)
    return {name: nanoseconds / 1e9 for name, nanoseconds in totals.most_common()}


def cpu_features(log: str) -> tuple[str, ...] | None:
    line = re.search(r"system_info: .*?\| CPU : (.*)", log)
    return tuple(re.findall(r"(\w+) = 1", line[1])) if line else None


def cause_of_exit(child: Child, status: int) -> str:
    """Explain why the engine exited.

    The log of a failed load is quoted. Later output can hold prompts, so it is only classified.
    """
    if child.later_lines is None:
        return cause_of_failure(child.output)
    name = _SIGNALS.get(status)
    # These signals come from outside, so the engine's last lines do not explain them.
    log = "" if name in ("SIGKILL", "SIGTERM") else "\n".join(child.later_lines.copy())
    causes = [cause for cause, words in _KNOWN_CAUSES.items() if re.search(words, log, re.M)][:1]
    if name:
        causes.append(f"it was ended by {name}")
    return f"{', and '.join(causes) or 'it gave no cause that we recognise'}."


def cause_of_failure(log: str) -> str:
    """Return the first two error lines near the log's end. Later ones only repeat the failure."""
    lines = [
        line
        for line in log.splitlines()[-60:]
        if line and not re.search(r"- kv +\d|print_info", line)
    ]
    causes = [line for line in lines if _ERROR.search(line) or re.match(r"[\d.]+ E ", line)]
    bare = (re.sub(r"^[\d.]+ [A-Z] ", "", line).strip() for line in causes or lines[-1:])
    return " | ".join(list(dict.fromkeys(bare))[:2])[:400]


def _buffers(log: str, draft: bool) -> list[Buffer]:
    # A compute buffer is logged again each time that it is reserved.
    found = _BUFFER.findall(log)
    latest = {place: (place, kind, mib) for place, kind, mib in found if kind == "compute"}
    return [
        Buffer(place=place, use=_USES[kind], size_bytes=round(float(mib) * MIB), draft=draft)
        for place, kind, mib in [*(row for row in found if row[1] != "compute"), *latest.values()]
    ]


def _flash_attention(log: str) -> bool | None:
    state = _word(r"Flash Attention .*?(enabled|disabled)", log) or _word(
        r"flash_attn += (enabled|disabled)", log
    )
    return None if state is None else state == "enabled"


def _word(pattern: str, log: str) -> str | None:
    return match[1] if (match := re.search(pattern, log)) else None


def _number(pattern: str, log: str) -> int | None:
    return int(word) if (word := _word(pattern, log)) else None


def _limit(pattern: str, log: str) -> int | None:
    """Return the number that the pattern captures, 0 if it matches without one, or else None."""
    return int(match[1] or 0) if (match := re.search(pattern, log)) else None
