"""The value types of the catalog format, version 3."""

import ipaddress
import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field

from inferenceos.record import Record

_SLUG, _NAME = r"[a-z0-9][a-z0-9._-]{0,63}", r"[a-z0-9][a-z0-9._-]{0,127}"
_SCHEMES = ("http", "https", "file", "ftp", "ssh", "data")


class Closed(Record):
    """A record that refuses unknown keys. Its field order is the order of encoding."""

    model_config = ConfigDict(extra="forbid")


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _model_id(text: str) -> str:
    namespace, _, rest = text.partition(":")
    if namespace in _SCHEMES or any(map(_is_address, rest.split("/"))):
        raise ValueError("a model id cannot be an address")
    return text


def _url(text: str) -> str:
    if len(text.encode()) > 512:
        raise ValueError("it is over 512 bytes")
    if re.search(r"[\x00-\x1f\x7f]|^\s|^[^?]*%(?![0-9a-fA-F]{2})", text):
        raise ValueError("it holds a control character or a bad % escape")
    parts = urlsplit(text)
    name = parts.hostname or ""
    if parts.scheme != "https" or not re.fullmatch(r"[^\s@:\\]+(:(443)?)?", parts.netloc):
        raise ValueError("it must be https to a named host, with no user and no port but 443")
    if parts.fragment:
        raise ValueError("it cannot have a fragment")
    if name == "localhost" or name.endswith(".local") or _is_address(name):
        raise ValueError("it cannot name a local host or an IP address")
    return text


def _true(value: bool) -> bool:
    if not value:
        raise ValueError("it must be true")
    return value


Slug = Annotated[str, Field(pattern=f"^{_SLUG}$")]
Name = Annotated[str, Field(pattern=f"^{_NAME}$")]
Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
LooseDigest = Annotated[str, Field(pattern=r"^(sha256:)?[0-9a-f]{64}$")]
Licence = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9.+-]{0,63}$")]
ModelId = Annotated[
    str,
    Field(max_length=192, pattern=rf"^[a-z][a-z0-9-]{{0,31}}:{_SLUG}(/{_NAME})+$"),
    AfterValidator(_model_id),
]
Url = Annotated[str, Field(max_length=512), AfterValidator(_url)]
Flag = Annotated[bool, Field(strict=True)]
Yes = Annotated[Flag, Field(json_schema_extra={"const": True}), AfterValidator(_true)]
Count = Annotated[int, Field(strict=True, ge=0, le=1 << 50)]
Bytes = Annotated[int, Field(strict=True, ge=1, le=1 << 50)]
Priority = Annotated[int, Field(strict=True, ge=1, le=65535)]
Context = Annotated[int, Field(strict=True, ge=1, le=1 << 20)]
Batch = Annotated[int, Field(strict=True, ge=1, le=4096)]
Parallelism = Annotated[int, Field(strict=True, ge=1, le=256)]
Layers = Annotated[int, Field(strict=True, ge=0, le=4096)]


def _ascending(items: tuple[str, ...]) -> tuple[str, ...]:
    if list(items) != sorted(set(items)):
        raise ValueError("it must be in ascending order, with no repeats")
    return items


Slugs = Annotated[tuple[Slug, ...], Field(min_length=1), AfterValidator(_ascending)]


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9._]+", "-", text.lower()).strip("-._")[:56]
