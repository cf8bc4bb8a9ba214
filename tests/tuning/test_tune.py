"""Timing scenarios and faults, on the scripted engine."""

import json
import signal
import sqlite3
from pathlib import Path

import psutil
import pytest
from support.harness import (
    User,
    chat,
    cli,
    cli_json,
    client,
    eventually,
    is_gone,
    measuring_job,
    running,
    served,
)

import inferenceos
from inferenceos.cards import all_cards
from inferenceos.errors import BadInput, EngineFailure
from inferenceos.measure.validity import NoiseCheck
from inferenceos.measure.workloads.documents import document
from inferenceos.measure.workloads.workload import Pace
from inferenceos.settings import load_settings
from inferenceos.store import open_store
from inferenceos.tuning.confirm import Confirmer
from inferenceos.tuning.pilot import PILOT, pace_of
from inferenceos.tuning.policy import policy_for
from inferenceos.tuning.search import SearchResult
from inferenceos.workflows.tune import tune

# Changes that the race always finds on offer, whatever machine the tests run on.
SLOW = {"token_ms": 1.5}
NO_FLASH = {"when": "--flash-attn off", "token_ms": 0.5}
OTHERS = ("threads", "prompt_threads", "micro_batch", "kv_type")


def run(options, user=None, flags=(), yes=True, **more):
    settings = load_settings(**{**options, "skip": OTHERS, **more})
    return tune(settings, flags, user or User(), yes=yes)


def saved(home):
    with open_store(home) as store:
        return store.saved(None, None, None, "mains")


def arguments(options):
    return ["--engine", options["engine"][0], "--model", options["model"], "--workload", "chat"]


def test_a_search_that_returns_to_its_start_says_that_the_machine_changed(standin):
    options = standin({**SLOW, "slows": 4}, {"when": "--flash-attn off", "token_ms": 3})
    (busy := Path(options["engine"][0]).with_suffix(".slow")).touch()

    class UserWhoseBuildEnds(User):
        def status(self, title, *_):
            if title.startswith("Trying flash_attention"):
                busy.unlink(missing_ok=True)

    result = run(options, user := UserWhoseBuildEnds(), effort="thorough")
    assert (result.setup, result.saved, result.verdicts) == (result.start, False, ())
    assert user.was_told("the machine's speed changed")
    gained = [step for step in result.steps if step.has_gained]
    assert {result.verdict_on(step) for step in gained} == {"not in the final setup"}


def test_a_gain_is_saved_with_what_it_replaced_and_a_repeat_is_quick(standin, home):
    options = standin(SLOW, NO_FLASH)
    result = run(options, flags=["--lora", "style.gguf"])
    assert (result.outcome, result.saved) == ("improved", True)
    assert 1 < result.speedup.low < result.speedup.estimate < result.speedup.high
    assert saved(home).setup.settings == (("flash_attention", False),)
    assert saved(home).prior == result.start
    assert json.loads(Path(result.report).read_text())["outcome"] == "improved"
    requests = Path(options["engine"][0]).with_suffix(".requests").read_text().splitlines()
    assert all("--lora style.gguf" in line for line in requests)

    again = run(options)
    assert (again.outcome, again.loads, again.start) == ("retained", 1, result.setup)


def test_nothing_is_saved_unasked_and_a_later_yes_skips_the_search(standin, home):
    options = standin(SLOW, NO_FLASH)
    first = run(options, yes=False)
    assert (first.outcome, first.saved, saved(home)) == ("improved", False, None)
    second = run(options)
    assert second.saved
    assert second.accounts.trials == 2


def test_a_partly_accepted_winner_is_confirmed_again(standin, home):
    old = standin({"token_ms": 2}, {**NO_FLASH, "token_ms": 1.2}, name="old")
    new = standin({"token_ms": 0.8}, {**NO_FLASH, "token_ms": 0.3})
    user = User("flash_attention")
    result = run(new, user, yes=False, engine=[*old["engine"], *new["engine"]])
    assert len(user.asked) == 2
    assert [each.setup.engine for each in result.verdicts] == [*new["engine"], *old["engine"]]
    assert saved(home).setup == result.start.changed({"flash_attention": False})


