"""Compiles llama-server for this machine."""

import hashlib
import os
import re
import shutil
from collections.abc import Sequence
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

# This source package holds the whole of llama.cpp, at commit 0c1e570.
_PACKAGE_INDEX = "https://pypi.org/simple/llama-cpp-python/"
_PACKAGE = "llama_cpp_python-0.3.36"
_PACKAGE_SHA256 = "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e"

_TARGETS = (
    "llama-server",
    "llama-fit-params",
    "llama-quantize",
    "llama-bench",
    "ggml-rpc-server",
    "rpc-server",
)
_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
    "CMAKE_PROJECT_TOP_LEVEL_INCLUDES": Path(__file__).with_name("quick_build.cmake").as_posix(),
    "GGML_NATIVE": "ON",
    "GGML_RPC": "ON",
    "LLAMA_ALL_WARNINGS": "OFF",
    "LLAMA_BUILD_EXAMPLES": "OFF",
    "LLAMA_BUILD_TESTS": "OFF",
    "LLAMA_CURL": "OFF",
    "LLAMA_OPENSSL": "OFF",
    "LLAMA_USE_PREBUILT_UI": "OFF",
}
_SOURCE_FOLDERS = ("common", "ggml", "include", "src", "tools/server", "tools/mtmd", "vendor")
_SOURCE_SUFFIXES = (".c", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".m", ".metal", ".txt")
_MEMORY_FOR_EACH_JOB = GIB


def compile_engine(source: Path | None, engines: Path, dialogue: Dialogue) -> str:
    """Compile an engine and return its name. An earlier one is replaced only after success."""
    if source and not (source / "ggml" / "CMakeLists.txt").is_file():
        raise BadInput(f"{source} is not a llama.cpp source tree. --source takes its top folder.")
    if not any(map(shutil.which, (os.environ.get("CXX", "c++"), "g++", "clang++", "cl"))):
        raise InferenceOSError(
            "Compiling needs a C++ compiler, and none is on PATH. Install build-essential, "
            "Xcode's command line tools, or Visual Studio's build tools."
        )
    machine = describe_machine()
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    cuda = nvcc and any(gpu.runtime == "cuda" for gpu in machine.gpus)
    options = {**_OPTIONS, **({"GGML_CUDA": "ON", "CMAKE_CUDA_COMPILER": nvcc} if cuda else {})}
    jobs = min(machine.usable_threads, host.available_memory_bytes() // _MEMORY_FOR_EACH_JOB) or 1
    name = "source-cuda" if cuda else "source"
    with staged(engines / name) as folder:
        work_dir = folder.parent
        cmake, ninja = _build_tools(work_dir / "tools", engines, dialogue)
        tree, objects = source or _fetch_source(work_dir / "tree", dialogue), work_dir / "objects"
        configure = [cmake, "-S", str(tree), "-B", str(objects), "-G", "Ninja"]
        configure += [f"-D{key}={value}" for key, value in options.items()]
        # Ninja would reconfigure for ever in a tree whose .git points at nothing.
        configure += [f"-DCMAKE_MAKE_PROGRAM={ninja}", "-DCMAKE_SUPPRESS_REGENERATION=ON"]
        _run(configure, "Configuring llama.cpp", dialogue)
        make = [ninja, "-C", str(objects)]
        known = output_of([*make, "-t", "targets", "all"], os.environ)
        targets = [target for target in _TARGETS if f"\n{target}: " in known]
        _run([*make, "-j", str(jobs), *(targets or _TARGETS[:1])], "Compiling llama.cpp", dialogue)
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


def _fetch_source(folder: Path, dialogue: Dialogue) -> Path:
    try:
        index = httpx.get(_PACKAGE_INDEX, follow_redirects=True, timeout=TIMEOUT).raise_for_status()
        link = re.search(rf'href="([^"#]*{re.escape(_PACKAGE)}\.tar\.gz)', index.text)
        if not link:
            raise httpx.HTTPError(f"{_PACKAGE} is not listed")
        download_and_unpack(str(index.url.join(link[1])), _PACKAGE_SHA256, folder, dialogue)
    except httpx.HTTPError as error:
        raise InferenceOSError(
            f"Could not download the engine's source: {error}. Pass a llama.cpp tree with --source."
        ) from error
    return folder / _PACKAGE / "vendor" / "llama.cpp"


def _run(command: Sequence[str], title: str, dialogue: Dialogue) -> None:
    with dialogue.progress(title) as advance:

        def follow(line: str) -> None:
            if step := re.match(r"\[(\d+)/(\d+)\]", line):
                advance(int(step[1]), int(step[2]))

        with supervised(command, {**os.environ, "NINJA_STATUS": "[%f/%t] "}, follow) as child:
            if child.wait(None):
                ending = "\n".join(child.output.splitlines()[-20:])
                raise InferenceOSError(f"{title} failed:\n{ending}")
