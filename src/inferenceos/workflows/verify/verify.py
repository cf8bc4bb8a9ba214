"""The `verify` command."""

import tempfile
from pathlib import Path

from inferenceos.dialogue import Dialogue
from inferenceos.errors import BadInput, EngineFailure
from inferenceos.record import Report
from inferenceos.settings import Settings
from inferenceos.store import write_report
from inferenceos.workflows.verify import measuring, serving, storing
from inferenceos.workflows.verify.checking import Check, CheckEnvironment, Proof, real

CHECKS: dict[str, Check] = {
    check.__name__: check
    for check in (
        measuring.memory,
        measuring.validity,
        serving.recovery,
        storing.storage,
        measuring.accounting,
        serving.hardening,
        serving.deployment,
        measuring.cards,
        storing.contracts,
        measuring.reasoning,
    )
}


class Verification(Report):
    passed: bool
    checks: dict[str, tuple[Proof, ...]]


def verify(settings: Settings, dialogue: Dialogue, only: str | None = None) -> Verification:
    if only and only.lower() not in CHECKS:
        raise BadInput(f"There is no check named {only!r}. The checks are: {', '.join(CHECKS)}.")
    results = {}
    with tempfile.TemporaryDirectory() as home:
        environment = CheckEnvironment(settings, dialogue, Path(home))
        for name in [only.lower()] if only else CHECKS:
            dialogue.status(f"Checking {name}")
            proofs: list[Proof] = []
            try:
                proofs.extend(CHECKS[name](environment))
            except EngineFailure as error:
                proofs.append(real(f"The engine runs. {error}", False))
            results[name] = tuple(proofs)
    passed = all(proof.passed for proofs in results.values() for proof in proofs)
    return write_report(
        "verify", Verification(passed=passed, checks=results), settings.report_policy, dialogue
    )
