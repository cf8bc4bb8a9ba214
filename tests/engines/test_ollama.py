import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.harness import User, chat, cli, client, eventually, save, served

import inferenceos
from inferenceos.engines.process import free_port, supervised
from inferenceos.measure.quality.probes import RetokenizingServer
from inferenceos.settings import load_settings
from inferenceos.tuning.pilot import first_that_loads, fix_large_faults
from inferenceos.tuning.search_log import SearchLog
from inferenceos.workflows.job import open_job


@pytest.fixture
def users_ollama(ollama, starter, monkeypatch):
    """The user's own service, with the starter as `smol`. Yields its command line."""
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{free_port()}")
    monkeypatch.setenv("OLLAMA_NO_CLOUD", "1")
    monkeypatch.setenv("PATH", f"{Path(ollama.program).parent}{os.pathsep}{os.environ['PATH']}")

    def run(*arguments, modelfile=None):
        Path("Modelfile").write_text(modelfile or "")
        return subprocess.run(
            [ollama.program, *arguments], check=True, capture_output=True, text=True
        ).stdout

    with supervised([ollama.program, "serve"], os.environ) as child:
        eventually(lambda: "Listening" in child.output)
        run("create", "smol", modelfile=f"FROM {starter.path}")
        yield run


def marks():
    files = (path for path in Path(os.environ["OLLAMA_MODELS"]).rglob("*"))
    return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in files}


def test_ours_is_private_and_the_users_models_are_untouched(users_ollama, monkeypatch):
    monkeypatch.setenv("OLLAMA_KEEP_ALIVE", "0")
    before = marks()
    with (
        inferenceos.serve(model="smol", engine=["ollama"], port=0) as service,
        client(service.ready) as http,
    ):
        assert chat(http, model="anything", stream=True).text.rstrip().endswith("[DONE]")
        assert chat(http, options={"num_ctx": 99999}).status_code == 400
        for options, status in (({"num_predict": 2}, 200), ({"Num_Ctx": 99999}, 400), ([1], 400)):
            body = {"prompt": "Hello", "options": options}
            assert http.post("/api/generate", json=body).status_code == status
        for path in ("/api/pull", "/api/create", "/api/copy"):
            assert http.post(path, json={"model": "x"}).status_code == 404
        environment = psutil.Process(service.ready.engine_pid).environ()
    assert environment["OLLAMA_KEEP_ALIVE"] == "-1"
    assert environment["OLLAMA_HOST"] not in service.ready.model_dump_json()
    assert (marks(), users_ollama("ps").count("\n"), service.clean_shutdown) == (before, 1, True)


def test_an_ollama_model_starts_from_ollama_and_keeps_its_modelfile(
    users_ollama, engine, monkeypatch
):
    monkeypatch.setenv("PATH", f"{Path(engine.program).parent}{os.pathsep}{os.environ['PATH']}")
    users_ollama("create", "pirate", modelfile="FROM smol\nSYSTEM Talk like a pirate.")
    for name, kinds in (("smol", ["ollama", "llamacpp"]), ("pirate", ["ollama"])):
        with open_job(load_settings(model=name), [], user := User()) as job:
            assert [build.kind for build in job.inputs.builds] == kinds
            assert job.start.engine == job.inputs.builds[0].program
    assert user.was_told("lack the system")
    save({"model": "smol", "engine": [engine.program]}, {"threads": 1})
    assert "--threads 1" in cli("export", "--model", "smol").stdout
    assert 'FROM "pirate:latest"' in cli("export", "--model", "pirate").stdout


@pytest.mark.slow
def test_an_exported_modelfile_loads_with_its_settings(users_ollama):
    save(
        {"model": "smol", "engine": ["ollama"], "context": 512},
        {"micro_batch": 64, "load_mode": "mmap"},
    )
    users_ollama("create", "tuned", modelfile=cli("export").stdout)
    assert {"num_batch", "64", "use_mmap"} <= set(
        users_ollama("show", "tuned", "--parameters").split()
    )
    result = inferenceos.diagnose(url=os.environ["OLLAMA_HOST"], model="tuned")
    assert (result.evidence.loaded.context, result.evidence.model.layers) == (512, 30)


def test_a_file_that_the_other_engine_cannot_load_is_found_out_by_loading(users_ollama, standin):
    engines = [*standin({"fault": "no load"})["engine"], "ollama"]
    with open_job(load_settings(model="smol", engine=engines), [], user := User()) as job:
        with job.measuring("tune") as (runner, run):
            search_log = SearchLog(runner, run)
            best = fix_large_faults(
                job.inputs, search_log, first_that_loads(job.inputs, search_log)
            )
        assert job.inputs.build_of(best.setup).kind == "ollama"
    assert user.was_told("failed its first trial")


