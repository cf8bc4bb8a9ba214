"""Installs programs from conda-forge."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import rattler

from inferenceos.atomic import staged
from inferenceos.dialogue import Dialogue
from inferenceos.engines.origin import note_origin
from inferenceos.errors import InferenceOSError


def install_from_conda(
    package: str, label: str, version: str | None, engines: Path, dialogue: Dialogue
) -> str:
    records = _solve([f"{package} =={version}" if version else package], engines, dialogue)
    engine = next(record for record in records if record.name.normalized == package)
    name = f"{label}-{engine.version}"
    if not (engines / name / "conda-meta").is_dir():
        with staged(engines / name) as folder:
            _install(records, folder, engines / name, engines, dialogue)
            if engine.sha256:
                note_origin(folder, engine.sha256.hex())
    return name


def install_tools(specs: Sequence[str], folder: Path, engines: Path, dialogue: Dialogue) -> None:
    _install(_solve(specs, engines, dialogue), folder, folder, engines, dialogue)


def _solve(specs: Sequence[str], engines: Path, dialogue: Dialogue) -> list[rattler.RepoDataRecord]:
    dialogue.status(f"Looking up {', '.join(specs)} on conda-forge")
    gateway = rattler.Gateway(cache_dir=engines.parent / "conda" / "index")
    machine = rattler.VirtualPackage.detect()
    try:
        return asyncio.run(rattler.solve(["conda-forge"], specs, gateway, virtual_packages=machine))
    except Exception as error:  # rattler's errors share no base class.
        raise InferenceOSError(
            f"conda-forge did not provide {', '.join(specs)}: {error}. Check the network, or name "
            "a llama-server that you have with --engine."
        ) from error


def _install(
    records: list[rattler.RepoDataRecord],
    folder: Path,
    final: Path,
    engines: Path,
    dialogue: Dialogue,
) -> None:
    async def install() -> None:
        await rattler.install(
            records,
            folder,
            cache_dir=engines.parent / "conda" / "packages",
            show_progress=False,
            alternative_target_prefix=final,
        )

    async def watch() -> None:
        task = asyncio.ensure_future(install())
        with dialogue.progress("Installing from conda-forge") as advance:
            while not (await asyncio.wait([task], timeout=0.2))[0]:
                advance(len(list(folder.glob("conda-meta/*.json"))), len(records))
        await task

    try:
        asyncio.run(watch())
    except Exception as error:
        raise InferenceOSError(f"Installing from conda-forge failed: {error}") from error
