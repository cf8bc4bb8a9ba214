"""Commands that describe the machine or a model, and diagnose slowness."""

from inferenceos.cli.app import EVERYDAY, STEPS, Seconds, app
from inferenceos.cli.invocation import current
from inferenceos.cli.options import DiagnoseOptions, ModelOptions, Output, WatchOptions


@app.command(group=EVERYDAY, sort_key=2)
def diagnose(options: DiagnoseOptions = DiagnoseOptions(), *, ops: bool = False) -> None:
    """Say why a model is slow here, with the evidence and the fix.

    Parameters
    ----------
    ops
        On Vulkan, break the GPU's time down by operation.
    """
    invocation, settings = current.get(), options.settings()
    from inferenceos.workflows.diagnose.diagnose import diagnose

    invocation.finish(diagnose(settings, invocation.flags, invocation.terminal, ops=ops))


@app.command(group=STEPS)
def deep_diagnose(options: DiagnoseOptions = DiagnoseOptions()) -> None:
    """Diagnose, then ask a local model for a second opinion."""
    invocation, settings = current.get(), options.settings()
    from inferenceos.workflows.diagnose.diagnose import diagnose

    invocation.finish(diagnose(settings, invocation.flags, invocation.terminal, deep=True))


@app.command(group=STEPS)
def external(
    options: WatchOptions = WatchOptions(),
    *,
    duration: Seconds = None,
    approval: str | None = None,
) -> None:
    """Find out whether other programs slow the model. It changes none of them.

    Parameters
    ----------
    duration
        How long to watch. Default: 20.
    approval
        interactive (the default), accept or reject. Your answer is only recorded.
    """
    invocation, settings = current.get(), options.settings(duration=duration, approval=approval)
    from inferenceos.workflows.diagnose.external import external

    invocation.finish(external(settings, invocation.flags, invocation.terminal))


@app.command(group=STEPS)
def profile(options: Output = Output(), *, engine: list[str] | None = None) -> None:
    """Describe this machine, and what each engine sees of it.

    Parameters
    ----------
    engine
        Describe only this engine. May be repeated.
    """
    invocation = current.get()
    invocation.refuse_flags()
    from inferenceos.workflows.profile import profile

    invocation.finish(profile(options.settings(engine=engine), invocation.terminal))


@app.command(group=STEPS)
def model_info(options: ModelOptions = ModelOptions(), *, kv_type: str = "f16") -> None:
    """Describe a model and the memory that it needs, from its file alone.

    Parameters
    ----------
    kv_type
        The KV cache's data type, such as f16 (the default), q8_0 or q4_0.
    """
    invocation, settings = current.get(), options.settings()
    invocation.refuse_flags()
    from inferenceos.workflows.model_info import model_info

    invocation.finish(model_info(settings, kv_type, invocation.terminal))


@app.command(group=STEPS)
def verify(
    check: str | None = None,
    /,
    options: ModelOptions = ModelOptions(),
    *,
    engine: list[str] | None = None,
) -> None:
    """Prove the safety claims on this machine.

    Parameters
    ----------
    check
        Run one check: memory, validity, recovery, storage, accounting, hardening, deployment,
        cards, contracts, reasoning.
    engine
        The engine to check with.
    """
    invocation, settings = current.get(), options.settings(engine=engine)
    invocation.refuse_flags()
    from inferenceos.workflows.verify.verify import verify

    invocation.finish(result := verify(settings, invocation.terminal, check))
    invocation.exit_status = int(not result.passed)
