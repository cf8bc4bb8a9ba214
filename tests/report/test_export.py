import json
import os
import shlex
import tomllib
from html.parser import HTMLParser
from pathlib import Path

import httpx
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.harness import cli, cli_json, eventually, save

import inferenceos
from inferenceos.engines.process import free_port, supervised
from inferenceos.errors import BadInput
from inferenceos.report import quoting

ODD = 'it\'s a "$HOME" 100% caf\u00e9.gguf'
WORDS = st.lists(
    st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8),
    min_size=1,
    max_size=4,
)


@pytest.fixture
def tuned(engine, tiny):
    options = {
        "engine": [engine.program],
        "model": tiny.rename(tiny.with_name(ODD)),
        "context": 512,
    }
    save(options, {"micro_batch": 64, "load_mode": "none", "repack": False})


def answers(port, path):
    try:
        return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False).is_success
    except httpx.HTTPError:
        return False


def test_the_command_runs_in_a_shell(tuned):
    command = cli("export", "--port", port := free_port()).stdout
    with supervised(["sh", "-c", f"{command.strip()} -lv 4"], os.environ) as child:
        eventually(lambda: answers(port, "/health") and "n_ubatch" in child.output)
        assert "n_ubatch      = 64" in child.output


def test_the_preset_loads_in_the_engines_router(tuned, engine):
    cli("export", "--format", "PRESET", "--output", "models.ini")
    name = Path("models.ini").read_text().split("[")[1].split("]")[0]
    command = [engine.program, "--models-preset", "models.ini", "--port", str(port := free_port())]
    with supervised(command, os.environ) as child:
        eventually(lambda: answers(port, f"/props?model={name}"))
        (arguments,) = (each.cmdline() for each in child.process.children())
    assert arguments[arguments.index("--ubatch-size") + 1] == "64"
    assert "--no-repack" in arguments


def test_output_never_replaces_a_model(tuned):
    before = Path(ODD).read_bytes()
    assert "not a text file" in cli("export", "--output", ODD, status=2).stderr
    assert Path(ODD).read_bytes() == before


def test_a_modelfile_says_what_it_cannot_carry(tuned):
    done = cli("export", "--format", "modelfile")
    assert "PARAMETER num_batch 64" in done.stdout
    assert "no setting for: repack" in done.stderr
    assert json.loads(cli_json("export", "--format", "json")["text"])["model"].endswith(ODD)


@given(WORDS)
def test_any_words_survive_the_shell_and_llama_swap_or_are_refused(words):
    assert shlex.split(quoting.shell(words, {})) == words
    try:
        model = yaml.safe_load(quoting.llama_swap(words, {"A": words[0]}, "m", False))["models"][
            "m"
        ]
    except BadInput:
        assert any(mark in "".join(words) for mark in ("\r", "\n", "${"))
    else:
        assert (shlex.split(model["cmd"])[:-2], model["env"]) == (words, [f"A={words[0]}"])


def test_systemd_and_powershell_expand_nothing():
    unit = quoting.systemd(["/bin/x", 'a "$B" 5%\\\n'], {"K": "5%"}, "m", None)
    assert 'ExecStart="/bin/x" "a \\"$$B\\" 5%%\\\\\\x0a"\n' in unit
    assert 'Environment="K=5%%"' in unit
    assert quoting.powershell(["x", "it\u2019s $a"], {}) == "& 'x' 'it\u2019\u2019s $a'\n"
    with pytest.raises(BadInput, match="no way to write '#'"):
        quoting.preset([["--model", "a#b"]], "m")


def test_a_report_is_self_contained_and_names_stay_text(standin, tiny):
    options = standin({"when": "--flash-attn off", "token_ms": 0.4})
    Path("w.txt").write_text("\n".join(f"secret prompt {n}" for n in range(9)))
    model = tiny.rename(tiny.with_name("<img src=x>|[a](b).gguf"))
    inferenceos.tune(**{**options, "model": model, "workload": "w.txt"}, effort="quick", yes=True)
    page, tags = Path(cli_json("report")["path"]).read_text(), set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.feed(page)
    assert not tags & {"img", "script", "link", "src", "href"}
    text = cli("report", "--format", "markdown").stdout
    for said in (
        "Before and after",
        "paired runs",
        "flash_attention=off",
        "memory went",
        "divergence",
    ):
        assert said in page
        assert said in text
    assert "\\<img src=x\\>\\|\\[a\\]" in text
    assert "secret" not in page + text


def test_an_agent_can_be_set_up_before_any_tune(standin):
    def codex(*options):
        written = tomllib.loads(cli("export", "--format", "codex", *options).stdout)
        return written["model_providers"]["inferenceos"]["base_url"], written[
            "model_context_window"
        ]

    options = {**standin(), "context": 768}
    assert "`inferenceos start` first" in cli("export", "--format", "codex", status=2).stderr
    with inferenceos.serve(**options, port=0) as service:
        assert codex() == (f"{service.ready.url}/v1", 768)
        assert codex("--model", options["model"], "--context", 640) == (
            "http://127.0.0.1:8080/v1",
            640,
        )


def test_an_agents_settings_have_our_address_and_the_real_context(tuned):
    def exported(form):
        done = cli("export", "--format", form, "--port", 8123)
        assert "too small" in done.stderr
        return done.stdout

    url = "http://127.0.0.1:8123"
    opencode = json.loads(exported("opencode"))
    provider, name = opencode["model"].split("/")
    assert opencode["provider"][provider]["options"]["baseURL"] == f"{url}/v1"
    assert opencode["provider"][provider]["models"][name]["limit"]["context"] == 512
    codex = tomllib.loads(exported("codex"))
    assert codex["model_providers"][codex["model_provider"]]["base_url"] == f"{url}/v1"
    assert codex["model_context_window"] == 512
    variables = json.loads(exported("claude-code"))["env"]
    assert variables["ANTHROPIC_BASE_URL"] == url
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "512"
    assert yaml.safe_load(aider := exported("aider"))["openai-api-base"] == f"{url}/v1"
    assert json.loads(aider.splitlines()[-1][2:])[f"openai/{name}"]["max_input_tokens"] == 512
