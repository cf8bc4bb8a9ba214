"""Whatever the order of commands, each one works from the setup that the user has."""

import json
import signal
from pathlib import Path

import pytest
from support.harness import User, cli, cli_json, eventually, running, save, served

import inferenceos
from inferenceos.settings import load_settings
from inferenceos.store import open_store
from inferenceos.workflows import optimize as optimizing

NO_FLASH = {"when": "--flash-attn off", "token_ms": 0.3}
OTHERS = ("threads", "prompt_threads", "micro_batch", "kv_type")


def arguments(options):
    given = ["--engine", options["engine"][0], "--model", options["model"], "--workload", "chat"]
    return [*given, *(f"--skip={card}" for card in OTHERS)]


def test_new_flags_replace_the_old_in_every_command(standin):
    options, new = {**standin(NO_FLASH), "skip": OTHERS, "yes": True}, ("--lora", "new.gguf")
    assert inferenceos.tune(**options, flags=["--lora", "old.gguf"]).saved
    assert not inferenceos.tune(**options, flags=new).saved
    setup = served(options)[0].setup
    assert (setup.flags, setup.get("flash_attention")) == (new, False)
    exported = cli("export").stdout
    assert ("new.gguf" in exported, "old.gguf" in exported) == (True, False)
    assert inferenceos.tune(**options).start == setup
    assert served(options, ["--lora", "third.gguf"])[0].setup.flags == ("--lora", "third.gguf")
    assert cli_json("rollback", "--yes")["setup"]["flags"] == list(new)
    assert served(options)[0].setup.flags == new


def test_flags_with_no_context_keep_the_one_that_the_engine_gives(standin):
    options = {**standin({"own_context": 12288}, NO_FLASH), "skip": OTHERS, "yes": True}
    assert inferenceos.tune(**options, flags=["-b", "1024"]).setup.context == 12288
    assert served(options)[0].setup.context == 12288
    assert inferenceos.tune(**options).start.context == 12288
    for flags, context in ((["-np", "2"], 6144), (["-c", "0", "-np", "2"], 8192)):
        assert inferenceos.tune(**options, flags=flags, time=0.01).start.context == context


def test_a_context_past_the_models_limit_is_whatever_the_engine_makes_of_it(engine, starter):
    options = {"engine": [engine.program], "model": starter.path, "port": 0}
    flags = ["-c", "16384", "--rope-scaling", "yarn", "--rope-scale", "2"]
    with inferenceos.serve(**options, flags=flags) as service:
        loaded = service.remote().status().loaded
    # Older builds cap each request at the trained 8,192, whatever the scaling.
    assert service.ready.setup.context == loaded.context >= 8192
    with (
        pytest.raises(inferenceos.BadInput, match="outside"),
        inferenceos.serve(**options, context=16384, flags=["-t", "1"]),
    ):
        pass


def test_a_tune_that_waited_starts_from_what_the_other_saved(standin, home):
    options = standin({"holds_the_gate": True}, NO_FLASH)
    hold = Path(options["engine"][0]).with_suffix(".hold")
    command = ["tune", "--yes", "--json", *arguments(options)]
    with running(*command) as first:
        eventually(hold.exists)
        with running(*command) as second:
            next(line for line in second.stderr if "Waiting for it" in line)
            standin(NO_FLASH)
            hold.unlink()
            results = [json.loads(each.communicate()[0]) for each in (first, second)]
    assert [each["saved"] for each in results] == [True, False]
    assert results[1]["start"] == results[0]["setup"]


def second_round(monkeypatch, action):
    """Makes `optimize` go on after its first round, and calls `action` before its second."""
    real, calls = optimizing._diagnosis, []

    def diagnosis(*arguments):
        calls.append(action() if calls else None)
        return real(*arguments)

    monkeypatch.setattr(optimizing, "_diagnosis", diagnosis)
    monkeypatch.setattr(optimizing.Diagnosis, "cards_to_try", {"threads"})


def test_optimize_without_yes_leaves_start_as_it_was(standin, monkeypatch):
    options = standin(NO_FLASH)
    second_round(monkeypatch, lambda: None)
    before = save(options, {"batch": 1024}).setup
    result = optimizing.optimize(load_settings(**options, skip=OTHERS), ["--lora", "x"], User())
    assert [each.outcome for each in result.rounds] == ["improved", "retained"]
    assert served(options)[0].setup == before
    assert "flash_attention" in cli("report", "--format", "markdown").stdout


def test_a_tune_with_no_flags_keeps_the_last_ones_though_nothing_was_saved(standin):
    options = {**standin(), "time": 0.01}
    first = inferenceos.tune(**options, flags=["-c", "8192", "--lora", "x.gguf"])
    assert inferenceos.tune(**options).start == first.start == served(options)[0].setup


def test_ctrl_c_names_what_was_saved_before_it(standin, monkeypatch, capsys):
    from inferenceos.cli import main

    second_round(monkeypatch, lambda: signal.default_int_handler(signal.SIGINT, None))
    command = ["inferenceos", "optimize", "--yes", "--json", *arguments(standin(NO_FLASH))]
    monkeypatch.setattr("sys.argv", command)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit, match="130"):
        main()
    said = json.loads(capsys.readouterr().out)["error"]
    assert ("saved setup was changed" in said, "Nothing was changed" in said) == (True, False)


def test_no_report_claims_a_save_that_did_not_happen(standin, home, monkeypatch):
    def killed(*_):
        raise SystemExit

    monkeypatch.setattr("inferenceos.store.Run.finish", killed)
    with pytest.raises(SystemExit):
        inferenceos.tune(**standin(NO_FLASH), skip=OTHERS, yes=True)
    with open_store(home) as store:
        assert store.saved(None, None, None, "mains") is None
    assert list(home.glob("reports/*")) == []


@pytest.mark.parametrize("command", ["diagnose", "baseline"])
def test_with_no_model_a_step_takes_the_setup_that_start_would(standin, home, command):
    options = standin()
    saved = save({**options, "context": 2048}, {"threads": 1})
    cli(command)
    requests = Path(options["engine"][0]).with_suffix(".requests").read_text().splitlines()
    assert f"{saved.subject.model_path} --ctx-size 2048 --threads 1" in json.loads(requests[0])[1]
    assert cli_json("model-info")["files"] == [saved.subject.model_path]
    assert not (home / "cache/models").exists()
