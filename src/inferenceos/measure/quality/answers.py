"""Compares a candidate's answers with the baseline's, token by token and by their content."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean

from inferenceos.engines import Server
from inferenceos.measure.quality.checks import (
    NEAR_TIE_REASON,
    Check,
    Quality,
    checked,
    not_judged,
)
from inferenceos.measure.quality.probes import (
    Distribution,
    Probe,
    RetokenizingServer,
    Trace,
    divergence,
    is_near_top,
    teacher_force,
)
from inferenceos.measure.quality.text import contains, flaw, likeness
from inferenceos.record import Record

# The limit on the mean KL divergence for each token. It is near the geometric middle of the gap
# between harmless and harmful changes. See docs/quality.md.
MAX_DIVERGENCE = 0.007
# The baseline's sampled answer is scored for likeness to its greedy answer. The candidate's answer
# must reach this share of that score.
_MIN_LIKENESS_SHARE = 0.6
# Divergence is averaged separately over the passages, the known answers and the recall prompt. A
# group with this many tokens or fewer is noisy, so it is allowed three times the limit.
_FEW_POSITIONS = 32


class Answer(Record):
    tokens: tuple[int, ...]
    text: str
    divergences: tuple[float, ...]
    consistent: bool
    """Whether the candidate still finds its tokens likely when it scores them without speculation.

    Only the tokens from the first difference on are scored.
    """


def divergences_from(reference: Trace, server: Server | RetokenizingServer) -> list[float]:
    """Return the server's divergence from the baseline at each token of the baseline's answer."""
    forced = teacher_force(server, reference.prompt, reference.tokens)
    return list(map(divergence, reference.distributions, forced))


def answer_to(server: Server | RetokenizingServer, reference: Trace) -> Answer:
    """Have the candidate score the baseline's answer, and then write its own."""
    divergences = divergences_from(reference, server)
    # Teacher forcing never uses speculative decoding, so the candidate also generates.
    tokens = server.generate(reference.prompt, max(1, len(reference.tokens)))
    pairs = enumerate(zip(tokens, reference.tokens, strict=False))
    shared = next((at for at, (own, baselines) in pairs if own != baselines), len(tokens))
    rest = tokens[shared:]
    distributions = teacher_force(server, [*reference.prompt, *tokens[:shared]], rest)
    return Answer(
        consistent=all(map(is_near_top, rest, distributions)),
        tokens=tokens,
        text=server.detokenize(tokens),
        divergences=divergences,
    )


def compare_answers(
    probe_list: Sequence[Probe], traces: Mapping[str, Trace], answers: Mapping[str, Answer]
) -> Quality:
    """Check the answers against `traces`, which are the baseline's."""
    passages = [probe.name for probe in probe_list if not probe.expected]
    known = {probe.name: probe.expected for probe in probe_list if probe.expected}
    baseline_right = [
        name for name, expected in known.items() if contains(traces[name].text, expected)
    ]
    broken = (
        not baseline_right
        or sum(bool(flaw(traces[name].text, prose=True)) for name in passages) > len(passages) / 2
    )
    # The limit applies to each group separately, so that harm in one is not averaged away.
    groups = (passages, list(known.keys() - {"recall"}), ["recall"])
    values = [[value for name in group for value in answers[name].divergences] for group in groups]
    worst, limit = max(
        ((fmean(each), _divergence_limit(len(each))) for each in values if each),
        key=lambda pair: pair[0] / pair[1],
        default=(None, MAX_DIVERGENCE),
    )
    too_far = worst is None or worst > limit
    detail = "no probabilities" if worst is None else f"{worst:.4f}, limit {limit:g}"
    checks = [Check(name="divergence", result="failed" if too_far else "passed", detail=detail)]
    if not broken:
        checks += _content_checks(known, baseline_right, traces, answers)
    elif too_far:
        # A candidate that fixes a broken baseline must diverge from it. Such a candidate is judged
        # by the questions with known answers instead.
        candidate_right = [
            name for name, expected in known.items() if contains(answers[name].text, expected)
        ]
        is_readable = not any(flaw(answers[name].text, prose=True) for name in passages)
        if is_readable and len(candidate_right) > max(len(baseline_right), 1):
            checks = [
                not_judged("divergence", "the baseline's answers are broken"),
                *(checked(name, None) for name in candidate_right),
            ]
    return Quality(
        checks=tuple(checks),
        divergence=worst and worst * MAX_DIVERGENCE / limit,
        positions=sum(map(len, values)),
        recall_depth=len(traces["recall"].prompt),
        baseline_broken=broken,
    )


