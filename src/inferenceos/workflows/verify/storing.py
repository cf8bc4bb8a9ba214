"""Checks of what is written to disk."""

import os
from collections.abc import Iterator
from typing import Any

from inferenceos.dialogue import Dialogue
from inferenceos.measure.quality.gate import Reference
from inferenceos.measure.trial import Trial
from inferenceos.record import Record, Report
from inferenceos.serving.supervisor import Transition
from inferenceos.store import Saved, Step, write_report
from inferenceos.store.deployment import Deployment
from inferenceos.store.reports import clean_reports
from inferenceos.store.tune_result import TuneResult
from inferenceos.workflows.baseline import BaselineResult
from inferenceos.workflows.diagnose.diagnose import Diagnosis
from inferenceos.workflows.diagnose.external import Intent
from inferenceos.workflows.experiment import ExperimentResult
from inferenceos.workflows.monitor import Proposal
from inferenceos.workflows.rollback import RollbackResult
from inferenceos.workflows.verify.checking import CheckEnvironment, Proof, real, staged

_STORED: tuple[type[Record], ...] = (
    BaselineResult, Deployment, Diagnosis, ExperimentResult, Intent, Proposal, Reference,
    RollbackResult, Saved, Step, Transition, Trial, TuneResult,
)  # fmt: skip
_SCALARS = {"string": "é\n", "integer": 3, "number": 0.1, "boolean": True, "null": None}


def storage(environment: CheckEnvironment) -> Iterator[Proof]:
    limits = {"retention": True, "max_reports": 3, "free_disk_mib": 0, "max_removals": 500}
    settings, folder = environment.settings.model_copy(update=limits), environment.home / "reports"
    folder.mkdir()
    others = [folder / name for name in ("notes.json", f".inferenceos-{'1' * 16}.tmp")]
    stale = folder / f".inferenceos-{'0' * 16}.tmp"
    for path in (*others, stale):
        path.touch()
    os.utime(stale, (0, 0))
    written = [
        write_report("verify", Report(), settings.report_policy, Dialogue()).report
        for _ in range(5)
    ]
    kept = sorted(map(str, folder.glob("*-verify.json")))
    yield real("The oldest reports are deleted first", kept == sorted(set(map(str, written)))[-3:])
    yield real(
        "Unknown files and recent temporary files are kept", all(path.exists() for path in others)
    )
    yield real("An old temporary file is deleted", not stale.exists())
    off = settings.model_copy(update={"max_reports": 1, "retention": False})
    yield staged("With retention off, nothing is deleted", not clean_reports(off.report_policy))
    full = settings.model_copy(update={"free_disk_mib": 1e12})
    yield staged(
        "On a full disk the newest reports are kept", not clean_reports(full.report_policy)
    )
    yield staged(
        "On a full disk a report is skipped",
        write_report("verify", Report(), full.report_policy, Dialogue()).report is None,
    )


def contracts(_environment: CheckEnvironment) -> Iterator[Proof]:
    for kind in _STORED:
        schema = kind.model_json_schema()
        text = kind.model_validate(_example(schema, schema.get("$defs", {}))).model_dump_json()
        again = kind.model_validate_json(text).model_dump_json()
        yield staged(f"{kind.__name__} round-trips with every field filled", again == text)


def _example(schema: dict[str, Any], known: dict[str, Any]) -> Any:
    if "$ref" in schema:
        return _example(known[schema["$ref"].rpartition("/")[2]], known)
    if "anyOf" in schema:
        return _example(schema["anyOf"][0], known)
    if "enum" in schema or "const" in schema:
        return schema.get("const") or schema["enum"][0]
    if "properties" in schema:
        return {name: _example(each, known) for name, each in schema["properties"].items()}
    if "prefixItems" in schema:
        return [_example(each, known) for each in schema["prefixItems"]]
    if schema.get("type") == "array":
        return [_example(schema["items"], known)]
    if schema.get("type") == "object":
        values = schema["additionalProperties"]
        return {"1": _example(values, known) if isinstance(values, dict) else 1}
    if schema.get("format") == "date-time":
        return "2000-01-01T00:00:00Z"
    return _SCALARS[schema.get("type", "null")]
