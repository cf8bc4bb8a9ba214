"""What ik_llama.cpp needs beyond the contract, on the build that `engine build --ik` compiles."""

import json
from dataclasses import replace
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from support.harness import User, chat, cli, client, measuring_job, save

import inferenceos
from inferenceos.cards import card_named, launch_for, read_flags
from inferenceos.measure.plan import plan_for
from inferenceos.measure.quality.features import FEATURES, features_of
from inferenceos.measure.workloads.workload import ask
from inferenceos.options import Timeouts
from inferenceos.prediction.speculation import Simulator
from inferenceos.settings import load_settings
from inferenceos.setup import Setup
from inferenceos.workflows.experiment import experiment

pytestmark = pytest.mark.slow

POLICY = {"ngram": "simple:3:15", "draft_policy": "open=0,copy=7:0:0.2,long=0,fixed=3"}
TEXT = "The old clock in the hall struck nine, and the cat woke up and looked out at the rain."
EDIT = f"Repeat this text.\n\n{TEXT}"


def serving(build, model, **values):
    setup = Setup(engine=build.program, context=512).changed(values)
    return build.serve(launch_for(setup, build, model, 512), Timeouts(60, 60))


@pytest.fixture
def service(ik, starter):
    options = {"engine": [ik.program], "model": starter.path, "context": 512}
    save(options, POLICY)
    with inferenceos.serve(**options, port=0) as it:
        yield it


def test_the_build_is_recognised_and_uses_the_cpus_instructions(ik):
    assert (ik.kind, bool({"AVX2", "NEON"} & set(ik.cpu_features))) == ("ik", True)


def test_its_flags_are_read_as_cards_even_those_that_its_help_leaves_out(ik):
    given = "-rtr -mqkv -t 2 -mla 3 -ngl 0 --spec-type ngram-simple --spec-ngram-size-n 4".split()
    flags = read_flags(given, ik)
    assert flags.values == {
        "repack": True,
        "merge_tensors": "attention",
        "threads": 2,
        "ngram": "simple:4:48",
    }
    assert flags.others == ("-mla", "3", "-ngl", "0")


def test_its_own_settings_take_effect_and_it_leaves_no_file_or_key_in_view(ik, starter):
    values = {"repack": True, "ngram": "simple:3:7", "draft": f"{starter.path}:3:0.5"}
    with serving(ik, starter, merge_tensors="attention", **values) as server:
        assert server.loaded.repacked and server.loaded.mapped is False
        assert all(card_named(k).took_effect(values[k], server.loaded) for k in ("ngram", "draft"))
        assert server.chat(ask(EDIT, 24)).accepted > 0
        command, key = server.process.cmdline(), server.headers["Authorization"].split()[1]
        assert key not in " ".join(command)
        assert httpx.get(f"{server.url}/props", trust_env=False).status_code == 401
    assert not Path(command[-1]).exists()
    assert not Path("llama.log").exists()


def test_it_has_every_essential_feature_that_llama_cpp_has(ik, conda, starter):
    with serving(conda, starter) as server:
        theirs = set(features_of(server))
    with serving(ik, starter) as server:
        lost = theirs - set(features_of(server))
    assert len(theirs) >= 9
    assert lost and not any(FEATURES[name].is_essential for name in lost)


def test_it_passes_the_gate_against_llama_cpp(ik, conda, starter):
    settings = load_settings(
        engine=[conda.program, ik.program], model=starter.path, context=512, workload="chat"
    )
    result = experiment(settings, [], User(), {"engine": ik.program, "ngram": "simple:3:7"})
    assert result.quality.passed and result.quality.divergence > 0


def test_cached_tokens_are_counted_and_one_request_does_not_bias_the_next(ik, starter):
    question = ask("Answer yes or no: is ice cold?", 150)
    with serving(ik, starter) as server:
        endless = server.chat(question.model_copy(update={"options": {"ignore_eos": True}}))
        again = server.chat(question)
    assert (endless.tokens, endless.cached_tokens) == (150, 0)
    assert again.tokens < 150
    assert again.cached_tokens == again.prompt_tokens - 1 == endless.prompt_tokens - 1


def test_the_replay_of_a_policy_agrees_with_a_trial_through_the_gateway(ik, starter):
    options = {"engine": [ik.program], "model": starter.path, "workload": "edit", "context": 1024}
    with measuring_job(**options) as (job, runner):
        plan = replace(plan_for(job.inputs.workload, "search", 1).shortened(64), transcribe=True)
        trial = runner.try_trial(job.start.changed(POLICY), plan)
    tallies = Simulator(trial.transcripts).replay(POLICY).tallies.values()
    replies = [reply for each in trial.replies.values() for reply in each]
    assert sum(reply.accepted for reply in replies) > 10
    for counter in ("drafted", "accepted"):
        reported = sum(getattr(reply, counter) for reply in replies)
        assert sum(getattr(tally, counter) for tally in tallies) == pytest.approx(reported, rel=0.1)