def test_across_engines_generation_goes_on_from_the_text_as_it_would_be_read():
    pieces = ["a", "b", "ab", "after ab", "after b"]
    server = SimpleNamespace(
        detokenize=lambda tokens: "".join(pieces[token] for token in tokens),
        tokenize=lambda text: {"a": [0], "ab": [2]}[text],
        generate=lambda prompt, count: {0: [1, 4], 2: [3]}[prompt[0]][:count],
    )
    assert RetokenizingServer(server).generate([0], 2) == [1, 3]


def start_of(model):
    with open_job(load_settings(model=model, engine=["ollama"]), [], User()) as job:
        return job.start


def test_the_context_is_the_one_that_ollama_gives(users_ollama, ollama, monkeypatch):
    users_ollama("create", "wide", modelfile="FROM smol\nPARAMETER num_ctx 6144")
    assert start_of("smol").context == 4096  # As Ollama has it with no large GPU.
    monkeypatch.setenv("OLLAMA_CONTEXT_LENGTH", "999999")
    assert [start_of(name).context for name in ("smol", "wide")] == [8192, 6144]
    save({"model": "wide", "engine": ["ollama"]}, {"threads": 1})
    assert "num_ctx 6144" in cli("export").stdout
    # The same weights under another name must not get that smaller context.
    assert "Tune again" in cli("export", "--model", "smol", status=2).stderr
    ready, _ = served({"engine": ["ollama"]}, model="smol")
    assert (ready.setup.context, ready.tuned) == (8192, False)


def test_a_context_that_the_last_release_forced_is_not_served(users_ollama):
    users_ollama("create", "wide", modelfile="FROM smol\nPARAMETER num_ctx 6144")
    options = {"model": "wide", "engine": ["ollama"], "context": 4096}
    save(options, {"threads": 1}, context_source=None)
    assert served(options)[0].setup.context == 6144
    assert served(options, context=4096)[0].tuned


def test_the_baseline_has_the_variables_of_the_users_service(users_ollama, ollama, monkeypatch):
    variables = {
        "OLLAMA_CONTEXT_LENGTH": "1024",
        "OLLAMA_FLASH_ATTENTION": "true",
        "OLLAMA_KV_CACHE_TYPE": "Q8_0",
        "OLLAMA_NUM_PARALLEL": "2",
    }
    # The fixture's service has the old folder, and this one has the new under another spelling.
    moved = Path(os.environ["OLLAMA_MODELS"]).rename("moved").absolute()
    monkeypatch.setenv("OLLAMA_MODELS", str(moved))
    service = {
        **os.environ,
        **variables,
        "OLLAMA_MODELS": f"{moved}{os.sep}",
        "OLLAMA_HOST": f"127.0.0.1:{free_port()}",
    }
    with supervised([ollama.program, "serve"], service) as child:
        eventually(lambda: "Listening" in child.output)
        with inferenceos.serve(model="smol", engine=["ollama"], port=0) as ours:
            loaded = ours.remote().status().loaded
    assert (loaded.context, loaded.slots, loaded.cache_types) == (1024, 2, ("q8_0", "q8_0"))


def test_flags_never_vanish_into_a_saved_ollama_setup(users_ollama, engine, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(engine.program).parent}{os.pathsep}{os.environ['PATH']}")
    save({"model": "smol", "context": 512}, {"threads": 1})
    flags, settings = ["--seed", "7"], load_settings(model="smol", context=512, port=0)
    with open_job(settings, flags, User(), tuning=True) as job:
        assert (job.start.flags, job.inputs.build_of(job.start).kind) == (tuple(flags), "llamacpp")
    with pytest.raises(inferenceos.BadInput, match="cannot take --seed"):
        served({"engine": []}, flags)


def test_serving_an_ollama_model_installs_no_other_engine(users_ollama, home):
    assert served({"engine": []}, model="smol", context=256)[0].setup.engine.endswith("ollama")
    assert not (home / "cache/engines").exists()


def test_flags_keep_an_ollama_models_context_and_never_drop_its_system_prompt(users_ollama, engine):
    users_ollama("create", "short", modelfile="FROM smol\nPARAMETER num_ctx 1024")
    users_ollama("create", "pirate", modelfile="FROM smol\nSYSTEM You are a pirate.")
    engines, flags = ["ollama", engine.program], ["-ub", "64"]
    with open_job(load_settings(model="short", engine=engines), flags, User(), tuning=True) as job:
        assert (job.start.context, job.start.engine) == (1024, engine.program)
    with pytest.raises(inferenceos.BadInput, match="lack the system prompt"):
        inferenceos.tune(model="pirate", engine=engines, flags=flags)


def test_a_setup_of_llama_cpp_is_not_carried_over_to_ollama(users_ollama, engine, starter):
    save({"engine": [engine.program], "model": starter.path, "context": 512}, {"threads": 12})
    settings = load_settings(model="smol", engine=["ollama"], context=512)
    with open_job(settings, [], user := User(), tuning=True) as job:
        assert job.start.get("threads") is None
    assert user.was_told("not used on this engine")
    ready, _ = served({"engine": ["ollama"]}, model="smol", context=512)
    assert ready.setup.get("threads") is None
