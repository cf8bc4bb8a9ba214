"""The same behaviour from each build, learned from the build itself."""

from pathlib import Path

import httpx
import pytest
from support import synthetic

from inferenceos.cards import all_cards, check_effect, launch_for, read_flags, supported_part
from inferenceos.engines.llamacpp.build import LlamaBuild
from inferenceos.errors import EngineFailure, Unsupported
from inferenceos.measure.workloads.workload import ask
from inferenceos.models import open_model
from inferenceos.options import Timeouts
from inferenceos.setup import Setup

VALUES = {
    "threads": 1, "prompt_threads": 2, "batch": 1024, "micro_batch": 128, "flash_attention": True,
    "kv_type": "q8_0", "load_mode": "none", "repack": False, "host_cache": 256, "slots": 2,
    "chunk_reuse": 64, "affinity": "0x3", "ngram": "simple:3:7",
}  # fmt: skip


def serve(build, model, setup):
    return build.serve(launch_for(setup, build, model, setup.context), Timeouts(60, 60))


def defaults(build):
    return Setup(engine=build.program, context=1024)


def test_a_build_answers_only_with_its_key(each_engine, starter):
    with serve(each_engine, starter, defaults(each_engine)) as server:
        request = ask("What is the capital of France?", 12)
        reply = server.chat(request)
        assert "Paris" in reply.text
        assert 0 < reply.first_token_seconds < reply.seconds
        prompt = server.prompt_tokens(request)
        assert reply.prompt_tokens == len(prompt)
        likely, _ = server.next_token(prompt)
        assert max(likely, key=likely.get) == server.generate(prompt, 2)[0]
        assert httpx.post(f"{server.url}/completion", json={}, trust_env=False).status_code == 401
    assert not server.process.is_running()


def test_a_token_that_is_part_of_a_character_has_probabilities(each_engine, starter):
    with serve(each_engine, starter, defaults(each_engine)) as server:
        tokens = server.tokenize("\U0001f99c \U0001f99c \U0001f99c \U0001f99c")
        likely, _ = server.next_token(tokens[:-2])
        assert max(likely, key=likely.get) == tokens[-2]


def test_settings_are_spelled_for_the_build_and_read_back(each_engine, starter):
    wanted = defaults(each_engine).changed({**VALUES, "draft": f"{starter.path}:3:0.5"})
    setup, lacking = supported_part(wanted, each_engine)
    assert lacking == (
        {} if each_engine.has_flag("--spec-type") else {"ngram": "this build has no --spec-type"}
    )
    with serve(each_engine, starter, setup) as server:
        check_effect(setup, starter, server.loaded)
        unconfirmed = {
            key
            for key, value in setup.settings
            if not all_cards()[key].took_effect(value, server.loaded)
        }
        assert unconfirmed == {"chunk_reuse", "affinity"}  # No build reports these.
        assert server.loaded.context == 1024


def test_a_setup_survives_the_trip_through_its_own_flags(each_engine, starter):
    wanted = defaults(each_engine).changed({**VALUES, "draft": f"{starter.path}:3:0.5"})
    setup, _ = supported_part(wanted, each_engine)
    read = read_flags(
        each_engine.arguments(launch_for(setup, each_engine, starter, 1024)), each_engine
    )
    assert (read.values, read.others, read.context // 2) == (dict(setup.settings), (), 1024)


def test_a_setting_that_the_engine_caps_is_not_a_result(each_engine, tiny):
    setup = defaults(each_engine).changed({"batch": 64, "micro_batch": 256})
    with (
        serve(each_engine, open_model(tiny), setup) as server,
        pytest.raises(EngineFailure, match="micro_batch=256 did not take effect"),
    ):
        check_effect(setup, open_model(tiny), server.loaded)


def test_inherited_variables_never_reach_the_engine(each_engine, tiny, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_UBATCH", "32")
    with serve(each_engine, open_model(tiny), defaults(each_engine)) as server:
        assert server.loaded.micro_batch == 512


def test_a_removed_flag_that_is_still_in_the_help_is_lacking(engine):
    with pytest.raises(Unsupported):
        engine.flag("--draft-max")
    given = ["--override-tensor", "a=CPU", "--control-vector-layer-range", "1", "2"]
    assert list(map(len, engine.split_flags(given))) == [2, 3]


def test_a_models_own_heads_draft(tmp_path, engine):
    model = open_model(synthetic.write_model(tmp_path / "m.gguf", *synthetic.interval_hybrid()))
    setup = defaults(engine).changed({"draft_heads": 2})
    with serve(engine, model, setup) as server:
        assert all_cards()["draft_heads"].took_effect(2, server.loaded)
        assert model.head_layers == 1


def test_a_failed_load_names_the_engines_reason(engine, tmp_path):
    model = open_model(synthetic.write_model(tmp_path / "m.gguf", "novel", {"block_count": 1}, {}))
    with (
        pytest.raises(EngineFailure, match="unknown model architecture"),
        serve(engine, model, defaults(engine)),
    ):
        pass


def test_a_probe_whose_log_is_lost_still_asks_for_the_load_log(each_engine, tmp_path, monkeypatch):
    run = LlamaBuild._run
    monkeypatch.setattr(LlamaBuild, "_run", lambda self, *a: run(self, *a) if "--help" in a else "")
    probed = LlamaBuild("lossy", Path(each_engine.program), tmp_path)._probed
    assert probed.log_flags == each_engine._probed.log_flags
