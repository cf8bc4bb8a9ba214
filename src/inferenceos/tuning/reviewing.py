"""`catalog export` and `catalog benchmark`: the two that measure."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import psutil

from inferenceos.atomic import write_text
from inferenceos.cards import Layout, is_placed
from inferenceos.cards.draft import Drafting
from inferenceos.catalog import codec, documents, local
from inferenceos.catalog.benchmark import Benchmark
from inferenceos.catalog.binding import content_digests, mismatches, setup_for
from inferenceos.catalog.check import CatalogSummary, summary, write_catalog
from inferenceos.catalog.documents import Companion, DraftModel
from inferenceos.catalog.format import Catalog, Profile, assemble, load
from inferenceos.catalog.values import Closed, Licence, ModelId, Name, Priority, Url, slug
from inferenceos.dialogue import Dialogue
from inferenceos.engines.installed import engines_for
from inferenceos.engines.origin import attested_digests
from inferenceos.errors import BadInput, EngineFailure
from inferenceos.machine.usage import family, resident_bytes
from inferenceos.measure.trial import Trial
from inferenceos.models import Model, open_model
from inferenceos.models.find import find_model
from inferenceos.models.library import find_by_digest, ollama_models
from inferenceos.record import Report
from inferenceos.resolve.given import weights_digest
from inferenceos.resolve.saved import find_tuned
from inferenceos.settings import Settings
from inferenceos.setup import Setup
from inferenceos.store import open_store, write_report
from inferenceos.tuning.bench import Bench, open_bench
from inferenceos.tuning.policy import policy_for
from inferenceos.tuning.scout import PILOT, pace_of
from inferenceos.tuning.search import search_plan, sized
from inferenceos.units import GIB, MIB

_HUB_PAGE = re.compile(r"https://huggingface\.co/([\w.-]+/[\w.-]+)", re.IGNORECASE)
_BENCHMARK_LOADS = 3


class Review(Closed):
    """What only the reviewer can say."""

    source_url: Url
    license: Licence
    model_id: ModelId | None
    id: Name | None
    priority: Priority


class BenchmarkResult(Report):
    evidence: str
    benchmark: Benchmark


def export_profile(
    path: Path, review: Review, assessment: Path, settings: Settings, dialogue: Dialogue
) -> CatalogSummary:
    """Adds the latest tune's setup to the catalog, which is made if need be."""
    text, old = documents.read_assessment(assessment), load(path) if path.exists() else None
    hub = _HUB_PAGE.match(review.source_url)
    if not (model_id := review.model_id or (hub and f"hf:{hub[1].lower()}")):
        raise BadInput(
            "The source is no Hugging Face page, so give --model-id, like hf:owner/name."
        )
    with open_store(settings.data_dir) as store:
        model, found = find_tuned(settings, store, dialogue)
    last, saved, setup = found.tune, found.source, found.setup
    if not (confirmed := bool(saved and saved.speedup)):
        dialogue.say(f"No gain was confirmed for this setup, so its method is {documents.KEPT}.")
    if setup.flags:
        dialogue.say(f"Your own flags never enter a catalog: {' '.join(setup.flags)}")
    setup = setup.model_copy(update={"flags": ()})
    settings = settings.model_copy(update={"workload": None})
    with open_bench(settings, (), dialogue, at=(model, setup)) as bench:
        tuned_since = saved and last.start == saved.setup
        if saved and not tuned_since and bench.build_of(setup).digest != saved.engine_digest:
            raise BadInput("The engine has changed since that tune. Tune again first.")
        with bench.measuring("catalog") as (lab, _):
            (trial,) = lab.trials([setup], replace(PILOT, stress=True))
        companion = _companion(trial, settings)
        entry = _Entry(bench, trial, companion, review, Path(last.workload).stem, confirmed)
        profile = entry.profile(model_id, codec.digest_of_bytes(text.encode()))
    others = [each.model_dump() for each in old.profiles if each.id != profile["id"]] if old else []
    action = "replaced" if old and len(others) < len(old.profiles) else "added"
    origin = {"source_url": review.source_url, "source_digest": companion.digest}
    catalog = assemble(
        [*others, profile],
        old.license if old else review.license,
        old.provenance.model_dump() if old else origin,
        path,
    )
    documents.write_companion(path, companion)
    documents.write_assessment(path, text)
    write_catalog(path, catalog)
    return summary(f"{action} {profile['id']}", path, catalog)


