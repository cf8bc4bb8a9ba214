"""Judging text by itself, and beside another."""

import difflib
import re
import unicodedata

_FUNCTION_WORDS = frozenset(
    """a about after all an and are as at be been but by can for from had has have he her his how i
    if in into is it its more not of on one or our she so that the their them there they this to
    was we were what when which who will with would you your""".split()
)
# English prose is about 40% function words; a salad of random tokens has almost none.
_LEAST_FUNCTION_SHARE = 0.08
_SALAD_WORDS = 60
_MOST_ODD_SHARE = 0.2
_LOOP = re.compile(r"(.{1,80}?)\1{5,}.{0,80}$", re.DOTALL)
_LOOP_SPAN, _LOOP_LEAST = 600, 60


def flaw(text: str, prose: bool = False) -> str | None:
    """What is wrong with an answer to one of our own English prompts, if anything."""
    if not text.strip():
        return "empty"
    tail = text[-_LOOP_SPAN:]
    if sum(map(_is_odd, tail)) > _MOST_ODD_SHARE * len(tail):
        return "junk"
    loop = _LOOP.search(tail)
    if loop and len(loop[0]) >= min(_LOOP_LEAST + 80, 0.9 * len(tail)):
        return "looping"
    last = words(text)[-_SALAD_WORDS:]
    if prose and sum(word in _FUNCTION_WORDS for word in last) <= _LEAST_FUNCTION_SHARE * len(last):
        return "word salad"
    return None


def _is_odd(character: str) -> bool:
    if character.isascii():
        return not (character.isprintable() or character.isspace())
    return not unicodedata.category(character).startswith(("P", "Z"))


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def contains(text: str, expected: tuple[str, ...]) -> bool:
    """Case and spacing are ignored; a number must not be part of a longer one."""
    patterns = (r"\s*".join(map(re.escape, "".join(part.split()))) for part in expected)
    return all(re.search(rf"(?<!\d){pattern}(?!\d)", text, re.IGNORECASE) for pattern in patterns)


def likeness(reference: str, other: str) -> dict[str, float]:
    """Each from 0 to 1."""
    ours, theirs = words(reference), words(other)
    content = set(ours) - _FUNCTION_WORDS
    shorter, longer = sorted((len(ours), len(theirs)))
    return {
        "similarity": difflib.SequenceMatcher(None, ours, theirs, autojunk=False).ratio(),
        "coverage": len(content & set(theirs)) / len(content) if content else 1.0,
        "length": shorter / longer if longer else 1.0,
    }
