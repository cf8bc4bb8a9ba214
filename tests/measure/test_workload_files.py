"""The shapes and formats in which people hold their requests."""

import csv
import gzip
import io
import json
import traceback
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from inferenceos.errors import BadInput
from inferenceos.measure.workloads.file import RECORDED, is_request, load_workload

SYSTEM, ANSWER = "Be brief.", "word " * 40
PROMPTS = ['Say "é", then; stop', "Two\nlines: here", "Third"]
SCHEMA = {"type": "object", "properties": {}}
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def load(content, name="w.jsonl"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_workload(name)


def lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def chats(workload):
    (only,) = workload.classes
    return [only.task(use, n)[0] for use, count in only.distinct.items() for n in range(count)]


def prompts(workload):
    return sorted(chat.messages[-1]["content"] for chat in chats(workload))


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def blocks(text, kind="text"):
    return [{"type": kind, "text": text}]


def transcript(prompt):
    return [said("system", SYSTEM), said("user", prompt), said("assistant", ANSWER)]


def share_gpt(prompt):
    turns = zip(("system", "human", "gpt"), (SYSTEM, prompt, ANSWER), strict=True)
    return [{"from": who, "value": text} for who, text in turns]


SHAPES = {
    "batch": lambda p: {"custom_id": "1", "body": {"model": "m", "messages": transcript(p)}},
    "responses": lambda p: {
        "instructions": SYSTEM,
        "input": [said("user", blocks(p, "input_text"), type="message")],
        "text": {"verbosity": "low"},
        "output": [said("assistant", blocks(ANSWER, "output_text"))],
    },
    "anthropic": lambda p: {
        "params": {
            "system": blocks(SYSTEM),
            "max_tokens": 32000,
            "messages": [said("user", blocks(p)), said("assistant", blocks(ANSWER))],
        }
    },
    "ollama": lambda p: {
        "system": SYSTEM,
        "prompt": p,
        "options": {"num_predict": -1, "num_ctx": 8192},
        "context": [1, 2],
        "response": ANSWER,
    },
    "sharegpt": lambda p: {"id": "1", "conversations": share_gpt(p)},
    "lmsys": lambda p: {"conversation": transcript(p), "turn": 1},
    "alpaca": lambda p: {"system": SYSTEM, "instruction": p, "input": "", "output": ANSWER},
    "completion": lambda p: {"prompt": transcript(p)[:2], "completion": transcript(p)[2:]},
    "preference": lambda p: {"system": SYSTEM, "prompt": p, "chosen": transcript(p)[1:]},
    "question": lambda p: {"System Prompt": SYSTEM, "Question": p, "answer": ANSWER},
    "mt-bench": lambda p: {"system": SYSTEM, "turns": [p, "Again."], "answer": ANSWER},
}
SAVED_AS = {
    "lines": lines,
    "list": lambda records: json.dumps(records, indent=1),
    "wrapper": lambda records: json.dumps({"tags": ["a"], "evals": records, "version": 1}),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_same_requests(shape, saved_as):
    found = chats(load(SAVED_AS[saved_as](list(map(SHAPES[shape], PROMPTS))), "w.json"))
    assert found == chats(load(lines({"messages": transcript(p)} for p in PROMPTS)))
    assert {(chat.messages[0]["content"], chat.max_tokens) for chat in found} == {(SYSTEM, 50)}


def test_an_instructions_input_and_history_are_part_of_the_prompt():
    records = [{"instruction": "Fix.", "input": p, "history": [["Hi", "Yes?"]]} for p in "ab"]
    workload = load(lines([*records, {"instruction": ""}, {"conversations": []}]))
    assert prompts(workload) == ["Fix.\n\na", "Fix.\n\nb"]
    assert chats(workload)[0].messages[:2] == (said("user", "Hi"), said("assistant", "Yes?"))


@pytest.mark.parametrize(
    "fields",
    [{"format": SCHEMA}, {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}],
)
def test_each_apis_schema_becomes_a_response_format(fields):
    chat, _ = chats(load(lines({"input": prompt, **fields} for prompt in "ab")))
    assert chat.options["response_format"]["json_schema"] == {"schema": SCHEMA}


def test_each_apis_tool_calls_become_openais():
    def openai(prompt):
        call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
        turns = [said("assistant", None, tool_calls=[call]), said("tool", "2", tool_call_id="c")]
        function = {"name": "f", "description": "", "parameters": SCHEMA}
        tools = [{"type": "function", "function": function}]
        return {
            "messages": [said("user", prompt), *turns],
            "tools": tools,
            "tool_choice": "required",
        }

    def anthropic(prompt):
        call = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": blocks("2")}
        turns = [said("assistant", [{"type": "thinking"}, call]), said("user", [result])]
        tools = [{"name": "f", "input_schema": SCHEMA}]
        return {
            "messages": [said("user", prompt), *turns],
            "tools": tools,
            "tool_choice": {"type": "any"},
        }

    def responses(prompt):
        call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": 1}'}
        result = {"type": "function_call_output", "call_id": "c", "output": "2"}
        items = [said("user", prompt), {"type": "reasoning"}, call, result]
        tools = [{"type": "function", "name": "f", "parameters": SCHEMA}, {"type": "web_search"}]
        return {"input": items, "tools": tools, "tool_choice": "required"}

    first, *others = (chats(load(lines(map(api, "ab")))) for api in (openai, anthropic, responses))
    assert others == [first, first]
    assert first[0].options["tools"] == openai("")["tools"]
    assert first[0].messages[1]["tool_calls"] == openai("")["messages"][1]["tool_calls"]


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"max_tokens": 32000}, 128),
        ({"max_tokens": -1}, 128),
        ({"max_tokens": 0, "max_completion_tokens": None}, 128),
        ({"max_output_tokens": 9}, 9),
        ({"n_predict": 9}, 9),
        ({"options": {"num_predict": 9}}, 9),
        ({"max_tokens": 900, "ignore_eos": True}, 900),
        ({"max_tokens": -1, "ignore_eos": True}, 128),
        ({"max_tokens": 32000, "completion": "four" * 300}, 300),
        ({"max_tokens": 200, "completion": "four" * 300}, 200),
        ({"completion": "four" * 30000}, 1024),
        ({"completion": "B"}, 16),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_limit_is_not_the_answers_length(fields, tokens):
    records = [{"messages": [said("user", prompt)], **fields} for prompt in "ab"]
    assert {chat.max_tokens for chat in chats(load(lines(records)))} == {tokens}
    assert is_request({key: records[0][key] for key in RECORDED if key in records[0]})


