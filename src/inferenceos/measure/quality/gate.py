"""Judges whether a setup still gives the answers that the baseline gives."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from inferenceos.digests import text_digest
from inferenceos.engines import Server, build_for
from inferenceos.errors import EngineFailure, Refused
from inferenceos.measure.quality import exercises
from inferenceos.measure.quality.answers import (
    MAX_DIVERGENCE,
    answer_to,
    compare_answers,
    divergences_from,
    likeness_checks,
)
from inferenceos.measure.quality.checks import (
    NEAR_TIE_REASON,
    Check,
    Quality,
    checked,
    crashed,
    not_judged,
)
from inferenceos.measure.quality.probes import (
    PASSAGE_TOKENS,
    Probe,
    Trace,
    could_have_written,
    for_teacher_forcing,
    passages,
    probes,
    trace,
)
from inferenceos.measure.quality.text import contains
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.workloads.workload import Pace
from inferenceos.models.memory import DEFAULT_MICRO_BATCH
from inferenceos.record import Record
from inferenceos.setup import Setup

_SLOW_TOKENS_PER_SECOND = 3  # A baseline that decodes more slowly gets shorter passages.
_RECALL_MARGIN = 128
# Roughly how many tokens the gate sends each setup, besides the recall prompt, for time estimates.
_BASELINE_PREFILL_TOKENS, _BASELINE_DECODE_TOKENS = 600, 420
_CANDIDATE_PREFILL_TOKENS, _CANDIDATE_DECODE_TOKENS = 1600, 900
_LEAK_CHECK = "concurrent slots"
# The size of the one passage that a very slow baseline writes, when a stand-in answers the rest.
_SPOT_TOKENS, _SPOT_PROMPT_TOKENS = 36, 40


class Reference(Record):
    """The baseline's results, kept for reuse."""

    traces: dict[str, Trace]
    calls_tools: bool


@dataclass(frozen=True)
class Gate:
    runner: TrialRunner
    baseline: Setup
    pace: Pace
    """The baseline's speed."""
    identity: str
    """Stored results are reused only if this matches. See `TuneInputs.identity`."""

    def seconds(self, candidate: Setup, pace: Pace) -> float:
        """Estimate how long `judge` takes, from rough token counts for each setup."""
        depth = self._recall_depth(candidate)
        return self.reference_seconds(candidate) + pace.seconds(
            depth + _CANDIDATE_PREFILL_TOKENS, _CANDIDATE_DECODE_TOKENS
        )

    def reference_seconds(self, candidate: Setup) -> float:
        return self.pace.seconds(
            self._recall_depth(candidate) + _BASELINE_PREFILL_TOKENS, _BASELINE_DECODE_TOKENS
        )

    def prepare(self, candidate: Setup) -> None:
        """Record the baseline's answers now, so that `judge` usually loads only the candidate."""
        with contextlib.suppress(EngineFailure):  # `judge` tries again, and reports it.
            self._reference(self._probes(candidate))

    def _probes(self, candidate: Setup) -> list[Probe]:
        is_slow = self.pace.decode < _SLOW_TOKENS_PER_SECOND
        characters = round(self._recall_depth(candidate) * self.pace.characters_per_token)
        return probes(characters, PASSAGE_TOKENS // 3 if is_slow else PASSAGE_TOKENS)

    def judge(self, candidate: Setup) -> Quality:
        probe_list = self._probes(candidate)
        reference = self._reference(probe_list)
        traces = reference.traces
        try:
            with self.runner.load(candidate) as server:
                forced = for_teacher_forcing(server, (self.baseline, candidate), self.runner.builds)
                answers = {name: answer_to(forced, each) for name, each in traces.items()}
                quality = compare_answers(probe_list, traces, answers)
                problems = {name: _run_exercise(name, server) for name in _exercises_after(quality)}
                missed = exercises.tool_call(server) if reference.calls_tools else None
        except EngineFailure as error:
            return crashed(error)
        # These checks may load the baseline again, so the candidate's engine must have finished.
        checks = list(quality.checks)
        if not quality.baseline_broken:
            open_ended = [probe for probe in probe_list if not probe.expected]
            checks += likeness_checks(open_ended, traces, answers, self._sampled_answers)
        checks.append(
            self._tool_check(missed) if reference.calls_tools else not_judged("tool call")
        )
        checks += self._exercise_checks(problems)
        return quality.model_copy(update={"checks": tuple(checks)})

    @property
    def spot_seconds(self) -> float:
        return self.pace.seconds(_SPOT_PROMPT_TOKENS, _SPOT_TOKENS)

    @cached_property
    def spot_passage(self) -> Trace | None:
        """One short passage by the baseline, or None if the baseline failed to write it."""
        with contextlib.suppress(EngineFailure), self.runner.load(self.baseline) as server:
            return trace(server, passages(_SPOT_TOKENS)[0].request)
        return None

    def spot_check(self, candidate: Setup) -> Quality | None:
        """Compare the candidate with the baseline on `spot_passage` alone.

        Return None if they differ, since so few positions are not enough to reject a setup.
        """
        if not (passage := self.spot_passage):
            return None
        try:
            with self.runner.load(candidate) as server:
                forced = for_teacher_forcing(server, (self.baseline, candidate), self.runner.builds)
                values = divergences_from(passage, forced)
        except EngineFailure as error:
            return crashed(error)
        if not values or fmean(values) > MAX_DIVERGENCE:
            return None
        detail = f"{fmean(values):.4f} over {len(values)} positions, limit {MAX_DIVERGENCE}"
        check = Check(name="divergence from the slow setup", result="passed", detail=detail)
        return Quality(checks=(check,))

    def _sampled_answers(self, probe_list: Sequence[Probe]) -> list[str]:
        with self.runner.load(self.baseline) as server:
            return [_sampled_answer(server, probe) for probe in probe_list]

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
                    return not_judged("tool call", NEAR_TIE_REASON)
        return checked("tool call", missed.problem if missed else None)

    def _recall_depth(self, candidate: Setup) -> int:
        """Return the length in tokens of the prompt that tests the model's recall.

        That prompt gives a password, then filler text, and then asks for the password. It spans
        more than two ubatches of either setup, unless the context is too small for that.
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
                yield not_judged(name)
            else:
                yield checked(name, problem)

    def _baseline_fails(self, name: str) -> bool:
        if (problem := self.runner.journal.recall(key := self._key(name))) is None:
            with self.runner.load(self.baseline) as server:
                problem = _run_exercise(name, server) or ""
            self.runner.journal.remember(key, problem)
        return bool(problem)


def _exercises_after(quality: Quality) -> list[str]:
    """Name the exercises that are worth running, given the checks so far.

    If the candidate has already failed, or matches a baseline whose answers are broken, only the
    check for text leaking between slots can tell anything new.
    """
    equally_broken = quality.baseline_broken and (quality.divergence or 0) <= MAX_DIVERGENCE
    return [_LEAK_CHECK] if equally_broken or not quality.passed else list(exercises.EXERCISES)


def _run_exercise(name: str, server: Server) -> str | None:
    try:
        return exercises.EXERCISES[name](server)
    except Refused as error:  # The engine's output parser rejects some garbled text.
        return str(error)


def _sampled_answer(server: Server, probe: Probe) -> str:
    options = {**probe.request.options, "temperature": 0.8, "seed": 1}
    return server.chat(probe.request.model_copy(update={"options": options})).text
