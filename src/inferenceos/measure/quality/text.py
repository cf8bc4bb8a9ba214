"""Detects garbled text, and scores how alike two texts are."""

import difflib
import re
import unicodedata

_FUNCTION_WORDS = frozenset(
    """a about after all an and are as at be been but by can for from had has have he her his how i
    if in into is it its more not of on one or our she so that the their them there they this to
    was we were what when which who will with would you your""".split()
)
# English prose is about 40% function words, and random tokens have almost none.
_MIN_FUNCTION_SHARE = 0.08
_SALAD_WORDS = 60
_MAX_JUNK_SHARE = 0.2
# A loop is up to 80 characters that occur six times in a row, near the end of the text.
_LOOP = re.compile(r"(.{1,80}?)\1{5,}.{0,80}$", re.DOTALL)
_TAIL_CHARACTERS = 600
# A match must be this long, or cover 90% of a shorter text.
_MIN_LOOP_CHARACTERS = 140


def flaw(text: str, prose: bool = False) -> str | None:
    """Return what is wrong with an answer to one of our own English prompts, or None."""
    if not text.strip():
        return "empty"
    tail = text[-_TAIL_CHARACTERS:]
    if sum(map(_is_junk, tail)) > _MAX_JUNK_SHARE * len(tail):
        return "junk"
    loop = _LOOP.search(tail)
    if loop and len(loop[0]) >= min(_MIN_LOOP_CHARACTERS, 0.9 * len(tail)):
        return "looping"
    last = words(text)[-_SALAD_WORDS:]
    if prose and sum(word in _FUNCTION_WORDS for word in last) <= _MIN_FUNCTION_SHARE * len(last):
        return "word salad"
    return None


def _is_junk(character: str) -> bool:
    if character.isascii():
        return not (character.isprintable() or character.isspace())
    return not unicodedata.category(character).startswith(("P", "Z"))


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def contains(text: str, expected: tuple[str, ...]) -> bool:
    """Return whether the text contains every expected part.

    Case and spacing are ignored, and a number must not be part of a longer one.
    """
    patterns = (r"\s*".join(map(re.escape, "".join(part.split()))) for part in expected)
    return all(re.search(rf"(?<!\d){pattern}(?!\d)", text, re.IGNORECASE) for pattern in patterns)


def likeness(reference: str, other: str) -> dict[str, float]:
    """Score how alike two texts are, on three measures that each run from 0 to 1.

    "similarity" compares the sequences of words. "coverage" is the share of the reference's content
    words that the other text has. "length" is the shorter text's length over the longer one's.
    """
    reference_words, other_words = words(reference), words(other)
    content = set(reference_words) - _FUNCTION_WORDS
    shorter, longer = sorted((len(reference_words), len(other_words)))
    return {
        "similarity": difflib.SequenceMatcher(
            None, reference_words, other_words, autojunk=False
        ).ratio(),
        "coverage": len(content & set(other_words)) / len(content) if content else 1.0,
        "length": shorter / longer if longer else 1.0,
    }
