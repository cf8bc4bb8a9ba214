"""A file that pins one measured setup, signed with a key that only this user has."""

import hmac
import json
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, ValidationError

from inferenceos.atomic import write_output
from inferenceos.errors import BadInput
from inferenceos.machine import host
from inferenceos.measure.statistics import Interval
from inferenceos.record import Record
from inferenceos.setup import Setup
from inferenceos.store.keys import new_key, read_key
from inferenceos.store.store import Subject
from inferenceos.units import MIB

_MAX_BYTES = MIB


class Round(Record):
    finding: str | None
    outcome: str
    reason: str
    speedup: Interval | None
    setup: Setup


class Deployment(Record):
    model_config = ConfigDict(extra="forbid")

    format: Literal["inferenceos-deployment-v1"] = "inferenceos-deployment-v1"
    subject: Subject
    setup: Setup
    engine_digest: str
    draft_digest: str | None
    device_bytes: int
    created_at: datetime
    created_by: str
    rounds: tuple[Round, ...]


def write_deployment(
    deployment: Deployment, path: Path, data_dir: Path, replace: bool = True
) -> None:
    key_file = _key_file(data_dir)
    if not key_file.exists():
        # Write and then rename, so that a kill cannot leave an empty key.
        host.write_private(fresh := key_file.with_suffix(f".{new_key()[:8]}"), new_key())
        fresh.replace(key_file)
    content = deployment.model_dump(mode="json")
    signed = {**content, "signature": _signature(content, key_file)}
    write_output(path, json.dumps(signed, indent=2) + "\n", force=replace)


def read_deployment(path: Path, data_dir: Path) -> Deployment:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise BadInput(f"{path} is not a deployment file. `inferenceos optimize` writes one.")
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        signature = content.pop("signature", None)
        deployment = Deployment.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise BadInput(f"{path} is an invalid deployment: {where}: {first['msg']}.") from error
    except (ValueError, RecursionError, AttributeError, TypeError) as error:
        raise BadInput(f"{path} is an invalid deployment: it is not a JSON object.") from error
    if not signature:
        raise BadInput(f"{path} is unsigned. `inferenceos optimize` writes a signed one.")
    key_file = _key_file(data_dir)
    expected = _signature(content, key_file) if key_file.exists() else ""
    if not hmac.compare_digest(expected.encode(), ascii(signature)[1:-1].encode()) or not expected:
        raise BadInput(f"{path} was altered, or signed by another user. Run `optimize` again.")
    return deployment


def _key_file(data_dir: Path) -> Path:
    data_dir.mkdir(parents=True, exist_ok=True)
    return data_dir / "signing.key"


def _signature(content: object, key_file: Path) -> str:
    """Sign the parsed values, so that an editor's line endings or indentation do not matter."""
    message = json.dumps(content, sort_keys=True).encode()
    return hmac.new(read_key(key_file).encode(), message, "sha256").hexdigest()
