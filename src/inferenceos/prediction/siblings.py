"""Suggests a small model of the same family as a draft model, for a user who has none."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from inferenceos.measure.trial import Transcript
from inferenceos.models import Model
from inferenceos.prediction.cost import Curve
from inferenceos.prediction.speculation import DraftRun, Guess
from inferenceos.units import MIB

ASSUMED_AGREEMENT = 0.65
_MIN_SIZE_RATIO = 5  # The main model must read this many times the draft model's size per token.


class Sibling(NamedTuple):
    repository: str
    """Its repository on Hugging Face."""
    size_bytes: int
    """The approximate size at 4 bits a weight."""
    checkpoint_bytes: int | None = None
    """The size of the download, if the repository has no GGUF file and is converted here."""

    @property
    def name(self) -> str:
        return self.repository.partition("/")[2].removesuffix("-GGUF")

    @property
    def reference(self) -> str:
        """Name its cheapest file that keeps the acceptance. See docs/results.md."""
        return f"{self.repository}:Q4_0"


class DraftToDownload(NamedTuple):
    sibling: Sibling
    gain: float
    """The further gain that is predicted for the class that gains most."""
    class_name: str


# The keys are the main model's architecture and pre-tokenizer.
_SIBLINGS = {
    ("llama", "smollm"): Sibling("HuggingFaceTB/SmolLM2-135M-Instruct", 88 * MIB, 260 * MIB),
    ("llama", "llama-bpe"): Sibling("bartowski/Llama-3.2-1B-Instruct-GGUF", 740 * MIB),
    ("qwen2", "qwen2"): Sibling("Qwen/Qwen2.5-0.5B-Instruct-GGUF", 340 * MIB),
    ("qwen3", "qwen2"): Sibling("ggml-org/Qwen3-0.6B-GGUF", 370 * MIB),
    ("qwen3moe", "qwen2"): Sibling("ggml-org/Qwen3-0.6B-GGUF", 370 * MIB),
    ("gemma3", "default"): Sibling("ggml-org/gemma-3-270m-it-qat-GGUF", 230 * MIB),
}


def sibling_of(model: Model) -> Sibling | None:
    tokenizer = str(model.metadata.get("tokenizer.ggml.pre", "default"))
    sibling = _SIBLINGS.get((model.architecture, tokenizer))
    return (
        sibling
        if sibling and sibling.size_bytes * _MIN_SIZE_RATIO <= model.bytes_per_token
        else None
    )


def assumed_draft_run(
    sibling: Sibling, model: Model, curve: Curve, transcripts: Sequence[Transcript]
) -> DraftRun:
    """Make up a draft run for a model that is not installed.

    Its cost is estimated from its size, and its agreement with the main model is assumed.
    """
    relative_cost, rng = 1.5 * sibling.size_bytes / model.bytes_per_token, random.Random(0)
    largest = max(curve.seconds)
    return DraftRun(
        guesses=[
            [Guess(rng.random() < ASSUMED_AGREEMENT, 1) for _ in t.answer] for t in transcripts
        ],
        curve=Curve({size: seconds * relative_cost for size, seconds in curve.seconds.items()}),
        prompt_token_seconds=curve(largest) / largest * relative_cost,
    )
