"""The prompt cache, on the real engines and through the real clients."""

import contextlib
import errno
import json
import stat
import sys

import anthropic
import openai
import psutil
import pytest
from support import synthetic
from support.harness import User, cli, cli_json, client, eventually

from inferenceos.engines.llamacpp.slots import LlamaSlots
from inferenceos.measure.workloads.documents import document
from inferenceos.settings import load_settings
from inferenceos.store.prompt_files import all_snapshots
from inferenceos.workflows.serve import serve

LAYOUTS = [
    synthetic.llama,
    synthetic.convolution_hybrid,
    synthetic.interval_hybrid,
    synthetic.windowed,
]
# Random weights write bytes that are not text, which some builds refuse to send.
LETTERS = {"temperature": 0, "grammar": "root ::= [a-z]+", "logprobs": True, "top_logprobs": 5}
# Without these, rounding depends on how a prompt was split into batches, and would hide a fault.
EXACT = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")


@pytest.fixture
def start(engine, tiny, monkeypatch):
    # A tiny model prefills about as fast as a disk reads, and the timing must not decide a test.
    monkeypatch.setattr("inferenceos.serving.prompt_cache.cache._DISK_BYTES_PER_SECOND", 1e15)

    @contextlib.contextmanager
    def starting(model=tiny, flags=(), **options):
        options = {"engine": [engine.program], "context": 8192, "prompt_cache": True, **options}
        settings = load_settings(model=model, port=0, prompt_cache_free_gib=0, **options)
        with (
            serve(settings, [*flags, "-t", "1"], user := User()) as service,
            client(service.ready) as http,
        ):
            service.http, service.user = http, user
            yield service

    return starting


def conversation(name, turns, system="shared", size=600):
    messages = [{"role": "system", "content": document(system, size)}]
    for turn in range(turns):
        messages.append({"role": "user", "content": document(f"{name} {turn}", size >> 6 * turn)})
        messages.append({"role": "assistant", "content": "Noted."})
    return messages[:-1]


def send(service, messages, **more):
    """Return the share of the prompt that was reused, and the first token's log-probabilities."""
    body = {"messages": messages, "max_tokens": 4, **LETTERS, **more}
    answer = service.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    timings, top = answer["timings"], answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    reused = 1 - timings["prompt_n"] / answer["usage"]["prompt_tokens"]
    return reused, [each["logprob"] for each in top]


def stored(home):
    return all_snapshots(home / "prompts")


def check_survives_a_restart(start, model, **options):
    with start(model, **options) as service:
        send(service, conversation("a", 1))
    with start(model, **options) as service:
        reused, restored = send(service, conversation("a", 2))
        assert reused > 0.9, service.user.heard
        _, cold = send(service, conversation("a", 2), cache_prompt=False)
    assert restored == pytest.approx(cold, abs=1e-3)
    assert service.user.was_told("Restored")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_every_cache_layout_is_reused_after_a_restart(start, tmp_path, layout):
    model = synthetic.write_model(tmp_path / "m.gguf", *layout())
    check_survives_a_restart(start, model, flags=EXACT)


@pytest.mark.slow
def test_a_real_model_is_reused_on_ik(start, ik, starter):
    with start(starter.path, engine=[ik.program]) as service:
        send(service, conversation("a", 1, size=900))
    with start(starter.path, engine=[ik.program]) as service:
        assert send(service, conversation("a", 2, size=900))[0] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [synthetic.interval_hybrid(heads_for_drafts=0), synthetic.windowed()],
    ids=["hybrid", "windowed"],
)
def test_other_layouts_are_reused_on_ik(start, ik, tmp_path, layout):
    model = synthetic.write_model(tmp_path / "m.gguf", *layout)
    with start(model, engine=[ik.program]) as service:
        send(service, conversation("a", 1))
    with start(model, engine=[ik.program]) as service:
        assert send(service, conversation("a", 2))[0] > 0.9, service.user.heard


