"""Small groups of the user's options. Each part of the program gets only the groups that it needs.

`Settings` builds the groups. Only the command line, the Python interface and the workflows see
`Settings` itself.
"""

from pathlib import Path
from threading import Event
from typing import Literal, NamedTuple

Effort = Literal["quick", "balanced", "thorough"]
Goal = Literal["speed", "latency", "memory", "energy"]
Repair = Literal["tool-order", "late-system"]

HARD_CAP_SECONDS = 3600


class Timeouts(NamedTuple):
    load_seconds: float
    stall_seconds: float
    """The longest time that an engine may send nothing during a request."""
    cancel: Event | None = None
    """Setting this event cancels a load."""


class Sources(NamedTuple):
    """Where engines and models come from."""

    cache_dir: Path
    release_url: str
    """Where llama.cpp's official releases are listed."""


class SetupRequest(NamedTuple):
    """The setup that the user asked for. None or an empty tuple means "not specified"."""

    model: str | None = None
    context: int | None = None
    engines: tuple[str, ...] = ()
    workload: str | None = None
    gpu: int | None = None
    rpc: str | None = None
    flags: tuple[str, ...] = ()
    """The engine's flags, from after `--`."""


class TuneOptions(NamedTuple):
    effort: Effort
    time_limit_seconds: float | None
    goal: Goal
    concurrency: int
    skipped_cards: frozenset[str]
    reserve_bytes: int
    """GPU memory that must stay free when the context is full."""


class ValidityRules(NamedTuple):
    """The thresholds for discarding a disturbed measurement. docs/measuring.md explains each."""

    low_clock_ratio: float
    clock_drop: float
    spoiling_samples: int
    foreign_load_share: float
    max_retries: int
    require_telemetry: bool


class ReportPolicy(NamedTuple):
    """Where reports are written, and when old ones are removed."""

    folder: Path
    removes_old: bool
    max_reports: int
    max_bytes: float
    free_disk_bytes: float
    max_removals: int


class ProfileRequest(NamedTuple):
    """The user's options that affect the choice of a reviewed profile."""

    context: int | None
    gpu: int
    memory_percent: int
    draft: str | None


class PromptCacheLimits(NamedTuple):
    max_bytes: float
    max_days: float
    free_disk_bytes: float


class ServiceOptions(NamedTuple):
    port: int
    api_key_file: Path | None
    max_body_bytes: int
    hang_seconds: float
    timeouts: Timeouts
    data_dir: Path
    cache_dir: Path
    prompt_cache_limits: PromptCacheLimits
    repairs: tuple[Repair, ...]
    """The changes to clients' prompts that the user has agreed to."""
