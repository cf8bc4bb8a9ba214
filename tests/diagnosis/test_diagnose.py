import json
import os
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from faults import write_clocked_requests
from support.harness import cli, cli_json, eventually

import inferenceos
from inferenceos.diagnosis import opinion
from inferenceos.diagnosis.evidence import Evidence, Speeds
from inferenceos.engines.process import free_port, supervised
from inferenceos.errors import EngineFailure


def test_too_many_threads_are_measured_and_then_tried_first(standin, tiny):
    program = standin({"when": "--threads 500", "token_ms": 4})["engine"][0]
    given = ["--model", tiny, "--engine", program, "--context", 512, "--", "-t", 500]
    result = cli_json("diagnose", *given)
    finding = next(each for each in result["findings"] if each["id"] == "too_many_threads")
    assert (finding["basis"], finding["cost"]) == ("measured", pytest.approx(4, rel=0.05))
    assert shlex.split(finding["command"]) == [
        "inferenceos",
        "tune",
        *map(str, given[:2] + given[4:6] + given[2:4] + given[6:]),
    ]
    first = cli_json("candidates", *given)["candidates"][0]
    assert (first["card"], first["diagnosed"]) == ("threads", True)


@pytest.mark.slow
def test_a_running_server_is_read_through_its_process_and_its_key_stays_out(
    engine, starter, tmp_path, home
):
    port, key_file = free_port(), tmp_path / "key"
    key_file.write_text("open-sesame\n")
    command = [engine.program, "-m", str(starter.path), "-c", "512", "-t", "1", "--port", str(port)]
    with supervised([*command, "--api-key", "open-sesame"], os.environ) as child:
        eventually(lambda: "model loaded" in child.output and "listening" in child.output)
        assert "--api-key-file" in cli("diagnose", "--url", f"localhost:{port}", status=2).stderr
        result = inferenceos.diagnose(
            url=f"http://127.0.0.1:{port}/v1/", api_key_file=key_file, deep=True
        )
        assert child.wait(0) is None
    usage = result.evidence.usage
    assert result.evidence.settings == {"threads": 1}
    assert usage.peak_memory_bytes >= usage.final_memory_bytes > starter.weight_bytes / 2
    assert min(result.ceiling.generating, result.speeds.generating) > 0
    assert any("load log" in each for each in result.unseen)
    assert result.opinion.advice or "order" in result.opinion.problem
    assert not any(b"sesame" in p.read_bytes() for p in home.rglob("*") if p.is_file())


def test_a_clock_at_the_start_of_the_prompt_is_found(standin, tmp_path):
    options = {**standin(), "workload": write_clocked_requests(tmp_path / "requests.jsonl")}
    findings = {each.id: each for each in inferenceos.diagnose(**options).findings}
    assert "end of the prompt" in findings["prompt_cache_misses"].fix


def test_observation_ends_however_slow_the_model(standin):
    result = inferenceos.diagnose(**standin({"fault": "hang"}))
    assert result.evidence.timed_out
    assert result.speeds.generating < 30


def test_a_spoiled_run_keeps_its_observations_and_nothing_else(standin):
    result = inferenceos.diagnose(
        **standin(), flags=["-t", "500"], require_telemetry=True, deep=True, low_clock_ratio=1
    )
    if not result.evidence.spoiled:
        pytest.skip("this machine's clock can be read")
    assert result.speeds.generating
    assert (result.primary, result.opinion, result.cards_to_try) == (None, None, set())


@pytest.mark.parametrize("reasoner", [None, "missing.gguf"])
def test_the_rules_stand_when_the_model_is_absent_or_talks_nonsense(standin, reasoner):
    rules = {"when": "--threads 500", "token_ms": 3}
    result = inferenceos.diagnose(
        **standin(rules), flags=["-t", "500"], deep=True, reasoning_model=reasoner
    )
    assert "too_many_threads" in [each.id for each in result.findings if each.cost]
    assert (result.opinion.advice, bool(result.opinion.problem)) == (None, True)


def test_bad_addresses_are_named():
    assert (
        "Nothing answers" in cli("diagnose", "--url", f"127.0.0.1:{free_port()}", status=1).stderr
    )
    assert "--url takes" in cli("diagnose", "--url", "ftp://127.0.0.1", status=2).stderr


def test_a_workload_is_timed_on_its_own_prompts_however_long(standin):
    Path("w.txt").write_text("\n".join(f"task{n} " * (3000 + n) for n in range(6)))
    rules = {"token_ms": 10, "prompt_ms": 5, "depth_ms": 0.01}
    result = inferenceos.diagnose(**{**standin(rules), "workload": "w.txt"})
    assert result.speeds.generating == pytest.approx(1000 / (10 + 30), rel=0.02)
    finding = next(each for each in result.findings if each.id == "long_prompts")
    assert (finding.basis, finding.cost) == ("measured", pytest.approx(3.9, rel=0.05))


def test_only_deep_diagnose_asks_a_model_and_its_advice_steers_nothing(standin, monkeypatch):
    advice = opinion.Advice(findings=["paging"], evidence=["generation"], cards=["load_mode"])
    monkeypatch.setattr(opinion, "consult", lambda *_: advice)
    options = standin({"token_ms": 5})
    assert inferenceos.diagnose(**options).opinion is None
    deep = inferenceos.diagnose(**options, deep=True)
    assert (deep.opinion.advice, "load_mode" in deep.cards_to_try) == (advice, False)


def test_an_opinion_that_follows_the_order_of_the_list_is_dropped():
    def take_the_first(request, _limit):
        schema = request.options["response_format"]["json_schema"]["schema"]["properties"]
        answer = {name: each["items"]["enum"][:1] for name, each in schema.items()}
        return SimpleNamespace(text=json.dumps(answer))

    seen = Evidence(speeds=Speeds(generating=2))
    with pytest.raises(EngineFailure, match="order"):
        opinion.consult(SimpleNamespace(chat=take_the_first), seen, [])


def test_a_suspicion_is_dropped_if_its_control_run_is_too_slow_to_finish(standin):
    options = standin({"token_ms": 500}, {"when": "--threads 500", "token_ms": 20})
    result = inferenceos.diagnose(**options, flags=["-t", "500"])
    assert "too_many_threads" not in [each.id for each in result.findings]


def test_an_engine_that_counts_no_cached_tokens_is_judged_by_its_time_to_first_token(standin):
    result = inferenceos.diagnose(**standin({"fault": "counts no cache", "prompt_ms": 1}))
    assert result.evidence.reuse and not any(r.cached_tokens for r in result.evidence.replies)
    assert "prompt_cache_misses" not in [each.id for each in result.findings]