@pytest.mark.slow
@pytest.mark.parametrize("family", ["engine", "ik"])
def test_a_setup_with_a_draft_model_is_restored(start, starter, family, request):
    options = {"engine": [request.getfixturevalue(family).program], "context": 1024}
    flags = ["-md", str(starter.path)] + ["--spec-type", "draft-simple"] * (family == "engine")
    for turns in (1, 2):
        with start(starter.path, flags, **options) as service:
            body = {"messages": conversation("a", turns, size=900), "max_tokens": 16}
            service.http.post("/v1/chat/completions", json=body).raise_for_status()
            eventually(lambda n=turns: n == 1 or service.user.was_told("Restored"), 20)


def check_the_other_apis(start, model, **options):
    def ask(service, api, turns):
        key = service.http.headers["Authorization"].split()[1]
        system, *messages = conversation(api, turns, system=api, size=900)
        if api == "messages":
            with anthropic.Anthropic(base_url=service.ready.url, api_key=key).messages.stream(
                model="m", system=system["content"], messages=messages, max_tokens=4
            ) as stream:
                return stream.get_final_message()
        return openai.OpenAI(base_url=f"{service.ready.url}/v1", api_key=key).responses.create(
            model="m",
            instructions=system["content"],
            input=messages,
            max_output_tokens=4,
            tools=[{"type": "web_search"}],
        )

    with start(model, **options) as service:
        ask(service, "messages", 1), ask(service, "responses", 1)
    with start(model, **options) as service:
        for count, api in enumerate(("messages", "responses"), 1):
            ask(service, api, 2)
            eventually(lambda n=count: "".join(service.user.heard).count("Restored") == n, 20)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["engine", "ik"])
def test_a_conversation_that_left_its_slot_is_saved_as_it_was_forwarded(
    start, starter, home, family, request
):
    engine = [request.getfixturevalue(family).program]
    with start(starter.path, engine=engine, context=1024) as service:
        for name in "ab":
            items = conversation(name, 2, system=name, size=500)
            body = {"input": items, "tools": [{"type": "web_search"}], "max_output_tokens": 2}
            service.http.post("/v1/responses", json=body).raise_for_status()
    assert len(stored(home)) == 2, service.user.heard


@pytest.mark.slow
def test_messages_and_responses_are_restored(start, starter):
    check_the_other_apis(start, starter.path)


@pytest.mark.slow
def test_messages_and_responses_are_restored_on_ik(start, ik, starter):
    check_the_other_apis(start, starter.path, engine=[ik.program])


@pytest.mark.parametrize("layout", [synthetic.llama, synthetic.convolution_hybrid])
def test_after_a_crash_a_new_conversation_starts_from_its_system_prompt(
    start, tmp_path, home, layout
):
    with start(synthetic.write_model(tmp_path / "m.gguf", *layout()), EXACT) as service:
        send(service, conversation("a", 1))
        eventually(lambda: len(stored(home)) == 1 + (layout is not synthetic.llama), 40)
        psutil.Process(service.ready.engine_pid).kill()
        eventually(lambda: service.user.was_told("the replacement was verified"))
        reused, restored = send(service, conversation("b", 1))
        assert 0.4 < reused < 0.6
        assert send(service, conversation("a", 2))[0] > 0.9
        assert restored == pytest.approx(
            send(service, conversation("b", 1), cache_prompt=False)[1], abs=1e-3
        )


@pytest.mark.parametrize("flags", [(), ("-np", "1", "--cache-ram", "0")])
def test_conversations_that_push_each_other_out_are_all_reused(start, flags):
    with start(flags=flags) as service:
        for name in "abc":
            send(service, conversation(name, 1))
        assert all(send(service, conversation(name, 2))[0] > 0.9 for name in "abc")


