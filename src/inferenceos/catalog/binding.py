"""Turns a catalog into a setup for this machine, and checks a load against its profile."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from inferenceos.cards import card_named, supported_part
from inferenceos.cards.draft import Drafting
from inferenceos.catalog import codec, local
from inferenceos.catalog.benchmark import Benchmark
from inferenceos.catalog.documents import Companion, companion_of
from inferenceos.catalog.format import Catalog, Profile, Tuning
from inferenceos.catalog.select import NO_OVERRIDES, Overrides, Request, Selection, select
from inferenceos.digests import files_digest
from inferenceos.engines import Build, Loaded
from inferenceos.errors import BadInput, InferenceOSError
from inferenceos.machine import Machine
from inferenceos.models import Model
from inferenceos.models.library import find_by_digest
from inferenceos.models.memory import DEFAULT_BATCH, DEFAULT_MICRO_BATCH
from inferenceos.options import ProfileRequest
from inferenceos.setup import Setup, Value


@dataclass(frozen=True)
class Binding:
    selection: Selection
    build: Build


def content_digests(model: Model, cache: Path) -> list[str]:
    """Return the digest of the weights, then of any Ollama manifest, which other catalogs use."""
    manifest = [codec.digest_of_bytes(Path(model.manifest).read_bytes())] if model.manifest else []
    return [f"sha256:{files_digest(model.files, cache)}", *manifest]


def bind(
    catalog: Catalog,
    model: Model,
    builds: Sequence[Build],
    machine: Machine,
    wanted: ProfileRequest,
    cache: Path,
    overrides: Overrides = NO_OVERRIDES,
    evidence: Sequence[Benchmark] = (),
) -> Binding:
    digests, ours = content_digests(model, cache), local.discover(machine, wanted.gpu)
    hardware, memory = local.classes_met(ours, catalog), ours.minimum_accelerator_memory_bytes
    attested = local.attest(builds, model, hardware, memory * wanted.memory_percent // 100)
    if not attested:
        raise InferenceOSError("No engine is installed. `inferenceos engine install` gets one.")
    request = {
        # A GGUF file does not hold the catalog's model id, so look that up by digest.
        "model_ids": {p.model.id for p in catalog.profiles if p.model.content_digest in digests},
        "content_digests": digests,
        "format": local.FORMAT,
        "quantization": local.quantization(model),
        "required_context_tokens": wanted.context or 1,
        "hardware": hardware,
        "available_memory_bytes": memory,
        "capabilities": tuple(attested),
        "evidence": tuple(evidence),
        "overrides": overrides,
    }
    selection = select(catalog, codec.validate(Request, request, "The selection is invalid"))
    runtime = selection.effective.profile.runtime.runtime_artifact_digest
    return Binding(selection, next(b for c, b in attested.items() if c.artifact_digest == runtime))


def setup_for(
    path: Path,
    profile: Profile,
    tuning: Tuning,
    model: Model,
    build: Build,
    wanted: ProfileRequest,
    cache: Path,
) -> Setup:
    companion = companion_of(path, profile)
    values: dict[str, Value] = dict(companion.cards) if companion else {}
    if tuning.batch_size != DEFAULT_MICRO_BATCH:
        values["micro_batch"] = tuning.batch_size
    if tuning.batch_size > DEFAULT_BATCH and build.kind in card_named("batch").spellings:
        values.setdefault("batch", tuning.batch_size)
    shared, flags = companion and companion.shared_context, tuple[str, ...]()
    if build.capabilities.can_share_context and not (
        shared and tuning.parallelism == profile.tuning.parallelism
    ):
        values["slots"] = tuning.parallelism
        # With fewer slots, keep the KV cache shared. A cache for each would take more memory.
        flags = (build.flag("--kv-unified"),) if shared else ()
    elif not build.capabilities.can_share_context and tuning.parallelism > 1:
        values["slots"] = tuning.parallelism
    if profile.hardware.accelerator_kind != "cpu":
        values["gpu_layers"] = tuning.gpu_offload_layers
    if profile.hardware.accelerator_kind == "cuda":
        values["gpu"] = wanted.gpu
    if companion and companion.draft:
        values["draft"] = _draft(companion, model, wanted.draft, cache)
    whole = Setup(engine=build.program, context=tuning.context_tokens, flags=flags).changed(values)
    setup, lacking = supported_part(whole, build)
    for card_id, reason in lacking.items():
        raise BadInput(f"{path}: profile {profile.id}, {card_id}: {reason}.")
    return setup


def _draft(companion: Companion, model: Model, given: str | None, cache: Path) -> str:
    draft = companion.draft
    assert draft
    named = [Path(given)] if given else []
    found = find_by_digest(
        draft.content_digest[-64:], draft.artifact_bytes, model.path, cache, named
    )
    if not found:
        raise BadInput(f"The profile needs the draft model {draft.content_digest}. Pass --draft.")
    return str(Drafting(str(found.path), draft.length, draft.confidence))


def mismatches(profile: Profile, tuning: Tuning, loaded: Loaded) -> list[str]:
    """List the profile's settings that the engine reported differently, or did not report."""
    offloads = loaded.size_of("weights", on_host=False) > 0 if loaded.buffers else None
    pairs = {
        # The engine rounds the context up to a multiple of 256, so compare in those units.
        "context_tokens": (
            -tuning.context_tokens // 256,
            loaded.context and -loaded.context // 256,
        ),
        "batch_size": (min(tuning.batch_size, tuning.context_tokens), loaded.micro_batch),
        "parallelism": (tuning.parallelism, loaded.slots),
        "gpu_offload_layers": (tuning.gpu_offload_layers > 0, offloads),
    }
    return [
        f"profile {profile.id}, tuning.{name}: the engine "
        f"{'did not say' if reported is None else 'differs'}"
        for name, (expected, reported) in pairs.items()
        if reported != expected
    ]
