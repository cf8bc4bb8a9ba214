"""Running the product as its users do, and as its own layers do."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import httpx
import psutil
from chaos import stage_tune

from inferenceos.dialogue import Dialogue
from inferenceos.settings import load_settings
from inferenceos.workflows.job import open_job
from inferenceos.workflows.serve import serve

save = stage_tune
SCRIPTED = "SCRIPTED_MACHINE"


def command(*arguments):
    scripted = [str(Path(__file__).with_name("scripted.py"))]
    program = scripted if os.environ.get(SCRIPTED) else ["-m", "inferenceos"]
    return [sys.executable, *program, *map(str, arguments)]


def cli(*arguments, status=0, **options):
    done = subprocess.run(
        command(*arguments),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        stdin=subprocess.DEVNULL,
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def cli_json(command, *arguments, **options):
    return json.loads(cli(*command.split(), "--json", *arguments, **options).stdout)


@contextlib.contextmanager
def running(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(
        command(*arguments), encoding="utf-8", errors="replace", **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def is_gone(process):
    """A process shows as a zombie while its other threads, which hold its sockets, still end."""
    try:
        return not process.is_running() or (
            process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        )
    except psutil.NoSuchProcess:
        return True


class User(Dialogue):
    """Says yes to the questions that contain one of the given words."""

    can_ask = True

    def __init__(self, *agrees_to):
        self.agrees_to, self.heard, self.asked = agrees_to, [], []

    def say(self, text):
        self.heard.append(text)

    def ask(self, question, seconds=None):
        self.asked.append(question)
        return any(word in question for word in self.agrees_to)

    def was_told(self, words):
        return any(words in text for text in self.heard)


@contextlib.contextmanager
def measuring_job(flags=(), **options):
    with (
        open_job(load_settings(**options), flags, User()) as job,
        job.measuring("test") as (runner, _),
    ):
        yield job, runner


def write_standin(folder, name="llama-server"):
    folder.mkdir(exist_ok=True)
    source = f"# {name}\n{Path(__file__).with_name('standin.py').read_text()}"
    if sys.platform == "win32":
        import distlib

        # The launcher that pip makes programs with: it runs the archive at its end.
        launcher = Path(distlib.__file__).with_name("t64.exe").read_bytes()
        (program := folder / f"{name}.exe").write_bytes(
            launcher + f'#!"{sys.executable}" -S\n'.encode()
        )
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as scripts:
            scripts.writestr(zipfile.ZipInfo("__main__.py"), source)
        with program.open("ab") as file:
            file.write(archive.getvalue())
    else:
        (program := folder / name).write_text(f"#!{sys.executable} -S\n{source}")
        program.chmod(0o755)
    return program


def client(ready):
    key = Path(ready.key_file).read_text()
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.Client(base_url=ready.url, headers=headers, timeout=120, trust_env=False)


def chat(http, text="Tell a story.", tokens=16, **more):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, **more}
    return http.post("/v1/chat/completions", json=body)


def served(options, flags=(), **more):
    user = User()
    with serve(load_settings(engine=options["engine"], port=0, **more), flags, user) as service:
        return service.ready, user
