"""Finds the draft models that a tune may try."""

import itertools
from pathlib import Path

from inferenceos.cards.draft import method_of
from inferenceos.errors import BadInput
from inferenceos.models import Model
from inferenceos.models.library import drafts_for

_MAX_DRAFTS = 2


def usable_drafts(model: Model, named: Model | None, cache: Path) -> list[Model]:
    if named is None:
        return list(itertools.islice(drafts_for(model, cache), _MAX_DRAFTS))
    if method_of(named) == "draft-simple" and not model.shares_tokenizer(named):
        raise BadInput(
            f"{named.path} cannot be the draft model: its tokenizer differs from the main model's."
        )
    return [named]