def test_a_declined_change_is_not_saved_by_way_of_the_defaults(standin, home):
    options = standin({"token_ms": 0.3}, {"when": "--flash-attn off", "token_ms": 1.5})
    user = User("flash_attention")
    result = run(options, user, yes=False, flags=["-fa", "off", "-b", "1024"], skip=OTHERS)
    assert len(user.asked) == 2
    # The accepted part is no faster than the defaults, which win again and still hold the "no".
    confirmed = [each.setup.settings for each in result.verdicts if each.outcome == "improved"]
    assert (confirmed, result.saved, saved(home)) == ([(), ()], False, None)


def test_a_skipped_card_keeps_the_users_value(standin):
    options = standin({"token_ms": 0.3}, {"when": "--threads 1", "token_ms": 1})
    result = run(options, flags=["-t", "1", "-np", "2"], skip=(*OTHERS, "flash_attention"))
    assert (result.outcome, result.steps, result.skipped["threads"]) == ("retained", (), "--skip")


def test_running_out_of_time_is_said(standin):
    assert "time ran out" in run(standin(), time=0.01).reason


def test_a_prompt_too_long_is_bad_input_wherever_it_stands(standin):
    for place in range(3):
        Path("w.txt").write_text(
            "\n".join(f"{n} " + "word " * (600 if n == place else 5) for n in range(3))
        )
        with pytest.raises(BadInput, match="the context is 512"):
            run(standin({"token_ms": 0}), workload="w.txt", context=512)


def test_a_faster_setup_that_fails_the_gate_is_never_kept(standin, home):
    result = run(standin(SLOW, {**NO_FLASH, "fault": "late salad"}))
    assert (result.outcome, result.speedup, saved(home)) == ("retained", None, None)
    assert "quality gate" in result.reason


def test_a_fallback_is_kept_if_the_user_accepts_only_that(standin, home):
    options = standin(SLOW, NO_FLASH, {"when": "--batch-size 1024", "fault": "no load"})
    result = run(options, User("batch"), yes=False, flags=["-b", "1024"])
    assert (result.verdicts[0].outcome, result.saved) == ("improved", False)
    with open_store(home) as store:
        assert store.latest_tune().start.settings == ()


def test_a_lossy_setup_whose_defaults_do_not_load_still_gets_a_result(standin, home):
    fits = {"when": "--cache-type-k q8_0", "fault": None}
    faster = {"when": "--flash-attn on", "token_ms": 0.3, "fault": "late salad"}
    options = standin({**SLOW, "fault": "no load"}, fits, faster)
    result = run(options, flags=["-ctk", "q8_0", "-fa", "off"])
    assert (result.outcome, saved(home)) == ("retained", None)
    assert result.verdicts[0].outcome == "quality_regression"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("crash", "status 134"),
        ("hang", "no whole answer"),
        ("no load", "failed to load"),
        ("ignores", "did not take effect"),
    ],
)
def test_a_failing_candidate_is_recorded_and_the_search_goes_on(standin, fault, words):
    options = standin(
        SLOW,
        {"when": "--flash-attn off", "fault": fault},
        {"when": "--ubatch-size", "token_ms": 1.5},
    )
    result = run(
        options,
        flags=["-b", "64"],
        workload="edit",
        skip=("threads", "prompt_threads"),
        effort="thorough",
    )
    verdicts = {next(iter(step.changes)): step.detail for step in result.steps}
    assert words in verdicts["flash_attention"]
    assert list(verdicts)[-1] != "flash_attention"


def test_if_the_start_does_not_load_the_first_setup_that_does_is_the_baseline(standin, home):
    result = run(
        standin({"when": "--ubatch-size 4000", "fault": "no load"}),
        flags=["-ub", "4000"],
        skip=(*OTHERS, "flash_attention"),
    )
    assert "The baseline is: micro_batch=default" in result.notes[0]
    assert result.setup.settings == ()
    assert served({"engine": []})[0].setup == result.setup


