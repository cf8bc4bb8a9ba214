"""The files that a profile refers to by digest: its card values and its licence assessment."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, StrictBool, StrictInt, StrictStr, model_validator

from inferenceos.atomic import write_text
from inferenceos.cards import all_cards
from inferenceos.catalog import codec
from inferenceos.catalog import values as v
from inferenceos.catalog.format import Profile
from inferenceos.errors import BadInput

TUNED, KEPT = "inferenceos-tuned", "inferenceos-kept"
"""The methods of profiles that have a companion file. TUNED had a confirmed gain; KEPT had none."""


class DraftModel(v.Closed):
    content_digest: v.Digest
    artifact_bytes: v.Bytes
    length: v.Batch | None = None
    confidence: float | None = Field(None, ge=0, le=1)


class Companion(v.Closed):
    schema_version: Literal["inferenceos-cards-v1"]
    cards: dict[str, StrictBool | StrictInt | StrictStr]
    shared_context: v.Flag
    """Whether the setup uses the engine's default slots, which share one context."""
    draft: DraftModel | None = None

    @model_validator(mode="after")
    def _typed(self) -> Self:
        for key, value in self.cards.items():
            if not (card := all_cards().get(key)) or not is_portable(key, value):
                raise ValueError(f"cards.{key}: no profile may hold that")
            try:
                parsed = card.parse(str(value))
            except BadInput as error:
                raise ValueError(f"cards.{key}: {error}") from error
            if (type(parsed), parsed) != (type(value), value):
                raise ValueError(f"cards.{key}: it is written {parsed!r}")
        return self

    @property
    def digest(self) -> str:
        fields = self.model_dump(exclude_none=True)
        return codec.digest({**fields, "cards": dict(sorted(self.cards.items()))})


def is_portable(card_id: str, value: object) -> bool:
    """Whether a companion may hold this value: no path, device, or field of the profile."""
    in_profile = ("micro_batch", "slots", "gpu_layers")
    local = card_id in ("engine", "draft", "gpu") or (card_id == "device" and value != "none")
    return not local and card_id not in in_profile


def _path(catalog: Path, digest: str, suffix: str) -> Path:
    return catalog.parent / "documents" / f"{digest.removeprefix('sha256:')}{suffix}"


def all_present(catalog: Path, profile: Profile) -> bool:
    paths = [_path(catalog, profile.model.license_assessment_digest, ".md")]
    if profile.provenance.method in (TUNED, KEPT):
        paths.append(_path(catalog, profile.provenance.recommendation_digest, ".json"))
    return all(path.exists() for path in paths)


def write_companion(catalog: Path, companion: Companion) -> None:
    if not (path := _path(catalog, companion.digest, ".json")).exists():
        write_text(path, codec.file_form(companion), replace=False)
    elif codec.read(Companion, path).digest != companion.digest:
        raise _edited(path)


def _edited(path: Path) -> BadInput:
    return BadInput(f"{path} was edited, so it is not replaced. Move it away, and export again.")


def companion_of(catalog: Path, profile: Profile, required: bool = True) -> Companion | None:
    digest = profile.provenance.recommendation_digest
    path = _path(catalog, digest, ".json")
    if profile.provenance.method not in (TUNED, KEPT) or not (required or path.exists()):
        return None
    where = f"{catalog}: profile {profile.id}, provenance.recommendation_digest"
    if not path.exists():
        raise BadInput(f"{where}: its card values are missing from {path}.")
    if (companion := codec.read(Companion, path)).digest != digest:
        raise BadInput(f"{where}: {path} has other content, with the digest {companion.digest}.")
    return companion


def read_assessment(path: Path) -> str:
    try:
        text = codec.strip_bom_and_crlf(codec.read_bytes(path)).decode()
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if not text.strip():
        raise BadInput(f"{path} is empty. It must hold your assessment of the model's licence.")
    return text


def write_assessment(catalog: Path, text: str) -> None:
    if not (path := _path(catalog, codec.digest_of_bytes(text.encode()), ".md")).exists():
        write_text(path, text, replace=False)
    elif read_assessment(path) != text:
        raise _edited(path)


def check_assessment(
    catalog: Path, profile: Profile, given: Path | None = None, required: bool = True
) -> None:
    digest = profile.model.license_assessment_digest
    path = given or _path(catalog, digest, ".md")
    where = f"{catalog}: profile {profile.id}, model.license_assessment_digest"
    if path.exists():
        data = codec.read_bytes(path)
        if digest not in map(codec.digest_of_bytes, (data, codec.strip_bom_and_crlf(data))):
            raise BadInput(f"{where}: {path} is not the assessment that was reviewed.")
    elif required:
        raise BadInput(f"{where}: there is no assessment at {path}. Name it with --assessment.")
