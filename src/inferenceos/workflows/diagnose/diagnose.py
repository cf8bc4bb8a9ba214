"""The `diagnose` commands: observe a setup or a running server, and say what slows it."""

import contextlib
import shlex
from collections.abc import Sequence

from inferenceos import clock
from inferenceos.diagnosis import opinion
from inferenceos.diagnosis.evidence import LARGE_GAP, SIGNIFICANT_COST, Evidence, Speeds
from inferenceos.diagnosis.findings import Finding, find, suspicions, unexplained_gap
from inferenceos.diagnosis.observe import Observer
from inferenceos.diagnosis.opinion import Opinion
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Chat, Endpoint, Reply
from inferenceos.errors import InferenceOSError, TooSlow
from inferenceos.machine.usage import Usage, watching
from inferenceos.measure.trial import figures
from inferenceos.measure.validity import NoiseCheck
from inferenceos.record import Report
from inferenceos.settings import Settings
from inferenceos.store import write_report
from inferenceos.workflows.diagnose.target import DiagnosisTarget, open_target

_CONTROLS = 2
_CONTROL_LIMIT = 2  # A repeated request is abandoned at this multiple of its first time.


class Diagnosis(Report):
    primary: str | None
    """The costliest finding, if any is shown to cost speed."""
    summary: str
    findings: tuple[Finding, ...]
    speeds: Speeds
    ceiling: Speeds
    """The speed limits predicted from this machine's measured bandwidth and compute."""
    unseen: tuple[str, ...]
    opinion: Opinion | None = None
    operations: dict[str, float] | None = None
    """The GPU seconds of each operation, if --ops was given."""
    seconds: float
    evidence: Evidence

    @property
    def cards_to_try(self) -> frozenset[str]:
        """The cards that a tune should try first, given these findings."""
        if self.evidence.spoiled:
            return frozenset()
        return frozenset(card for each in self.findings if each.cost for card in each.cards)


def diagnose(
    settings: Settings,
    flags: Sequence[str],
    dialogue: Dialogue,
    deep: bool = False,
    ops: bool = False,
) -> Diagnosis:
    with open_target(settings, flags, dialogue, "diagnose") as target:
        result = examine(target, dialogue, deep, ops)
        result = write_report("diagnose", result, settings.report_policy, dialogue)
        target.finish(result)
        return result


def examine(
    target: DiagnosisTarget, dialogue: Dialogue, deep: bool = False, ops: bool = False
) -> Diagnosis:
    started = clock.now()
    dialogue.status("Watching a few real requests")
    if target.workload.may_have_long_prompts:
        dialogue.say("The workload's own prompts are timed at full length, for up to 5 minutes.")
    with target.visit() as (endpoint, process, known):
        observer = Observer(endpoint)
        # The first request pages the weights in, so its usage counts only if it times out.
        with watching(process) as usage:
            answered, used = observer.warm_up(), usage()
        if answered:
            with watching(process) as usage:
                observer.run(target.workload)
                used = usage()
    evidence = with_observations(known, observer, used, target.noise_check)
    evidence = evidence.model_copy(
        update={"controls": _controls(target, evidence, observer, dialogue)}
    )
    unseen, operations = list(target.unseen), None
    if ops:
        try:
            operations = target.time_operations()
        except InferenceOSError as error:
            unseen.append(f"operations: {error}")
    result = conclusion(evidence, target, unseen)
    more = {
        "opinion": _second_opinion(target, result, dialogue) if deep else None,
        "operations": operations,
    }
    return result.model_copy(update={**more, "seconds": clock.now() - started})


def with_observations(
    known: Evidence, observer: Observer, used: Usage, noise_check: NoiseCheck
) -> Evidence:
    return known.model_copy(
        update={
            "speeds": observer.speeds,
            "short_speeds": observer.short_speeds,
            "depth": observer.depth,
            "timed_out": observer.timed_out,
            "replies": tuple(observer.replies),
            "reuse": tuple(observer.reuse),
            "usage": used,
            "spoiled": noise_check.objection(used.readings),
        }
    )


