"""The gateway's choice of a draft size for each request."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferenceos.cards import card_named
from inferenceos.cards.draft_policy import kind_of, sizes_in
from inferenceos.engines import Timing
from inferenceos.errors import BadInput
from inferenceos.serving.draft_sizer import DraftSizer

PARAGRAPH = "The old clock in the hall struck nine, and the cat woke up beside the stove. "


def user(text):
    return {"role": "user", "content": text}


def follow_up(first, second):
    return user(first), {"role": "assistant", "content": PARAGRAPH}, user(second)


@pytest.mark.parametrize(
    ("messages", "limit", "kind"),
    [
        ([user("Why is the sky blue?")], None, "open"),
        (
            [user("How can I fix a bicycle chain that keeps coming off when I change gear?")],
            99,
            "open",
        ),
        ([user(f"Fix the spelling.\n\n{PARAGRAPH}")], None, "copy"),
        ([user(f"{PARAGRAPH * 90}\nCould you rewrite this?")], None, "copy"),
        ([user([{"type": "text", "text": f"RENAME the cat:\n{PARAGRAPH}"}])], None, "copy"),
        (follow_up("Write a story.", "Now replace the cat with a dog."), None, "copy"),
        ([user(f"{PARAGRAPH * 90}\nWhat did they change?")], None, "long"),
        ([user(f"{PARAGRAPH * 9}\nWho woke?")], 8, "long"),
        ([{"role": "system", "content": f"Fix things.\n{PARAGRAPH}"}, user("Hi")], None, "open"),
        ([{"role": "assistant", "content": None}], None, "open"),
        ([], None, "open"),
    ],
)
def test_the_kind_of_a_request_is_guessed_from_its_wording_and_length(messages, limit, kind):
    assert kind_of(messages, limit) == kind


@pytest.fixture
def answer():
    """Sends a request, has it answered at some acceptance, and gives its draft length."""
    sizer = DraftSizer("open=3:0.5:0.4,copy=15:0.8:0.3,long=0", ("length", "confidence"))

    def send(messages, acceptance):
        choice = sizer.choose(tuple(messages), None)
        drafted = 50 if choice.fields["length"] else 0
        sizer.learn(choice, Timing(0, 99, 1, drafted, round(drafted * acceptance)))
        return choice.fields["length"]

    return send


def test_a_conversation_that_copies_gets_long_drafts_in_any_language(answer):
    assert answer([user("Korrigiere den Text.")], 0.9) == 3
    assert answer(follow_up("Korrigiere den Text.", "Und noch einmal."), 0.9) == 15
    assert answer([user("Another conversation.")], 0.5) == 3


def test_a_conversation_whose_edits_change_much_gets_short_drafts(answer):
    first = f"Rewrite this as a poem.\n{PARAGRAPH}"
    assert answer([user(first)], 0.1) == 15
    assert answer(follow_up(first, "Rewrite it again."), 0.5) == 3
    assert answer([user(f"Fix this.\n{PARAGRAPH}")], 0.9) == 15


def test_drafts_that_keep_losing_are_stopped_and_come_back_when_they_pay(answer):
    losing = [answer([user(f"Question {n}")], 0.1) for n in range(19)]
    assert losing == [3, 3, 3, *[0] * 7, 3, *[0] * 7, 3]
    assert [answer([user(f"Later {n}")], 0.7) for n in range(30)][-5:] == [3] * 5


@pytest.mark.parametrize("policy", ["open=3,copy=0", "open=0,copy=7:0:0.5"])
def test_no_conversation_loses_its_drafts_for_good(policy):
    sizer, lengths = DraftSizer(policy, ("length", "confidence")), []
    messages = (user("Tell me." if "open=3" in policy else f"Fix this.\n{PARAGRAPH}"),)
    for accepted in (18 if "open=3" in policy else 0, *[18] * 9):
        choice = sizer.choose(messages, None)
        lengths.append(choice.fields["length"])
        sizer.learn(choice, Timing(0, 99, 1, *((20, accepted) if lengths[-1] else (0, 0))))
    assert all(lengths[-3:])


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 100)), min_size=3, max_size=3))
def test_a_policy_reads_back_as_it_was_written(sizes):
    kinds = ("open", "COPY", "long")
    text = ", ".join(f"{k}={n}:{p / 100}" for k, (n, p) in zip(kinds, sizes, strict=True))
    value = card_named("draft_policy").parse(text)
    assert [size.length for size in sizes_in(value).values()][:3] == [n for n, _ in sizes]
    assert card_named("draft_policy").parse(value) == value


@pytest.mark.parametrize("text", ["", "chat=3", "open=3:2", "open=-1", "open=3;copy=7"])
def test_a_malformed_policy_is_refused(text):
    with pytest.raises(BadInput, match="Write it like"):
        card_named("draft_policy").parse(text)
