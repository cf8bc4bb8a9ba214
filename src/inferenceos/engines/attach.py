"""Connects to a server that someone else started, without changing its settings."""

import contextlib
import ipaddress
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx
import psutil

from inferenceos.dialogue import Dialogue
from inferenceos.engines.connection import Connection
from inferenceos.engines.llamacpp.client import LlamaClient
from inferenceos.engines.ollama.client import OllamaClient
from inferenceos.engines.protocol import Endpoint
from inferenceos.engines.records import Loaded
from inferenceos.errors import BadInput, EngineFailure, Refused
from inferenceos.machine.usage import process_tree, resident_bytes
from inferenceos.options import Timeouts


@dataclass(frozen=True)
class Attached:
    endpoint: Endpoint
    local: bool
    model_path: str | None
    """The model's path on the server's machine."""
    processes: tuple[psutil.Process, ...]
    """The process that listens on the port, and its descendants.

    The listener may be a gateway, a wrapper or Ollama's scheduler, with the engine as its child.
    """
    model_name: str | None = None
    """The model that was chosen, on a server that has several."""

    @property
    def process(self) -> psutil.Process | None:
        """The process with the most resident memory, which is taken to hold the model."""
        return max(self.processes, key=lambda each: resident_bytes([each]) or 0, default=None)


@contextlib.contextmanager
def attach(
    address: str, key: str | None, model: str | None, timeouts: Timeouts, dialogue: Dialogue
) -> Iterator[Attached]:
    url, name = parse_url(address), None
    base, local = str(url).rstrip("/"), is_loopback(url.host)
    with contextlib.closing(Connection(base, key, timeouts.stall_seconds)) as http:
        endpoint: LlamaClient | OllamaClient
        if properties := _identify(http):
            endpoint, path = LlamaClient(http), properties.get("model_path")
            endpoint.loaded = Loaded(**endpoint.loaded_fields(properties))
        else:
            with http.failures(timeouts.load_seconds):
                name = _ollama_model(http, model)
                endpoint, path = _connect_to_ollama(http, name, timeouts, dialogue)
        port = url.port or (443 if url.scheme == "https" else 80)
        processes = (
            tuple(p for each in _listeners(port) for p in process_tree(each)) if local else ()
        )
        yield Attached(endpoint, local, path, processes, name)


def parse_url(address: str) -> httpx.URL:
    """Return the server's base URL. The address may end in /v1, and may lack a scheme."""
    text = address.strip()
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL as error:
        raise BadInput(f"--url is not an address: {error}.") from error
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
        raise BadInput("--url takes an address like http://127.0.0.1:8080, with no user or query.")
    if not 0 < (url.port or 80) < 1 << 16:
        raise BadInput(f"--url has the port {url.port}, and ports end at 65535.")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/v1"), fragment=None)


def is_loopback(name: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(name)
        return address.is_loopback or address.is_unspecified
    return name == "localhost"


def _identify(http: Connection) -> Any:
    """Return a llama-server's properties, or None for Ollama. Raise an error for anything else."""
    for path, expected_key in (("/props", "total_slots"), ("/api/version", "version")):
        try:
            answer = http.get(path)
        except httpx.HTTPError as error:
            raise EngineFailure(f"Nothing answers at {http.url}: {error}.") from error
        except ValueError:
            continue
        except Refused as error:
            if error.status in (401, 403):
                raise BadInput(
                    f"{http.url} needs its API key. Give it with --api-key-file."
                ) from error
            if error.status == 503:
                raise EngineFailure(f"{http.url} is still loading. Try again soon.") from error
            continue
        if isinstance(answer, dict) and expected_key in answer:
            return answer if path == "/props" else None
    raise BadInput(f"{http.url} is neither a llama-server with one model nor an Ollama.")


def _ollama_model(http: Connection, wanted: str | None) -> str:
    loaded, known = (
        [str(each["name"]) for each in http.get(path)["models"]]
        for path in ("/api/ps", "/api/tags")
    )
    spellings = (wanted.lower(), f"{wanted.lower()}:latest") if wanted else ()
    chosen = [name for name in known if name.lower() in spellings] if wanted else loaded or known
    if len(chosen) != 1:
        raise BadInput(f"Name one of this Ollama's models with --model: {', '.join(known)}.")
    return chosen[0]


def _connect_to_ollama(
    http: Connection, name: str, timeouts: Timeouts, dialogue: Dialogue
) -> tuple[OllamaClient, str | None]:
    client = OllamaClient(http, name)
    if not client.read_loaded():
        dialogue.say(f"Asking Ollama to load {name}, as any request would.")
        http.post("/api/generate", timeouts.load_seconds, model=name)
    client.loaded = client.read_loaded() or Loaded()
    source = re.search(r"(?m)^FROM (.+)", http.post("/api/show", model=name).get("modelfile", ""))
    return client, source[1] if source else None


def _listeners(port: int) -> Iterator[psutil.Process]:
    def listens(connection: Any) -> bool:
        return connection.status == psutil.CONN_LISTEN and bool(connection.laddr.port == port)

    try:
        pids = {each.pid for each in psutil.net_connections("tcp") if listens(each)}
    except psutil.AccessDenied:  # macOS lists them only process by process.
        processes = psutil.process_iter(["net_connections"])
        pids = {
            each.pid for each in processes if any(map(listens, each.info["net_connections"] or ()))
        }
    for pid in filter(None, pids):
        with contextlib.suppress(psutil.Error):
            yield psutil.Process(pid)