@pytest.mark.slow
def test_a_restored_window_is_never_rewound(start, tmp_path):
    model = synthetic.write_model(tmp_path / "m.gguf", *synthetic.windowed())
    edited = conversation("a", 1)
    edited[-1]["content"] = edited[-1]["content"][:-20]
    with start(model, EXACT) as service:
        cold = send(service, edited)[1]
        send(service, conversation("a", 1))
    with start(model, EXACT) as service:
        assert send(service, conversation("a", 2))[0] > 0.9
        _, after = send(service, edited, reasoning_effort="low")  # The template ignores that.
        assert after == pytest.approx(cold, abs=1e-3)


@pytest.mark.parametrize("damage", ["cut", "altered", "gone", "manifest", "other cache type"])
@pytest.mark.slow
def test_a_damaged_or_stale_file_is_a_miss(start, home, damage):
    with start() as service:
        send(service, conversation("a", 1))
    (snapshot,) = stored(home)
    state, data = snapshot.path / "state", (snapshot.path / "state").read_bytes()
    match damage:
        case "cut":
            state.write_bytes(data[:-1])
        case "altered":
            state.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
        case "gone":
            state.unlink()
        case "manifest":
            (snapshot.path / "manifest.json").write_text("{")
    with start(flags=["-ctk", "q8_0"] * (damage == "other cache type")) as service:
        assert send(service, conversation("a", 2))[0] < 0.05
        assert service.user.was_told("was damaged") == (damage in ("cut", "altered", "gone"))


def test_it_is_off_until_asked_for_and_then_remembered(start, home):
    def saves(name, wanted):
        before = len(stored(home))
        with start(prompt_cache=wanted) as service:
            send(service, conversation(name, 1, system=name))
        return len(stored(home)) > before

    choices = {"a": None, "b": True, "c": None, "d": False, "e": None}
    assert [name for name, wanted in choices.items() if saves(name, wanted)] == ["b", "c"]
    listing = cli_json("cache list")
    assert (len(listing["prompts"]), listing["enabled_for"]) == (2, [])
    assert "a conversation" in cli("cache", "list").stdout
    modes = {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in home.glob("prompts/**/*")}
    assert sys.platform == "win32" or modes == {0}
    assert cli_json("cache clear")["removed"] == 2
    assert [path.name for path in home.glob("prompts/**/*") if path.is_file()] == ["checked.json"]


def test_the_oldest_is_removed_to_stay_within_the_limit(start, home):
    with start(prompt_cache_gib=4.5 / 1024) as service:
        for name in "abcd":
            send(service, conversation(name, 1, system=name))
    sizes = [each.manifest.size_bytes for each in stored(home)]
    assert len(sizes) == 2
    assert sum(sizes) <= 4.5 * 2**20


def test_a_full_disk_fails_no_request_and_leaves_no_part_of_a_file(start, home, monkeypatch):
    def fill(self, slot, name):
        (self.folder / name).write_bytes(b"part")
        raise OSError(errno.ENOSPC, "No space left on device")

    with start() as service:
        monkeypatch.setattr(LlamaSlots, "save", fill)
        send(service, conversation("a", 1))
        eventually(lambda: service.user.was_told("No space left"), 40)
        assert send(service, conversation("a", 2))[0] > 0.9
        assert not [*home.glob("keys/*.scratch/*"), *stored(home)]


def test_an_engine_that_restores_nothing_is_found_out_at_the_start(start, home, monkeypatch):
    monkeypatch.setattr(LlamaSlots, "restore", lambda *_: None)
    with start() as service:
        send(service, conversation("a", 1))
    assert service.user.was_told("Serving without the prompt cache: the engine reused")
    assert not stored(home)


def test_an_engine_with_no_slot_files_says_so(standin):
    settings = load_settings(**standin(), port=0, prompt_cache=True)
    with serve(settings, (), user := User()):
        assert user.was_told("cannot save its slots")


def test_clients_cannot_reach_the_files_or_mix_adapters_into_them(start, home):
    with start() as service:
        saving = service.http.post(
            "/slots/+0?action=save", content=json.dumps({"filename": "state"})
        )
        assert saving.status_code == 403
        send(service, conversation("a", 1), lora=[])
    assert not stored(home)
