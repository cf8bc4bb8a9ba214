"""What every check works with. Its files go to a temporary home, never the user's."""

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
from inferenceos.machine import describe_machine
from inferenceos.models import Model
from inferenceos.models.find import find_model
from inferenceos.models.hub import STARTER
from inferenceos.record import Record
from inferenceos.resolve.given import read_options
from inferenceos.serving.choice import Choice
from inferenceos.serving.serve import Service, serve_choice
from inferenceos.settings import Settings
from inferenceos.setup import Setup


class Proof(Record):
    claim: str
    passed: bool
    evidence: Literal["real", "staged"]


def real(claim: str, passed: object) -> Proof:
    return Proof(claim=claim, passed=bool(passed), evidence="real")


def staged(claim: str, passed: object) -> Proof:
    return Proof(claim=claim, passed=bool(passed), evidence="staged")


def refusal(action: Callable[..., object], *arguments: object) -> str:
    """Why it was refused; empty if it was not."""
    try:
        action(*arguments)
    except InferenceOSError as error:
        return str(error)
    return ""


@dataclass
class Rig:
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
        given = read_options(self.users, (), describe_machine(), self.dialogue)
        model = given.model or find_model(STARTER, self.users.cache_dir, self.dialogue)
        return model, given.builds[0]

    @property
    def model(self) -> Model:
        return self._target[0]

    @property
    def build(self) -> Build:
        return self._target[1]

    @property
    def setup(self) -> Setup:
        return Setup(engine=self.build.program, context=self.model.context_for(self.users.context))

    def load(self) -> AbstractContextManager[Server]:
        launch = launch_for(self.setup, self.build, self.model, self.setup.context)
        return self.build.serve(launch, self.settings.timeouts)

    def serve(self) -> AbstractContextManager[Service]:
        choice = Choice(self.model, self.build, self.setup, "mixed", tuned=False)
        return serve_choice(lambda: choice, self.settings, Dialogue())


Check = Callable[[Rig], Iterator[Proof]]
