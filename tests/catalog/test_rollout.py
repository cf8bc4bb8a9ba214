"""From a tune on one machine to a service on another, with real engines."""

import json
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.harness import chat, cli, cli_json, client, running, save

import inferenceos
from inferenceos.catalog.format import load

REVIEW = ["--source-url", "https://huggingface.co/Owner/Model", "--license", "Apache-2.0"]


def export():
    Path("assessment.md").write_bytes(b"\xef\xbb\xbfIt may be served.\r\n")
    cli("catalog", "export", "out/catalog.json", *REVIEW, "--assessment", "assessment.md")
    return load(Path("out/catalog.json")).profiles[0]


@pytest.mark.parametrize("kind", ["engine", "ollama"])
@pytest.mark.slow
def test_an_exported_setup_is_served_in_an_empty_home(kind, request, starter, monkeypatch):
    program = request.getfixturevalue(kind).program
    values = {"threads": 1, "micro_batch": 128, "flash_attention": True}
    saved = save({"engine": [program], "model": starter.path, "context": 512}, values)
    profile = export()
    assert not any(program in path.read_text() for path in Path("out").rglob("*.*"))
    monkeypatch.setenv("INFERENCEOS_HOME", str(Path("elsewhere").absolute()))
    given = ["out/catalog.json", "--engine", program, "--model", starter.path]
    with running("catalog", "activate", *given, "--port", 0, "--json") as process:
        ready = SimpleNamespace(**json.loads(process.stdout.readline()))
        assert ready.setup == saved.setup.model_dump(mode="json")
        with client(ready) as http:
            answer = chat(http, "What is the capital of France?", 12, model="any", temperature=0)
            assert "Paris" in answer.text
            assert kind == "engine" or profile.profile_digest[7:] in answer.json()["model"]
    assert (
        "over the budget"
        in cli("catalog", "select", *given, "--memory-percent", 1, status=1).stderr
    )
    next(Path("out").glob("documents/*.md")).write_text("Something else.")
    assert "not the assessment" in cli("catalog", "activate", *given, status=2).stderr


def test_fewer_slots_still_share_one_cache(engine, starter):
    save({"engine": [engine.program], "model": starter.path, "context": 512}, {"threads": 1})
    export()
    lowered = {"schema_version": "provider-runtime-profile-overrides-v1", "parallelism": 3}
    Path("overrides.json").write_text(json.dumps(lowered))
    given = ["out/catalog.json", "--engine", engine.program, "--overrides", "overrides.json"]
    given += ["--model", starter.path]
    with running("catalog", "activate", *given, "--port", 0, "--json") as process:
        command = " ".join(
            psutil.Process(json.loads(process.stdout.readline())["engine_pid"]).cmdline()
        )
    assert "--ctx-size 512 --kv-unified --parallel 3" in command


def test_evidence_is_attested_only_where_all_was_read_back(tiny, standin):
    options = standin()
    save(options, {"threads": 1})
    export()
    given = ["out/catalog.json", "--engine", options["engine"][0], "--model", tiny]
    result = cli_json("catalog benchmark", *given, "--workload", "chat")
    assert result["benchmark"]["mismatches"][0].endswith("the engine did not say")
    said = cli("catalog", "select", *given, "--evidence", result["evidence"], status=2).stderr
    assert "only diagnostic" in said


def test_a_matching_profile_is_a_tunes_first_candidate(standin, tmp_path):
    options = standin({"when": "--threads-batch 1", "token_ms": 0.4})
    save(options, {"prompt_threads": 1})
    export()
    result = inferenceos.tune(
        **options, home=tmp_path / "new", catalog="out/catalog.json", effort="quick"
    )
    assert (result.steps[0].why, result.setup.get("prompt_threads")) == ("a reviewed profile", 1)
