"""The `external` command: which other programs, if any, slow the model."""

from collections.abc import Sequence

import psutil

from inferenceos import clock
from inferenceos.diagnosis.findings import bottlenecks
from inferenceos.diagnosis.observe import Observer
from inferenceos.diagnosis.others import SUGGESTIONS, Period, ProcessCounter, Program, attribute
from inferenceos.dialogue import Dialogue
from inferenceos.errors import TooSlow
from inferenceos.machine.usage import process_tree, watching
from inferenceos.record import Record, Report
from inferenceos.settings import Settings
from inferenceos.store import open_store, write_report
from inferenceos.workflows.diagnose.diagnose import Diagnosis, conclusion, with_observations
from inferenceos.workflows.diagnose.target import open_target

_DEFAULT_SECONDS = 20


class Intent(Record):
    """The user's answer to a suggestion. InferenceOS records it and does not act on it."""

    pid: int
    name: str
    suggestion: str
    accepted: bool


class External(Report):
    programs: tuple[Program, ...]
    suggestions: dict[str, str]
    intents: tuple[Intent, ...] = ()
    diagnosis: Diagnosis


def external(settings: Settings, flags: Sequence[str], dialogue: Dialogue) -> External:
    # Other programs' load is what this command measures, so it must not spoil the run.
    settings = settings.model_copy(update={"foreign_load_share": float("inf")})
    seconds = settings.duration or _DEFAULT_SECONDS
    with open_target(settings, flags, dialogue, "external") as target:
        with target.visit() as (endpoint, process, known):
            observer, periods = Observer(endpoint), list[Period]()
            observer.warm_up()
            ours = [*process_tree(psutil.Process()), *target.processes(process)]
            counter, until = ProcessCounter({each.pid for each in ours}), clock.now() + seconds
            dialogue.status("Watching other programs while the model works", seconds)
            with watching(process) as usage:
                while not periods or clock.now() < until:
                    periods.append(Period(_speed(observer), counter.count()))
                evidence = with_observations(known, observer, usage(), target.noise_check)
        # If the engine's process is unknown, it could be blamed as another program.
        programs = attribute(periods, bottlenecks(evidence)) if process else []
        used = {key: SUGGESTIONS[key].text for each in programs for key in each.suggestions}
        diagnosis = conclusion(evidence, target, target.unseen)
        result = External(programs=tuple(programs), suggestions=used, diagnosis=diagnosis)
    intents = _decide(result, settings, dialogue)
    with open_store(settings.data_dir) as store:
        for intent in intents:
            store.add_event("intent", intent)
    result = result.model_copy(update={"intents": intents})
    return write_report("external", result, settings.report_policy, dialogue)


def _speed(observer: Observer) -> float | None:
    try:
        seconds = observer.sample().token_seconds
    except TooSlow:
        return observer.bound
    return 1 / seconds if seconds else None


def _decide(result: External, settings: Settings, dialogue: Dialogue) -> tuple[Intent, ...]:
    asks = settings.approval == "interactive"
    if not result.suggestions or (asks and not dialogue.can_ask):
        return ()
    if asks:
        dialogue.show(result)
    return tuple(
        Intent(
            pid=each.pid,
            name=each.name,
            suggestion=key,
            accepted=dialogue.ask(f"{each.name}: {SUGGESTIONS[key].text}. Will you do that?")
            if asks
            else settings.approval == "accept",
        )
        for each in result.programs
        for key in each.suggestions
    )