def test_an_engine_that_never_gets_ready_is_not_waited_for_for_ever(standin):
    with pytest.raises(EngineFailure, match="not ready"):
        run(standin({"fault": "never ready"}), load_timeout_seconds=0.3)


def test_the_defaults_are_a_candidate(standin):
    options = standin({"token_ms": 0.3}, {"when": "--flash-attn off", "token_ms": 1.5})
    result = run(options, flags=["-fa", "off"])
    assert (result.outcome, result.setup.settings) == ("improved", ())


def test_confirmation_is_shortened_for_a_crawling_start_but_not_for_a_short_limit(standin):
    with measuring_job(**standin()) as (job, runner):
        quick, policy = Pace(prefill=500, decode=80), policy_for("balanced", "normal", time=1)
        judge = Confirmer(
            job.inputs,
            runner,
            policy,
            runner.try_trial(job.start, PILOT),
            SearchResult([], quick),
            None,
        )
        paces = (quick, Pace(prefill=5, decode=0.3))
        chats = [
            judge.planner.against(pace).workload.classes[0].task("confirm", 0)[0] for pace in paces
        ]
    assert [chat.max_tokens for chat in chats] == [96, 8]


def test_the_engines_gain_is_shown_apart_from_the_settings(standin):
    slow = standin({"token_ms": 3, "features": "SSE3"}, name="old")
    fast = standin({"token_ms": 1}, {**NO_FLASH, "token_ms": 0.4})
    result = run(fast, engine=[*slow["engine"], *fast["engine"]])
    assert result.setup.engine == fast["engine"][0]
    assert result.engine_gain > 1.4
    assert 1.2 < result.settings_speedup.estimate < result.speedup.estimate


def test_an_engine_that_wins_alone_is_credited_with_the_confirmed_gain(standin):
    slow = standin({"token_ms": 3, "features": "SSE3"}, name="old")
    fast = standin({"token_ms": 1})
    result = run(fast, engine=[*slow["engine"], *fast["engine"]])
    assert result.engine_gain == result.speedup.estimate


def test_a_poor_engine_is_named_first_and_never_compiled_unasked(standin, home):
    user = User()
    run(standin({"features": "SSE3"}), user, time=0.01)
    assert "does not use this CPU's" in user.heard[0]
    assert "Compile" in user.asked[0]
    assert not (home / "cache/engines").exists()


def test_a_compile_that_fails_does_not_end_the_tune(standin, monkeypatch):
    monkeypatch.setattr("inferenceos.engines.compile.shutil.which", lambda *_, **__: None)
    user = User("Compile")
    assert run(standin({"features": "SSE3"}), user, time=0.01).outcome == "retained"
    assert user.was_told("needs a C++ compiler")


@pytest.mark.parametrize("takes_it", [False, True])
def test_a_slower_class_vetoes_unless_the_user_takes_the_trade_off(
    standin, home, takes_it, monkeypatch
):
    options = standin(
        {"token_ms": 1, "prompt_ms": 0}, {**NO_FLASH, "token_ms": 1.3, "edits": {"token_ms": 0.05}}
    )
    Path("w.jsonl").write_text(
        "\n".join(
            json.dumps({"prompt": f"{p} {n}", "class": p[:4], "max_tokens": 60})
            for p in ("talk", "return the whole")
            for n in range(4)
        )
    )
    # The race would drop this change by itself, so it is handed straight to confirmation.
    monkeypatch.setattr(
        "inferenceos.workflows.tune.search",
        lambda inputs, _, __, pilot, *___: SearchResult(
            [inputs.start.changed({"flash_attention": False})], pace_of(pilot)
        ),
    )
    user = User("Accept that trade-off") if takes_it else User()
    result = run(options, user, workload="w.jsonl")
    assert "talk requests take" in user.asked[0]
    assert (result.saved, saved(home) is not None) == (takes_it, takes_it)


