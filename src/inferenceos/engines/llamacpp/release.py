"""Installs llama.cpp's official release for this platform and GPU."""

import re
import shutil
from pathlib import Path

import httpx
from pydantic import TypeAdapter, ValidationError

from inferenceos.atomic import staged
from inferenceos.dialogue import Dialogue
from inferenceos.engines.download import TIMEOUT, download_and_unpack
from inferenceos.engines.llamacpp.build import clean_environment, program_in
from inferenceos.engines.origin import note_origin
from inferenceos.engines.process import output_of
from inferenceos.errors import EngineFailure
from inferenceos.machine import Machine
from inferenceos.record import Record


class _Asset(Record):
    name: str
    browser_download_url: str
    digest: str | None = None


class _Release(Record):
    assets: list[_Asset]


_ARCHIVE = re.compile(r"(cudart-)?llama-(?:([\w.]+)-)?bin-([\w.-]+)\.(?:zip|tar\.gz)", re.ASCII)


def install_release(url: str, machine: Machine, engines: Path, dialogue: Dialogue) -> str | None:
    """Install the newest release and return its name, or None if none is available or runs here."""
    try:
        # The builds are marked as pre-releases, which GitHub's /latest route leaves out.
        listing = httpx.get(url, params={"per_page": 5}, follow_redirects=True, timeout=TIMEOUT)
        for release in TypeAdapter(list[_Release]).validate_json(
            listing.raise_for_status().content
        ):
            if chosen := _choose(release, machine):
                return _install(*chosen, engines, dialogue)
        problem = "has no build for this machine"
    except (httpx.HTTPError, ValidationError):
        problem = "is out of reach"
    except EngineFailure as error:
        problem = f"does not run here ({error})"
    dialogue.say(f"The official llama.cpp release {problem}; using conda-forge.")
    return None


def best_target(targets: list[str], machine: Machine) -> str | None:
    """Return the release target with the fastest backend that this machine's drivers can run."""
    system = {"linux": "ubuntu", "windows": "win", "darwin": "macos"}[machine.system]
    drivers = {gpu.runtime: gpu.runtime_version for gpu in machine.gpus if not gpu.emulated}

    def rank(target: str) -> tuple[int, ...] | None:
        pattern = rf"{system}-(?:(cuda|rocm|vulkan|cpu)-(?:(\d+)\.(\d+)-)?)?{machine.architecture}"
        if not (match := re.fullmatch(pattern, target)):
            return None
        if match[1] in (None, "cpu"):
            return (0,)
        runtime = next((version for name, version in drivers.items() if name == match[1]), None)
        if runtime is None:
            return None
        if match[1] == "vulkan":
            return (1,)
        needs = (int(match[2] or 0), int(match[3] or 0))
        # Prefer the oldest toolkit: CUDA 13 dropped older GPUs, and a driver runs any earlier one.
        fits = needs <= runtime if match[1] == "cuda" else needs[0] == runtime[0]
        return (2, -needs[0]) if fits else None

    ranked = [(order, target) for target in targets if (order := rank(target)) is not None]
    return max(ranked)[1] if ranked else None


def _choose(release: _Release, machine: Machine) -> tuple[str, list[_Asset]] | None:
    checked = [(m, a) for a in release.assets if a.digest and (m := _ARCHIVE.fullmatch(a.name))]
    tags = {match[3]: match[2] for match, _ in checked if not match[1]}
    if not (target := best_target(list(tags), machine)):
        return None
    return f"release-{tags[target]}-{target}", [asset for m, asset in checked if m[3] == target]


def _install(name: str, assets: list[_Asset], engines: Path, dialogue: Dialogue) -> str:
    if program_in(engines / name):
        return name
    with staged(engines / name) as folder:
        folder.mkdir()
        for number, asset in enumerate(assets):
            unpacked = folder.with_name(str(number))
            sha256 = str(asset.digest).removeprefix("sha256:")
            download_and_unpack(asset.browser_download_url, sha256, unpacked, dialogue)
            # CUDA's libraries come in an archive of their own, and belong beside the program.
            for path in [path for path in unpacked.rglob("*") if not path.is_dir()]:
                shutil.move(path, folder / path.name)
        engine = next(asset for asset in assets if not asset.name.startswith("cudart"))
        note_origin(folder, str(engine.digest).removeprefix("sha256:"))
        program = program_in(folder)
        output = output_of([str(program), "--version"], clean_environment()) if program else "empty"
        if "version:" not in output:
            raise EngineFailure(output[-200:])
    return name
