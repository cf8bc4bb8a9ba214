"""Selects one profile or fails. Selection is deterministic, and has no side effects."""

from collections.abc import Iterator, Mapping
from typing import Literal, Self

from pydantic import Field, model_validator

from inferenceos.catalog import values as v
from inferenceos.catalog.benchmark import Benchmark
from inferenceos.catalog.format import Catalog, Hardware, Profile, Tuning
from inferenceos.errors import BadInput, InferenceOSError
from inferenceos.record import Record
from inferenceos.units import KIB, size_text

MAX_OVERRIDES_BYTES = 64 * KIB
_LOWERED = ("context_tokens", "batch_size", "parallelism", "gpu_offload_layers")


class Overrides(v.Closed):
    schema_version: Literal["provider-runtime-profile-overrides-v1"]
    require_profile_id: v.Name | None = None
    require_backend_id: v.Slug | None = None
    context_tokens: v.Context | None = None
    batch_size: v.Batch | None = None
    parallelism: v.Parallelism | None = None
    gpu_offload_layers: v.Layers | None = None
    maximum_memory_bytes: v.Bytes | None = None


NO_OVERRIDES = Overrides(schema_version="provider-runtime-profile-overrides-v1")


class Capability(v.Closed):
    """What an engine adapter has verified about a runtime on this machine."""

    backend_id: v.Slug
    contract_version: v.Name
    artifact_digest: v.Digest
    objection: str | None = None
    """Why the runtime cannot serve this model, or None if it can."""
    formats: v.Slugs
    quantizations: v.Slugs
    hardware_classes: v.Slugs
    maximum_context_tokens: v.Context
    maximum_batch_size: v.Batch
    maximum_parallelism: v.Parallelism
    maximum_memory_bytes: v.Bytes
    gpu_offload: v.Flag


class Request(v.Closed):
    model_ids: tuple[v.ModelId, ...]
    content_digests: tuple[v.Digest, ...]
    """The digest of the weights and, for a model from Ollama's store, of its manifest."""
    format: v.Slug
    quantization: v.Slug
    required_context_tokens: v.Context
    hardware: tuple[Hardware, ...] = Field(min_length=1)
    """Each class that the machine belongs to."""
    available_memory_bytes: v.Bytes
    capabilities: tuple[Capability, ...] = Field(min_length=1, max_length=64)
    evidence: tuple[Benchmark, ...] = Field((), max_length=512)
    overrides: Overrides = NO_OVERRIDES

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        runtimes = {(each.backend_id, each.artifact_digest) for each in self.capabilities}
        if len(runtimes) < len(self.capabilities):
            raise ValueError("capabilities: two are for the same runtime")
        if len({each.workload for each in self.evidence}) > 1:
            raise ValueError("evidence: speeds on different workloads cannot be compared")
        if len({each.profile_id for each in self.evidence}) < len(self.evidence):
            raise ValueError("evidence: two records are for the same profile")
        if self.available_memory_bytes < max(
            h.minimum_accelerator_memory_bytes for h in self.hardware
        ):
            raise ValueError("available_memory_bytes: it is under the hardware's minimum")
        return self


class Effective(Record):
    profile: Profile
    tuning: Tuning
    memory_budget_bytes: int


class Explanation(Record):
    selected_profile_id: str
    selected_backend_id: str
    basis: Literal["validated-local-benchmark", "conservative-reviewed-priority"]
    forced: bool
    compatible_profiles: tuple[str, ...]
    passed_over: dict[str, str]


class Selection(Record):
    effective: Effective
    explanation: Explanation
    capabilities: tuple[Capability, ...]


class NoCompatibleProfile(InferenceOSError):
    def __init__(self, passed_over: Mapping[str, str]) -> None:
        lines = [f"  {key}: {reason}" for key, reason in passed_over.items()]
        super().__init__("\n".join(["No compatible profile, and there is no fallback.", *lines]))
        self.passed_over = passed_over


