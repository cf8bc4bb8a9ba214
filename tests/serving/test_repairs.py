"""The repairs of prompts that defeat the cache, on the real engine and in each API."""

import pytest
from support.harness import User, client, eventually

from inferenceos.measure.workloads.documents import document
from inferenceos.settings import load_settings
from inferenceos.workflows.serve import serve

# Like many models' templates, it puts the tools and every system message first.
TEMPLATE = """\
{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}
{% endfor %}{% for each in messages if each.role == 'system' %}{{ each.content }}
{% endfor %}{% for each in messages if each.role != 'system' %}{{ each.role }}: {{ each.content }}
{% endfor %}assistant:"""
TURNS = [
    {"role": "user", "content": document("task", 1600)},
    {"role": "assistant", "content": "Noted."},
    {"role": "user", "content": "Go on."},
]
REMINDER = {"role": "system", "content": "The user has opened a file."}


def request(path, turns, tool_names):
    tools = [{"name": name, "description": f"It can {name}."} for name in tool_names]
    schema = {"type": "object", "properties": {}}
    if path == "/v1/messages":
        tools = [{**tool, "input_schema": schema} for tool in tools]
        return {"messages": turns, "tools": tools, "max_tokens": 1}
    tools = [{**tool, "parameters": schema} for tool in tools]
    if path == "/v1/responses":
        tools = [{"type": "function", **tool} for tool in tools]
        items = [{"type": "message", **turn} for turn in turns]
        return {"input": items, "tools": tools, "max_output_tokens": 1}
    tools = [{"type": "function", "function": tool} for tool in tools]
    return {"messages": turns, "tools": tools, "max_tokens": 1}


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize(
    ("repair", "follow_up"),
    [
        ("tool-order", (TURNS, ["write", "read"])),
        ("late-system", ([*TURNS[:2], REMINDER, TURNS[2]], ["read", "write"])),
    ],
    ids=["tool-order", "late-system"],
)
def test_the_repair_that_is_advised_spares_the_prefill(
    engine, starter, tmp_path, path, repair, follow_up
):
    (template := tmp_path / "template.jinja").write_text(TEMPLATE)

    def tokens_prefilled_again(repairs):
        settings = load_settings(
            model=starter.path, engine=[engine.program], port=0, repair=repairs
        )
        flags = ["--chat-template-file", str(template), "--metrics", "-t", "1"]
        with serve(settings, flags, user := User()) as service, client(service.ready) as http:
            totals = []
            for turns, tools in ((TURNS[:1], ["read", "write"]), follow_up):
                http.post(path, json=request(path, turns, tools)).raise_for_status()
                metrics = http.get("/metrics").text
                totals.append(int(metrics.split("\nllamacpp:prompt_tokens_total ")[1].split()[0]))
            if not repairs:
                eventually(lambda: user.was_told(f"--repair {repair}"))
        return totals[1] - totals[0]

    assert tokens_prefilled_again([repair]) < 40 < 200 < tokens_prefilled_again([])
