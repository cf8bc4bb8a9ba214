"""Writes a setup in the formats of other launchers."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from inferenceos.cards import launch_for, supported_part
from inferenceos.cards.draft_policy import DraftSize, RequestKind, sizes_in
from inferenceos.engines import Build, Launch
from inferenceos.engines.installed import modelfile_build
from inferenceos.engines.ollama.parameters import parameters
from inferenceos.engines.process import LOOPBACK
from inferenceos.errors import BadInput, Unsupported
from inferenceos.machine import host
from inferenceos.models import Model
from inferenceos.models.library import ollama_name
from inferenceos.record import Record
from inferenceos.report import quoting
from inferenceos.setup import Setup, changes_text


class Document(Record):
    format: str
    text: str
    path: str | None = None


def plain_name(model: Model) -> str:
    return re.sub(r"[^\w.-]+", "-", model.name, flags=re.ASCII).strip("-") or "model"


@dataclass
class Export:
    model: Model
    build: Build
    setup: Setup
    port: int
    cache: Path
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return plain_name(self.model)

    def launch(self, setup: Setup, build: Build) -> tuple[Launch, dict[str, str]]:
        """Return the launch and its environment. Name a GPU by index, never by its UUID."""
        launch = launch_for(setup.changed({"gpu": None}), build, self.model, setup.context)
        environment = {name: text for name, text in launch.environment.items() if text is not None}
        if (gpu := setup.get("gpu")) is not None:
            environment |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": str(gpu)}
        return launch, environment

    def line(self, with_port: bool = True) -> tuple[list[str], dict[str, str]]:
        launch, environment = self.launch(self.setup, self.build)
        try:
            command = [self.build.program, *self.build.arguments(launch), "--host", LOOPBACK]
        except Unsupported as error:
            raise BadInput(f"{error}. Use --format modelfile or json.") from error
        return command + ["--port", str(self.port)] * with_port, environment

    def command(self) -> str:
        variable = self.build.capabilities.key_variable
        how = f"set {variable}" if variable else "add --api-key-file FILE"
        self.notes.append(f"The server requires a key only if you {how}.")
        return (quoting.powershell if host.name == "windows" else quoting.shell)(*self.line())

    def systemd(self) -> str:
        return quoting.systemd(*self.line(), self.name, self.build.capabilities.key_variable)

    def llama_swap(self) -> str:
        return quoting.llama_swap(*self.line(with_port=False), self.name, host.name == "windows")

    def preset(self) -> str:
        command, environment = self.line(with_port=False)
        if not self.build.capabilities.reads_presets:
            raise BadInput(f"The engine {self.build.name} reads no presets. Use another --format.")
        options = self.build.split_flags(command[1:-2])
        return self._environment_comment(";", environment) + quoting.preset(options, self.name)

    def modelfile(self) -> str:
        ollama = modelfile_build([self.build], self.cache)
        setup, lacking = supported_part(self.setup.changed({"gpu": None}), ollama)
        launch, environment = self.launch(setup.changed({"gpu": self.setup.get("gpu")}), ollama)
        if not self.build.capabilities.serves_modelfiles:
            self.notes.append("This setup was measured on another engine, and not on Ollama.")
        if lost := [*lacking, *(word for word in self.setup.flags if word.startswith("-"))]:
            self.notes.append(f"Ollama has no setting for: {', '.join(lost)}.")
        manifest = self.model.manifest
        source = ollama_name(Path(manifest)) if manifest else str(self.model.path)
        lines = quoting.modelfile(source, parameters(launch))
        return self._environment_comment("#", environment) + "\n".join(lines) + "\n"

    def json(self) -> str:
        environment = self.launch(self.setup, self.build)[1]
        setup = {
            "model": str(self.model.path),
            **self.setup.model_dump(),
            "environment": environment,
        }
        return json.dumps(setup, indent=2) + "\n"

    def _environment_comment(self, comment: str, environment: dict[str, str]) -> str:
        if not environment:
            return ""
        self.notes.append(note := f"Also set these for the server: {changes_text(environment)}")
        return f"{comment} {note}\n"


FORMATS: dict[str, Callable[[Export], str]] = {
    "command": Export.command,
    "preset": Export.preset,
    "llama-swap": Export.llama_swap,
    "modelfile": Export.modelfile,
    "systemd": Export.systemd,
    "json": Export.json,
}


def exported(setup: Export, form: str | None) -> Document:
    """With no format, use the one that suits the setup's engine."""
    form = form or ("command" if setup.build.capabilities.takes_flags else "modelfile")
    if (policy := setup.setup.get("draft_policy")) and form != "modelfile":
        setup.notes.append(_lost_without_gateway(sizes_in(policy)))
    return Document(format=form, text=FORMATS[form](setup))


def _lost_without_gateway(sizes: Mapping[RequestKind, DraftSize]) -> str:
    requests = {
        RequestKind.OPEN: "chat",
        RequestKind.COPY: "edits",
        RequestKind.LONG: "long prompts",
    }
    choices = (f"{sizes[kind].length or 'none'} for {words}" for kind, words in requests.items())
    return (
        f"This export drafts up to {sizes[RequestKind.FIXED].length} tokens, the best fixed number "
        "that was predicted to slow no request. Only `inferenceos start` chooses the "
        f"number for each request ({', '.join(choices)}), and stops drafting when that "
        "loses. So some requests will be slower than the tune measured."
    )
