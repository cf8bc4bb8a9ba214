"""Converts a version 2 document to a version 3 catalog. The user supplies missing values."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from inferenceos.catalog import codec
from inferenceos.catalog import values as v
from inferenceos.catalog.format import LEGACY_VERSION, Catalog, assemble

_Image = Annotated[str, Field(max_length=384, pattern=r"^.+@sha256:[0-9a-f]{64}$")]


class _Model(v.Closed):
    model_id: v.ModelId
    compatible_backend_ids: v.Slugs = Field(max_length=32)
    content_digest: v.Digest
    assessment_digest: v.LooseDigest
    required_context_tokens: v.Context
    estimated_vram_bytes: v.Bytes
    download_bytes: v.Bytes


class _Accelerator(v.Closed):
    profile: v.Slug
    os: v.Slug
    architecture: v.Slug
    kind: v.Slug
    memory_bytes: v.Bytes


class _Capabilities(v.Closed):
    execute: v.Yes
    stream: v.Flag
    cancel: v.Flag
    cleanup: v.Flag


class _Origin(v.Closed):
    backend_id: v.Slug
    source_url: v.Url
    version: v.Name
    artifact_sha256: dict[v.Slug, v.LooseDigest] = Field(min_length=1, max_length=16)
    container_images: tuple[_Image, ...] | None = Field(None, max_length=16)

    @property
    def digest(self) -> str:
        artifacts = dict(sorted(self.artifact_sha256.items()))
        return codec.digest({**self.model_dump(), "artifact_sha256": artifacts})


class _Runtime(v.Closed):
    contract_version: v.Name
    required_capabilities: _Capabilities
    provenance: tuple[_Origin, ...]


class _Legacy(v.Closed):
    schema_version: Literal["provider-runtime-workload-profile-v2"]
    model: _Model
    accelerator: _Accelerator
    runtime: _Runtime

    @model_validator(mode="after")
    def _one_origin_each(self) -> Self:
        if (
            tuple(o.backend_id for o in self.runtime.provenance)
            != self.model.compatible_backend_ids
        ):
            raise ValueError(
                "runtime.provenance: it must list model.compatible_backend_ids in order"
            )
        return self


class Defaults(v.Closed):
    base_id: v.Name = Field(max_length=126)
    model_format: v.Slug
    quantization: v.Slug
    model_license: v.Licence
    hardware_class: v.Slug
    adapter_version: v.Name
    recommendation_url: v.Url
    recommendation_digest: v.Digest
    recommendation_license: v.Licence
    batch_size: v.Batch
    parallelism: v.Parallelism
    gpu_offload_layers: v.Layers
    reserve_memory_bytes: v.Bytes


def migrate(path: Path, given: Defaults) -> Catalog:
    data = codec.read_bytes(path)
    old = codec.validate(_Legacy, codec.parse(data, path), path)
    model, machine = old.model, old.accelerator
    shared = {
        "model": {
            "id": model.model_id,
            "content_digest": model.content_digest,
            "format": given.model_format,
            "quantization": given.quantization,
            "artifact_bytes": model.download_bytes,
            "license": given.model_license,
            "hosted_inference_allowed": True,
            "license_assessment_digest": f"sha256:{model.assessment_digest[-64:]}",
        },
        "hardware": {
            "class": given.hardware_class,
            "os": machine.os,
            "architecture": machine.architecture,
            "accelerator_kind": machine.kind,
            "minimum_accelerator_memory_bytes": machine.memory_bytes,
            "unified_memory": False,
        },
        "tuning": {
            "context_tokens": model.required_context_tokens,
            "estimated_memory_bytes": model.estimated_vram_bytes,
            **given.model_dump(
                include={"batch_size", "parallelism", "gpu_offload_layers", "reserve_memory_bytes"}
            ),
        },
        "provenance": {
            "recommendation_source_url": given.recommendation_url,
            "recommendation_digest": given.recommendation_digest,
            "method": "migrated-reviewed-v2",
            "license": given.recommendation_license,
        },
    }
    profiles = [
        {
            **shared,
            "id": f"{given.base_id}-{origin.backend_id}",
            "priority": position,
            "runtime": {
                "backend_id": origin.backend_id,
                "contract_version": old.runtime.contract_version,
                "adapter_version": given.adapter_version,
                "runtime_artifact_digest": origin.digest,
            },
        }
        for position, origin in enumerate(old.runtime.provenance, 1)
    ]
    provenance = {
        "source_url": given.recommendation_url,
        "source_digest": codec.digest_of_bytes(data),
        "migrated_from": LEGACY_VERSION,
    }
    return assemble(profiles, given.recommendation_license, provenance, f"Migrating {path}")
