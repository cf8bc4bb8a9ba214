import json
import sqlite3
import time
from pathlib import Path
from types import SimpleNamespace

import chaos
import psutil
import pytest
from support.harness import User, chat, cli_json, client, eventually, is_gone, running

import inferenceos
from inferenceos.errors import EngineFailure
from inferenceos.machine.owned import ProcessId
from inferenceos.serving.control import Pause
from inferenceos.settings import load_settings
from inferenceos.workflows.serve import serve


@pytest.fixture
def real(engine, starter, home):
    return {"engine": [engine.program], "model": starter.path, "context": 1024, "home": home}


@pytest.mark.slow
def test_every_claim_that_verify_makes_holds(engine, starter):
    result = cli_json("verify", "--engine", engine.program, "--model", starter.path)
    assert len(result["checks"]) == 10
    assert all(result["checks"].values())


@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing(real):
    chaos.kill_at_random(real, 6)


def test_an_approved_reload_under_8_clients_fails_no_request(real):
    assert all(chaos.reload_under_load(real, 1))


def test_the_prompt_cache_survives_a_pause_and_its_files_do_not(real, home):
    with inferenceos.serve(**real, port=0) as service, client(service.ready) as http:
        chat(http, "word " * 100, 1)
        remote = service.remote()
        with remote.paused(chaos.approval_of(remote.status()), 1):
            assert list(home.glob("keys/*.scratch/*"))
        assert not list(home.glob("keys/*.scratch/*"))
        assert chat(http, "word " * 100, 1).json()["timings"]["cache_n"] > 100


def test_a_hung_engine_is_replaced_and_both_identities_are_recorded(standin):
    with inferenceos.serve(**standin(), port=0, hang_timeout_seconds=0.5) as service:
        (hung := psutil.Process(service.ready.engine_pid)).suspend()
        eventually(lambda: is_gone(hung))
        with client(service.ready) as http:
            assert chat(http).is_success
        new = service.supervisor.engine.pid
    back = cli_json("knowledge")["events"][1]["detail"]
    assert (back["old_engine"]["pid"], back["new_engine"]["pid"]) == (hung.pid, new)


@pytest.mark.parametrize("change", ["no load", "half context", "weights", "program"])
def test_a_replacement_that_is_not_the_same_ends_the_service(standin, tiny, home, change):
    program = standin()["engine"][0]
    with running("start", "--json", "--port", 0, "--engine", program, "--model", tiny) as process:
        ready = json.loads(process.stdout.readline())
        standin({"fault": change})
        if path := {"weights": tiny, "program": Path(program)}.get(change):
            path.write_bytes(path.read_bytes() + b"\n")
        psutil.Process(ready["engine_pid"]).kill()
        assert "cannot be recovered" in process.communicate(timeout=30)[1]
    assert (process.returncode, list(home.glob("keys/*"))) == (1, [])


def test_an_approval_for_anything_else_authorises_nothing(standin):
    with inferenceos.serve(**standin(), port=0) as service:
        remote = service.remote()
        good = chaos.approval_of(status := remote.status())
        for wrong in (
            {"lapses_at": time.time() - 1},
            {"engine": status.engine.model_copy(update={"started": 1})},
            {"setup": good.setup.changed({"threads": 1})},
            {"candidate": good.setup.model_copy(update={"context": 512})},
        ):
            with pytest.raises(EngineFailure), remote.paused(good.model_copy(update=wrong), 1):
                pass
        with pytest.raises(EngineFailure):
            remote.keep(good)
        assert remote.status().engine == status.engine


def test_a_candidate_that_does_not_load_is_reverted(standin):
    with inferenceos.serve(**standin({"when": "--threads 1", "fault": "no load"}), port=0) as it:
        remote = it.remote()
        approval = chaos.approval_of(remote.status(), threads=1)
        with pytest.raises(EngineFailure, match="old one is back"), remote.paused(approval, 1):
            remote.keep(approval)
        assert (remote.status().state, remote.status().served.setup) == ("serving", approval.setup)


@pytest.mark.parametrize(("started", "seconds"), [(1, 999), (None, 0)])
def test_a_pause_ends_when_its_holder_or_its_time_is_gone(standin, started, seconds):
    us = ProcessId.of(psutil.Process())
    holder = us.model_copy(update={"started": started or us.started})
    with inferenceos.serve(**standin(), port=0) as service, client(service.ready) as http:
        pause = Pause(
            approval=chaos.approval_of(service.supervisor.status()), holder=holder, seconds=seconds
        )
        service.supervisor.command("pause", pause.model_dump_json())
        assert chat(http).is_success


def test_serving_and_recovery_go_on_when_nothing_can_be_written(standin, monkeypatch):
    def full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    with serve(load_settings(**standin(), port=0), [], user := User()) as service:
        monkeypatch.setattr("inferenceos.store.Store.add_event", full)
        (engine := psutil.Process(service.ready.engine_pid)).kill()
        eventually(lambda: is_gone(engine))
        with client(service.ready) as http:
            assert chat(http).is_success
    assert user.was_told("not recorded")


def test_recovery_goes_on_when_nobody_reads_standard_error(standin, tiny):
    program = standin()["engine"][0]
    with running("start", "--json", "--port", 0, "--engine", program, "--model", tiny) as process:
        ready = SimpleNamespace(**json.loads(process.stdout.readline()))
        process.stderr.close()
        (engine := psutil.Process(ready.engine_pid)).kill()
        eventually(lambda: is_gone(engine))
        with client(ready) as http:
            assert chat(http).is_success


def test_a_key_that_cannot_be_deleted_is_named(standin):
    with serve(load_settings(**standin(), port=0), [], user := User()) as service:
        (key := Path(service.ready.key_file)).unlink()
        key.mkdir()
    assert (service.clean_shutdown, user.was_told(str(key))) == (False, True)