def _divergence_limit(positions: int) -> float:
    return MAX_DIVERGENCE * (1 if positions > _FEW_POSITIONS else 3)


def _content_checks(
    known: Mapping[str, tuple[str, ...]],
    baseline_right: Sequence[str],
    traces: Mapping[str, Trace],
    answers: Mapping[str, Answer],
) -> Iterator[Check]:
    deviating = [name for name, answer in answers.items() if _deviates(traces[name], answer)]
    detail = f"answers differ by more than rounding explains: {', '.join(deviating)}"
    yield checked("greedy path", detail if deviating else None)
    tied = _near_ties(traces, answers)
    flaws = [
        f"{name} was {problem}"
        for name, answer in answers.items()
        if name not in tied and (problem := flaw(answer.text)) and not flaw(traces[name].text)
    ]
    yield checked("readable text", ", ".join(flaws))
    for name, expected in known.items():
        if name not in baseline_right:
            yield not_judged(name)
        elif contains(answers[name].text, expected):
            yield checked(name, None)
        elif name in deviating:
            yield checked(name, f"answered {answers[name].text[:60]!r}")
        else:
            yield not_judged(name, NEAR_TIE_REASON)


def likeness_checks(
    passages: Sequence[Probe],
    traces: Mapping[str, Trace],
    answers: Mapping[str, Answer],
    sample_baseline: Callable[[Sequence[Probe]], Sequence[str]],
) -> Iterator[Check]:
    """Check that the candidate's passages resemble the baseline's, by each measure of `likeness`.

    The baseline's own sampled answers set the standard. They take time, so they are asked for only
    if a score could fall below it.
    """
    tied = _near_ties(traces, answers)
    if not (judged := [probe for probe in passages if probe.name not in tied]):
        yield not_judged("similarity", NEAR_TIE_REASON)
        return

    def mean_scores(texts: Sequence[str]) -> dict[str, float]:
        pairs = zip(judged, texts, strict=True)
        scores = [likeness(traces[probe.name].text, text) for probe, text in pairs]
        return {measure: fmean(each[measure] for each in scores) for measure in scores[0]}

    scores = mean_scores([answers[probe.name].text for probe in judged])
    standard = dict.fromkeys(scores, 1.0)
    if min(scores.values()) < _MIN_LIKENESS_SHARE:
        standard = mean_scores(sample_baseline(judged))
    for measure, score in scores.items():
        minimum = _MIN_LIKENESS_SHARE * standard[measure]
        detail = f"{score:.2f}, below the minimum of {minimum:.2f}"
        yield checked(measure, detail if score < minimum else None)


def _near_ties(traces: Mapping[str, Trace], answers: Mapping[str, Answer]) -> set[str]:
    """Name the answers that first differ at a near tie, and then go on with likely tokens.

    The baseline might have given such an answer too, so its content is not judged.
    """
    return {
        name
        for name, answer in answers.items()
        if _first_difference(traces[name], answer) and not _deviates(traces[name], answer)
    }


def _first_difference(reference: Trace, answer: Answer) -> tuple[int, Distribution] | None:
    """Return the answer's first differing token, and the baseline's distribution there."""
    steps = zip(reference.tokens, answer.tokens, reference.distributions, strict=False)
    for baseline_token, token, distribution in steps:
        if token != baseline_token:
            return token, distribution
    return None


def _deviates(reference: Trace, answer: Answer) -> bool:
    """Return whether the answer differs from the baseline's by more than a near tie explains."""
    if fork := _first_difference(reference, answer):
        return not (is_near_top(*fork) and answer.consistent)
    return len(answer.tokens) < len(reference.tokens) - 1  # Some builds omit the end token.
