"""Makes sure that two setups are only ever compared on the same requests."""

from inferenceos.measure.plan import Plan
from inferenceos.measure.trial import Trial


def reusable_part(wanted: Plan, trial: Trial, sent: Plan, classes_share_text: bool) -> Trial | None:
    """Return the part of a trial that can replace a trial of the plan `wanted`, or None.

    `sent` is the plan that the trial ran. A request's time depends on what the engine has cached,
    so the trial must have sent the same requests in the same order, with nothing in between that
    could have changed the cache. Set `classes_share_text` if one class's requests can leave text in
    the cache that another class then reuses, as they can in a user's file.
    """
    if list(wanted.rounds) != list(sent.rounds):
        return None
    replies = {}
    for name in wanted.rounds:
        turns, sent_turns = wanted.turns(name), sent.turns(name)
        replies[name] = trial.replies[name][: len(turns)]
        is_last = len(replies) == len(wanted.rounds)
        if (
            [turn.messages for turn in turns] != [t.messages for t in sent_turns[: len(turns)]]
            or any(r.tokens > turn.max_tokens for r, turn in zip(replies[name], turns, strict=True))
            or (classes_share_text and not is_last and len(sent_turns) > len(turns))
        ):
            return None
    return trial.model_copy(update={"replies": replies, "plan": wanted.digest})


def require_same_requests(*trials: Trial) -> None:
    if len({trial.plan for trial in trials}) > 1:
        raise AssertionError("Trials of different requests cannot be compared.")
