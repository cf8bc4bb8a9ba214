"""Another kind of engine is raced only if the user would lose nothing unseen."""

from types import SimpleNamespace

import pytest
from support.harness import User

from inferenceos.engines.ik.source import is_predicted_to_pay
from inferenceos.engines.llamacpp.build import LlamaBuild
from inferenceos.measure.quality.features import FEATURES
from inferenceos.models import Model
from inferenceos.models.header import Tensor
from inferenceos.settings import load_settings
from inferenceos.workflows.tune import tune

MINOR = "several choices for one request (n)"


@pytest.fixture
def race(standin, monkeypatch):
    """Tunes against a faster stand-in of another kind, which lacks the given features."""
    kinds = property(lambda build: "ik" if build.program.endswith("fork") else "llamacpp")
    monkeypatch.setattr(LlamaBuild, "kind", kinds)

    def run(user, lacking=(), **rules):
        def features_of(server):
            is_fork = server.process.cmdline()[2].endswith("fork")
            return [name for name in FEATURES if not (is_fork and name in lacking)]

        monkeypatch.setattr("inferenceos.tuning.rival_engines.features_of", features_of)
        options = standin({"token_ms": 4})
        options["engine"] += standin({"token_ms": 1, **rules}, name="fork")["engine"]
        result = tune(load_settings(**options, effort="quick"), [], user, yes=True)
        return result.setup.engine.endswith("fork") and result.saved

    return run


def test_a_minor_loss_is_said_before_the_engine_is_saved(race):
    assert race(user := User(), [MINOR])
    assert user.was_told(f"lacks: {MINOR}") and not user.asked


def test_an_essential_loss_needs_consent_that_yes_does_not_give(race):
    assert not race(user := User(), ["images"])
    assert user.was_told("passed over, since it lacks what your engine has: images")


def test_an_essential_loss_can_be_accepted(race):
    assert race(User("trade-off"), ["images"])


def test_an_engine_that_cannot_load_the_model_is_passed_over(race):
    assert not race(user := User(), fault="no load")
    assert user.was_told("does not run this model")


@pytest.mark.parametrize(("kind", "pays"), [("q4_k", True), ("f16", False), ("bf16", False)])
def test_the_fork_is_predicted_to_pay_only_for_quantised_weights(kind, pays):
    model = Model(
        (), {"general.architecture": "llama"}, [Tensor("blk.0.ffn_up.weight", kind, 1, 9)]
    )
    assert is_predicted_to_pay(model, SimpleNamespace(cpu_features=("AVX2",))) == pays
