from types import SimpleNamespace

import pytest
from support.harness import User

import inferenceos
from inferenceos.errors import BadInput, InferenceOSError
from inferenceos.models import open_model
from inferenceos.models.hub import STARTER
from inferenceos.prediction.siblings import DraftToDownload, Sibling
from inferenceos.workflows import draft_offer

WORTHWHILE = DraftToDownload(Sibling(STARTER, 88 << 20), 1.2, "chat")


def offer(model, cache, user, fetch_without_asking=False, draft_model=WORTHWHILE):
    job = SimpleNamespace(
        inputs=SimpleNamespace(model=model),
        settings=SimpleNamespace(cache_dir=cache),
        dialogue=user,
    )
    return draft_offer.offer_draft_model(job, user.say, fetch_without_asking, draft_model)


@pytest.fixture
def unreachable(monkeypatch):
    asked = []

    def find_model(reference, *_):
        asked.append(reference)
        raise InferenceOSError("Could not download it.")

    monkeypatch.setattr(draft_offer, "find_model", find_model)
    return asked


def test_nothing_is_downloaded_without_consent_or_without_a_predicted_gain(unreachable, home):
    assert offer(None, home, user := User()) is None
    assert user.was_told("--fetch-draft")
    assert offer(None, home, user, fetch_without_asking=True, draft_model=None) is None
    assert user.was_told("No draft model is downloaded")
    assert unreachable == []


def test_a_failed_download_is_said_and_the_tune_goes_on(unreachable, home):
    assert offer(None, home, user := User("Fetch")) is None
    assert user.was_told("Could not download it.")
    assert unreachable == [f"{STARTER}:Q4_0"]


def test_the_fetched_draft_is_small_and_must_share_the_tokenizer(starter, tiny, home):
    (cache := home / "cache").mkdir(parents=True)
    (cache / "hub").symlink_to(starter.path.parents[1] / "hub")
    draft = offer(starter, cache, user := User(), fetch_without_asking=True)
    assert draft, user.heard
    assert draft.main_type == "q4_0"
    assert draft.weight_bytes < 0.7 * starter.weight_bytes
    assert offer(open_model(tiny), cache, user := User(), fetch_without_asking=True) is None
    assert user.was_told("tokenizer differs")


def test_fetching_a_draft_that_is_skipped_is_refused():
    with pytest.raises(BadInput, match="--skip draft"):
        inferenceos.tune(fetch_draft=True, skip=["draft"])
