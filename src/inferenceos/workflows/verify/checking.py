"""The environment and helpers for checks. They write to a temporary home, not the user's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from inferenceos.cards import launch_for
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build, Server
from inferenceos.errors import InferenceOSError
from inferenceos.models import Model
from inferenceos.models.hub import STARTER
from inferenceos.record import Record
from inferenceos.resolve.given import read_request
from inferenceos.resolve.serving import ServedSetup
from inferenceos.serving.service import Service
from inferenceos.settings import Settings
from inferenceos.setup import Setup
from inferenceos.workflows.serve import serve_chosen


class Proof(Record):
    claim: str
    passed: bool
    evidence: Literal["real", "staged"]


def real(claim: str, passed: object) -> Proof:
    return Proof(claim=claim, passed=bool(passed), evidence="real")


def staged(claim: str, passed: object) -> Proof:
    return Proof(claim=claim, passed=bool(passed), evidence="staged")


def refusal(action: Callable[..., object], *arguments: object) -> str:
    """Run the action, and return its error message, or an empty string if it succeeded."""
    try:
        action(*arguments)
    except InferenceOSError as error:
        return str(error)
    return ""


@dataclass
class CheckEnvironment:
    users: Settings
    dialogue: Dialogue
    home: Path

    @cached_property
    def settings(self) -> Settings:
        validity = ("low_clock_ratio", "clock_drop", "spoiling_samples", "foreign_load_share")
        defaults = {name: Settings.model_fields[name].default for name in validity}
        ours = {"home": self.home, "port": 0, "api_key_file": None, "require_telemetry": False}
        return self.users.model_copy(update={**defaults, **ours})

    @cached_property
    def _target(self) -> tuple[Model, Build]:
        request = self.users.setup_request()._replace(model=self.users.model or STARTER)
        given = read_request(request, self.users.sources, self.dialogue)
        return given.model, given.builds[0]

    @property
    def model(self) -> Model:
        return self._target[0]

    @property
    def build(self) -> Build:
        return self._target[1]

    @property
    def setup(self) -> Setup:
        return Setup(engine=self.build.program, context=self.model.context_for(self.users.context))

    def load(self, setup: Setup | None = None) -> AbstractContextManager[Server]:
        launch = launch_for(setup or self.setup, self.build, self.model, self.setup.context)
        return self.build.serve(launch, self.settings.timeouts)

    def serve(self) -> AbstractContextManager[Service]:
        choice = ServedSetup(self.model, self.build, self.setup, "mixed", tuned=False)
        return serve_chosen(lambda: choice, self.settings, Dialogue())


Check = Callable[[CheckEnvironment], Iterator[Proof]]