def test_a_machine_that_will_not_hold_still_is_inconclusive(standin, home, monkeypatch):
    monkeypatch.setattr(NoiseCheck, "objection", lambda *_: "the power source changed")
    result = run(standin(SLOW, NO_FLASH))
    assert (result.outcome, result.accounts.retries, saved(home)) == ("inconclusive", 3, None)


def test_a_degraded_setup_widens_the_budget(standin):
    options = standin({"token_ms": 2})
    assert cli_json("baseline", *arguments(options))["state"] == "unknown"
    standin({"token_ms": 6})
    policy = run(options, effort="quick", skip=(*OTHERS, "flash_attention")).accounts.policy
    assert (policy.state, policy.limit_seconds, policy.worthwhile_gain) == (
        "severely degraded",
        120,
        1.04,
    )
    assert cli_json("optimization-policy")["state"] == "severely degraded"


def test_ctrl_c_changes_nothing_and_the_next_tune_resumes(standin, home):
    options = standin({"token_ms": 5, "holds_the_gate": True}, {**NO_FLASH, "token_ms": 2})
    command = [
        "tune",
        "--yes",
        "--json",
        *arguments(options),
        *(f"--skip={card}" for card in OTHERS),
    ]
    with running(*command) as process:
        eventually(Path(options["engine"][0]).with_suffix(".hold").exists)
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert json.loads(process.communicate(timeout=120)[0])["exit_status"] == 130
        assert process.returncode == 130
    assert all(map(is_gone, children))
    assert saved(home) is None
    with sqlite3.connect(home / "store.sqlite3") as database:
        assert database.execute("SELECT count(*) FROM trials").fetchone()[0] >= 4
    standin({"token_ms": 5}, {**NO_FLASH, "token_ms": 2})
    result = json.loads(cli(*command).stdout)
    assert result["saved"]
    assert result["accounts"]["resumed_trials"] >= 2


def test_no_prompt_of_the_users_is_stored(standin, home):
    Path("w.txt").write_text("\n".join(f"My code is xyzzy{n}" for n in range(4)))
    run(standin(SLOW, NO_FLASH), workload="w.txt")
    assert not any(b"xyzzy" in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_with_concurrency_requests_are_sent_together_and_slots_are_tuned(standin, home):
    # With its default slots this engine is slow; with one for each request it is quick.
    options = standin(SLOW, {"when": "--parallel 3", "token_ms": 0.5})
    result = run(options, concurrency=3, skip=(*OTHERS, "flash_attention"))
    assert (result.saved, saved(home).setup.settings) == (True, (("slots", 3),))
    trials = [trial for block in result.verdicts[-1].comparison.blocks for trial in block]
    assert {len(replies) % 3 for trial in trials for replies in trial.replies.values()} == {0}
    assert {trial.loaded.context for trial in trials} == {4096}


@pytest.mark.slow
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_whole_tune_on_a_real_engine_is_saved_and_served(engine, starter, concurrency):
    """A ubatch of one token makes prefill several times slower, however busy the machine is."""
    requests = ({"prompt": document(f"task {n}", 300), "max_tokens": 1} for n in range(30))
    Path("w.jsonl").write_text("\n".join(map(json.dumps, requests)))
    options = {"engine": [engine.program], "model": starter.path, "context": 256}
    result = inferenceos.tune(
        **options,
        workload="w.jsonl",
        flags=["-ub", "1"],
        skip=list(all_cards().keys() - {"micro_batch"}),
        concurrency=concurrency,
        time=3600,
        yes=True,
    )
    assert (result.outcome, result.saved) == ("improved", True), result.reason
    assert result.verdicts[-1].quality.positions > 100
    assert result.setup.get("micro_batch") != 1
    with inferenceos.serve(port=0) as service, client(service.ready) as http:
        assert service.ready.setup == result.setup
        assert "Paris" in chat(http, "What is the capital of France?", temperature=0).text
