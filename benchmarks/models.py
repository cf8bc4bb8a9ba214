"""The real models that the benchmarks use, made once into the cache."""

import subprocess
from pathlib import Path

from inferenceos.atomic import staged
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build
from inferenceos.engines.llamacpp.build import program_in
from inferenceos.models.find import find_model
from inferenceos.settings import Settings


def smollm(size: str, quant: str, build: Build) -> Path:
    """Each in a folder of its own, so that none is taken as another's draft."""
    cache = Settings().cache_dir
    target = cache / "benchmark" / f"{size}-{quant}" / f"{size}-{quant}.gguf"
    if not target.exists():
        source = find_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct", cache, Dialogue()).path
        quantize = program_in(Path(build.program).parent, "llama-quantize")
        with staged(target) as path:
            command = [quantize, "--allow-requantize", source, path, quant]
            subprocess.run(command, check=True, capture_output=True)
    return target
