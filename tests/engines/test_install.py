import hashlib
import json
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support.harness import User, cli, cli_json

from inferenceos.engines.llamacpp.release import best_target, install_release
from inferenceos.errors import InferenceOSError
from inferenceos.machine import Gpu, describe_machine

TARGETS = """macos-arm64 ubuntu-x64 ubuntu-arm64 ubuntu-vulkan-x64 ubuntu-cuda-12.8-x64
ubuntu-cuda-13.4-x64 ubuntu-rocm-10.0-x64 ubuntu-sycl-fp16-x64 win-cpu-x64 win-vulkan-x64
win-cuda-12.4-x64""".split()


def machine(system="linux", architecture="x64", **runtimes):
    gpus = tuple(Gpu(name="g", runtime=name, runtime_version=v) for name, v in runtimes.items())
    return describe_machine().model_copy(
        update={"system": system, "architecture": architecture, "gpus": gpus}
    )


@pytest.mark.parametrize(
    ("facts", "target"),
    [
        ({}, "ubuntu-x64"),
        ({"architecture": "arm64"}, "ubuntu-arm64"),
        ({"cuda": (13, 4), "vulkan": (1, 3)}, "ubuntu-cuda-12.8-x64"),
        ({"cuda": (12, 2), "vulkan": (1, 3)}, "ubuntu-vulkan-x64"),
        ({"rocm": (10, 1), "vulkan": (1, 3)}, "ubuntu-rocm-10.0-x64"),
        ({"system": "windows"}, "win-cpu-x64"),
        ({"system": "windows", "cuda": (12, 6)}, "win-cuda-12.4-x64"),
        ({"system": "darwin", "architecture": "arm64", "metal": None}, "macos-arm64"),
        ({"system": "darwin"}, None),
    ],
)
def test_the_release_fits_the_platform_and_its_drivers(facts, target):
    assert best_target(TARGETS, machine(**facts)) == target


@pytest.fixture
def releases(tmp_path, standin):
    """A local server that answers as GitHub's release API does."""
    site = tmp_path / "site"
    site.mkdir()
    archive = site / "llama-b1-bin-ubuntu-x64.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(Path(standin()["engine"][0]).parent, "llama-b1")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)
    ) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        digest = f"sha256:{hashlib.sha256(archive.read_bytes()).hexdigest()}"
        asset = {
            "name": archive.name,
            "browser_download_url": f"{url}/{archive.name}",
            "digest": digest,
        }
        (site / "releases").write_text(json.dumps([{"assets": []}, {"assets": [asset]}]))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"{url}/releases", archive
        server.shutdown()


def test_a_release_is_installed_and_listed(home, releases):
    name = install_release(releases[0], machine(), home / "cache/engines", User())
    assert name == "release-b1-ubuntu-x64"
    assert name in [each["name"] for each in cli_json("engine list")["engines"]]


def test_an_altered_download_is_refused_and_leaves_nothing(home, releases):
    url, archive = releases
    archive.write_bytes(archive.read_bytes() + b"\0")
    with pytest.raises(InferenceOSError, match="SHA-256"):
        install_release(url, machine(), home, User())
    assert [path.name for path in home.iterdir() if path.name != ".lock"] == []


def test_an_interrupted_install_leaves_nothing(home, releases):
    user = User()
    user.progress = lambda _: (_ for _ in ()).throw(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        install_release(releases[0], machine(), home, user)
    assert [path.name for path in home.iterdir() if path.name != ".lock"] == []


def test_a_missing_release_hands_over_to_conda_forge(home, releases):
    user = User()
    assert install_release(f"{releases[0]}-gone", machine(), home, user) is None
    assert install_release(releases[0], machine("darwin"), home, user) is None
    assert user.was_told("out of reach")
    assert user.was_told("no build for this machine")


def test_what_is_no_engine_is_refused(tmp_path, tiny):
    assert (
        "not a source tree of llama.cpp"
        in cli("engine", "build", "--source", tmp_path, status=2).stderr
    )
    assert "neither" in cli("baseline", "--model", tiny, "--engine", "nope", status=2).stderr
    assert (
        "not an engine that InferenceOS knows"
        in cli("baseline", "--model", tiny, "--engine", "/bin/true", status=2).stderr
    )
    assert "Cannot run" in cli("baseline", "--model", tiny, "--engine", tiny, status=2).stderr
