"""Writes each measuring command's result to a report file, and removes old reports."""

import contextlib
import os
import re
import shutil
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from inferenceos.atomic import TEMPORARY, write_text
from inferenceos.dialogue import Dialogue
from inferenceos.options import ReportPolicy
from inferenceos.record import Report
from inferenceos.units import size_text

R = TypeVar("R", bound=Report)
_KINDS = (
    "tune|baseline|experiment|profile|diagnose|external|monitor|optimize|rollback|verify|benchmark"
)
_OUR_NAME = re.compile(rf"\d{{8}}T\d{{6}}\.\d{{6}}Z-({_KINDS})\.json")
_STALE_SECONDS = 3600
_ALWAYS_KEPT = 5


def write_report(kind: str, result: R, policy: ReportPolicy, dialogue: Dialogue) -> R:
    """Write a report, and return the result with its path. A failure is shown, and not raised."""
    folder = policy.folder
    path = folder / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}-{kind}.json"
    assert _OUR_NAME.fullmatch(path.name), "it would never be cleaned up"
    with_path = result.model_copy(update={"report": str(path)})
    try:
        folder.mkdir(parents=True, exist_ok=True)
        clean_reports(policy)
        if (free := shutil.disk_usage(folder).free) < policy.free_disk_bytes / 2:
            dialogue.say(f"No report was written: only {size_text(free)} of the disk is free.")
            return result
        write_text(path, with_path.model_dump_json(indent=2) + "\n")
    except OSError as error:
        dialogue.say(f"No report was written: {error}.")
        return result
    # Count the new report against the limits only now, since writing it might have failed.
    clean_reports(policy, newest=path.name)
    return with_path


def clean_reports(policy: ReportPolicy, newest: str = "") -> list[Path]:
    """Remove our oldest reports that exceed the limits, and return their paths. Never raise."""
    folder, removed = policy.folder, list[Path]()
    with contextlib.suppress(OSError):
        if not policy.removes_old or folder.is_symlink():
            return []
        for path in _files_to_remove(folder, policy, newest)[: policy.max_removals]:
            with contextlib.suppress(OSError):
                path.unlink()
                removed.append(path)
    return removed


def _files_to_remove(folder: Path, policy: ReportPolicy, newest: str) -> list[Path]:
    files = [entry for entry in os.scandir(folder) if entry.is_file(follow_symlinks=False)]
    surplus = [
        Path(entry)
        for entry in files
        if TEMPORARY.fullmatch(entry.name) and time.time() - entry.stat().st_mtime > _STALE_SECONDS
    ]
    reports = sorted((e.name, e.stat().st_size) for e in files if _OUR_NAME.fullmatch(e.name))
    # If the clock was set back, the newest report does not have the latest name.
    reports.sort(key=lambda report: report[0] == newest)
    extra_bytes = max(
        sum(size for _, size in reports) - policy.max_bytes,
        policy.free_disk_bytes - shutil.disk_usage(folder).free,
    )
    for index, (name, size) in enumerate(reports):
        newer = len(reports) - index - 1
        if newer >= policy.max_reports or (extra_bytes > 0 and newer >= _ALWAYS_KEPT):
            surplus.append(folder / name)
            extra_bytes -= size
    return surplus
