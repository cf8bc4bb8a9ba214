"""The `optimization-policy` command: it reports the effort's limits and the fixed rules."""

from inferenceos.dialogue import Dialogue
from inferenceos.measure.comparison import SLOWER_BELOW
from inferenceos.measure.quality.answers import MAX_DIVERGENCE
from inferenceos.measure.statistics import FALSE_GAIN_RISK, MIN_CONFIRMED_GAIN
from inferenceos.models.find import find_model
from inferenceos.resolve.digests import weights_digest
from inferenceos.settings import Settings
from inferenceos.store import open_store
from inferenceos.store.tune_result import Policy
from inferenceos.tuning.policy import policy_for


class PolicyInForce(Policy):
    minimum_gain: float = MIN_CONFIRMED_GAIN
    false_gain_risk: float = FALSE_GAIN_RISK
    worst_class_gain: float = SLOWER_BELOW
    max_divergence: float = MAX_DIVERGENCE
    validity: dict[str, bool | int | float]


def policy_in_force(settings: Settings, dialogue: Dialogue) -> PolicyInForce:
    model = find_model(settings.model, settings.cache_dir, dialogue) if settings.model else None
    with open_store(settings.data_dir) as store:
        state = store.latest_state(weights_digest(model, settings.cache_dir) if model else None)
    policy = policy_for(settings.effort, state or "unknown", settings.time)
    return PolicyInForce(**policy.model_dump(), validity=settings.validity_rules._asdict())
