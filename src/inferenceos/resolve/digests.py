"""The digests that tie a saved setup to the files that it was measured with."""

import contextlib
from pathlib import Path

from inferenceos.cards.draft import Drafting
from inferenceos.digests import cached_digest_file, files_digest
from inferenceos.errors import BadInput
from inferenceos.models import Model, open_model
from inferenceos.setup import Setup


def weights_digest(model: Model, cache: Path) -> str:
    return files_digest(model.files, cache)


def is_hashed(model: Model, cache: Path) -> bool:
    return all(cached_digest_file(path, cache).exists() for path in model.files)


def draft_digest(setup: Setup, cache: Path) -> str | None:
    """Return the draft model's digest, or None if the setup has none or its file is gone."""
    with contextlib.suppress(BadInput):
        if draft := setup.get("draft"):
            return weights_digest(open_model(Path(Drafting.of(draft).path)), cache)
    return None
