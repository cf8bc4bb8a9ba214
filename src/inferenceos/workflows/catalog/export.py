"""The `catalog export` command: it turns the latest tune into a reviewed profile."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from inferenceos.cards import Layout, has_explicit_placement
from inferenceos.cards.draft import Drafting
from inferenceos.catalog import codec, documents, local
from inferenceos.catalog.binding import content_digests
from inferenceos.catalog.check import CatalogSummary, summary, write_catalog
from inferenceos.catalog.documents import Companion, DraftModel
from inferenceos.catalog.format import assemble, load
from inferenceos.catalog.values import Closed, Licence, ModelId, Name, Priority, Url, slug
from inferenceos.dialogue import Dialogue
from inferenceos.engines.origin import attested_digests
from inferenceos.errors import BadInput
from inferenceos.measure.trial import Trial
from inferenceos.models import open_model
from inferenceos.resolve.digests import weights_digest
from inferenceos.resolve.saved import find_tuned
from inferenceos.settings import Settings
from inferenceos.store import open_store
from inferenceos.tuning.pilot import PILOT
from inferenceos.units import GIB, MIB
from inferenceos.workflows.job import Job, open_job_at

_HUB_PAGE = re.compile(r"https://huggingface\.co/([\w.-]+/[\w.-]+)", re.IGNORECASE)


class Review(Closed):
    """The facts about a profile that the reviewer must supply."""

    source_url: Url
    license: Licence
    model_id: ModelId | None
    id: Name | None
    priority: Priority


def export_profile(
    path: Path, review: Review, assessment: Path, settings: Settings, dialogue: Dialogue
) -> CatalogSummary:
    """Add the latest tune's setup to the catalog, creating the catalog if necessary."""
    text, old = documents.read_assessment(assessment), load(path) if path.exists() else None
    hub = _HUB_PAGE.match(review.source_url)
    if not (model_id := review.model_id or (hub and f"hf:{hub[1].lower()}")):
        raise BadInput(
            "The source is not a Hugging Face page, so give --model-id, like hf:owner/name."
        )
    with open_store(settings.data_dir) as store:
        model, found = find_tuned(settings.setup_request(), store, settings.cache_dir, dialogue)
    last, saved, setup = found.tune, found.saved_for_engine, found.setup
    if not (confirmed := bool(saved and saved.speedup)):
        dialogue.say(f"No gain was confirmed for this setup, so its method is {documents.KEPT}.")
    if setup.flags:
        dialogue.say(f"Your own flags never enter a catalog: {' '.join(setup.flags)}")
    setup = setup.model_copy(update={"flags": ()})
    settings = settings.model_copy(update={"workload": None})
    with open_job_at(model, setup, settings, dialogue) as job:
        tuned_since = saved and last.start == saved.setup
        if saved and not tuned_since and job.inputs.build_of(setup).digest != saved.engine_digest:
            raise BadInput("The engine has changed since that tune. Tune again first.")
        with job.measuring("catalog") as (runner, _):
            (trial,) = runner.run_together([setup], replace(PILOT, stress=True))
        companion = _companion(trial, settings)
        entry = _Entry(job, trial, companion, review, Path(last.workload).stem, confirmed)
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
        raise BadInput("A profile cannot name a device or use several. Tune with --gpu N.")
    if value := setup.get("draft"):
        path, length, confidence = Drafting.of(value)
        draft = DraftModel(
            content_digest=f"sha256:{weights_digest(open_model(path), settings.cache_dir)}",
            artifact_bytes=Path(path).stat().st_size,
            length=length,
            confidence=confidence,
        )
    return Companion(
        schema_version="inferenceos-cards-v1",
        cards={key: each for key, each in setup.settings if documents.is_portable(key, each)},
        shared_context=setup.get("slots") is None,
        draft=draft,
    )


def accelerator_bytes(trial: Trial) -> int:
    on_device = trial.stress.needed_bytes if trial.stress else trial.loaded.device_bytes
    return on_device or trial.peak_memory_bytes or 0


@dataclass(frozen=True)
class _Entry:
    job: Job
    trial: Trial
    companion: Companion
    review: Review
    workload: str
    confirmed: bool

    def profile(self, model_id: str, assessment: str) -> dict[str, object]:
        job, setup, loaded = self.job, self.trial.setup, self.trial.loaded
        model, build = job.inputs.model, job.inputs.build_of(setup)
        capabilities, quantization = build.capabilities, local.quantization(model)
        hardware = local.discover(job.inputs.machine, int(setup.get("gpu") or 0))
        estimated = accelerator_bytes(self.trial)
        reserve = max(1, job.settings.reserve_vram * MIB)
        need = estimated + reserve
        # Round the requirement up to a whole GiB, but not beyond what this machine has.
        least = min(need + -need % GIB, hardware.minimum_accelerator_memory_bytes)
        digests = content_digests(model, job.settings.cache_dir)
        name = f"{model_id.rpartition('/')[2][:32]}-{quantization}-{slug(self.workload)[:12]}"
        return {
            "id": self.review.id or f"{name}-{setup.context}-{hardware.class_[-48:]}-{build.kind}",
            "priority": self.review.priority,
            "model": {
                "id": model_id,
                # Ollama also serves the Modelfile's settings, so use the manifest's digest there.
                "content_digest": digests[-1 if capabilities.serves_modelfiles else 0],
                "format": local.FORMAT,
                "quantization": quantization,
                "artifact_bytes": sum(file.stat().st_size for file in model.files),
                "license": self.review.license,
                "hosted_inference_allowed": True,
                "license_assessment_digest": assessment,
            },
            "hardware": {**hardware.model_dump(), "minimum_accelerator_memory_bytes": least},
            "runtime": {
                "backend_id": capabilities.backend_id,
                "contract_version": local.CONTRACT,
                "adapter_version": capabilities.adapter_version,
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
        setup, model = self.trial.setup, self.job.inputs.model
        on_device = self.trial.loaded.size_of("weights", on_host=False)
        whole = model.layer_count + 1  # The engine counts the output layer too.
        if (
            on_device
            and not has_explicit_placement(setup)
            and on_device < 0.98 * Layout.of(model).total
        ):
            raise BadInput(
                "The engine's own fitting placed this model, which no profile can repeat."
            )
        return min(int(setup.get("gpu_layers") or whole), whole) if on_device else 0
