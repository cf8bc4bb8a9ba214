"""From a deployment file to exactly what it pins, or a refusal."""

from pathlib import Path

from inferenceos.engines.installed import open_build
from inferenceos.errors import BadInput
from inferenceos.machine import describe_machine
from inferenceos.models import open_model
from inferenceos.resolve.digests import draft_digest, weights_digest
from inferenceos.resolve.runnable import lack_of_room
from inferenceos.resolve.serving import ServedSetup
from inferenceos.store.deployment import read_deployment

_HARDWARE = ("processor", "memory", "GPU")


def deployed_setup(path: Path, data_dir: Path, cache: Path) -> ServedSetup:
    deployment = read_deployment(path, data_dir)
    on, setup, now = deployment.subject, deployment.setup, describe_machine().traits()

    def stale(reason: object) -> BadInput:
        return BadInput(f"{path} is stale. {reason} Run `inferenceos optimize` again.")

    for trait in _HARDWARE:
        if on.machine[trait] != now[trait]:
            raise stale(f"The {trait} was {on.machine[trait]}, and is {now[trait]}.")
    try:
        model, build = open_model(on.model_path, on.manifest), open_build(setup.engine, cache)
    except BadInput as error:
        raise stale(error) from error
    for name, then, found in (
        ("model", on.model_digest, weights_digest(model, cache)),
        ("engine build", deployment.engine_digest, build.digest),
        ("draft model", deployment.draft_digest, draft_digest(setup, cache)),
    ):
        if then != found:
            raise stale(f"The {name} is not the one that was measured.")
    if lack := lack_of_room(setup, deployment.device_bytes, build, model):
        raise BadInput(f"The deployment {lack}")
    return ServedSetup(model, build, setup, on.workload, tuned=True, pinned=True)
