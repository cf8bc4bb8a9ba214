"""The catalog format. A profile is pure data, with no program, argument, variable or address."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Final, Literal, Self

from pydantic import Field, model_validator

from inferenceos.catalog import codec
from inferenceos.catalog import values as v
from inferenceos.errors import BadInput

CATALOG_VERSION: Final = "provider-runtime-profile-catalog-v3"
CATALOG_FORMAT: Final = "multivibe-runtime-profile-catalog"
PROFILE_VERSION: Final = "provider-runtime-profile-v3"
LEGACY_VERSION: Final = "provider-runtime-workload-profile-v2"
UNSET = "sha256:" + "0" * 64
PACKAGED = Path(__file__).with_name("packaged") / "catalog.json"


class ModelEntry(v.Closed):
    id: v.ModelId
    content_digest: v.Digest
    format: v.Slug
    quantization: v.Slug
    artifact_bytes: v.Bytes
    license: v.Licence
    hosted_inference_allowed: v.Yes
    license_assessment_digest: v.Digest


class Hardware(v.Closed):
    model_config = {"serialize_by_alias": True}  # noqa: RUF012

    class_: v.Slug = Field(alias="class")
    os: v.Slug
    architecture: v.Slug
    accelerator_kind: v.Slug
    minimum_accelerator_memory_bytes: v.Bytes
    unified_memory: v.Flag


class Runtime(v.Closed):
    backend_id: v.Slug
    contract_version: v.Name
    adapter_version: v.Name
    runtime_artifact_digest: v.Digest


class Tuning(v.Closed):
    context_tokens: v.Context
    batch_size: v.Batch
    parallelism: v.Parallelism
    gpu_offload_layers: v.Layers
    estimated_memory_bytes: v.Bytes
    reserve_memory_bytes: v.Bytes

    @property
    def need_bytes(self) -> int:
        return self.estimated_memory_bytes + self.reserve_memory_bytes


class Recommendation(v.Closed):
    recommendation_source_url: v.Url
    recommendation_digest: v.Digest
    method: v.Slug
    license: v.Licence


class Profile(v.Closed):
    schema_version: Literal["provider-runtime-profile-v3"]
    id: v.Name
    profile_digest: v.Digest
    priority: v.Priority
    model: ModelEntry
    hardware: Hardware
    runtime: Runtime
    tuning: Tuning
    provenance: Recommendation

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.tuning.need_bytes > self.hardware.minimum_accelerator_memory_bytes:
            raise ValueError(
                "tuning.estimated_memory_bytes and reserve_memory_bytes add up to more than "
                "hardware.minimum_accelerator_memory_bytes"
            )
        return self

    def true_digest(self) -> str:
        return codec.digest({**self.model_dump(), "profile_digest": ""})


class Provenance(v.Closed):
    source_url: v.Url
    source_digest: v.Digest
    migrated_from: Literal["provider-runtime-workload-profile-v2"] | None = None


class Catalog(v.Closed):
    schema_version: Literal["provider-runtime-profile-catalog-v3"]
    format: Literal["multivibe-runtime-profile-catalog"]
    catalog_digest: v.Digest
    license: v.Licence
    provenance: Provenance
    profiles: tuple[Profile, ...] = Field(min_length=1, max_length=512)

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        for one, other in itertools.pairwise(self.profiles):
            if one.id >= other.id:
                raise ValueError(f"profile {other.id}, id: it must sort after {one.id}")
        return self

    def true_digest(self) -> str:
        head = self.model_dump(exclude={"catalog_digest", "profiles"}, exclude_none=True)
        listed = [{"id": each.id, "digest": each.profile_digest} for each in self.profiles]
        return codec.digest({**head, "profiles": listed})


def finalize(catalog: Catalog) -> Catalog:
    profiles = (p.model_copy(update={"profile_digest": p.true_digest()}) for p in catalog.profiles)
    catalog = catalog.model_copy(update={"profiles": tuple(profiles)})
    return catalog.model_copy(update={"catalog_digest": catalog.true_digest()})


def assemble(
    profiles: Iterable[dict[str, Any]], licence: str, provenance: dict[str, Any], source: object
) -> Catalog:
    """Build a validated catalog from profiles that have no digests yet, and compute the digests."""
    whole = [
        {**each, "schema_version": PROFILE_VERSION, "profile_digest": UNSET} for each in profiles
    ]
    catalog = {
        "schema_version": CATALOG_VERSION,
        "format": CATALOG_FORMAT,
        "catalog_digest": UNSET,
        "license": licence,
        "provenance": provenance,
        "profiles": sorted(whole, key=lambda each: str(each["id"])),
    }
    return finalize(codec.validate(Catalog, catalog, source))


def decode(data: bytes, source: object, ignore_digests: bool = False) -> Catalog:
    value = codec.parse(data, source)
    if not isinstance(value, dict):
        raise BadInput(f"{source} is not a catalog: it must be one JSON object.")
    if value.get("schema_version") == LEGACY_VERSION:
        raise BadInput(f"{source} is version 2. `inferenceos catalog migrate` converts it.")
    if ignore_digests:
        value["catalog_digest"], profiles = UNSET, value.get("profiles")
        for each in profiles if isinstance(profiles, list) else ():
            if isinstance(each, dict):
                each["profile_digest"] = UNSET
        return finalize(codec.validate(Catalog, value, source))
    catalog = codec.validate(Catalog, value, source)
    advice = "it does not match the content. After a deliberate edit, run `catalog refresh`."
    for profile in catalog.profiles:
        if profile.profile_digest != profile.true_digest():
            raise BadInput(f"{source}: profile {profile.id}, profile_digest: {advice}")
    if catalog.catalog_digest != catalog.true_digest():
        raise BadInput(f"{source}: catalog_digest: {advice}")
    return catalog


def load(path: Path) -> Catalog:
    return decode(codec.read_bytes(path), path)


def json_schema() -> dict[str, Any]:
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **Catalog.model_json_schema()}
