"""Checks on the real engine that a restored conversation is reused, and gives the same answers."""

from statistics import fmean

from inferenceos.engines import Chat, Server
from inferenceos.errors import EngineFailure
from inferenceos.measure.quality.answers import MAX_DIVERGENCE
from inferenceos.measure.quality.probes import Distribution, divergence, teacher_force
from inferenceos.measure.workloads.documents import document
from inferenceos.record import Record
from inferenceos.serving.prompt_cache.snapshots import Snapshots

_CHARACTERS = 900
_MIN_REUSED_SHARE = 0.7
# Engines refuse to send an answer of one token that ends inside a character.
_PLAIN_ANSWER = {"temperature": 0, "grammar": 'root ::= "OK"'}


class Costs(Record):
    """What the check measured, from which the cache decides when saving and restoring pay."""

    prefill_token_seconds: float
    bytes_per_token: float


def check_restores(server: Server, snapshots: Snapshots) -> Costs:
    """Raise EngineFailure, with the cause, unless a restored turn matches a cold one.

    A second conversation with another password runs before the restore. If any of it stayed in the
    slot, the probabilities of the password would change.
    """
    first, other = _opening_turn("marmalade"), _opening_turn("thunder")
    turns = ({"role": "assistant", "content": "Noted."}, {"role": "user", "content": "Say it."})
    follow_up = first.model_copy(update={"messages": first.messages + turns})
    reply = server.chat(first)
    snapshot = snapshots.save(first, reply.prompt_tokens)
    try:
        _erase_slots(server, snapshots)
        cold = _password_probabilities(server, follow_up)
        _erase_slots(server, snapshots)
        server.chat(other)
        if not snapshots.restore(snapshot):
            raise EngineFailure("the engine does not load the state that it saved")
        reused = server.chat(follow_up).cached_tokens
        restored = _password_probabilities(server, follow_up)
    finally:
        snapshot.remove()
        _erase_slots(server, snapshots)
    if reused < _MIN_REUSED_SHARE * reply.prompt_tokens:
        raise EngineFailure(f"the engine reused {reused} of {reply.prompt_tokens} restored tokens")
    if (mean := fmean(map(divergence, cold, restored))) > MAX_DIVERGENCE:
        raise EngineFailure(f"a restored conversation gave other answers (divergence {mean:.4f})")
    return Costs(
        prefill_token_seconds=reply.first_token_seconds / reply.prompt_tokens,
        bytes_per_token=snapshot.manifest.size_bytes / snapshot.manifest.tokens,
    )


def _opening_turn(password: str) -> Chat:
    text = f"The password is {password}. Remember it.\n\n{document(password, _CHARACTERS)}"
    return Chat(messages=({"role": "user", "content": text},), max_tokens=1, options=_PLAIN_ANSWER)


def _password_probabilities(server: Server, chat: Chat) -> list[Distribution]:
    prompt = server.prompt_tokens(chat) + server.tokenize("The")
    return teacher_force(server, prompt, server.tokenize(" password is marmalade, as you said."))


def _erase_slots(server: Server, snapshots: Snapshots) -> None:
    # Erasing also keeps these conversations out of the engine's host cache, which would hide a
    # restore that does nothing.
    for slot in range(server.loaded.slots or 1):
        snapshots.files.erase(slot)
    snapshots.guard_window(None)
