"""Writes the settings that point a coding agent at `inferenceos start`. None holds the key."""

import json
from collections.abc import Callable
from typing import NamedTuple

_KEY_VARIABLE = "INFERENCEOS_API_KEY"
_PROVIDER = "inferenceos"
_WAIT_SECONDS = 3600  # A long prompt can take this long on a CPU.


class Served(NamedTuple):
    name: str
    """The model's name, with only letters, digits, dots, dashes and underscores."""
    url: str
    context: int

    @property
    def answer_tokens(self) -> int:
        """Agents keep this much of the context free for an answer."""
        return min(self.context // 4, 16384)


class Client(NamedTuple):
    settings: Callable[[Served], str]
    file: str
    key_variable: str
    min_context: int
    """Roughly the context that its system prompt, its tools and a short task need."""


def _opencode(served: Served) -> str:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "InferenceOS",
        "options": {"baseURL": f"{served.url}/v1", "apiKey": f"{{env:{_KEY_VARIABLE}}}"},
        "models": {
            served.name: {"limit": {"context": served.context, "output": served.answer_tokens}}
        },
    }
    # Without `small_model`, it may send a conversation elsewhere to get its title.
    models = dict.fromkeys(("model", "small_model"), f"{_PROVIDER}/{served.name}")
    return json.dumps({**models, "provider": {_PROVIDER: provider}}, indent=2) + "\n"


def _codex(served: Served) -> str:
    return f"""\
model = "{served.name}"
model_provider = "{_PROVIDER}"
model_context_window = {served.context}
model_auto_compact_token_limit = {served.context - served.answer_tokens}

[model_providers.{_PROVIDER}]
name = "InferenceOS"
base_url = "{served.url}/v1"
env_key = "{_KEY_VARIABLE}"
wire_api = "responses"
stream_idle_timeout_ms = {_WAIT_SECONDS * 1000}
"""


def _claude_code(served: Served) -> str:
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("OPUS", "SONNET", "HAIKU"))
    variables = {
        "ANTHROPIC_BASE_URL": served.url,
        **dict.fromkeys(("ANTHROPIC_MODEL", *tiers), served.name),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": served.context,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": served.answer_tokens,
        "CLAUDE_CODE_ATTRIBUTION_HEADER": 0,  # It would change the start of every prompt.
        "API_TIMEOUT_MS": _WAIT_SECONDS * 1000,
    }
    return json.dumps({"env": {name: str(v) for name, v in variables.items()}}, indent=2) + "\n"


def _aider(served: Served) -> str:
    import yaml

    model = f"openai/{served.name}"
    settings = {
        "model": model,
        "openai-api-base": f"{served.url}/v1",
        "timeout": _WAIT_SECONDS,
        "max-chat-history-tokens": served.context // 2,
        "map-tokens": min(served.context // 8, 4096),
        "map-refresh": "files",  # Otherwise the map, early in the prompt, changes at each turn.
        "show-model-warnings": False,
    }
    limits = {
        "max_input_tokens": served.context,
        "max_output_tokens": served.answer_tokens,
        "litellm_provider": "openai",
        "mode": "chat",
    }
    return (
        f"{yaml.safe_dump(settings, sort_keys=False)}"
        "# To be warned of a prompt beyond the context, put this in .aider.model.metadata.json:\n"
        f"# {json.dumps({model: limits})}\n"
    )


CLIENTS = {
    "opencode": Client(_opencode, "opencode.json", _KEY_VARIABLE, 16384),
    "codex": Client(_codex, "~/.codex/config.toml", _KEY_VARIABLE, 16384),
    "claude-code": Client(
        _claude_code, ".claude/settings.local.json", "ANTHROPIC_AUTH_TOKEN", 32768
    ),
    "aider": Client(_aider, ".aider.conf.yml", "OPENAI_API_KEY", 4096),
}