def select(catalog: Catalog, request: Request) -> Selection:
    for record in request.evidence:
        if flaw := record.flaw(catalog):
            raise BadInput(f"The evidence for profile {record.profile_id} is refused: {flaw}.")
    speeds = {each.profile_id: each.median_tokens_per_second_milli for each in request.evidence}
    hardware = {tuple(vars(each).values()) for each in request.hardware}
    reasons = {p.id: next(_objections(p, request, hardware), "") for p in catalog.profiles}
    ranked = sorted(
        (each for each in catalog.profiles if not reasons[each.id]),
        key=lambda p: (-speeds.get(p.id, 0), p.priority, p.tuning.estimated_memory_bytes, p.id),
    )
    if not ranked:
        raise NoCompatibleProfile(reasons)
    winner, wanted = ranked[0], request.overrides
    del reasons[winner.id]
    explanation = Explanation(
        selected_profile_id=winner.id,
        selected_backend_id=winner.runtime.backend_id,
        basis="validated-local-benchmark"
        if winner.id in speeds
        else "conservative-reviewed-priority",
        forced=bool(wanted.require_profile_id or wanted.require_backend_id),
        compatible_profiles=tuple(each.id for each in ranked),
        passed_over={
            key: why or f"compatible, but {winner.id} ranks higher" for key, why in reasons.items()
        },
    )
    return Selection(
        effective=_lowered(winner, request),
        explanation=explanation,
        capabilities=request.capabilities,
    )


def _objections(
    profile: Profile, request: Request, hardware: set[tuple[object, ...]]
) -> Iterator[str]:
    model, tuning, runtime = profile.model, profile.tuning, profile.runtime
    wanted, required = request.overrides, profile.hardware
    if model.content_digest not in request.content_digests:
        yield f"model.content_digest is that of another model, {model.id}"
    if model.id not in request.model_ids:
        yield f"model.id is {model.id}, which is another model"
    for field, theirs, ours in (
        ("model.format", model.format, request.format),
        ("model.quantization", model.quantization, request.quantization),
        ("id", profile.id, wanted.require_profile_id or profile.id),
        ("runtime.backend_id", runtime.backend_id, wanted.require_backend_id or runtime.backend_id),
    ):
        if theirs != ours:
            yield f"{field} is {theirs[:40]}, not {ours[:40]}"
    if tuple(vars(required).values()) not in hardware:
        yield (
            f"hardware is {required.class_} ({required.os}, {required.architecture}, "
            f"{required.accelerator_kind}, "
            f"{size_text(required.minimum_accelerator_memory_bytes)}), and this is "
            f"{request.hardware[0].class_}"
        )
    if tuning.context_tokens < request.required_context_tokens:
        yield f"tuning.context_tokens is {tuning.context_tokens}, under the context asked for"
    here = {
        c.artifact_digest: c for c in request.capabilities if c.backend_id == runtime.backend_id
    }
    if not (capability := here.get(runtime.runtime_artifact_digest)):
        if here:
            yield f"runtime.runtime_artifact_digest is not that of any {runtime.backend_id} here"
        yield f"runtime.backend_id is {runtime.backend_id}, and no such engine is here"
        return
    if capability.objection:
        yield f"runtime cannot serve this model: {capability.objection}"
    budget = min(request.available_memory_bytes, capability.maximum_memory_bytes)
    if tuning.need_bytes > budget:
        yield f"tuning needs {size_text(tuning.need_bytes)}, over the budget of {size_text(budget)}"
    for field, met in (
        ("runtime.contract_version", capability.contract_version == runtime.contract_version),
        ("model.format", model.format in capability.formats),
        ("model.quantization", model.quantization in capability.quantizations),
        ("hardware.class", profile.hardware.class_ in capability.hardware_classes),
        ("tuning.context_tokens", tuning.context_tokens <= capability.maximum_context_tokens),
        ("tuning.batch_size", tuning.batch_size <= capability.maximum_batch_size),
        ("tuning.parallelism", tuning.parallelism <= capability.maximum_parallelism),
        ("tuning.gpu_offload_layers", capability.gpu_offload or not tuning.gpu_offload_layers),
    ):
        if not met:
            yield f"{field} is not what the {capability.backend_id} here offers"


def _lowered(profile: Profile, request: Request) -> Effective:
    wanted, tuning = request.overrides, profile.tuning
    limits = {name: (0, getattr(tuning, name)) for name in _LOWERED}
    limits["context_tokens"] = request.required_context_tokens, tuning.context_tokens
    limits["maximum_memory_bytes"] = tuning.estimated_memory_bytes, tuning.need_bytes
    for name, (least, most) in limits.items():
        if (value := getattr(wanted, name)) is not None and not least <= value <= most:
            raise BadInput(
                f"The override {name} is {value}, and profile {profile.id} allows {least} to "
                f"{most}. An override can only lower a limit."
            )
    return Effective(
        profile=profile,
        tuning=tuning.model_copy(
            update=wanted.model_dump(include=set(_LOWERED), exclude_none=True)
        ),
        memory_budget_bytes=wanted.maximum_memory_bytes or tuning.need_bytes,
    )