@pytest.mark.parametrize("name", ["w.csv", "w.txt"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_reads_as_its_json_does(delimiter, name):
    rows = [[prompt, "0,5" if delimiter == ";" else 0.5, ""] for prompt in PROMPTS]
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([["Prompt", "temperature", "seed"], *rows, []])
    expected = load(lines({"prompt": prompt, "temperature": 0.5} for prompt in PROMPTS))
    assert load(f"\ufeff{table.getvalue()}", name).identity == expected.identity


def test_a_table_may_have_a_title_or_one_column():
    assert prompts(load("sep=;\nOur prompts;\n\nid;prompt\n1;a\n2;b\n", "w.csv")) == ["a", "b"]
    assert prompts(load('prompt\nHi, you\n"Bye, you"\n', "w.csv")) == ["Bye, you", "Hi, you"]


@pytest.mark.parametrize(
    "texts",
    [
        ["Hello, world", "Goodbye, world", "Thanks, again"],
        ["Question: what is a cat?", "Question: what is a dog?"],
        ["translate: the cat", "translate: the dog"],
        ["Add 1,000 and 5", "Add 2,000 and 5"],
        ["- Name a cat: any", "- Name a dog: any"],
        ["[Urgent] Reply, please", "{name} is late; say so"],
    ],
)
def test_prose_with_commas_and_colons_is_one_prompt_a_line(texts):
    assert prompts(load("\n".join(texts), "w.txt")) == sorted(texts)


MARKER = "pomegranate"
REFUSED = [
    ("w.yaml", f"- {MARKER}\n- b\n", "YAML"),
    ("w.txt", f"# Mine\n- prompt: {MARKER}\n- prompt: b\n", "YAML"),
    ("w.txt", f"requests:\n  - {MARKER}\n  - b\n", "YAML"),
    ("w.txt", f"{MARKER}\nb\n".encode("utf-16"), "UTF-16"),
    ("w.txt", f"{MARKER}\nb\n".encode("utf-16-le"), "UTF-16"),
    ("w.txt", f"{MARKER}\nb\n".encode("utf-16-be"), "UTF-16"),
    ("w.txt", f"{MARKER}\né\n".encode("latin-1"), "older encoding"),
    ("w.parquet", b"PAR1\x15\x04", "Parquet"),
    ("w.jsonl.gz", gzip.compress(MARKER.encode(), mtime=0), "gzip"),
    ("w.xlsx", b"PK\x03\x04", "Excel workbook"),
    ("w.csv", f"{MARKER},1\nb,2\n", "no column of prompts"),
    ("w.txt", f"id,utterance\n1,{MARKER}\n2,b\n", "no column of prompts"),
    ("w.csv", f"role,content\nuser,{MARKER}\nassistant,b\n", "no column of prompts"),
    ("w.csv", f"prompt,seed\na,1\n{MARKER}, too,2\n", "line 3: The row has more cells"),
    ("w.csv", f'prompt,seed\n"{MARKER},1\nb,2\n', "line 2: A cell's quotation marks"),
    ("w.csv", f"prompt;max_tokens\n{MARKER};32.000\n", "line 2: max_tokens"),
    ("w.jsonl", lines([{f"Is a {MARKER} red?": "Yes"}]), "a record of another kind"),
    ("w.jsonl", lines([{"prompt": "a", "temperature": MARKER}]), "line 1: temperature"),
    ("w.jsonl", lines([{"messages": [said(MARKER, "a")]}]), "line 1: messages.0.role"),
    ("w.jsonl", lines([{"prompt": "a", "class": MARKER}, "b", "c"]), "class of line 1"),
    ("w.jsonl", lines({"prompt": "a", "class": n} for n in range(9)), "line 9.*8 classes"),
    ("w.jsonl", f'"a"\n{{"prompt": "{MARKER}"\n"b"\n', "line 2, is not valid JSON"),
    ("w.jsonl", f'"a"\n"b"\n{{"messages": [{MARKER}]}}\n', "line 3, is not valid JSON"),
    ("w.jsonl", f'{{"messages": ["{MARKER}\n' * 3, "line 1, is not valid JSON"),
    ("w.json", f'{{\n"data": [\n"a",\n"b",\n"{MARKER}', "line 5, is not valid JSON"),
]


@pytest.mark.parametrize(("name", "content", "cause"), REFUSED, ids=[each[2] for each in REFUSED])
def test_any_other_file_is_described_and_never_quoted(name, content, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        load(content, name)
    assert MARKER not in "".join(traceback.format_exception(refusal.value))


def test_a_recording_cut_at_any_character_loses_only_that_line():
    whole = [lines([{"messages": [said("user", prompt)]}]) for prompt in "ab"]
    options = {"temperature": 1e-7, "max_tokens": -1, "ignore_eos": False, "stop": None}
    line = json.dumps({"messages": [said("user", 'é "😀"\n')], **options})
    for cut in (line[:length] for length in range(1, len(line))):
        for parts in ([*whole, cut], [f"{cut}\n", *whole], [whole[0], f"{cut}\n", whole[1]]):
            assert prompts(load("".join(parts))) == ["a", "b"], parts
        assert {"a", "b"} <= set(prompts(load("".join([*whole, cut, whole[0]])))), cut


def test_half_an_emoji_is_replaced():
    records = [{"prompt": f"{p}\ud83d", "stop": ["\udc00"], "class": "\ud83d"} for p in "ab"]
    workload = load(lines([*records, {**records[0], "prompt": "a\ud83e"}]))
    assert prompts(workload) == ["a\ufffd", "b\ufffd"]
    assert chats(workload)[0].options["stop"] == ["\ufffd"]
    assert workload.weights == {"\ufffd": 2}


@pytest.mark.parametrize("saved_as", [*SAVED_AS, "text"])
def test_memory_follows_the_sample_and_not_the_file(saved_as):
    texts = [f"{number} {'word ' * 300}end" for number in range(6000)]
    records = [{"prompt": text} for text in texts]
    Path("w").write_text(SAVED_AS[saved_as](records) if saved_as != "text" else "\n".join(texts))
    tracemalloc.start()
    try:
        workload = load_workload("w")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < Path("w").stat().st_size / 2
    assert (workload.weights, len(chats(workload))) == ({"requests": 6000}, 256)
    assert workload.identity == load(lines(reversed(texts))).identity


def test_a_very_large_class_is_counted_closely():
    workload = load("\n".join(f"p{number % 70_000}" for number in range(80_000)), "w.txt")
    assert workload.weights["requests"] == pytest.approx(70_000, rel=0.03)


@in_one_folder
@given(
    texts=st.lists(st.text(min_size=1, max_size=9), min_size=2, max_size=5, unique=True),
    saved_as=st.sampled_from(list(SAVED_AS)),
    chunk=st.integers(1, 40),
)
def test_it_does_not_matter_where_a_chunk_of_json_ends(monkeypatch, texts, saved_as, chunk):
    monkeypatch.setattr("inferenceos.measure.workloads.json_stream._CHUNK_CHARACTERS", chunk)
    records = [{"n": -1.5e-9, "prompt": text, "stream": False} for text in texts]
    assert prompts(load(SAVED_AS[saved_as](records))) == sorted(texts)


WORDS = st.sampled_from(
    [
        *RECORDED,
        *"role content user assistant type text tool_use tool_result tool_calls function".split(),
        *"function_call name input body prompt turns class image images source history".split(),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


@in_one_folder
@given(
    fields=st.dictionaries(WORDS, VALUES, max_size=2),
    extra=st.dictionaries(WORDS, VALUES, max_size=2),
)
def test_whatever_may_be_recorded_can_be_read_again(fields, extra):
    record = {"messages": [said("user", "a") | extra], **fields}
    record = {key: record[key] for key in RECORDED if key in record}
    kept = [record] if is_request(record) else []
    assert len(chats(load(lines([*kept, "first", "second"])))) == 2 + len(kept)
