"""Checks of measurements, and of how they are judged."""

import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from inferenceos.cards import Card, all_cards, launch_for
from inferenceos.diagnosis import opinion
from inferenceos.diagnosis.evidence import Evidence, Speeds
from inferenceos.diagnosis.findings import find
from inferenceos.diagnosis.rules import RULES
from inferenceos.engines import Loaded
from inferenceos.engines.process import supervised
from inferenceos.errors import BadInput
from inferenceos.machine.readings import Reading, read_idle
from inferenceos.machine.usage import Usage, watching
from inferenceos.measure.trial import CacheMatch, check_cache
from inferenceos.measure.validity import NoiseCheck
from inferenceos.models.memory import kv_heads
from inferenceos.setup import ENGINE, Setup, Value
from inferenceos.units import MIB, size_text
from inferenceos.workflows.payoff import payoff
from inferenceos.workflows.verify.checking import CheckEnvironment, Proof, real, refusal, staged

_SPIKE = (
    "import time; held = b'x' * (96 << 20); time.sleep(0.5); del held; print(flush=True); "
    "time.sleep(60)"
)


_TRIED_MICRO_BATCH = 96


def memory(environment: CheckEnvironment) -> Iterator[Proof]:
    with environment.load() as server:
        loaded, model = server.loaded, environment.model
    check = check_cache(model, loaded)
    ours, theirs = size_text(check.predicted_bytes), size_text(check.reported_bytes)
    yield real(
        f"The KV cache was predicted at {ours}, and takes {theirs}",
        check.verdict == CacheMatch.MATCH,
    )
    heads = model.number("attention.head_count")
    shares_heads = max(kv_heads(model)) < heads
    # Without grouped-query attention the wrong formula agrees, so double the heads to stage it.
    wrong = {f"{model.architecture}.attention.head_count_kv": heads * (1 if shares_heads else 2)}
    naive = check_cache(replace(model, metadata={**model.metadata, **wrong}), loaded)
    yield (real if shares_heads else staged)(
        "A prediction from the wrong number of KV heads is detected", naive.verdict == "mismatch"
    )
    freed = threading.Event()
    command = [getattr(sys, "_base_executable", sys.executable), "-S", "-c", _SPIKE]
    with (
        supervised(command, os.environ, lambda _: freed.set()) as child,
        watching(child.process) as usage,
    ):
        freed.wait(30)
        used = usage()
    yield real(
        "A brief allocation of 96 MiB shows in the peak, and not in the final figure",
        (used.sampled_peak_bytes or 0) - (used.final_memory_bytes or 0) > 80 * MIB,
    )


def validity(environment: CheckEnvironment) -> Iterator[Proof]:
    yield real("Other programs' load can be read", read_idle().foreign_load is not None)
    calm: dict[str, Any] = {"power_source": "mains", "clock_ratio": 1.0, "foreign_load": 0.0}
    cases: list[tuple[str, list[dict[str, Any]], bool]] = [
        ("A run on a quiet machine is valid", [{}, {}], False),
        ("One busy sample does not spoil a run", [{"foreign_load": 0.9}, {}], False),
        ("Sustained load from other programs spoils a run", [{"foreign_load": 0.9}] * 2, True),
        ("A drop in CPU clock speed spoils a run", [{}, *[{"clock_ratio": 0.3}] * 2], True),
        ("Switching to battery spoils a run", [{"power_source": "battery"}], True),
    ]
    for claim, changes, spoils in cases:
        readings = [Reading(**{**calm, **each}) for each in changes]
        objection = NoiseCheck(environment.settings.validity_rules, Reading(**calm)).objection(
            readings
        )
        yield staged(claim, bool(objection) == spoils)