def _controls(
    target: DiagnosisTarget, evidence: Evidence, observer: Observer, dialogue: Dialogue
) -> dict[str, float]:
    """Repeat the requests with each suspected cause removed, and return the gains by finding."""
    if evidence.spoiled or not (observer.sent and evidence.can_reload):
        return {}
    suspected, gains = suspicions(evidence), {}
    testable = [each for each in find(evidence) if suspected[each.id].remedy]
    for finding in testable[:_CONTROLS]:
        dialogue.status(f"Checking {finding.id} with a second run")
        with contextlib.suppress(InferenceOSError), target.changed(finding.changes or {}) as other:
            if Observer(other).warm_up():
                gains[finding.id] = _gain_on(other, observer.sent)
    return gains


def _gain_on(endpoint: Endpoint, sent: Sequence[tuple[Chat, Reply]]) -> float:
    before = [reply for _, reply in sent]
    try:
        after = [endpoint.chat(chat, _CONTROL_LIMIT * reply.seconds + 1) for chat, reply in sent]
    except TooSlow:  # Removing the suspected cause made it slower, which clears the suspicion.
        return 1 / _CONTROL_LIMIT
    return _gain(before, after)


def _gain(before: Sequence[Reply], after: Sequence[Reply]) -> float:
    """Return the gain in decode or in prefill, whichever is larger."""
    old, new = (figures(replies, before) for replies in (before, after))
    reading = old.first_token_seconds / new.first_token_seconds
    generating = old.token_seconds / new.token_seconds if new.token_seconds else reading
    overall = old.seconds / new.seconds
    # Either figure can be an outlier, so trust it only if the total time also improved.
    return max(reading, generating) if overall >= SIGNIFICANT_COST else overall


def conclusion(evidence: Evidence, target: DiagnosisTarget, unseen: Sequence[str]) -> Diagnosis:
    suspected = suspicions(evidence)
    findings = [
        each.model_copy(update={"command": _command(suspected[each.id].command, target)})
        for each in find(evidence)
    ]
    if evidence.spoiled:
        bare = {"cost": None, "basis": None, "changes": None, "cards": (), "command": None}
        findings = [each.model_copy(update=bare) for each in findings]
    primary = next((each for each in findings if each.cost), None)
    return Diagnosis(
        primary=primary.id if primary else None,
        summary=_summary(evidence, primary),
        findings=tuple(findings),
        speeds=evidence.speeds,
        ceiling=evidence.ceiling,
        unseen=tuple(unseen),
        seconds=0,
        evidence=evidence,
    )


def _command(words: tuple[str, ...] | None, target: DiagnosisTarget) -> str | None:
    if words is None:
        return None
    return shlex.join(["inferenceos", *words, *target.arguments_for(words)])


def _summary(evidence: Evidence, primary: Finding | None) -> str:
    gap, speed, ceiling = (
        unexplained_gap(evidence),
        evidence.plain_speeds.generating,
        evidence.ceiling.generating,
    )
    if evidence.spoiled:
        return (
            f"The measurement was spoiled, so it shows no cause: {evidence.spoiled}. Run it again."
        )
    if primary:
        return f"{primary.title}."
    if gap is None or not (speed and ceiling):
        return "No fault was seen, but there is no ceiling here to compare the speed with."
    if gap >= LARGE_GAP:
        return f"A healthy setup would be {gap:.1f} times as fast, and no rule explains why."
    if evidence.loaded.speculating and speed > ceiling:
        return (
            "No fault was found. With speculative decoding, generation is at "
            f"{speed / ceiling:.0%} of the ceiling that memory bandwidth sets."
        )
    where = "in the normal range" if gap >= SIGNIFICANT_COST else "near its bandwidth limit"
    which = " after a short prompt" if evidence.short_speeds else ""
    return (
        f"No fault was found. Generation{which}, at {speed / ceiling:.0%} of the ceiling, is "
        f"{where}. Speculative decoding can exceed that ceiling, and `inferenceos tune` tries it."
    )


def _second_opinion(
    target: DiagnosisTarget, result: Diagnosis, dialogue: Dialogue
) -> Opinion | None:
    if result.evidence.spoiled:
        return None
    dialogue.status("Asking a local model for a second opinion")
    try:
        with target.reasoner() as (name, endpoint):
            advice = opinion.consult(endpoint, result.evidence, result.findings)
    except InferenceOSError as error:
        return Opinion(problem=str(error))
    return Opinion(model=name, advice=advice)