def test_the_gateway_drafts_for_an_edit_and_not_for_chat_unless_the_client_asks(service):
    story = f"{TEXT} {TEXT} What happened? Say it in the same words."
    with client(service.ready) as http:
        edit, plain, asked = (
            chat(http, text, 30, temperature=0, **more).json()["timings"]
            for text, more in ((EDIT, {}), (story, {}), (story, {"speculative.n_max": 7}))
        )
    assert (edit["draft_n"] > 0, "draft_n" in plain, asked["draft_n"] > 0) == (True, False, True)


def test_limits_behave_as_on_llama_cpp(service):
    with client(service.ready) as http:
        key = http.headers["Authorization"].split()[1]
        assert chat(http, "word " * 600).status_code == 400
        assert http.post("/infill", json={"prompt": "", "input_prefix": "a"}).status_code == 501
        assert chat(http, n=2).status_code == 400
        full = chat(http, "word " * 460, 100, ignore_eos=True).json()
        assert full["choices"][0]["finish_reason"] == "length"
    answer = openai.OpenAI(base_url=f"{service.ready.url}/v1", api_key=key).chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": EDIT}],
        max_completion_tokens=12,
        temperature=0,
        logprobs=True,
    )
    assert (answer.choices[0].finish_reason, len(answer.choices[0].logprobs.content)) == (
        "length",
        12,
    )
    assert psutil.pid_exists(service.ready.engine_pid)


@pytest.mark.parametrize("text", [EDIT, "Count from one to nine."])
def test_a_stop_string_is_hidden_and_named_and_held_text_is_not_lost(service, text):
    def streamed(**options):
        lines = chat(http, text, temperature=0, stream=True, **options).text.splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        return "".join(c["delta"].get("content") or "" for each in events for c in each["choices"])

    with client(service.ready) as http:
        streamed()  # Each later answer then starts from the same cached prompt.
        whole = streamed()
        stop = whole[len(whole) // 2 :]
        assert streamed(stop=[stop]) == whole[: whole.index(stop)]
        assert streamed(stop=[f"{stop}, and never this"]) == whole
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 16, "temperature": 0}
        answer = http.post("/v1/messages", json={**body, "stop_sequences": [stop]}).json()
        assert answer["stop_sequence"] == stop


def test_a_stream_ends_even_if_its_whole_answer_is_a_part_of_a_character(service):
    body = {"prompt": "One", "max_tokens": 1, "stream": True, "grammar": 'root ::= "\\U00013000"'}
    with client(service.ready) as http:
        assert http.post("/v1/completions", json=body, timeout=60).text.endswith("[DONE]\n\n")


def test_an_answer_and_its_tool_calls_are_one_turn_in_the_responses_api(service):
    def prompt_tokens(*items):
        said = {"type": "message", "role": "assistant", "content": "I will look."}
        turns = [
            {"role": "user", "content": "Look."},
            said,
            *items,
            {"role": "user", "content": "?"},
        ]
        with client(service.ready) as http:
            answer = http.post("/v1/responses", json={"input": turns, "max_output_tokens": 1})
        return answer.raise_for_status().json()["usage"]["input_tokens"]

    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    assert prompt_tokens(call, call) == prompt_tokens()  # This template leaves the calls out.


def test_a_running_server_is_diagnosed_and_an_export_says_what_it_loses(service, ik):
    found = cli(
        "diagnose", "--json", "--url", service.ready.url, "--api-key-file", service.ready.key_file
    )
    assert "findings" in json.loads(found.stdout)
    exported = cli("export")
    assert all(each in exported.stdout for each in ("--jinja", "ngram-simple", "--draft-max 3"))
    said = " ".join(exported.stderr.split())
    assert "7 for edits" in said and "--api-key-file" in said
    assert "LLAMA_API_KEY" not in cli("export", "--format", "systemd").stdout
    cli("export", "--format", "preset", status=2)


def test_a_saved_policy_passes_verify_and_diagnose_and_is_not_served_without_its_engine(
    ik, conda, starter
):
    options = {"engine": [ik.program], "model": starter.path, "context": 512}
    save(options, POLICY)
    assert inferenceos.diagnose(**options).evidence.settings == POLICY
    cli("verify", "cards", "--engine", ik.program, "--model", starter.path)
    with inferenceos.serve(**{**options, "engine": [conda.program]}, port=0) as service:
        assert service.ready.setup.settings == ()
