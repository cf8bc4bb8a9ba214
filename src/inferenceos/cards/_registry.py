"""Finds and registers the cards. It refuses any that could change the context size or weights."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache

from inferenceos.cards._card import Acts, Card
from inferenceos.errors import BadInput, InferenceOSError

_DECLARATIONS = (
    "id",
    "setting",
    "acts_on",
    "value_type",
    "spellings",
    "quality_risk",
)
_CONTEXT_OR_WEIGHTS = (
    "-c", "--ctx-size", "-fitc", "--fit-ctx", "-m", "--model", "-mu", "--model-url", "-hf",
    "--hf-repo", "--hf-file", "--lora", "--lora-scaled", "--control-vector", "--override-kv",
    "--rope-scale", "--rope-scaling", "--rope-freq-base", "--rope-freq-scale", "num_ctx",
)  # fmt: skip


@cache
def all_cards() -> Mapping[str, Card]:
    package = importlib.import_module("inferenceos.cards")
    cards: dict[str, Card] = {}
    for found in pkgutil.iter_modules(package.__path__):
        if found.name.startswith("_"):
            continue
        module = importlib.import_module(f"{package.__name__}.{found.name}")
        for item in vars(module).values():
            if (
                isinstance(item, type)
                and issubclass(item, Card)
                and item.__module__ == module.__name__
            ):
                register(cards, item())
    return cards


def register(cards: dict[str, Card], card: Card) -> None:
    if missing := [name for name in _DECLARATIONS if not hasattr(card, name)]:
        problem = f"does not declare {', '.join(missing)}"
    elif card.id in cards:
        problem = f"takes the id {card.id}, which another card has"
    elif card.acts_on in (Acts.CONTEXT, Acts.WEIGHTS) or any(
        name in _CONTEXT_OR_WEIGHTS or name.startswith("LLAMA_ARG_")
        for spelling in card.spellings.values()
        for name in (*spelling.flags, *spelling.variables)
    ):
        problem = "could change the context size or the weights, which InferenceOS never does"
    else:
        cards[card.id] = card
        return
    raise InferenceOSError(f"The card {type(card).__name__} is refused: it {problem}.")


def card_named(name: str) -> Card:
    card_id = name.strip().lower().replace("-", "_")
    if card_id not in all_cards():
        raise BadInput(f"There is no card named {name!r}. The cards are: {', '.join(all_cards())}.")
    return all_cards()[card_id]
