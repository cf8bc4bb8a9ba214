import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import User

from inferenceos.engines import Chat, Timing
from inferenceos.measure.fingerprint import Fingerprint
from inferenceos.measure.workloads.documents import document
from inferenceos.serving.client_request import ClientRequest
from inferenceos.serving.misses import MissWatch
from inferenceos.serving.repairs import repaired

RULES, ENGINE = document("rules", 3000), SimpleNamespace()
TOOLS = [{"name": name, "description": name, "input_schema": {}} for name in ("read", "write")]
TURNS = [
    {"role": role, "content": document(f"{role} {number}", 900)}
    for number in range(4)
    for role in ("user", "assistant")
]
REMINDER = {"role": "system", "content": "The user has opened a file."}


def request(turns=5, system=RULES, tools=TOOLS, path="/v1/messages", **more):
    fields = {"system": system, "tools": tools, "messages": TURNS[:turns], **more}
    return ClientRequest("POST", path, json.dumps(fields).encode())


def told(first, second, cached=0, engine=ENGINE):
    watch = MissWatch(user := User())
    watch.add(first, Timing(2000, 9, 1, cached=0, prefill_seconds=20), ENGINE)
    watch.add(second, Timing(2500, 9, 1, cached=cached), engine)
    return "".join(user.heard)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (
            request(system=f"{RULES[:600]} It is 9:59. {RULES}"),
            request(7, f"{RULES[:600]} It is 10:00. {RULES}"),
            "such as the time (between characters 512 and 1,024)",
        ),
        (request(), request(7, f"Be brief. {RULES}"), "the system prompt changes"),
        (request(), request(7, tools=TOOLS[::-1]), "--repair tool-order"),
        (request(), request(7, tools=TOOLS[:1]), "tools or template options change"),
        (request(), request(messages=TURNS[2:7]), "drops earlier messages (from message 2)"),
        (request(), request(messages=[*TURNS[:6], REMINDER, TURNS[6]]), "--repair late-system"),
        (request(), request(7), "the chat template rewrites"),
    ],
)
def test_a_follow_up_that_is_read_again_is_explained_without_its_text(first, second, words):
    said = told(first, second)
    assert words in said
    assert "2,000 tokens prefilled again, which took about 20 s" in said
    assert RULES[:20] not in said


def test_a_new_engine_has_dropped_the_conversation():
    assert "--prompt-cache" in told(request(), request(7), engine=SimpleNamespace())


def test_a_cached_follow_up_or_a_new_conversation_is_no_miss():
    assert not told(request(), request(7), cached=1990)
    assert not told(request(), request(messages=[{"role": "user", "content": "Hello."}]))


def test_conversations_that_only_share_some_text_are_no_miss():
    other = document("other rules", 3000)
    assert not told(request(1), request(1, other))
    another_question = [{"role": "user", "content": "Hello."}, *TURNS[1:7]]
    assert not told(request(), request(system=other, messages=another_question))


def test_repairs_make_a_follow_up_extend_the_turn_before():
    def fingerprint(each, repairs):
        return Fingerprint.of(repaired(each, repairs).chat)

    first, second = request(), request(7, tools=TOOLS[::-1])
    assert not fingerprint(second, ()).extends(fingerprint(first, ()))
    assert fingerprint(second, ["tool-order"]).extends(fingerprint(first, ["tool-order"]))
    late = request(messages=[REMINDER, *TURNS[:2], REMINDER], path="/v1/chat/completions")
    roles = [each["role"] for each in repaired(late, ["late-system"]).fields["messages"]]
    assert roles == ["system", "user", "assistant", "user"]


@pytest.mark.parametrize("fields", [{"tools": 3}, {"messages": "hello"}, {"tools": [None]}, {}])
def test_a_malformed_request_is_left_for_the_engine_to_refuse(fields):
    given = ClientRequest("POST", "/v1/chat/completions", json.dumps(fields).encode())
    assert repaired(given, ["tool-order", "late-system"]) is given


def test_moving_cache_markers_and_billing_stamps_change_no_fingerprint():
    def fingerprint(stamp, marker):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={stamp};"}]
        content = [{"type": "text", "text": "Hello.", **marker}]
        return Fingerprint.of(
            request(system=system, messages=[{"role": "user", "content": content}]).chat
        )

    assert fingerprint("a1b2c", {"cache_control": {"type": "ephemeral"}}) == fingerprint(
        "00000", {}
    )


@given(st.lists(st.text(max_size=1200), min_size=2, max_size=5), st.integers(1, 4))
def test_a_longer_conversation_extends_each_of_its_earlier_turns(texts, count):
    messages = tuple({"role": "user", "content": text} for text in texts)
    earlier, later = (
        Fingerprint.of(Chat(messages=m, max_tokens=1)) for m in (messages[:count], messages)
    )
    assert later.extends(earlier)
    assert earlier.share_kept_by(later) == 1
    assert earlier.extends(later) == (count >= len(texts))
