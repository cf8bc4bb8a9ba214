"""Generates documents for long prompts, of any length and different for every seed."""

import random

_PLACES = (
    "harbour", "orchard", "mill", "school", "market", "bridge", "clinic", "station", "reservoir",
    "museum", "bakery", "warehouse", "theatre", "quarry", "library", "stadium", "farm", "garage",
)  # fmt: skip
_ROLES = (
    "surveyor", "treasurer", "night guard", "gardener", "engineer", "driver", "cook", "clerk",
    "inspector", "carpenter", "nurse", "electrician", "librarian", "apprentice",
)  # fmt: skip
_THINGS = (
    "roof", "boiler", "gate", "pump", "staircase", "fence", "clock", "generator", "drain", "lift",
    "window", "cable", "chimney", "floor", "signal", "water tank",
)  # fmt: skip
_STATES = ("cracked", "noisy", "rusty", "loose", "sound", "leaking", "worn", "newly painted")
_TIMES = ("at dawn", "before lunch", "after the storm", "last winter", "on market day", "at dusk")
_SENTENCES = (
    "The {role} visited the {place} {time} and found the {thing} {state}.",
    "Repairs to the {thing} at the {place} took {number} days, longer than anyone had planned.",
    "According to the {role}, about {number} people use the {place} in an ordinary hour.",
    "Nobody could explain why the {thing} looked {state} {time}.",
    "A letter from the {place} asked for {number} more helpers and a second {role}.",
    "Money for a new {thing} was approved, although the {role} voted against it.",
    "Work stopped {time}, when the road to the {place} had to be closed.",
    "Older residents remember that the {place} once had a {thing} of its own.",
    "If the {thing} is still {state} in {number} weeks, the {role} will order another.",
    "Several visitors praised the {place}, while others complained about its {thing}.",
)


def document(seed: str, characters: int) -> str:
    """Return about `characters` of notes from an imaginary town council."""
    rng, sentences, length = random.Random(seed), [], 0
    while length < characters:
        sentence = rng.choice(_SENTENCES).format(
            place=rng.choice(_PLACES),
            role=rng.choice(_ROLES),
            thing=rng.choice(_THINGS),
            state=rng.choice(_STATES),
            time=rng.choice(_TIMES),
            number=rng.randint(2, 90),
        )
        sentences.append(sentence + ("\n" if rng.random() < 0.2 else " "))
        length += len(sentences[-1])
    return "".join(sentences).strip()
