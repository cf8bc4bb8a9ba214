"""The `catalog check` and `catalog refresh` commands. Neither uses the network."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from inferenceos.atomic import check_output, write_output
from inferenceos.catalog import codec, documents
from inferenceos.catalog.format import Catalog, decode, load
from inferenceos.errors import BadInput
from inferenceos.record import Record


class _Artifact(Record):
    url: str
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    archive: Literal["tar-gzip", "tar-zstd", "zip"]


class _Section(Record):
    version: str
    artifacts: dict[str, _Artifact]


class _Manifest(Record):
    schemaVersion: Literal[1]
    ollama: _Section


class CatalogSummary(Record):
    action: str
    path: str
    catalog_digest: str
    profiles: tuple[str, ...]
    lacking_documents: tuple[str, ...]
    """Profiles that need a file that is missing from the catalog's documents folder."""


def summary(action: str, path: Path, catalog: Catalog) -> CatalogSummary:
    ids = tuple(each.id for each in catalog.profiles)
    lacking = tuple(each.id for each in catalog.profiles if not documents.all_present(path, each))
    return CatalogSummary(
        action=action,
        path=str(path),
        catalog_digest=catalog.catalog_digest,
        profiles=ids,
        lacking_documents=lacking,
    )


def check(path: Path, manifest: Path | None = None, golden: Path | None = None) -> CatalogSummary:
    catalog = load(path)
    _check_references(catalog, path, manifest)
    if golden and len({codec.strip_bom_and_crlf(codec.read_bytes(p)) for p in (path, golden)}) > 1:
        raise BadInput(
            f"{golden} is not a copy of {path}. "
            "`catalog refresh` with --golden and --force rewrites both."
        )
    return summary("valid", path, catalog)


def refresh(
    path: Path, manifest: Path | None = None, golden: Path | None = None, force: bool = False
) -> CatalogSummary:
    catalog = decode(codec.read_bytes(path), path, ignore_digests=True)
    _check_references(catalog, path, manifest)
    check_output(path, force=True)
    if golden:
        check_output(golden, force)
        _check_same_source(golden, catalog)
        write_catalog(golden, catalog, replace=force)
    write_catalog(path, catalog)
    return summary("refreshed", path, catalog)


def _check_same_source(golden: Path, catalog: Catalog) -> None:
    """Refuse to overwrite an unrelated file. Updates always need --force, so it is no guard."""
    if golden.exists():
        copy = decode(codec.read_bytes(golden), golden, ignore_digests=True)
        if copy.provenance.source_url != catalog.provenance.source_url:
            raise BadInput(
                f"{golden} is another catalog, from another source, so it is left alone."
            )


def write_catalog(path: Path, catalog: Catalog, replace: bool = True) -> None:
    if len((text := codec.file_form(catalog)).encode()) > codec.MAX_BYTES:
        raise BadInput(f"{path} would be over the format's limit of 1 MiB. Split the catalog.")
    write_output(path, text, force=replace)


def _check_references(catalog: Catalog, path: Path, manifest: Path | None) -> None:
    listed = codec.read(_Manifest, manifest).ollama.artifacts if manifest else None
    for profile in catalog.profiles:
        documents.companion_of(path, profile, required=False)
        documents.check_assessment(path, profile, required=False)
        if listed is None or profile.runtime.backend_id != "ollama-managed":
            continue
        platform = f"{profile.hardware.os}-{profile.hardware.architecture}"
        expected = f"sha256:{listed[platform].sha256}" if platform in listed else "nothing"
        if profile.runtime.runtime_artifact_digest != expected:
            raise BadInput(
                f"{path}: profile {profile.id}, runtime.runtime_artifact_digest: for {platform}, "
                f"{manifest} has {expected}."
            )
