"""Compiles an engine for this machine, from a pinned source package or the user's own tree."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx

from inferenceos.atomic import staged
from inferenceos.dialogue import Dialogue
from inferenceos.digests import text_digest
from inferenceos.engines.download import TIMEOUT, download_and_unpack
from inferenceos.engines.origin import note_origin
from inferenceos.engines.process import output_of, supervised
from inferenceos.errors import BadInput, InferenceOSError
from inferenceos.machine import describe_machine, host
from inferenceos.units import GIB

_COMMON_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
    "CMAKE_PROJECT_TOP_LEVEL_INCLUDES": Path(__file__).with_name("quick_build.cmake").as_posix(),
    "GGML_NATIVE": "ON",
    "LLAMA_ALL_WARNINGS": "OFF",
    "LLAMA_BUILD_TESTS": "OFF",
    "LLAMA_CURL": "OFF",
}
_SOURCE_FOLDERS = (
    "common", "ggml", "include", "src", "tools/server", "tools/mtmd", "examples/server", "vendor",
)  # fmt: skip
_SOURCE_SUFFIXES = (".c", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".m", ".metal", ".txt")
_MEMORY_FOR_EACH_JOB = GIB


@dataclass(frozen=True)
class Recipe:
    """How to compile one engine. Only the tree inside the package is built, never the package."""

    name: str
    """The name under which the engine is installed."""
    project: str
    package: str
    """The name of the source package on PyPI that holds the project under `vendor/`."""
    version: str
    sha256: str
    targets: Sequence[str]
    """The programs to build, starting with the server. Those that a tree lacks are skipped."""
    options: Mapping[str, str]
    with_cuda: bool
    """Whether to add CUDA, if the toolkit and an NVIDIA GPU are here."""
    repair: Callable[[Path], None] = lambda _: None
    """Edits the pinned tree before it is built. The user's own tree is never edited."""


def compile_engine(recipe: Recipe, source: Path | None, engines: Path, dialogue: Dialogue) -> str:
    """Compile an engine and return its name. An earlier one is replaced only after success."""
    if source and not (source / "ggml" / "CMakeLists.txt").is_file():
        raise BadInput(
            f"{source} is not a source tree of {recipe.project}. --source takes its top folder."
        )
    if not any(map(shutil.which, (os.environ.get("CXX", "c++"), "g++", "clang++", "cl"))):
        raise InferenceOSError(
            "Compiling needs a C++ compiler, and none is on PATH. Install build-essential, "
            "Xcode's command line tools, or Visual Studio's build tools."
        )
    machine = describe_machine()
    nvcc = cuda_compiler()
    cuda = recipe.with_cuda and nvcc and any(gpu.runtime == "cuda" for gpu in machine.gpus)
    options = {**_COMMON_OPTIONS, **recipe.options}
    options |= {"GGML_CUDA": "ON", "CMAKE_CUDA_COMPILER": str(nvcc)} if cuda else {}
    jobs = min(machine.usable_threads, host.available_memory_bytes() // _MEMORY_FOR_EACH_JOB) or 1
    name = f"{recipe.name}-cuda" if cuda else recipe.name
    with staged(engines / name) as folder:
        work_dir = folder.parent
        cmake, ninja = _build_tools(work_dir / "tools", engines, dialogue)
        tree = source or _fetch_source(recipe, work_dir / "tree", dialogue)
        objects = work_dir / "objects"
        configure = [cmake, "-S", str(tree), "-B", str(objects), "-G", "Ninja"]
        configure += [f"-D{key}={value}" for key, value in options.items()]
        # Ninja would reconfigure for ever in a tree whose .git points at nothing.
        configure += [f"-DCMAKE_MAKE_PROGRAM={ninja}", "-DCMAKE_SUPPRESS_REGENERATION=ON"]
        _run(configure, f"Configuring {recipe.project}", dialogue)
        make = [ninja, "-C", str(objects)]
        known = output_of([*make, "-t", "targets", "all"], os.environ)
        targets = [target for target in recipe.targets if f"\n{target}: " in known]
        make += ["-j", str(jobs), *(targets or recipe.targets[:1])]
        _run(make, f"Compiling {recipe.project}", dialogue)
        (objects / "bin").rename(folder)
        note_origin(folder, source_digest(tree, cuda=bool(cuda)))
    return name


def source_digest(tree: Path, cuda: bool) -> str:
    """Hash the source files, since the compiled program differs from machine to machine."""
    files = (path for part in _SOURCE_FOLDERS for path in (tree / part).rglob("*"))
    names = sorted(
        p.relative_to(tree).as_posix()
        for p in files
        if p.suffix in _SOURCE_SUFFIXES and p.is_file()
    )
    hashes = (hashlib.sha256((tree / name).read_bytes()).hexdigest() for name in names)
    return text_digest(cuda, *zip(names, hashes, strict=True))


def _build_tools(folder: Path, engines: Path, dialogue: Dialogue) -> tuple[str, str]:
    cmake, ninja = shutil.which("cmake"), shutil.which("ninja")
    if cmake and ninja:
        return cmake, ninja
    from inferenceos.engines.conda import install_tools

    missing = [tool for tool, path in (("cmake", cmake), ("ninja", ninja)) if not path]
    install_tools(missing, folder, engines, dialogue)
    programs = folder / host.conda_programs
    return cmake or str(programs / "cmake"), ninja or str(programs / "ninja")


def _fetch_source(recipe: Recipe, folder: Path, dialogue: Dialogue) -> Path:
    archive = f"{recipe.package.replace('-', '_')}-{recipe.version}"
    try:
        url = f"https://pypi.org/simple/{recipe.package}/"
        index = httpx.get(url, follow_redirects=True, timeout=TIMEOUT).raise_for_status()
        link = re.search(rf'href="([^"#]*{re.escape(archive)}\.tar\.gz)', index.text)
        if not link:
            raise httpx.HTTPError(f"{archive} is not listed")
        download_and_unpack(str(index.url.join(link[1])), recipe.sha256, folder, dialogue)
    except httpx.HTTPError as error:
        raise InferenceOSError(
            f"Could not download the engine's source: {error}. Pass a tree of {recipe.project} "
            "with --source."
        ) from error
    recipe.repair(tree := folder / archive / "vendor" / recipe.project)
    return tree


def _run(command: Sequence[str], title: str, dialogue: Dialogue) -> None:
    with dialogue.progress(title) as advance:

        def follow(line: str) -> None:
            if step := re.match(r"\[(\d+)/(\d+)\]", line):
                advance(int(step[1]), int(step[2]))

        with supervised(command, {**os.environ, "NINJA_STATUS": "[%f/%t] "}, follow) as child:
            if child.wait(None):
                ending = "\n".join(child.output.splitlines()[-20:])
                raise InferenceOSError(f"{title} failed:\n{ending}")


def cuda_compiler() -> str | None:
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
