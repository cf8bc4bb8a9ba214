"""No prompt, answer or key stays under the home, whatever goes wrong."""

import contextlib
import json
import socket
import stat
import tarfile
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
from support.harness import chat, cli, cli_json, client, eventually, is_gone, running

from inferenceos.store.deployment import read_deployment

MARKER = "xyzzy"


def holders(home):
    files = (path for path in home.rglob("*") if path.is_file() and not path.is_symlink())
    return [path.name for path in files if MARKER.encode() in path.read_bytes()]


def open_to_others(home):
    return stat.S_IMODE(home.stat().st_mode) & 0o077


def send_bad_requests(ready, key):
    """Each is an error for the gateway, the HTTP library or the engine."""
    half_an_emoji = json.dumps({"messages": [{"role": "user", "content": f"{MARKER} \ud83d"}]})
    with client(ready) as http:
        for body in (half_an_emoji, f'{{"{MARKER}": ', f'{{"messages": "{MARKER}"}}'):
            with contextlib.suppress(httpx.HTTPError):
                http.post("/v1/chat/completions", content=body)
        http.post(f"/{MARKER}?q={MARKER}", content=MARKER, headers={"Content-Encoding": "gzip"})
        chat(http, f"{MARKER} REFUSE " * 600, 1, grammar=MARKER)
    for head in (f"Authorization: Bearer {key}\r", f"X-Api-Key: {key}\0", f"{key} {MARKER}"):
        with socket.create_connection(("127.0.0.1", http.base_url.port)) as raw:
            raw.sendall(f"GET /props HTTP/1.1\r\nHost: h\r\n{head}\r\n\r\n".encode())
            assert b" 400 " in raw.recv(99)


@contextlib.contextmanager
def service(program, model):
    Path("key").write_text(key := f"{MARKER}-key")
    given = ["--engine", program, "--model", model, "--context", 512, "--api-key-file", "key"]
    with running("start", "--json", "--port", 0, *given) as process:
        ready = SimpleNamespace(**json.loads(process.stdout.readline()))
        send_bad_requests(ready, key)
        yield ready
        process.terminate()
        assert MARKER not in process.communicate()[1]


@pytest.mark.parametrize("kind", ["engine", "ollama"])
def test_a_real_engine_that_dies_after_bad_requests_leaves_no_text(
    kind, engine, ollama, starter, home
):
    program = {"engine": engine, "ollama": ollama}[kind].program
    with service(program, starter.path) as ready:
        (lost := psutil.Process(ready.engine_pid)).kill()
        eventually(lambda: is_gone(lost))
        with client(ready) as http:
            assert chat(http, MARKER, 1).is_success
    assert "recovering" in cli("knowledge").stdout
    assert (holders(home), open_to_others(home)) == ([], 0)


def test_an_engine_that_quotes_a_prompt_as_it_crashes_leaves_no_text(standin, tiny, home):
    with service(standin()["engine"][0], tiny) as ready, client(ready) as http:
        assert not chat(http, f"{MARKER} CRASH").is_success
        assert chat(http, MARKER).is_success
    assert holders(home) == []


@pytest.mark.parametrize("word", ["REFUSE", "CRASH"])
@pytest.mark.parametrize(
    ("command", "status"), [("tune", 1), ("baseline", 1), ("optimize", None), ("diagnose", None)]
)
def test_a_workload_that_the_engine_fails_on_leaves_no_text(
    standin, tiny, home, word, command, status
):
    Path("w.txt").write_text("\n".join(f"{MARKER} {word} {n}" for n in range(4)))
    given = ["--engine", standin()["engine"][0], "--model", tiny, "--workload", "w.txt"]
    done = cli(command, *given, status=status or {"REFUSE": 2, "CRASH": 1}[word])
    assert (holders(home), MARKER in done.stderr) == ([], False)


def test_bad_input_leaves_no_text(standin, tiny, home):
    given = ["--engine", standin()["engine"][0], "--model", tiny]
    for name, text in {
        "a.jsonl": f'{{"prompt": "{MARKER}" {MARKER}',
        "b.jsonl": f'{{"messages": [{{"role": "{MARKER} says", "content": 1}}]}}',
        "c.yaml": f"- prompt: {MARKER}\n- prompt: {MARKER}",
    }.items():
        Path(name).write_text(text)
        cli("tune", *given, "--workload", name, status=2)
    Path("key").write_text(f"{MARKER} {MARKER}")
    cli("start", *given, "--port", 0, "--api-key-file", "key", status=2)
    cli("diagnose", "--url", f"http://me:{MARKER}@127.0.0.1:9", status=2)
    for flags in (["--api-key", MARKER], [f"--api-key={MARKER}"], ["-hft", MARKER]):
        cli("tune", *given, "--", *flags, status=2)
    assert holders(home) == []


@pytest.fixture
def home_of_0_2(home):
    """Written by commit 8e26970 (0.2.0) on the stand-in, with a prompt and a key leaked into it."""
    with tarfile.open(Path(__file__).parents[1] / "fixtures/home-2.tar.gz") as archive:
        archive.extractall(home, filter="data")
    home.chmod(0o755)
    return home


def test_what_the_last_release_kept_is_scrubbed_and_the_rest_opens_whole(home_of_0_2):
    home = home_of_0_2
    assert {"store.sqlite3", "inferenceos.log"} < set(holders(home))
    before = cli_json("knowledge", "--health")
    known = cli_json("knowledge")
    assert (holders(home), open_to_others(home)) == ([], 0)
    after = cli_json("knowledge", "--health")
    assert (before["version"], after["version"]) == (2, 3)
    assert (after["rows"], after["healthy"]) == (before["rows"], True)
    states = [each["state"] for each in known["setups"]]
    assert states == ["in use", "restored, replaced", "rolled back"]
    assert "exited with status" in str(known["events"])
    page = cli("report", "--format", "markdown", "--workload", "chat").stdout
    assert "nothing better was found" in page
    assert before["rows"]["steps"] == sum(each["tries"] for each in known["lessons"]) > 0
    (deployment,) = home.glob("deployments/*")
    assert read_deployment(deployment, home).setup.get("flash_attention") is False


def test_a_home_that_holds_other_files_keeps_its_mode_but_not_for_ours(home):
    home.mkdir()
    home.chmod(0o755)
    (home / "notes.txt").touch()
    cli("knowledge")
    closed = {path.name for path in home.iterdir() if not open_to_others(path)}
    assert {"store.sqlite3", "logs", "reports"} <= closed
    assert open_to_others(home)