def _companion(trial: Trial, settings: Settings) -> Companion:
    setup, draft = trial.setup, None
    if setup.get("device") not in (None, "none") or len(trial.loaded.devices) > 1:
        raise BadInput("A profile describes one device, and names none. Tune with --gpu N.")
    if value := setup.get("draft"):
        path, length, confidence = Drafting.of(value)
        draft = DraftModel(
            content_digest=f"sha256:{weights_digest(open_model(path), settings)}",
            artifact_bytes=Path(path).stat().st_size,
            length=length,
            confidence=confidence,
        )
    return Companion(
        schema_version="inferenceos-cards-v1",
        cards={key: each for key, each in setup.settings if documents.travels(key, each)},
        shared_context=setup.get("slots") is None,
        draft=draft,
    )


def _accelerator_bytes(trial: Trial) -> int:
    on_device = trial.stress.needed_bytes if trial.stress else trial.loaded.device_bytes
    return on_device or trial.peak_memory_bytes or 0


@dataclass(frozen=True)
class _Entry:
    bench: Bench
    trial: Trial
    companion: Companion
    review: Review
    workload: str
    confirmed: bool

    def profile(self, model_id: str, assessment: str) -> dict[str, object]:
        bench, setup, loaded = self.bench, self.trial.setup, self.trial.loaded
        model, build = bench.model, bench.build_of(setup)
        adapter, quantization = local.ADAPTERS[build.kind], local.quantization(model)
        hardware = local.discover(bench.machine, int(setup.get("gpu") or 0))
        estimated, reserve = (
            _accelerator_bytes(self.trial),
            max(1, bench.settings.reserve_vram * MIB),
        )
        need = estimated + reserve
        least = min(need + -need % GIB, hardware.minimum_accelerator_memory_bytes)
        digests = content_digests(model, bench.settings)
        name = f"{model_id.rpartition('/')[2][:32]}-{quantization}-{slug(self.workload)[:12]}"
        return {
            "id": self.review.id or f"{name}-{setup.context}-{hardware.class_[-48:]}-{build.kind}",
            "priority": self.review.priority,
            "model": {
                "id": model_id,
                # An engine that takes the Modelfile serves more than the weights.
                "content_digest": digests[-1 if adapter.takes_manifest else 0],
                "format": local.FORMAT,
                "quantization": quantization,
                "artifact_bytes": sum(file.stat().st_size for file in model.files),
                "license": self.review.license,
                "hosted_inference_allowed": True,
                "license_assessment_digest": assessment,
            },
            "hardware": {**hardware.model_dump(), "minimum_accelerator_memory_bytes": least},
            "runtime": {
                "backend_id": adapter.backend_id,
                "contract_version": local.CONTRACT,
                "adapter_version": adapter.version,
                "runtime_artifact_digest": f"sha256:{attested_digests(build)[0]}",
            },
            "tuning": {
                "context_tokens": setup.context,
                "batch_size": loaded.micro_batch,
                "parallelism": loaded.slots,
                "gpu_offload_layers": self._layers(),
                "estimated_memory_bytes": estimated,
                "reserve_memory_bytes": reserve,
            },
            "provenance": {
                "recommendation_source_url": self.review.source_url,
                "recommendation_digest": self.companion.digest,
                "method": documents.TUNED if self.confirmed else documents.KEPT,
                "license": self.review.license,
            },
        }

    def _layers(self) -> int:
        setup, model = self.trial.setup, self.bench.model
        on_device, whole = (
            self.trial.loaded.size_of("weights", on_host=False),
            model.layer_count + 1,
        )
        if on_device and not is_placed(setup) and on_device < 0.98 * Layout.of(model).total:
            raise BadInput(
                "The engine's own fitting placed this model, which no profile can repeat."
            )
        return min(int(setup.get("gpu_layers") or whole), whole) if on_device else 0


