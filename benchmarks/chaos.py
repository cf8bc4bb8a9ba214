"""Kills, reloads, slowdowns and a full disk, against a real engine. The tests run a short form.

python benchmarks/chaos.py [--kills N] [--engine ENGINE] [--small-disk FOLDER]
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import httpx
import psutil
from faults import busy_neighbour

import inferenceos
from inferenceos.dialogue import Dialogue
from inferenceos.engines.installed import open_build
from inferenceos.machine.owned import sweep
from inferenceos.measure.statistics import Interval
from inferenceos.models.find import find_model
from inferenceos.models.hub import STARTER
from inferenceos.record import Report
from inferenceos.serving.control import Approval
from inferenceos.settings import Settings, load_settings
from inferenceos.store import Saved, open_store
from inferenceos.workflows.baseline import baseline
from inferenceos.workflows.health import health
from inferenceos.workflows.job import open_job
from inferenceos.workflows.monitor import monitor

COMMANDS = (
    (["tune", "--effort", "quick", "--yes", "--fresh"], 6),
    (["start", "--port", "0"], 2.5),
    (["rollback", "--yes"], 3),
)


def stage_tune(options, values, device_bytes=0, **subject):
    """Saves a setup as a tune would, with no measuring."""
    with open_job(load_settings(**options), [], Dialogue()) as job:
        on = job.subject.model_copy(update=subject)
        saved = Saved(
            subject=on,
            setup=job.start.changed(values),
            prior=job.start,
            engine_digest=job.inputs.builds[0].digest,
            speedup=Interval(estimate=2, low=1.5, high=2.5),
            device_bytes=device_bytes,
            saved_at=datetime.now(UTC),
        )
        job.store.begin("staged", on, "", "", "").finish(Report(), saved)
    return saved


def kill_at_random(options, kills, seed=0):
    """Raises unless each kill leaves no orphan, no key, a sound store and the setup."""
    rng, home = random.Random(seed), Path(options["home"])
    environment = {**os.environ, "INFERENCEOS_HOME": str(home), "KILLED_RUN": str(home)}
    environment |= {f"INFERENCEOS_{key.upper()}": str(options[key]) for key in ("model", "context")}
    environment["INFERENCEOS_ENGINE"] = options["engine"][0]
    for number in range(kills):
        saved = stage_tune(options, {"micro_batch": 64 + number})
        arguments, seconds = COMMANDS[number % len(COMMANDS)]
        quiet = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
        command = [sys.executable, "-m", "inferenceos", *arguments]
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, **quiet) as ours:
            time.sleep(rng.uniform(0.3, seconds))
            if rng.random() < 0.5:
                with contextlib.suppress(psutil.Error):
                    for child in psutil.Process(ours.pid).children(recursive=True):
                        if child.name().startswith("llama"):
                            child.kill()
                time.sleep(rng.uniform(0, 1))
            ours.kill()
            said = ours.stderr.read()
        assert b"Traceback" not in said, said
        deadline = time.monotonic() + 5
        while orphans := _started_with(str(home)):
            assert time.monotonic() < deadline, f"{arguments} left {orphans}"
        with open_store(home) as store:
            on = saved.subject
            now = store.saved(on.model_digest, on.context, on.workload, on.power_source).setup
        assert now == saved.setup or (now == saved.prior and arguments[0] == "rollback")
        assert health(home).healthy
        assert not sweep(home / "keys")
        assert not list(home.glob("keys/*"))


def _started_with(mark):
    processes = psutil.process_iter(["environ", "status"])
    return [p for p in processes if (p.info["environ"] or {}).get("KILLED_RUN") == mark]


@contextlib.contextmanager
def streaming_clients(ready, count, tokens=16):
    """Yields a list that gets True for each whole answer, and False for each failure."""
    done, outcomes = threading.Event(), []
    headers = {"Authorization": f"Bearer {Path(ready.key_file).read_text()}"}

    def ask():
        with httpx.Client(headers=headers, timeout=900, trust_env=False, verify=False) as http:
            while not done.is_set():
                messages = [{"role": "user", "content": f"Tell story {len(outcomes)}."}]
                body = {"messages": messages, "max_tokens": tokens, "stream": True}
                try:
                    answer = http.post(f"{ready.url}/v1/chat/completions", json=body)
                    outcomes.append(answer.is_success and '"timings"' in answer.text)
                except httpx.HTTPError:
                    outcomes.append(False)

    threads = [threading.Thread(target=ask) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        done.set()
        for thread in threads:
            thread.join()


def approval_of(status, **changes):
    setup = status.served.setup
    return Approval(
        proposal="p",
        setup=setup,
        candidate=setup.changed(changes),
        engine=status.engine,
        lapses_at=time.time() + 60,
    )


def reload_under_load(options, reloads):
    with (
        inferenceos.serve(**options, port=0) as service,
        streaming_clients(service.ready, 8, tokens=8) as outcomes,
    ):
        remote = service.remote()
        for number in range(reloads):
            wanted = len(outcomes) + 4
            while len(outcomes) < wanted:
                time.sleep(0.02)
            approval = approval_of(remote.status(), micro_batch=128 + number)
            with remote.paused(approval, 10):
                remote.keep(approval)
            assert remote.status().loaded.micro_batch == 128 + number
    return outcomes


class Approver(Dialogue):
    can_ask = True

    def say(self, text):
        print(f"  {text}")

    def ask(self, question, seconds=None):
        print(f"  {question} yes")
        return True


def slowdown(options):
    """A neighbour takes one core from a service that has a baseline."""
    settings = load_settings(**options, workload="chat", effort="quick", slowdown_seconds=5)
    baseline(settings, [], Dialogue())
    with (
        inferenceos.serve(**options, workload="chat", port=0) as service,
        busy_neighbour(),
        streaming_clients(service.ready, 1, tokens=32) as outcomes,
    ):
        result = monitor(settings.model_copy(update={"duration": 30}), [], Approver())
    return result, outcomes


def full_disk(options, folder):
    """`folder` is a small file system of its own, which this fills."""
    options = {**options, "home": folder / "home"}
    with (
        inferenceos.serve(**options, port=0) as service,
        streaming_clients(service.ready, 1) as outcomes,
    ):
        with contextlib.suppress(OSError), (folder / "filler").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        remote = service.remote()
        with remote.paused(approval := approval_of(remote.status()), 10):
            remote.keep(approval)
        time.sleep(3)
    (folder / "filler").unlink()
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--engine", default="source")
    parser.add_argument("--small-disk", type=Path, help="an empty tmpfs of a few MiB")
    given = parser.parse_args()
    common = {
        "model": find_model(STARTER, Settings().cache_dir, Dialogue()).path,
        "engine": [open_build(given.engine, Settings().cache_dir).program],
        "context": 2048,
    }
    with tempfile.TemporaryDirectory() as temporary:
        answers = reload_under_load({**common, "home": f"{temporary}/reload"}, 10)
        print(f"10 reloads under 8 clients: {answers.count(False)} of {len(answers)} failed")
        watched, answers = slowdown({**common, "home": f"{temporary}/slow"})
        ended = [each.outcome for each in watched.proposals]
        print(f"A slowdown: {json.dumps(ended)}; {answers.count(False)} of {len(answers)} failed")
        if given.small_disk:
            answers = full_disk(common, given.small_disk)
            print(f"A full disk: {answers.count(False)} of {len(answers)} failed")
        kill_at_random({**common, "home": f"{temporary}/kills"}, given.kills)
        print(f"{given.kills} kills left no orphan, no damaged store and no lost setup")
