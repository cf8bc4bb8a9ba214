"""Turns one record, in any of the usual shapes of APIs and datasets, into a chat request."""

import contextlib
import json
import re
from collections.abc import Collection
from typing import Annotated, Any, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)

from inferenceos.engines import Chat
from inferenceos.engines.records import Message, without_billing_stamp
from inferenceos.errors import BadInput
from inferenceos.measure.workloads.messages import (
    chat_messages,
    chat_tool_choice,
    chat_tools,
    field_name,
    fields_of,
    is_message,
)

DEFAULT_CLASS = "requests"
USUAL_FIELDS = "messages, conversations, prompt, instruction, question, input, text or turns"

# In each of these four lists, the first field that a record has is the one that is used.
_CONVERSATIONS = ("messages", "conversations", "conversation", "turns")
_PROMPTS = (
    "prompt", "instruction", "question", "query", "problem", "user_prompt", "user_message",
    "user_input", "human", "input", "inputs", "prompts", "questions", "text",
)  # fmt: skip
_SYSTEMS = ("system", "instructions", "system_prompt", "system_message")
_ANSWERS = ("completion", "output", "response", "solution", "answer", "assistant", "chosen")

_ENVELOPES = ("body", "params", "request", "row", "options")
_ANSWER_PARTS = (
    "choices",
    "message",
    "content",
    "text",
    "reasoning_content",
    "tool_calls",
    "function",
    "arguments",
)
_PASSAGES = ("input", "context")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "num_predict")

_DEFAULT_TOKENS = 128
# A label such as "B" is too short to time, and one long essay must not use up a tune's time.
_MIN_SAVED_TOKENS, _MAX_SAVED_TOKENS = 16, 1024
_BYTES_PER_TOKEN = 4
_SURROGATE = re.compile("[\ud800-\udfff]")
_SHORT_NAME = re.compile(r"[a-z_][a-z_0-9]{0,23}")


