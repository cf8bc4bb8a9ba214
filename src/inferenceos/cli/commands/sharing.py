"""Commands that write exports, reports and shell completions."""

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
_USUAL_REPORT = Path("inferenceos-report.html")


@app.command(group=EVERYDAY, sort_key=5)
def export(
    options: TunedOptions = TunedOptions(),
    *,
    form: Annotated[str | None, Format] = None,
    output: Path | None = None,
    force: bool = False,
    port: int | None = None,
) -> None:
    """Write the saved setup for another launcher, or a coding agent's settings.

    Parameters
    ----------
    form
        command (the default), preset, llama-swap, modelfile, systemd or json. For an agent:
        opencode, codex, claude-code or aider.
    output
        A file to write. Default: standard output.
    force
        Replace that file if it exists.
    port
        The port in the command. Default: 8080.
    """
    invocation, settings = current.get(), options.settings(port=port)
    invocation.refuse_flags()
    output = _checked(output, force)
    from inferenceos.atomic import write_output
    from inferenceos.workflows.export import export

    document = export(settings, invocation.terminal, form)
    if output:
        write_output(output, document.text, force)
    _deliver(document, output)


@app.command(group=EVERYDAY, sort_key=6)
def report(
    options: TunedOptions = TunedOptions(),
    *,
    form: Annotated[str, Format] = "html",
    output: Path | None = None,
    force: bool = False,
) -> None:
    """Write a page about the latest tune.

    Parameters
    ----------
    form
        html (the default), or markdown for a bug report.
    output
        A file to write. Default: inferenceos-report.html, or standard output for markdown.
    force
        Replace that file if it exists. Without this, the default name gets a number.
    """
    invocation, settings = current.get(), options.settings()
    invocation.refuse_flags()
    output = _checked(output, force)
    from inferenceos.atomic import write_output, write_under_free_name
    from inferenceos.workflows.report import report

    page = report(settings, invocation.terminal, form)
    if output or (force and page.format == "html"):
        write_output(output := output or _USUAL_REPORT.absolute(), page.text, force)
    elif page.format == "html":
        output = write_under_free_name(_USUAL_REPORT.absolute(), page.text)
    _deliver(page, output)


def _checked(output: Path | None, force: bool) -> Path | None:
    from inferenceos.atomic import check_output

    if output:
        check_output(output := output.expanduser().absolute(), force)
    return output


def _deliver(document: "Document", output: Path | None) -> None:
    """Say where the document was written, or print it."""
    invocation = current.get()
    if output:
        invocation.terminal.say(f"Wrote {output}")
    if invocation.as_json:
        invocation.finish(document.model_copy(update={"path": output and str(output)}))
    elif not output and sys.stdout.isatty():
        invocation.finish(document)
    elif not output:
        sys.stdout.buffer.write(document.text.encode(errors="surrogateescape"))


@app.command(group=STEPS)
def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that completes these commands in your shell."""
    print(app.generate_completion(shell=shell))
