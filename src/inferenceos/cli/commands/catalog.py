"""Commands for reviewed profiles."""

import json
from pathlib import Path

from cyclopts import App

from inferenceos.cli.app import UNATTENDED, app
from inferenceos.cli.commands.serving import until_stopped
from inferenceos.cli.invocation import current
from inferenceos.cli.options import (
    ActivateOptions,
    CatalogOptions,
    Output,
    SelectOptions,
    TunedOptions,
)

catalog = App(
    name="catalog", help="Reviewed profiles, for many machines.", group=UNATTENDED, sort_key=2
)
app.command(catalog)


def _path(file: Path | None, settings_catalog: Path | None = None) -> Path:
    from inferenceos.catalog.format import PACKAGED

    current.get().refuse_flags()
    return (file or settings_catalog or PACKAGED).expanduser()


@catalog.command(sort_key=0)
def export(
    file: Path,
    /,
    options: TunedOptions = TunedOptions(),
    *,
    source_url: str,
    assessment: Path,
    license: str,
    model_id: str | None = None,
    id: str | None = None,
    priority: int = 100,
) -> None:
    """Add the latest tune to a catalog, as a profile.

    Parameters
    ----------
    file
        The catalog. It is created if it does not exist.
    source_url
        The model's page.
    assessment
        A file in which you explain why the model's licence allows serving it.
    license
        The model's licence, such as Apache-2.0.
    model_id
        Such as hf:owner/name. Default: from a Hugging Face page.
    id
        The profile's name. Default: from the model and the hardware.
    priority
        Among compatible profiles, the lowest number is selected. Default: 100.
    """
    invocation, settings = current.get(), options.settings()
    from inferenceos.catalog.codec import validate
    from inferenceos.workflows.catalog.export import Review, export_profile

    given = {"source_url": source_url, "license": license, "model_id": model_id, "id": id}
    review = validate(Review, {**given, "priority": priority}, "The options")
    invocation.finish(
        export_profile(_path(file), review, assessment, settings, invocation.terminal)
    )


@catalog.command(sort_key=1)
def check(
    file: Path | None = None,
    /,
    options: Output = Output(),
    *,
    manifest: Path | None = None,
    golden: Path | None = None,
) -> None:
    """Check a catalog and its digests, offline.

    Parameters
    ----------
    file
        Default: the packaged catalog, with its own manifest and golden copy.
    manifest
        A dependency manifest that the runtimes must agree with.
    golden
        A reference copy that the catalog must match.
    """
    from inferenceos.catalog.check import check

    path = _path(file := file or options.settings().catalog)
    if file is None:
        manifest = manifest or path.with_name("manifest.json")
        golden = golden or path.with_name("golden.json")
    current.get().finish(check(path, manifest, golden))


@catalog.command(sort_key=2)
def refresh(
    file: Path,
    /,
    options: Output = Output(),
    *,
    manifest: Path | None = None,
    golden: Path | None = None,
    force: bool = False,
) -> None:
    """Recompute a catalog's digests after an edit.

    Parameters
    ----------
    file
        The catalog.
    manifest
        A dependency manifest that the runtimes must agree with.
    golden
        A reference copy to write as well.
    force
        Replace that copy if it exists.
    """
    from inferenceos.catalog.check import refresh

    current.get().finish(refresh(_path(file), manifest, golden and golden.expanduser(), force))


@catalog.command(sort_key=3)
def select(file: Path | None = None, /, options: SelectOptions = SelectOptions()) -> None:
    """Show which profile fits here, and why the others do not.

    Parameters
    ----------
    file
        Default: the packaged catalog.
    """
    invocation, settings = current.get(), options.settings()
    from inferenceos.workflows.catalog.select import select_here

    path, evidence = _path(file, settings.catalog), options.evidence or ()
    reviewed = select_here(path, options.overrides, evidence, settings, invocation.terminal)
    invocation.finish(reviewed.binding.selection)


@catalog.command(sort_key=4)
def activate(
    file: Path | None = None,
    /,
    options: ActivateOptions = ActivateOptions(),
    *,
    assessment: Path | None = None,
) -> None:
    """Serve the profile that fits this machine, without tuning. Fail if none fits.

    Parameters
    ----------
    file
        Default: the packaged catalog.
    assessment
        The licence assessment, if it is not in the catalog's documents folder.
    """
    invocation, settings = current.get(), options.settings()
    from inferenceos.workflows.catalog.select import activate, select_here

    path, evidence = _path(file, settings.catalog), options.evidence or ()
    reviewed = select_here(path, options.overrides, evidence, settings, invocation.terminal)
    until_stopped(activate(reviewed, assessment, settings, invocation.terminal))


@catalog.command(sort_key=5)
def benchmark(
    file: Path | None = None,
    /,
    options: CatalogOptions = CatalogOptions(),
    *,
    profile: str = "",
    workload: str | None = None,
    output: Path | None = None,
) -> None:
    """Run one profile, and write evidence that is bound to it.

    Parameters
    ----------
    file
        Default: the packaged catalog.
    profile
        Its id. It may be left out if there is only one.
    workload
        Default: mixed. Evidence is comparable only within one workload.
    output
        A new file for the evidence. Default: in InferenceOS's own folder.
    """
    invocation, settings = current.get(), options.settings(workload=workload)
    from inferenceos.workflows.catalog.benchmark import benchmark

    invocation.finish(
        benchmark(_path(file, settings.catalog), profile, output, settings, invocation.terminal)
    )


@catalog.command(sort_key=6)
def migrate(
    file: Path, /, options: Output = Output(), *, defaults: Path, output: Path, force: bool = False
) -> None:
    """Convert a version 2 profile to a version 3 catalog.

    Parameters
    ----------
    file
        The version 2 document.
    defaults
        A JSON file with the 13 values that version 2 lacks.
    output
        A new file for the catalog.
    force
        Replace that file if it exists.
    """
    from inferenceos.atomic import check_output
    from inferenceos.catalog.check import summary, write_catalog
    from inferenceos.catalog.codec import read
    from inferenceos.catalog.migrate import Defaults, migrate

    check_output(output := output.expanduser(), force)
    migrated = migrate(_path(file), read(Defaults, defaults))
    write_catalog(output, migrated, replace=force)
    current.get().finish(summary("migrated", output, migrated))


@catalog.command(sort_key=7)
def schema(options: Output = Output()) -> None:
    """Print the catalog's JSON Schema."""
    from inferenceos.catalog.format import json_schema

    print(json.dumps(json_schema(), indent=2))
