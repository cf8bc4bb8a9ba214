import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from inferenceos.cards._card import Acts, Card, ChosenBy, Offer, Risk
from inferenceos.cards._drafting import CONFIDENCE, LENGTH, TYPE
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import (
    Arguments,
    FlagValues,
    Spelling,
    for_llama_servers,
    take,
    take_item,
)
from inferenceos.engines import Build, Loaded
from inferenceos.errors import BadInput, Unsupported
from inferenceos.models import Model, open_model
from inferenceos.setup import Value

_MODEL = ("--model-draft", "-md", "--spec-draft-model")
_VALUE = re.compile(r"(.+?)(?::(\d+)(?::([01](?:\.\d+)?))?)?", re.DOTALL)
# The method for each architecture of trained draft head. Such a head comes in its own file, and
# reads the main model's hidden state.
_HEAD_METHODS = {"eagle3": "draft-eagle3", "dflash": "draft-dflash"}


class Drafting(NamedTuple):
    """The card's value: a draft model, the most tokens to draft, and their minimum probability."""

    path: str
    length: int | None = None
    confidence: float | None = None

    @classmethod
    def of(cls, value: Value) -> "Drafting":
        """Parse a value of the form PATH[:LENGTH[:CONFIDENCE]]."""
        if not (match := _VALUE.fullmatch(str(value))):
            raise BadInput("draft is empty. Write it like small.gguf:3:0.5.")
        return cls(
            match[1], int(match[2]) if match[2] else None, float(match[3]) if match[3] else None
        )

    def __str__(self) -> str:
        return ":".join(str(part) for part in self if part is not None)


def method_of(draft: Model) -> str:
    """Return the --spec-type value that runs this draft model."""
    if any(tensor.name == "markov_w1.weight" for tensor in draft.tensors):
        return "draft-dspark"
    return _HEAD_METHODS.get(draft.architecture, "draft-simple")


class _Spelling(Spelling):
    flags = (TYPE, *_MODEL, *LENGTH, *CONFIDENCE)

    def write(self, value: Value, build: Build) -> Arguments:
        path, length, confidence = Drafting.of(value)
        options = {build.flag(*_MODEL): path}
        method = method_of(open_model(Path(path)))
        if build.flag_accepts(TYPE, method):
            options[TYPE] = method
        elif method != "draft-simple":
            raise Unsupported(f"this build has no {method}")
        for flags, number in ((LENGTH, length), (CONFIDENCE, confidence)):
            if number is not None:
                options[build.flag(*flags)] = str(number)
        return Arguments(options)

    def read(self, given: FlagValues) -> str | None:
        if not (path := take(given, *_MODEL)):
            return None
        take_item(given, TYPE, method_of(open_model(Path(path))))
        length = take(given, *LENGTH)
        return ":".join(filter(None, (path, length, length and take(given, *CONFIDENCE))))


class Draft(Card):
    """A draft model speeds up decode of predictable text, if verifying a small batch costs little
    more than decoding one token. It takes memory, and it must prefill every prompt too.
    """

    id = "draft"
    setting = "speculative decoding with a small draft model"
    acts_on = Acts.GENERATION
    value_type = str
    spellings = for_llama_servers(_Spelling())
    requires = "a much smaller model with the same tokenizer, found locally or named with --draft"
    quality_risk = Risk.ROUNDING
    treats = ("speculation_losing",)
    chosen_by = ChosenBy.SIMULATION
    combines_with = ("ngram",)
    recheck_after = ("engine", "repack", "flash_attention", "prompt_threads")
    can_beat_bandwidth_limit = True
    automatic = ("default", "none", "off")

    def applies(self, situation: Situation) -> bool:
        return bool(situation.drafts)

    def offers(self, situation: Situation) -> Iterable[Offer]:
        for draft in situation.drafts:
            if method_of(draft) != "draft-simple":
                yield Offer(str(draft.path), "a draft head trained for this model", decode=1.5)
                continue
            for length, confidence in itertools.product(
                (1, 2, 3, 5, 7, 11, 15), (0, 0.4, 0.6, 0.8)
            ):
                yield Offer(
                    str(Drafting(str(draft.path), length, confidence)),
                    f"{draft.name} can be the draft model",
                    decode=1.3,
                )

    def normalise(self, text: str) -> str:
        drafting = Drafting.of(text)
        return str(drafting._replace(path=str(open_model(Path(drafting.path)).path)))

    def took_effect(self, value: Value, loaded: Loaded) -> bool | None:
        return loaded.has_draft_model and loaded.speculating is not False