def _decoded(value: Any) -> Any:
    """Parse a list or an object that is held as JSON text, as in tables and some datasets."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _with_decimal_point(value: Any) -> Any:
    """Accept a decimal comma, since spreadsheets in many countries write 0,7."""
    return value.replace(",", ".") if isinstance(value, str) else value


_Number = Annotated[float, BeforeValidator(_with_decimal_point)]
_Object = Annotated[dict[Any, Any], BeforeValidator(_decoded)]
_Tools = Annotated[list[dict[Any, Any]], BeforeValidator(_decoded), AfterValidator(chat_tools)]


class _Options(BaseModel):
    """The fields that are passed on to the engine."""

    model_config = ConfigDict(allow_inf_nan=False)

    temperature: Annotated[_Number, Field(ge=0)] | None = None
    top_p: _Number | None = None
    top_k: int | None = None
    min_p: _Number | None = None
    typical_p: _Number | None = None
    seed: int = 0
    stop: Annotated[Any, BeforeValidator(_decoded)] = None
    repeat_penalty: _Number | None = None
    presence_penalty: _Number | None = None
    frequency_penalty: _Number | None = None
    tools: _Tools | None = None
    tool_choice: Annotated[Any, AfterValidator(chat_tool_choice)] = None
    response_format: _Object | None = None
    chat_template_kwargs: _Object | None = None
    ignore_eos: bool | None = None


_OPTIONS = frozenset(_Options.model_fields)
RECORDED = (
    "messages", "input", "prompt", "system", "instructions", *_LIMITS, *_Options.model_fields,
    "stop_sequences", "options", "format", "text", "think",
)  # fmt: skip
"""The fields of a chat request that a workload uses. Those that hold the prompt come first."""


class Request(NamedTuple):
    class_name: str
    messages: list[Message]
    tokens: int
    options: dict[str, Any]
    limit: int | None = None
    """The client's own limit on the answer's tokens."""

    def answered_in(self, tokens: int) -> "Request":
        """Return the request with the length of an answer that it is known to have had."""
        if self.limit and self.options.get("ignore_eos"):
            return self
        return self._replace(tokens=min(tokens, self.limit or tokens))

    def chat(self) -> Chat:
        text = json.dumps([self.messages, self.options], ensure_ascii=False)
        messages, options = json.loads(_encodable(text))
        return Chat(messages=tuple(messages), max_tokens=self.tokens, options=options)


def _encodable(text: str) -> str:
    """Replace lone surrogates, such as half of an emoji, which JSON can hold but UTF-8 cannot."""
    return _SURROGATE.sub("\ufffd", text)


def is_request(record: dict[str, Any]) -> bool:
    try:
        return request_of(record) is not None
    except BadInput:
        return False


def prompt_field(names: Collection[str]) -> str | None:
    """Find the field, among a record's or a table's, that holds the prompt."""
    for name in _CONVERSATIONS + _PROMPTS:
        if name in names:
            return name
    # By itself, `user` is an account's name.
    return "user" if "user" in names and "assistant" in names else None


def has_prompt(record: Any) -> bool:
    if not isinstance(record, dict) or is_message(record):
        return False
    return prompt_field(_unwrapped(record)) is not None


def request_of(record: Any) -> Request | None:
    """Convert a record. Return None for an empty prompt, since most large datasets have a few."""
    if isinstance(record, str):
        plain = Request(DEFAULT_CLASS, [_user(record)], _DEFAULT_TOKENS, {"seed": 0})
        return plain if record else None
    if not isinstance(record, dict | list):
        raise BadInput("A request must be an object, a list of messages or a string.")
    fields = _unwrapped(record) if isinstance(record, dict) else {"messages": record}
    messages, answer = _conversation(fields), list[Message]()
    # A saved transcript ends with the answer, which is what the model is to write.
    while messages and messages[-1]["role"] == "assistant":
        answer.append(messages.pop())
    if not any(message["content"] for message in messages):
        return None
    limits = [each for key in _LIMITS if key in fields and (each := _limit(fields, key)) > 0]
    messages, limit = _system(fields, messages[0]) + messages, min(limits, default=None)
    request = Request(_class_name(fields), messages, limit or 0, _options(fields), limit)
    # A limit is a poor guide to the length, since most answers end sooner.
    saved: Any = answer or next(filter(None, map(fields.get, _ANSWERS)), None)
    return request.answered_in(saved_answer_tokens(saved) or _DEFAULT_TOKENS)


def _unwrapped(record: dict[str, Any]) -> dict[str, Any]:
    """Flatten a batch file's request, and Ollama's options, into the top-level fields."""
    fields = {field_name(key): value for key, value in record.items()}
    for key in _ENVELOPES:
        if isinstance(fields.get(key), dict):
            fields |= fields_of(fields.pop(key))
    filled = {key: value for key, value in fields.items() if value not in (None, "", [])}
    # A blank prompt is kept so that its record is skipped. A missing prompt is an error.
    if len(filled) < len(fields) and not prompt_field(filled) and (blank := prompt_field(fields)):
        return {blank: ""}
    return filled


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _conversation(fields: dict[str, Any]) -> list[Message]:
    if not (key := prompt_field(fields)):
        names = ", ".join([name for name in fields if _SHORT_NAME.fullmatch(name)][:6])
        found = f"a record with the fields {names}" if names else "a record of another kind"
        raise BadInput(f"It looks like {found}. A request needs one of {USUAL_FIELDS}.")
    match _decoded(fields[key]) if key in _CONVERSATIONS else fields[key]:
        case "":
            return []
        case [str(first), *_] if key == "turns":
            # MT-Bench's later turns follow answers that the file does not have.
            return [_user(first)]
        case [str(only)]:
            return [_user(only)]
        case list(items):
            return chat_messages(items, key)
        case str(text) if key not in _CONVERSATIONS:
            passages = [fields.get(name) for name in _PASSAGES if name != key]
            prompt = "\n\n".join([text, *(each for each in passages if isinstance(each, str))])
            return [*_history(fields), _user(prompt)]
    wanted = "a list of messages" if key in _CONVERSATIONS else "text or a list of messages"
    raise BadInput(f"{key}: It must be {wanted}.")


def _history(fields: dict[str, Any]) -> list[Message]:
    """Read the earlier turns, which Alpaca files keep as pairs of a question and its answer."""
    pairs, messages = _decoded(fields.get("history")), list[Message]()
    for pair in pairs if isinstance(pairs, list) else ():
        match pair:
            case [str(question), str(answer)]:
                messages += [_user(question), {"role": "assistant", "content": answer}]
    return messages


def _system(fields: dict[str, Any], first: Message) -> list[Message]:
    if not (key := next((name for name in _SYSTEMS if name in fields), None)):
        return []
    system = chat_messages([{"role": "system", "content": fields[key]}], key)
    if isinstance(text := system[0]["content"] if system else None, str):
        system[0]["content"] = without_billing_stamp(text)
    # Some datasets have the same system prompt in both places.
    return [] if system == [first] else system


def _class_name(fields: dict[str, Any]) -> str:
    name = fields.get("class", DEFAULT_CLASS)
    if not isinstance(name, str | int) or len(str(name)) > 40:
        raise BadInput("class: It must be a name of at most 40 characters.")
    return _encodable(str(name))


def _options(fields: dict[str, Any]) -> dict[str, Any]:
    given = _renamed_options(fields) | {key: fields[key] for key in fields.keys() & _OPTIONS}
    if not given:
        return {"seed": 0}
    try:
        options = _Options.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        # The error is not chained, because its own text quotes the value.
        raise BadInput(f"{first['loc'][0]}: {first['msg']}.") from None
    return {key: value for key, value in vars(options).items() if value not in (None, [])}


def _renamed_options(fields: dict[str, Any]) -> dict[str, Any]:
    """Collect the options that Anthropic, Ollama and the Responses API spell differently."""
    options = {}
    if "stop_sequences" in fields:
        options["stop"] = fields["stop_sequences"]
    if isinstance(fields.get("think"), bool):
        options["chat_template_kwargs"] = {"enable_thinking": fields["think"]}
    match fields.get("format") or (fields.get("text") if "input" in fields else None):
        case "json" | {"format": {"type": "json_object"}}:
            options["response_format"] = {"type": "json_object"}
        case {"format": {"schema": schema}} | ({"type": _} as schema):
            options["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return options


def saved_answer_tokens(answer: Any) -> int | None:
    """Estimate the tokens of a saved answer, or return None if it is empty."""
    size = _text_bytes(answer)
    return (
        min(max(size // _BYTES_PER_TOKEN, _MIN_SAVED_TOKENS), _MAX_SAVED_TOKENS) if size else None
    )


def _limit(fields: dict[str, Any], key: str) -> int:
    # A spreadsheet's 1.000 or 1,000 could mean one or a thousand, so it is refused.
    if not (whole := re.fullmatch(r"(-?\d{1,18})([.,]00?)?", str(fields[key]).strip())):
        raise BadInput(f"{key}: It must be a whole number, with no separator of thousands.")
    return int(whole[1])


def _text_bytes(answer: Any) -> int:
    match answer:
        case str(text):
            return len(text.encode(errors="replace"))
        case [*_, {"role": "assistant"} as last] if any(map(_is_question, answer)):
            return _text_bytes(last)
        case list(parts):
            return sum(map(_text_bytes, parts))
        case dict(part):
            return sum(_text_bytes(part.get(key)) for key in _ANSWER_PARTS)
    return 0


def _is_question(message: Any) -> bool:
    """Detect a user turn, since preference datasets repeat the conversation before the answer."""
    return isinstance(message, dict) and message.get("role") == "user"


def requests_text(class_name: str) -> str:
    """Name a class's requests in a sentence, as in "chat requests"."""
    return "requests" if class_name == DEFAULT_CLASS else f"{class_name} requests"
