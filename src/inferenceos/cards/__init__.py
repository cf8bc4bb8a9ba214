"""Cards: each describes one setting that can be tuned, and has a file of its own here.

Cards are registered automatically. Files that start with `_` hold the shared code.
"""

from inferenceos.cards._apply import check_effect, launch_for, supported_part
from inferenceos.cards._card import Acts, Card, ChosenBy, Counters, Offer, Risk
from inferenceos.cards._flags import UserFlags, read_flags, read_variables
from inferenceos.cards._layout import ALL_LAYERS, PLACING_CARDS, Layout, has_explicit_placement
from inferenceos.cards._registry import all_cards, card_named
from inferenceos.cards._situation import Demand, Situation
from inferenceos.cards._spelling import (
    Arguments,
    Option,
    Spelling,
    Toggle,
    Variable,
    for_llama_servers,
)

__all__ = [
    "ALL_LAYERS",
    "PLACING_CARDS",
    "Acts",
    "Arguments",
    "Card",
    "ChosenBy",
    "Counters",
    "Demand",
    "Layout",
    "Offer",
    "Option",
    "Risk",
    "Situation",
    "Spelling",
    "Toggle",
    "UserFlags",
    "Variable",
    "all_cards",
    "card_named",
    "check_effect",
    "for_llama_servers",
    "has_explicit_placement",
    "launch_for",
    "read_flags",
    "read_variables",
    "supported_part",
]
