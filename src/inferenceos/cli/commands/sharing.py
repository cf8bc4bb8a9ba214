"""Commands that write something for another program, or for a person."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from inferenceos.cli.app import EVERYDAY, STEPS, app
from inferenceos.cli.invocation import current
from inferenceos.cli.options import TunedOptions

if TYPE_CHECKING:
    from inferenceos.report.export import Document

Format = Parameter(name="--format")


@app.command(group=EVERYDAY, sort_key=5)
def export(
    options: TunedOptions = TunedOptions(),
    *,
    form: Annotated[str | None, Format] = None,
    output: Path | None = None,
    port: int | None = None,
) -> None:
    """Write the saved setup for another launcher.

    Parameters
    ----------
    form
        command (the default), preset, llama-swap, modelfile, systemd or json.
    output
        A file to write. Default: standard output.
    port
        The port in the command. Default: 8080.
    """
    run, settings = current.get(), options.settings(port=port)
    run.refuse_flags()
    from inferenceos.report.export import export

    _deliver(export(settings, run.terminal, form), output)


@app.command(group=EVERYDAY, sort_key=6)
def report(
    options: TunedOptions = TunedOptions(),
    *,
    form: Annotated[str, Format] = "html",
    output: Path | None = None,
) -> None:
    """Write a page about the latest tune.

    Parameters
    ----------
    form
        html (the default), or markdown for a bug report.
    output
        A file to write. Default: inferenceos-report.html, or standard output for markdown.
    """
    run, settings = current.get(), options.settings()
    run.refuse_flags()
    from inferenceos.report.page import report

    page = report(settings, run.terminal, form)
    _deliver(page, output or (Path("inferenceos-report.html") if page.format == "html" else None))


def _deliver(document: "Document", output: Path | None) -> None:
    from inferenceos.atomic import write_output

    run = current.get()
    if output:
        write_output(output := output.expanduser().absolute(), document.text)
        run.terminal.say(f"Wrote {output}")
    if run.as_json:
        run.finish(document.model_copy(update={"path": output and str(output)}))
    elif not output and sys.stdout.isatty():
        run.finish(document)
    elif not output:
        sys.stdout.buffer.write(document.text.encode(errors="surrogateescape"))


@app.command(group=STEPS)
def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that completes these commands in your shell."""
    print(app.generate_completion(shell=shell))
