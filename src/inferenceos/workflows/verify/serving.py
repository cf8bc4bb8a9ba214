"""Checks of a running service."""

import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import httpx
import psutil

from inferenceos.diagnosis.others import ProcessCounter
from inferenceos.machine import describe_machine, host
from inferenceos.machine.owned import sweep
from inferenceos.machine.usage import process_tree
from inferenceos.measure.quality.answers import MAX_DIVERGENCE
from inferenceos.measure.quality.probes import (
    ask_without_thinking,
    divergence,
    teacher_force,
    trace,
)
from inferenceos.resolve.deployed import deployed_setup
from inferenceos.resolve.digests import weights_digest
from inferenceos.serving.control import keys_dir
from inferenceos.serving.service import Service
from inferenceos.store import Subject, open_store
from inferenceos.store.deployment import Deployment, write_deployment
from inferenceos.store.keys import read_key
from inferenceos.store.migrations import open_database, store_path
from inferenceos.workflows.verify.checking import CheckEnvironment, Proof, real, refusal, staged


def _status(service: Service, key: str | None = None) -> int:
    key = key or read_key(Path(service.ready.key_file))
    return httpx.post(
        f"{service.ready.url}/v1/chat/completions",
        json={"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 2},
        headers={"Authorization": f"Bearer {key}"},
        timeout=600,
        trust_env=False,
    ).status_code


def _kill_our_engine(service: Service) -> list[psutil.Process]:
    """Kill the engine, and return its processes once the supervisor has restarted or given up."""
    supervisor, lost = service.supervisor, service.supervisor.engine
    assert lost
    processes = process_tree(psutil.Process(lost.pid))
    processes[0].kill()
    while supervisor.engine in (lost, None) and not supervisor.failed.is_set():
        time.sleep(0.02)
    return processes


def recovery(environment: CheckEnvironment) -> Iterator[Proof]:
    with environment.serve() as service:
        engines = _kill_our_engine(service)
        yield real("A killed engine is replaced at the same address", _status(service) == 200)
        # Wait until the gateway has counted that answer.
        service.supervisor.traffic.drain(environment.settings.stall_timeout_seconds)
        engines += _kill_our_engine(service)
        yield real(
            "A replacement that has answered a request is replaced again",
            service.supervisor.state == "serving",
        )
        engines += _kill_our_engine(service)
        yield real(
            "A replacement that dies before any request stops the service",
            "cannot be recovered" in refusal(service.wait),
        )
    time.sleep(0.2)
    alive = [p for p in engines if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    yield real(
        "No engine and no key is left", not alive and not [*keys_dir(environment.home).iterdir()]
    )


def hardening(environment: CheckEnvironment) -> Iterator[Proof]:
    folder = keys_dir(environment.home)
    with environment.serve() as service:
        key_file = Path(service.ready.key_file)
        yield real("A wrong key is refused", _status(service, "wrong") == 401)
        yield real("Only its owner can read the key", host.is_private(key_file))
        host.write_private(orphan := folder / f"{os.getpid()}-1-0.key", "")
        sweep(folder)
        yield staged(
            "A key file is deleted only if its process has exited",
            key_file.exists() > orphan.exists(),
        )
        ours = {each.pid for each in process_tree(psutil.Process())}
        named = {who.pid for who in ProcessCounter(ours).count()}
        yield real(
            "Our own processes are not listed as other programs",
            not named & {os.getpid(), service.ready.engine_pid},
        )

    def forget() -> None:
        with open_database(environment.home) as database:
            database.execute("DELETE FROM events")

    yield real("The history cannot be erased", "only ever added" in refusal(forget))
    (damaged := store_path(environment.home / "damaged")).parent.mkdir()
    damaged.write_bytes(junk := b"junk" * 1024)
    error = refusal(open_store(damaged.parent).__enter__)
    yield staged(
        "A damaged store is reported and not modified", error and damaged.read_bytes() == junk
    )
    with environment.load() as server:
        own = trace(server, ask_without_thinking("Explain why the sea is salty.", 16))
        again = teacher_force(server, own.prompt, own.tokens)
    same, shifted = (
        sum(map(divergence, own.distributions, other)) / len(again)
        for other in (again, [*again[1:], again[0]])
    )
    yield real(
        "The quality gate's divergence check passes identical answers", same <= MAX_DIVERGENCE
    )
    yield staged("It fails answers that are one token out of step", shifted > MAX_DIVERGENCE)


def deployment(environment: CheckEnvironment) -> Iterator[Proof]:
    subject = Subject(
        model_path=str(environment.model.path),
        model_digest=weights_digest(environment.model, environment.settings.cache_dir),
        model_file_bytes=0,
        context=environment.setup.context,
        workload="mixed",
        power_source="mains",
        machine=describe_machine().traits(),
        start=environment.setup,
    )
    valid = Deployment(
        subject=subject,
        setup=environment.setup,
        engine_digest=environment.build.digest,
        draft_digest=None,
        device_bytes=0,
        created_at=datetime.now(UTC),
        created_by="verify",
        rounds=(),
    )
    path = environment.home / "deployment.json"

    def verdict(old: str = "", new: str = "", **changes: object) -> str:
        write_deployment(valid.model_copy(update=changes), path, environment.home)
        path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
        return refusal(
            lambda: deployed_setup(path, environment.home, environment.settings.cache_dir)
        )

    def subject_with(**changes: object) -> Subject:
        return subject.model_copy(update=changes)

    yield real("A signed deployment of this model and engine is accepted", not verdict())
    yield staged("An altered one is refused", "altered" in verdict('"verify"', '"other"'))
    yield staged("An invalid one is refused", "invalid" in verdict('"rounds"', '"other"'))
    yield staged(
        "An unsigned one is refused",
        "unsigned" in verdict('"signature": "', '"signature": "", "created_by": "'),
    )
    yield staged("Another engine is refused", "stale" in verdict(engine_digest="other"))
    yield staged(
        "Other weights are refused", "stale" in verdict(subject=subject_with(model_digest="other"))
    )
    other = subject_with(machine={**subject.machine, "GPU": "other"})
    yield staged("Other hardware is refused", "stale" in verdict(subject=other))