def model_for(catalog: Catalog, settings: Settings, dialogue: Dialogue) -> Model:
    """The one that was named, else the first of the catalog's that is on this machine."""
    if settings.model:
        return find_model(settings.model, settings.cache_dir, dialogue)
    wanted = {each.model.content_digest for each in catalog.profiles}
    for name, path, manifest in ollama_models():
        if manifest and codec.digest_of_bytes(Path(manifest).read_bytes()) in wanted:
            dialogue.say(f"Using {name}.")
            return open_model(path, manifest)
    for digest, size in dict.fromkeys(
        (each.model.content_digest, each.model.artifact_bytes) for each in catalog.profiles
    ):
        if model := find_by_digest(digest[-64:], size, Path("model"), settings.cache_dir):
            dialogue.say(f"Using {model.path}.")
            return model
    raise BadInput("None of the catalog's models was found here. Name one with --model.")


def benchmark(
    path: Path, profile_id: str, output: Path | None, settings: Settings, dialogue: Dialogue
) -> BenchmarkResult:
    catalog = load(path)
    profile_id = profile_id or (catalog.profiles[0].id if len(catalog.profiles) == 1 else "")
    if not (profile := next((each for each in catalog.profiles if each.id == profile_id), None)):
        raise BadInput(f"--profile is one of: {', '.join(each.id for each in catalog.profiles)}.")
    if output and output.exists():
        raise BadInput(f"{output} exists, and evidence is never rewritten. Name a new file.")
    model = model_for(catalog.model_copy(update={"profiles": (profile,)}), settings, dialogue)
    artifact = profile.runtime.runtime_artifact_digest[-64:]
    builds = [
        build
        for build in engines_for(settings, dialogue)
        if local.ADAPTERS[build.kind].backend_id == profile.runtime.backend_id
    ]
    if not builds:
        raise BadInput(
            f"Profile {profile.id} needs {profile.runtime.backend_id}, and none is here."
        )
    build = max(builds, key=lambda each: artifact in attested_digests(each))
    setup = setup_for(path, profile, profile.tuning, model, build, settings)
    with open_bench(settings, (), dialogue, at=(model, setup)) as bench:
        holds = {
            "model.content_digest": profile.model.content_digest
            in content_digests(model, settings),
            "hardware": local.belongs_to(
                local.discover(bench.machine, settings.gpu or 0), profile.hardware
            ),
            "runtime.runtime_artifact_digest": artifact in attested_digests(build),
        }
        problems = [
            f"profile {profile.id}, {key}: it is not this one"
            for key, ok in holds.items()
            if not ok
        ]
        record = _run(bench, catalog, profile, setup, problems).sealed()
    target = output or settings.data_dir / "benchmarks" / f"{record.result_digest[-16:]}.json"
    write_text(target, codec.file_form(record), replace=not output)
    result = BenchmarkResult(evidence=str(target), benchmark=record)
    return write_report("benchmark", result, settings, dialogue)


def _run(
    bench: Bench, catalog: Catalog, profile: Profile, setup: Setup, problems: list[str]
) -> Benchmark:
    def our_children() -> int:
        return resident_bytes(family(psutil.Process())[1:]) or 0

    with bench.measuring("catalog") as (lab, _):
        lab.start, before = None, our_children()  # No setting is taken on trust.
        pace = pace_of(lab.trials([setup], PILOT)[0])
        seconds = policy_for("quick", "unknown").pass_seconds
        plan = replace(search_plan(bench, sized(bench, pace, seconds), pace, seconds), stress=True)
        bench.dialogue.status("Timing the profile", _BENCHMARK_LOADS * seconds)
        trials = [lab.trial(setup, plan) for _ in range(_BENCHMARK_LOADS)]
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
        workload=bench.workload.identity or bench.workload.name,
        attested=not problems,
        mismatches=tuple(problems),
        passed=len(sound) == len(trials),
        requests=len(replies),
        stability_basis_points=10_000 * len(sound) // len(trials),
        median_tokens_per_second_milli=round(1000 * speed),
        baseline_memory_bytes=before,
        peak_memory_bytes=max(map(_accelerator_bytes, sound)),
        recovery_memory_bytes=our_children(),
    )
