"""Other programs' folders, seen by a user who may not read them."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support.harness import command

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")
MANIFEST = "ollama/models/manifests/registry.ollama.ai/library/tiny/latest"
SCAN = """
import sys
from pathlib import Path
from inferenceos.models.library import local_models, neighbours
model, cache = Path(sys.argv[1]), Path("cache")
print(*sorted({p.name for p in neighbours(model, cache)} | {m.name for m in local_models(cache)}))
"""


@pytest.fixture
def as_user():
    """Root may read everything, so it gives that right up for the one command."""
    prefix = []
    if os.geteuid() == 0:
        rights = "-dac_override,-dac_read_search"
        prefix = ["setpriv", "--bounding-set", rights, "--inh-caps", rights]
        if not shutil.which("setpriv") or subprocess.call([*prefix, "true"]):
            pytest.skip("needs an ordinary user, or a setpriv that can drop root's rights")
    return lambda *words: subprocess.run([*prefix, *words], capture_output=True, text=True)


@pytest.fixture
def lock(tmp_path, tiny, monkeypatch):
    """Fills each program's folder, and gives a function that takes a path's rights away."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama/models"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama/cache"))
    for name in (
        "ollama/models/blobs/sha256-ab",
        "hf/hub/models--a--b/snapshots/0/hub.gguf",
        "llama/cache/cached.gguf",
        "user/.lmstudio/models/a/studio.gguf",
        "own/model.gguf",
    ):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(tiny, tmp_path / name)
    (tmp_path / MANIFEST).parent.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:ab"}
    (tmp_path / MANIFEST).write_text(json.dumps({"layers": [layer]}))
    locked = []

    def lock(name, mode=0):
        locked.append(tmp_path / name)
        locked[-1].chmod(mode)

    yield lock
    for path in locked:
        path.chmod(0o700)


@pytest.mark.parametrize(
    ("place", "mode", "lost"),
    [
        ("ollama", 0, "sha256-ab tiny:latest"),
        ("ollama/models/blobs", 0, "sha256-ab tiny:latest"),
        ("hf", 0, "hub.gguf"),
        ("hf/hub/models--a--b", 0o400, "hub.gguf"),
        ("llama", 0, "cached.gguf"),
        ("user/.lmstudio", 0, "studio.gguf"),
        ("user/.lmstudio/models/a", 0o400, "studio.gguf"),
        ("own", 0o100, "model.gguf"),
    ],
)
def test_an_unreadable_folder_hides_only_its_own_models(as_user, lock, place, mode, lost):
    every = {"sha256-ab", "tiny:latest", "hub.gguf", "cached.gguf", "studio.gguf", "model.gguf"}
    lock(place, mode)
    done = as_user(sys.executable, "-c", SCAN, "own/model.gguf")
    assert set(done.stdout.split()) == every - set(lost.split()), done.stderr


def test_a_loop_of_links_is_passed_over(as_user, lock, tmp_path):
    (tmp_path / "llama/cache/loop.gguf").symlink_to("loop.gguf")
    done = as_user(sys.executable, "-c", SCAN, "own/model.gguf")
    assert "cached.gguf" in done.stdout, done.stderr
    assert "loop.gguf" not in done.stdout


def test_a_plain_model_needs_no_ollama_folder(as_user, lock, standin):
    options = standin()
    lock("ollama")
    given = ["--engine", options["engine"][0], "--model", options["model"], "--workload", "chat"]
    done = as_user(*command(), "tune", *given, "--time", "0.1")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "place", ["ollama", "ollama/models/manifests", MANIFEST, "ollama/models/blobs"]
)
def test_a_named_ollama_model_that_is_out_of_reach_is_said_to_be(as_user, lock, place):
    lock(place)
    done = as_user(*command(), "model-info", "--model", "tiny")
    assert done.returncode == 2
    assert "read access to Ollama's folder" in done.stderr
