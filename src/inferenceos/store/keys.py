"""Creates and reads the API keys and the signing key."""

import secrets
from pathlib import Path

from inferenceos.errors import BadInput

_MAX_KEY_BYTES = 4096


def new_key() -> str:
    return secrets.token_urlsafe(32)


def read_key(path: Path) -> str:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            words = file.read(_MAX_KEY_BYTES).split()
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise BadInput(f"Cannot read the key file {path}: {cause}.") from None
    if len(words) != 1 or not (words[0].isascii() and words[0].isprintable()):
        raise BadInput(f"{path} must hold one key, of ASCII characters.")
    return words[0]
