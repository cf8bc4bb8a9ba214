"""The command tree. Commands import their workflows lazily, so that `--help` stays quick."""

from typing import Annotated

from cyclopts import App, Group, Parameter

EVERYDAY = Group("Everyday", sort_key=0)
UNATTENDED = Group("Unattended and shared", sort_key=1)
STEPS = Group("Single steps", sort_key=2)
Seconds = Annotated[float | None, Parameter(metavar="SECONDS")]

app = App(
    name="inferenceos",
    help="Makes a local LLM faster on this machine, and proves the gain.",
    default_parameter=Parameter(negative=(), show_default=False),
    help_format="plaintext",
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app["--help"].group = app["--version"].group = Group("Help", sort_key=3)
