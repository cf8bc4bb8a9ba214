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
    Rereading,
    Trace,
    could_have_written,
    divergence,
    force,
    is_near_top,
    probes,
    trace,
)
from inferenceos.measure.quality.text import contains, flaw, likeness
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.workloads.workload import Pace
from inferenceos.models.memory import DEFAULT_MICRO_BATCH
from inferenceos.record import Record
from inferenceos.setup import Setup

# Near the geometric middle of the gap between harmless and harmful changes; docs/quality.md.
MAX_DIVERGENCE = 0.007
_BAND = 0.6  # Of the likeness between the baseline's own greedy and sampled answers.
_CRAWLING_TOKENS_PER_SECOND = 3
_RECALL_MARGIN = 128
_LEAKS = "concurrent slots"
_BY_A_NEAR_TIE = "the answers part at a near tie"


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

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return not self.summary

    @property
    def summary(self) -> str:
        """What failed."""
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
    """Whether, past any fork from the baseline, it wrote what it finds likely itself."""


@dataclass(frozen=True)
class Gate:
    runner: TrialRunner
    baseline: Setup
    pace: Pace
    """The baseline's."""
    identity: str
    """Of the weights and the machine, to which results are tied."""

    def seconds(self, candidate: Setup, pace: Pace) -> float:
        depth = self._depth(candidate)
        return self.pace.seconds(depth + 600, 420) + pace.seconds(depth + 1600, 900)

    def judge(self, candidate: Setup) -> Quality:
        crawling = self.pace.generating < _CRAWLING_TOKENS_PER_SECOND
        characters = round(self._depth(candidate) * self.pace.characters_per_token)
        asked = probes(characters, PASSAGE_TOKENS // 3 if crawling else PASSAGE_TOKENS)
        reference = self._reference(asked)
        try:
            with self.runner.load(candidate) as server:
                kinds = {
                    build_for(each, self.runner.builds).kind for each in (self.baseline, candidate)
                }
                reader = server if len(kinds) == 1 else Rereading(server)
                answers = {name: _answer(reader, each) for name, each in reference.traces.items()}
                quality = compare_answers(asked, reference, answers)
                # The others tell nothing more about a setup that has failed, or is as broken.
                as_broken = quality.baseline_broken and (quality.divergence or 0) <= MAX_DIVERGENCE
                names = [_LEAKS] if as_broken or not quality.passed else list(exercises.EXERCISES)
                problems = {name: _attempt(name, server) for name in names}
                missed = exercises.tool_call(server) if reference.calls_tools else None
        except EngineFailure as error:
            return Quality(checks=(Check(name="survives", result="failed", detail=str(error)),))
        tools = self._tool_check(missed) if reference.calls_tools else _unjudged("tool call")
        return quality.model_copy(
            update={"checks": (*quality.checks, tools, *self._excuse(problems))}
        )

    def _tool_check(self, missed: exercises.MissedCall | None) -> Check:
        if missed and missed.text:
            with self.runner.load(self.baseline) as server:
                request = exercises.TOOL_REQUEST
                # The baseline's own call, returned as text, is the engine's failure to parse it.
                unparsed = contains(missed.text, exercises.TOOL_WORDS) and (
                    missed.text.strip() in trace(server, request).text
                )
                if not unparsed and could_have_written(server, request, missed.text):
                    return _unjudged("tool call", _BY_A_NEAR_TIE)
        return _check("tool call", missed.problem if missed else None)

    def _depth(self, candidate: Setup) -> int:
        """More than two of the larger micro-batch, as far as the context allows."""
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

    def _reference(self, asked: Sequence[Probe]) -> Reference:
        with contextlib.suppress(ValueError):  # One that is missing or damaged is made again.
            return Reference.model_validate_json(self.runner.journal.recall(self._key(asked)) or "")
        with self.runner.load(self.baseline) as server:
            reference = Reference(
                traces={probe.name: trace(server, probe.request) for probe in asked},
                sampled={p.name: _sampled(server, p) for p in asked if not p.expected},
                calls_tools=exercises.tool_call(server) is None,
            )
        self.runner.journal.remember(self._key(asked), reference.model_dump_json())
        return reference

    def _excuse(self, problems: Mapping[str, str | None]) -> Iterator[Check]:
        """The baseline runs an exercise only if the candidate failed it. No leak is excused."""
        for name, problem in problems.items():
            if problem and name != _LEAKS and self._baseline_fails(name):
                yield _unjudged(name)
            else:
                yield _check(name, problem)

    def _baseline_fails(self, name: str) -> bool:
        if (problem := self.runner.journal.recall(key := self._key(name))) is None:
            with self.runner.load(self.baseline) as server:
                problem = _attempt(name, server) or ""
            self.runner.journal.remember(key, problem)
        return bool(problem)


def _attempt(name: str, server: Server) -> str | None:
    try:
        return exercises.EXERCISES[name](server)
    except Refused as error:  # The engine's own parser gives up on some junk.
        return str(error)


def _sampled(server: Server, probe: Probe) -> str:
    options = {**probe.request.options, "temperature": 0.8, "seed": 1}
    return server.chat(probe.request.model_copy(update={"options": options})).text


def _answer(server: Server | Rereading, reference: Trace) -> Answer:
    forced = force(server, reference.prompt, reference.tokens)
    # Forced tokens never exercise speculation; generating them does.
    tokens = server.generate(reference.prompt, max(1, len(reference.tokens)))
    pairs = enumerate(zip(tokens, reference.tokens, strict=False))
    fork = next((at for at, (token, own) in pairs if token != own), len(tokens))
    after = zip(
        tokens[fork:],
        force(server, [*reference.prompt, *tokens[:fork]], tokens[fork:]),
        strict=True,
    )
    return Answer(
        consistent=all(is_near_top(token, likely) for token, likely in after),
        tokens=tokens,
        text=server.detokenize(tokens),
        divergences=tuple(map(divergence, reference.distributions, forced)),
    )


def compare_answers(
    asked: Sequence[Probe], reference: Reference, answers: Mapping[str, Answer]
) -> Quality:
    traces = reference.traces
    passages = [probe.name for probe in asked if not probe.expected]
    known = {probe.name: probe.expected for probe in asked if probe.expected}
    right = [name for name, expected in known.items() if contains(traces[name].text, expected)]
    broken = (
        not right
        or sum(bool(flaw(traces[name].text, prose=True)) for name in passages) > len(passages) / 2
    )
    # Each group is held to the limit by itself, so that harm in one is not averaged away.
    groups = (passages, list(known.keys() - {"recall"}), ["recall"])
    values = [[value for name in group for value in answers[name].divergences] for group in groups]
    worst = max(
        (fmean(each) / (1 if len(each) > 32 else 3) for each in values if each), default=None
    )
    too_far = worst is None or worst > MAX_DIVERGENCE
    detail = "no probabilities" if worst is None else f"{worst:.4f}, limit {MAX_DIVERGENCE}"
    checks = [Check(name="divergence", result="failed" if too_far else "passed", detail=detail)]
    if not broken:
        checks += _task_checks(known, right, reference, answers)
    elif too_far:
        # Divergence from a broken baseline may be the fix, so known answers decide.
        mended = [
            name for name, expected in known.items() if contains(answers[name].text, expected)
        ]
        sound = not any(flaw(answers[name].text, prose=True) for name in passages)
        if sound and len(mended) > max(len(right), 1):
            checks = [_unjudged("divergence"), *(_check(name, None) for name in mended)]
    return Quality(
        checks=tuple(checks),
        divergence=worst,
        positions=sum(map(len, values)),
        recall_depth=len(traces["recall"].prompt),
        baseline_broken=broken,
    )


def _task_checks(
    known: Mapping[str, tuple[str, ...]],
    right: Sequence[str],
    reference: Reference,
    answers: Mapping[str, Answer],
) -> Iterator[Check]:
    traces = reference.traces
    strayed = [name for name, answer in answers.items() if _strays(traces[name], answer)]
    yield _check(
        "greedy path", f"left it at no near tie: {', '.join(strayed)}" if strayed else None
    )
    # After a near tie an answer is one that the baseline might have given, whatever its merits.
    tied = {name for name in answers if name not in strayed and _fork(traces[name], answers[name])}
    flaws = [
        f"{name} was {problem}"
        for name, answer in answers.items()
        if name not in tied and (problem := flaw(answer.text)) and not flaw(traces[name].text)
    ]
    yield _check("sound text", ", ".join(flaws))
    for name, expected in known.items():
        if name not in right:
            yield _unjudged(name)
        elif contains(answers[name].text, expected):
            yield _check(name, None)
        elif name in strayed:
            yield _check(name, f"answered {answers[name].text[:60]!r}")
        else:
            yield _unjudged(name, _BY_A_NEAR_TIE)
    passages = [name for name in reference.sampled if name not in tied]
    if not passages:
        yield _unjudged("similarity", _BY_A_NEAR_TIE)
        return
    own = [likeness(traces[name].text, reference.sampled[name]) for name in passages]
    seen = [likeness(traces[name].text, answers[name].text) for name in passages]
    for measure in own[0]:
        least, got = (
            _BAND * fmean(each[measure] for each in own),
            fmean(each[measure] for each in seen),
        )
        yield _check(measure, f"{got:.2f}, under the band's {least:.2f}" if got < least else None)


def _fork(reference: Trace, answer: Answer) -> tuple[int, Distribution] | None:
    """The answer's first token that differs, and what the baseline found likely there."""
    steps = zip(reference.tokens, answer.tokens, reference.distributions, strict=False)
    return next(((token, likely) for own, token, likely in steps if token != own), None)


def _strays(reference: Trace, answer: Answer) -> bool:
    """Whether the answer differs from the baseline's by more than a near tie explains."""
    if fork := _fork(reference, answer):
        return not (is_near_top(*fork) and answer.consistent)
    return len(answer.tokens) < len(reference.tokens) - 1  # Some builds omit the end token.


def _check(name: str, problem: str | None) -> Check:
    return Check(name=name, result="failed" if problem else "passed", detail=problem or "")


def _unjudged(name: str, why: str = "the baseline fails it too") -> Check:
    return Check(name=name, result="not judged", detail=why)
