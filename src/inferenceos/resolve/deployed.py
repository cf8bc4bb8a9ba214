"""Resolves a deployment file to the model, build and setup that it pins."""

from pathlib import Path

from inferenceos.engines.installed import open_build
from inferenceos.errors import BadInput
from inferenceos.machine import describe_machine
from inferenceos.models import open_model
from inferenceos.resolve.digests import draft_digest, weights_digest
from inferenceos.resolve.runnable import gpu_memory_shortage
from inferenceos.resolve.serving import ServedSetup
from inferenceos.store.deployment import read_deployment

_HARDWARE = ("processor", "memory", "GPU")


def deployed_setup(path: Path, data_dir: Path, cache: Path) -> ServedSetup:
    """Raise BadInput if the hardware or a file has changed, or if the GPU lacks free memory."""
    deployment = read_deployment(path, data_dir)
    subject, setup, traits = deployment.subject, deployment.setup, describe_machine().traits()

    def stale(reason: object) -> BadInput:
        return BadInput(f"{path} is stale. {reason} Run `inferenceos optimize` again.")

    for trait in _HARDWARE:
        if subject.machine[trait] != traits[trait]:
            raise stale(f"The {trait} was {subject.machine[trait]}, and is {traits[trait]}.")
    try:
        model, build = (
            open_model(subject.model_path, subject.manifest),
            open_build(setup.engine, cache),
        )
    except BadInput as error:
        raise stale(error) from error
    for name, expected, actual in (
        ("model", subject.model_digest, weights_digest(model, cache)),
        ("engine build", deployment.engine_digest, build.digest),
        ("draft model", deployment.draft_digest, draft_digest(setup, cache)),
    ):
        if expected != actual:
            raise stale(f"The {name} is not the one that was measured.")
    if shortage := gpu_memory_shortage(setup, deployment.device_bytes, build, model):
        raise BadInput(f"The deployment {shortage}")
    return ServedSetup(model, build, setup, subject.workload, tuned=True, pinned=True)
