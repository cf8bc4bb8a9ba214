"""Real engines and a real model, fetched once into .cache/; and a home for each test."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import settings as hypothesis_settings
from support import synthetic
from support.harness import SCRIPTED, write_standin
from support.scripted import script_the_machine

from inferenceos.dialogue import Dialogue
from inferenceos.engines.installed import (
    build_engine,
    engines_dir,
    install_engine,
    install_ollama,
    known_programs,
    open_build,
)
from inferenceos.machine import describe_machine
from inferenceos.models.find import find_model
from inferenceos.models.hub import STARTER
from inferenceos.settings import Settings

TESTS = Path(__file__).parent
DOWNLOADS = Settings(home=TESTS.parent / ".cache")
CONDA_VERSIONS = ("6999", "8646", "9222")
OLLAMA_VERSION = "0.24.0"
REAL = {"conda", "ollama", "ik", "starter", "build"}
OWN_VARIABLES = ("INFERENCEOS_", "LLAMA_", "OLLAMA_")
PUBLISHED = os.environ.get("RUNTIME_PROFILE_CATALOGS")
# The tests do not compile llama.cpp, but take in a build that was compiled before.
OWN_ENGINE = os.environ.get("INFERENCEOS_TEST_ENGINE")

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Real engines take turns in one worker. Scripted tests ignore load, and run in either."""
    for item in items:
        if REAL & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("real"))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(OWN_VARIABLES)]:
        monkeypatch.delenv(name)
    for name in ("OLLAMA_MODELS", "HF_HUB_CACHE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("WIN_PD_OVERRIDE_LOCAL_APPDATA", str(tmp_path / "local"))
    # Threads that spin while they wait make a real engine crawl beside any other busy process.
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("INFERENCEOS_HOME", str(tmp_path / "home"))
    # Whatever else runs on a test machine must not decide a test; validity has its own tests.
    monkeypatch.setenv("INFERENCEOS_FOREIGN_LOAD_SHARE", "1")
    monkeypatch.setenv("INFERENCEOS_SPOILING_SAMPLES", "1000000")
    monkeypatch.setattr("inferenceos.measure.experiment._ENOUGH_BLOCK_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


def conda_engine(version):
    if f"conda-{version}" not in known_programs(DOWNLOADS.cache_dir):
        install_engine(DOWNLOADS.sources, describe_machine(), Dialogue(), version)
    return open_build(
        str(engines_dir(DOWNLOADS.cache_dir) / f"conda-{version}"), DOWNLOADS.cache_dir
    )


@pytest.fixture(scope="session")
def conda():
    return conda_engine(CONDA_VERSIONS[-1])


@pytest.fixture(scope="session")
def engine(conda):
    return open_build(OWN_ENGINE, DOWNLOADS.cache_dir) if OWN_ENGINE else conda


@pytest.fixture(scope="session", params=[*CONDA_VERSIONS, *(["own"] if OWN_ENGINE else [])])
def each_engine(request, engine):
    return engine if request.param == "own" else conda_engine(request.param)


@pytest.fixture(scope="session")
def ollama():
    if f"ollama-{OLLAMA_VERSION}" not in known_programs(DOWNLOADS.cache_dir):
        install_ollama(DOWNLOADS.cache_dir, Dialogue(), OLLAMA_VERSION)
    return open_build(f"ollama-{OLLAMA_VERSION}", DOWNLOADS.cache_dir)


@pytest.fixture(scope="session")
def ik():
    """Compiling it takes minutes, so the tests that use it are marked as slow."""
    if "ik" not in known_programs(DOWNLOADS.cache_dir):
        build_engine(DOWNLOADS.cache_dir, Dialogue(), ik=True)
    return open_build("ik", DOWNLOADS.cache_dir)


@pytest.fixture(scope="session")
def published():
    if not PUBLISHED:
        pytest.skip("needs the published catalogs: set RUNTIME_PROFILE_CATALOGS to their folder")
    return Path(PUBLISHED)


@pytest.fixture(scope="session")
def starter():
    return find_model(STARTER, DOWNLOADS.cache_dir, Dialogue())


@pytest.fixture
def tiny(tmp_path):
    return synthetic.write_model(tmp_path / "tiny.gguf", *synthetic.llama())


@pytest.fixture
def scripted(monkeypatch):
    script_the_machine(monkeypatch.setattr)
    monkeypatch.setenv(SCRIPTED, "1")


@pytest.fixture
def standin(tmp_path, tiny, request):
    """Makes a scripted engine, and gives the options that run it."""
    if not REAL & set(request.fixturenames):
        request.getfixturevalue("scripted")

    def make(*rules, name="llama-server"):
        program = write_standin(tmp_path / "standin", name)
        program.with_suffix(".json").write_text(json.dumps(rules))
        return {"engine": [str(program)], "model": str(tiny), "workload": "chat"}

    return make
