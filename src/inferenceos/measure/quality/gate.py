"""Judges whether a setup still gives the answers that the baseline gives."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from pydantic import computed_field

from inferenceos.digests import text_digest
from inferenceos.engines import Server, build_for
from inferenceos.errors import EngineFailure, Refused
from inferenceos.measure.quality import exercises
from inferenceos.measure.quality.probes import (
    PASSAGE_TOKENS,
    Distribution,
    Probe,
    RetokenizingServer,
    Trace,
    could_have_written,
    divergence,
    is_near_top,
    probes,
    reader_for,
    teacher_force,
    trace,
)
from inferenceos.measure.quality.text import contains, flaw, likeness
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.workloads.workload import Pace
from inferenceos.models.memory import DEFAULT_MICRO_BATCH
from inferenceos.record import Record
from inferenceos.setup import Setup

# This is near the geometric middle of the gap between harmless and harmful changes. See
# docs/quality.md.
MAX_DIVERGENCE = 0.007
# The baseline's sampled answer is scored for likeness to its greedy answer. The candidate's answer
# must reach this share of that score.
_MIN_LIKENESS_SHARE = 0.6
_SLOW_TOKENS_PER_SECOND = 3  # A baseline that decodes more slowly gets shorter passages.
_RECALL_MARGIN = 128
_LEAK_CHECK = "concurrent slots"
_NEAR_TIE_REASON = "the answers first differ where two tokens were almost equally likely"


class Check(Record):
    name: str
    result: Literal["passed", "failed", "not judged"]
    detail: str = ""


class Quality(Record):
    checks: tuple[Check, ...]
    divergence: float | None = None
    positions: int = 0
    recall_depth: int = 0
    baseline_broken: bool = False
    stand_in: str = ""
    """If the baseline was too slow for most checks, the changes with which it ran them instead."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return not self.summary

    @property
    def stand_in_note(self) -> str:
        note = f" To save time, your setup was given {self.stand_in} for all but one check."
        return note if self.stand_in else ""

    @property
    def summary(self) -> str:
        """The failed checks with their details, or an empty string if all passed."""
        return "; ".join(f"{c.name}: {c.detail}" for c in self.checks if c.result == "failed")


class Reference(Record):
    """The baseline's results, kept for reuse."""

    traces: dict[str, Trace]
    sampled: dict[str, str]
    calls_tools: bool


class Answer(Record):
    tokens: tuple[int, ...]
    text: str
    divergences: tuple[float, ...]
    consistent: bool
    """Whether each token after the first difference is one that the candidate finds likely."""


