"""The `catalog benchmark` command: it runs one profile and writes evidence about it."""

from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil

from inferenceos.atomic import write_text
from inferenceos.catalog import codec, local
from inferenceos.catalog.benchmark import Benchmark
from inferenceos.catalog.binding import content_digests, mismatches, setup_for
from inferenceos.catalog.format import Catalog, Profile, load
from inferenceos.dialogue import Dialogue
from inferenceos.engines.installed import named_or_all_builds
from inferenceos.engines.origin import attested_digests
from inferenceos.errors import BadInput, EngineFailure
from inferenceos.machine.usage import process_tree, resident_bytes
from inferenceos.record import Report
from inferenceos.resolve.reviewed import model_for
from inferenceos.settings import Settings
from inferenceos.setup import Setup
from inferenceos.store import write_report
from inferenceos.tuning.pilot import PILOT, pace_of
from inferenceos.tuning.policy import policy_for
from inferenceos.tuning.search import search_plan, sized_workload
from inferenceos.workflows.catalog.export import accelerator_bytes
from inferenceos.workflows.job import Job, open_job_at

_BENCHMARK_LOADS = 3


class BenchmarkResult(Report):
    evidence: str
    benchmark: Benchmark


def benchmark(
    path: Path, profile_id: str, output: Path | None, settings: Settings, dialogue: Dialogue
) -> BenchmarkResult:
    catalog = load(path)
    profile_id = profile_id or (catalog.profiles[0].id if len(catalog.profiles) == 1 else "")
    if not (profile := next((each for each in catalog.profiles if each.id == profile_id), None)):
        raise BadInput(f"--profile is one of: {', '.join(each.id for each in catalog.profiles)}.")
    if output and output.exists():
        raise BadInput(f"{output} exists, and evidence is never rewritten. Name a new file.")
    model = model_for(
        catalog.model_copy(update={"profiles": (profile,)}),
        settings.model,
        settings.cache_dir,
        dialogue,
    )
    artifact = profile.runtime.runtime_artifact_digest[-64:]
    builds = [
        build
        for build in named_or_all_builds(settings.engine, settings.cache_dir, dialogue)
        if build.capabilities.backend_id == profile.runtime.backend_id
    ]
    if not builds:
        raise BadInput(
            f"Profile {profile.id} needs {profile.runtime.backend_id}, and none is here."
        )
    build = max(builds, key=lambda each: artifact in attested_digests(each))
    setup = setup_for(
        path, profile, profile.tuning, model, build, settings.profile_request, settings.cache_dir
    )
    with open_job_at(model, setup, settings, dialogue) as job:
        holds = {
            "model.content_digest": profile.model.content_digest
            in content_digests(model, settings.cache_dir),
            "hardware": local.belongs_to(
                local.discover(job.inputs.machine, settings.gpu or 0), profile.hardware
            ),
            "runtime.runtime_artifact_digest": artifact in attested_digests(build),
        }
        problems = [
            f"profile {profile.id}, {key}: it is not this one"
            for key, ok in holds.items()
            if not ok
        ]
        record = _run(job, catalog, profile, setup, problems).sealed()
    target = output or settings.data_dir / "benchmarks" / f"{record.result_digest[-16:]}.json"
    write_text(target, codec.file_form(record), replace=not output)
    result = BenchmarkResult(evidence=str(target), benchmark=record)
    return write_report("benchmark", result, settings.report_policy, dialogue)


def _run(
    job: Job, catalog: Catalog, profile: Profile, setup: Setup, problems: list[str]
) -> Benchmark:
    def our_children() -> int:
        return resident_bytes(process_tree(psutil.Process())[1:]) or 0

    with job.measuring("catalog") as (runner, _):
        # With no starting setup, every setting is checked against the engine's log.
        runner.start, before = None, our_children()
        pace = pace_of(runner.run_together([setup], PILOT)[0])
        seconds = policy_for("quick", "unknown").pass_seconds
        plan = replace(
            search_plan(job.inputs, sized_workload(job.inputs, pace, seconds), pace, seconds),
            stress=True,
        )
        job.dialogue.status("Timing the profile", _BENCHMARK_LOADS * seconds)
        trials = [runner.try_trial(setup, plan) for _ in range(_BENCHMARK_LOADS)]
    if not (sound := [each for each in trials if not each.failure]):
        raise EngineFailure(trials[0].failure)
    replies = [reply for trial in sound for each in trial.replies.values() for reply in each]
    problems += dict.fromkeys(
        p for t in sound for p in mismatches(profile, profile.tuning, t.loaded)
    )
    speed = median([1 / r.token_seconds for r in replies if r.token_seconds] or [0])
    return Benchmark(
        schema_version="inferenceos-benchmark-v1",
        result_digest="",
        profile_id=profile.id,
        profile_digest=profile.profile_digest,
        catalog_digest=catalog.catalog_digest,
        workload=job.inputs.workload.identity or job.inputs.workload.name,
        attested=not problems,
        mismatches=tuple(problems),
        passed=len(sound) == len(trials),
        requests=len(replies),
        stability_basis_points=10_000 * len(sound) // len(trials),
        median_tokens_per_second_milli=round(1000 * speed),
        baseline_memory_bytes=before,
        peak_memory_bytes=max(map(accelerator_bytes, sound)),
        recovery_memory_bytes=our_children(),
    )