def accounting(_environment: CheckEnvironment) -> Iterator[Proof]:
    before, faster = {"throughput": 1.0}, {"throughput": 2.0}
    cases: dict[str, list[tuple[dict[str, float], dict[str, float], float, float]]] = {
        "beneficial": [(before, faster, 0.2, 0.25), ({"memory": 9.0}, {"memory": 8.0}, 0, 0)],
        "overhead-dominant": [(before, faster, 0.21, 0)],
        "neutral": [
            (before, {"throughput": 1.04}, 0, 0),
            ({"latency": 1.0}, {"latency": 2.0}, 0, 0),
        ],
        "insufficient evidence": [
            ({}, faster, 0, 0),
            (before, {"latency": 1.0}, 0, 0),
            (before, faster, 0, 0.26),
        ],
    }
    for verdict, runs in cases.items():
        given = {payoff(old, new, 60, *shares).verdict for old, new, *shares in runs}
        yield staged(f"The net benefit verdict '{verdict}' is given correctly", given == {verdict})
    earned = payoff(before, faster, 60, 0, 0).break_even_requests
    yield staged("Saving 0.5 s a request repays a 60 s tune in 120 requests", earned == 120)


def cards(environment: CheckEnvironment) -> Iterator[Proof]:
    setup, build, model = environment.setup, environment.build, environment.model
    plain, spelled = launch_for(setup, build, model, setup.context), 0
    for card in all_cards().values():
        values = [] if card.id == ENGINE else list(_samples(card, environment))
        changed = [setup.changed({card.id: value}) for value in values]
        given = (build, model, setup.context)
        launches = [launch_for(s, *given) for s in changed if not refusal(launch_for, s, *given)]
        spelled += bool(launches)
        acts = card.id == ENGINE or (values and (not launches or any(x != plain for x in launches)))
        if not (acts and set(card.treats) <= RULES.keys()):
            yield staged(f"The card {card.id} changes the launch, and treats known findings", False)
    yield staged(
        f"Of {len(all_cards())} cards, this engine supports {spelled}; each changes its launch",
        spelled,
    )
    changed_setup = setup.changed({"micro_batch": _TRIED_MICRO_BATCH})
    undone = changed_setup.changed(setup.changes_from(changed_setup))
    before, during, after = (
        _read_back(environment, each) for each in (setup, changed_setup, undone)
    )
    yield real(
        "The engine reports a change of its ubatch size", during.micro_batch == _TRIED_MICRO_BATCH
    )
    yield real("After an undo, it reports its original settings", before == after != during)


def _read_back(environment: CheckEnvironment, setup: Setup) -> Loaded:
    with environment.load(setup) as server:
        # Free memory varies from load to load, and the engine's own placement varies with it.
        return server.loaded.model_copy(update={"devices": (), "buffers": (), "graph_splits": None})


def _samples(card: Card, environment: CheckEnvironment) -> Iterator[Value]:
    for text in (
        "on",
        "off",
        "1",
        "0",
        "q8_0",
        "none",
        "isolate",
        "simple:4:8",
        "open=3",
        "attention",
        environment.model.path,
    ):
        try:
            if (value := card.parse(str(text))) is not None:
                yield value
        except BadInput:
            continue


def reasoning(environment: CheckEnvironment) -> Iterator[Proof]:
    usage = Usage(faults_per_second=900)
    evidence = Evidence(
        staged=True, speeds=Speeds(generating=2), earlier_generating=20, usage=usage
    )
    findings = find(evidence)
    with environment.load() as server:
        problem = refusal(opinion.ask_once, server, evidence, findings)
    yield real("A local model's answer follows the schema", not problem)
    for claim, text in (
        ("An answer in prose is dropped", "It is the disk."),
        ("An unknown finding is dropped", '{"findings":["x"],"evidence":["faults"],"cards":[]}'),
        ("Made-up evidence is dropped", '{"findings":["paging"],"evidence":["x"],"cards":[]}'),
    ):
        model: Any = SimpleNamespace(chat=lambda *_, text=text: SimpleNamespace(text=text))
        yield staged(claim, refusal(opinion.consult, model, evidence, findings))