@dataclass(frozen=True)
class Gate:
    runner: TrialRunner
    baseline: Setup
    pace: Pace
    """The baseline's speed."""
    identity: str
    """A digest of the weights and the machine. Stored results are reused only if it matches."""

    def seconds(self, candidate: Setup, pace: Pace) -> float:
        """Estimate how long `judge` takes, from rough token counts for each setup."""
        depth = self._recall_depth(candidate)
        return self.reference_seconds(candidate) + pace.seconds(depth + 1600, 900)

    def reference_seconds(self, candidate: Setup) -> float:
        return self.pace.seconds(self._recall_depth(candidate) + 600, 420)

    def prepare(self, candidate: Setup) -> None:
        """Record the baseline's answers now, so that `judge` has to load only the candidate."""
        with contextlib.suppress(EngineFailure):  # `judge` tries again, and reports it.
            self._reference(self._probes(candidate))

    def _probes(self, candidate: Setup) -> list[Probe]:
        is_slow = self.pace.generating < _SLOW_TOKENS_PER_SECOND
        characters = round(self._recall_depth(candidate) * self.pace.characters_per_token)
        return probes(characters, PASSAGE_TOKENS // 3 if is_slow else PASSAGE_TOKENS)

    def judge(self, candidate: Setup) -> Quality:
        probe_list = self._probes(candidate)
        reference = self._reference(probe_list)
        try:
            with self.runner.load(candidate) as server:
                reader = reader_for(server, (self.baseline, candidate), self.runner.builds)
                answers = {name: _answer(reader, each) for name, each in reference.traces.items()}
                quality = compare_answers(probe_list, reference, answers)
                # If the candidate has already failed, or matches a baseline whose answers are
                # broken, only the check for text leaking between slots is worth running.
                equally_broken = (
                    quality.baseline_broken and (quality.divergence or 0) <= MAX_DIVERGENCE
                )
                names = (
                    [_LEAK_CHECK]
                    if equally_broken or not quality.passed
                    else list(exercises.EXERCISES)
                )
                problems = {name: _run_exercise(name, server) for name in names}
                missed = exercises.tool_call(server) if reference.calls_tools else None
        except EngineFailure as error:
            return Quality(checks=(Check(name="survives", result="failed", detail=str(error)),))
        tools = self._tool_check(missed) if reference.calls_tools else _unjudged("tool call")
        return quality.model_copy(
            update={"checks": (*quality.checks, tools, *self._exercise_checks(problems))}
        )

    def _tool_check(self, missed: exercises.MissedCall | None) -> Check:
        if missed and missed.text:
            with self.runner.load(self.baseline) as server:
                request = exercises.TOOL_REQUEST
                # If the candidate wrote the same tool call as the baseline, but as plain text, then
                # the candidate's engine failed to parse the call.
                unparsed = contains(missed.text, exercises.TOOL_WORDS) and (
                    missed.text.strip() in trace(server, request).text
                )
                if not unparsed and could_have_written(server, request, missed.text):
                    return _unjudged("tool call", _NEAR_TIE_REASON)
        return _check("tool call", missed.problem if missed else None)

    def _recall_depth(self, candidate: Setup) -> int:
        """Return the recall prompt's length in tokens.

        It spans more than two ubatches of either setup, unless the context is too small for that.
        """
        largest = max(
            int(setup.get("micro_batch") or DEFAULT_MICRO_BATCH)
            for setup in (self.baseline, candidate)
        )
        return min(2 * largest + _RECALL_MARGIN, round(self.runner.context * 0.9) - _RECALL_MARGIN)

    def _key(self, *subject: object) -> str:
        return text_digest(
            self.identity,
            build_for(self.baseline, self.runner.builds).digest,
            self.baseline,
            subject,
        )

    def _reference(self, probe_list: Sequence[Probe]) -> Reference:
        with contextlib.suppress(ValueError):  # A missing or damaged reference is generated again.
            return Reference.model_validate_json(
                self.runner.journal.recall(self._key(probe_list)) or ""
            )
        with self.runner.load(self.baseline) as server:
            reference = Reference(
                traces={probe.name: trace(server, probe.request) for probe in probe_list},
                sampled={p.name: _sampled_answer(server, p) for p in probe_list if not p.expected},
                calls_tools=exercises.tool_call(server) is None,
            )
        self.runner.journal.remember(self._key(probe_list), reference.model_dump_json())
        return reference

    def _exercise_checks(self, problems: Mapping[str, str | None]) -> Iterator[Check]:
        """Turn the exercises' results into checks.

        An exercise that the baseline fails too is not judged, except for the leak check. The
        baseline runs an exercise only if the candidate failed it.
        """
        for name, problem in problems.items():
            if problem and name != _LEAK_CHECK and self._baseline_fails(name):
                yield _unjudged(name)
            else:
                yield _check(name, problem)

    def _baseline_fails(self, name: str) -> bool:
        if (problem := self.runner.journal.recall(key := self._key(name))) is None:
            with self.runner.load(self.baseline) as server:
                problem = _run_exercise(name, server) or ""
            self.runner.journal.remember(key, problem)
        return bool(problem)


def _run_exercise(name: str, server: Server) -> str | None:
    try:
        return exercises.EXERCISES[name](server)
    except Refused as error:  # The engine's output parser rejects some garbled text.
        return str(error)


def _sampled_answer(server: Server, probe: Probe) -> str:
    options = {**probe.request.options, "temperature": 0.8, "seed": 1}
    return server.chat(probe.request.model_copy(update={"options": options})).text


def _answer(server: Server | RetokenizingServer, reference: Trace) -> Answer:
    forced = teacher_force(server, reference.prompt, reference.tokens)
    # Teacher forcing never uses speculative decoding, so the candidate also generates.
    tokens = server.generate(reference.prompt, max(1, len(reference.tokens)))
    pairs = enumerate(zip(tokens, reference.tokens, strict=False))
    fork = next(
        (at for at, (token, baseline_token) in pairs if token != baseline_token), len(tokens)
    )
    after = zip(
        tokens[fork:],
        teacher_force(server, [*reference.prompt, *tokens[:fork]], tokens[fork:]),
        strict=True,
    )
    return Answer(
        consistent=all(is_near_top(token, distribution) for token, distribution in after),
        tokens=tokens,
        text=server.detokenize(tokens),
        divergences=tuple(map(divergence, reference.distributions, forced)),
    )


def compare_answers(
    probe_list: Sequence[Probe], reference: Reference, answers: Mapping[str, Answer]
) -> Quality:
    traces = reference.traces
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
    # A group of 32 positions or fewer is noisier, so it is allowed three times the limit.
    worst = max(
        (fmean(each) / (1 if len(each) > 32 else 3) for each in values if each), default=None
    )
    too_far = worst is None or worst > MAX_DIVERGENCE
    detail = "no probabilities" if worst is None else f"{worst:.4f}, limit {MAX_DIVERGENCE}"
    checks = [Check(name="divergence", result="failed" if too_far else "passed", detail=detail)]
    if not broken:
        checks += _task_checks(known, baseline_right, reference, answers)
    elif too_far:
        # A candidate that fixes a broken baseline must diverge from it. Such a candidate is judged
        # by the questions with known answers instead.
        candidate_right = [
            name for name, expected in known.items() if contains(answers[name].text, expected)
        ]
        sound = not any(flaw(answers[name].text, prose=True) for name in passages)
        if sound and len(candidate_right) > max(len(baseline_right), 1):
            checks = [_unjudged("divergence"), *(_check(name, None) for name in candidate_right)]
    return Quality(
        checks=tuple(checks),
        divergence=worst,
        positions=sum(map(len, values)),
        recall_depth=len(traces["recall"].prompt),
        baseline_broken=broken,
    )


def _task_checks(
    known: Mapping[str, tuple[str, ...]],
    baseline_right: Sequence[str],
    reference: Reference,
    answers: Mapping[str, Answer],
) -> Iterator[Check]:
    traces = reference.traces
    deviating = [name for name, answer in answers.items() if _deviates(traces[name], answer)]
    detail = f"answers differ by more than rounding explains: {', '.join(deviating)}"
    yield _check("greedy path", detail if deviating else None)
    # An answer that differs only at a near tie is one that the baseline might have given, so its
    # content is not judged.
    tied = {
        name
        for name in answers
        if name not in deviating and _first_difference(traces[name], answers[name])
    }
    flaws = [
        f"{name} was {problem}"
        for name, answer in answers.items()
        if name not in tied and (problem := flaw(answer.text)) and not flaw(traces[name].text)
    ]
    yield _check("sound text", ", ".join(flaws))
    for name, expected in known.items():
        if name not in baseline_right:
            yield _unjudged(name)
        elif contains(answers[name].text, expected):
            yield _check(name, None)
        elif name in deviating:
            yield _check(name, f"answered {answers[name].text[:60]!r}")
        else:
            yield _unjudged(name, _NEAR_TIE_REASON)
    passages = [name for name in reference.sampled if name not in tied]
    if not passages:
        yield _unjudged("similarity", _NEAR_TIE_REASON)
        return
    baseline_scores = [likeness(traces[name].text, reference.sampled[name]) for name in passages]
    candidate_scores = [likeness(traces[name].text, answers[name].text) for name in passages]
    for measure in baseline_scores[0]:
        minimum = _MIN_LIKENESS_SHARE * fmean(scores[measure] for scores in baseline_scores)
        score = fmean(scores[measure] for scores in candidate_scores)
        detail = f"{score:.2f}, below the minimum of {minimum:.2f}"
        yield _check(measure, detail if score < minimum else None)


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


def _check(name: str, problem: str | None) -> Check:
    return Check(name=name, result="failed" if problem else "passed", detail=problem or "")


def _unjudged(name: str, why: str = "the baseline fails it too") -> Check:
    return Check(name=name, result="not judged", detail=why)
