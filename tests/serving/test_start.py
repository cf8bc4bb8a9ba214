import json
import os
import shutil
import signal
import socket
import stat
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from support.harness import cli, eventually, is_gone, running, save, served

import inferenceos


def test_the_openai_client_streams_with_the_key_and_is_refused_without(engine, starter):
    save({"engine": [engine.program], "model": starter.path, "context": 1024}, {"micro_batch": 128})
    with running("start", "--json", "--port", 0, "--engine", engine.program) as process:
        ready = json.loads(process.stdout.readline())
        key_file, child = Path(ready["key_file"]), psutil.Process(ready["engine_pid"])
        key, command = key_file.read_text(), " ".join(child.cmdline())
        assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
        assert "--ctx-size 1024 --ubatch-size 128" in command

        def chat(api_key):
            client = openai.OpenAI(base_url=f"{ready['url']}/v1", api_key=api_key, max_retries=0)
            question = [{"role": "user", "content": "What is the capital of France?"}]
            return client.chat.completions.create(
                model="any", messages=question, stream=True, temperature=0, max_tokens=12
            )

        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chat(key))
        with pytest.raises(openai.AuthenticationError):
            chat("wrong")
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=30)
    assert (process.returncode, output) == (0, "")
    assert "was clean" in errors
    assert key not in command + errors
    assert is_gone(child)
    assert not key_file.exists()


def test_no_engine_survives_kill_9_and_the_key_is_swept(engine, tiny):
    with running(
        "start", "--json", "--port", 0, "--engine", engine.program, "--model", tiny
    ) as process:
        ready = json.loads(process.stdout.readline())
        children = psutil.Process(process.pid).children(recursive=True)
        assert ready["engine_pid"] in [child.pid for child in children]
        process.kill()
        eventually(lambda: all(map(is_gone, children)))
    served({"engine": [engine.program]}, model=tiny)
    assert not Path(ready["key_file"]).exists()


def test_no_engine_survives_an_exception_even_behind_a_wrapper(standin, tmp_path):
    options, wrapper = standin(), tmp_path / "wrapper"
    wrapper.write_text(f'#!/bin/sh\n"{options["engine"][0]}" "$@"\n')
    wrapper.chmod(0o755)
    with (
        pytest.raises(ZeroDivisionError),
        inferenceos.serve(**{**options, "engine": [wrapper]}, port=0) as service,
    ):
        (behind,) = psutil.Process(service.ready.engine_pid).children()
        raise ZeroDivisionError
    eventually(lambda: is_gone(behind))


def test_a_failed_start_leaves_no_key(standin, home):
    options = standin({"fault": "no load"})
    cli(
        "start",
        "--port",
        0,
        "--engine",
        options["engine"][0],
        "--model",
        options["model"],
        status=1,
    )
    assert list(home.glob("keys/*")) == []


def test_a_port_in_use_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            "--port"
            in cli("start", "--model", tiny, "--port", taken.getsockname()[1], status=2).stderr
        )


def test_the_users_own_key_file_is_used_and_kept(standin, tmp_path):
    (path := tmp_path / "key.txt").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    with inferenceos.serve(**standin(), port=0, api_key_file=path) as service:
        url = f"{service.ready.url}/props"
        assert httpx.get(url, headers={"X-Api-Key": "sesame"}, trust_env=False).is_success
    assert path.exists()


def test_with_nothing_saved_the_defaults_are_served_with_a_hint(standin, tiny):
    ready, user = served(standin(), model=tiny)
    assert (ready.tuned, ready.setup.settings) == (False, ())
    assert user.was_told("inferenceos tune")


def test_other_weights_under_the_same_name_do_not_get_the_tuned_setup(standin, tiny):
    save(options := standin(), {"threads": 1})
    before = tiny.stat()
    data = bytearray(tiny.read_bytes())
    data[len(data) // 2] ^= 1
    tiny.write_bytes(data)
    os.utime(tiny, ns=(before.st_atime_ns, before.st_mtime_ns))
    ready, user = served(options)
    assert ready.setup.settings == ()
    assert user.was_told("have changed since the tune")


def test_a_moved_model_is_recognised_and_hashed_only_once(standin, tiny, tmp_path, monkeypatch):
    save(options := standin(), {"threads": 1})
    renamed = tiny.rename(tiny.with_name("renamed.gguf"))
    assert served(options)[0].model == str(renamed)
    (tmp_path / "far").mkdir()
    moved = shutil.move(renamed, tmp_path / "far/away.gguf")
    with pytest.raises(inferenceos.BadInput, match="no longer at"):
        served(options)
    assert served(options, model=moved)[0].tuned
    monkeypatch.delattr("hashlib.file_digest")
    assert served(options, model=moved)[0].tuned


def test_what_has_changed_is_named_and_it_starts_anyway(standin):
    save(
        options := standin(), {"threads": 1}, machine={"GPU driver": "470.1"}, power_source="other"
    )
    with Path(options["engine"][0]).open("a") as program:
        program.write("# rebuilt\n")
    ready, user = served(options)
    assert ready.setup.get("threads") == 1
    assert all(map(user.was_told, ("GPU driver has changed", "engine has changed", "other power")))


def test_what_is_not_told_comes_from_the_latest_matching_tune(standin):
    options = standin()
    save({**options, "workload": "edit", "context": 2048}, {"threads": 1})
    save(options, {"threads": 3})
    assert served(options)[0].setup.get("threads") == 3
    assert served(options, workload="EDIT")[0].setup.context == 2048
    assert served(options, ["-t", "5"], context=2048)[0].setup.get("threads") == 5
    assert not served(options, context=512)[0].tuned


def test_a_kept_setup_is_served_with_the_users_flags(standin):
    options = standin()
    inferenceos.tune(**options, flags=["-t", "1", "--lora", "x.gguf"], time=0.01)
    setup = served(options)[0].setup
    assert (setup.get("threads"), setup.flags) == (1, ("--lora", "x.gguf"))
    assert served(options, ["--turbo", "1"])[0].setup.flags == ("--lora", "x.gguf", "--turbo", "1")
