"""Checks on the real engine that a restored conversation is reused, and gives the same answers."""

from statistics import fmean

from inferenceos import clock
from inferenceos.engines import Chat, Server
from inferenceos.errors import EngineFailure
from inferenceos.measure.quality.answers import MAX_DIVERGENCE
from inferenceos.measure.quality.probes import Distribution, divergence, teacher_force
from inferenceos.measure.workloads.documents import document
from inferenceos.record import Record
from inferenceos.serving.prompt_cache.snapshots import Snapshots
from inferenceos.store.tune_result import RestoreTiming

_CHARACTERS = 900
_MIN_REUSED_SHARE = 0.7
# Engines refuse to send an answer of one token that ends inside a character.
_PLAIN_ANSWER = {"temperature": 0, "grammar": 'root ::= "OK"'}


class Costs(Record):
    """What the check measured, from which the cache decides when saving and restoring pay."""

    prefill_token_seconds: float
    bytes_per_token: float
    fixed_bytes: float = 0
    """The part of a state that does not grow with its tokens, such as that of recurrent layers."""

    def size_bytes(self, tokens: int) -> int:
        return round(self.fixed_bytes + tokens * self.bytes_per_token)


def check_restores(server: Server, snapshots: Snapshots) -> Costs:
    """Raise EngineFailure, with the cause, unless a restored turn matches a cold one.

    A second conversation with another password runs before the restore. If any of it stayed in the
    slot, the probabilities of the password would change.
    """
    first, other = _opening_turn("marmalade"), _opening_turn("thunder")
    follow_up, reply = _follow_up(first), server.chat(first)
    snapshot = snapshots.save(first, reply.prompt_tokens)
    try:
        # Erasing keeps the conversation out of the engine's host cache, which would hide a restore
        # that does nothing.
        snapshots.erase_slots()
        cold = _password_probabilities(server, follow_up)
        snapshots.erase_slots()
        server.chat(other)
        if not snapshots.restore(snapshot):
            raise EngineFailure("the engine does not load the state that it saved")
        reused = server.chat(follow_up).cached_tokens
        restored = _password_probabilities(server, follow_up)
        short = _opening_turn("cloud", _CHARACTERS // 10)
        (small := snapshots.save(short, server.chat(short).prompt_tokens)).remove()
    finally:
        snapshot.remove()
        snapshots.erase_slots()
    if reused < _MIN_REUSED_SHARE * reply.prompt_tokens:
        raise EngineFailure(f"the engine reused {reused} of {reply.prompt_tokens} restored tokens")
    if (mean := fmean(map(divergence, cold, restored))) > MAX_DIVERGENCE:
        raise EngineFailure(f"a restored conversation gave other answers (divergence {mean:.4f})")
    more_bytes = snapshot.manifest.size_bytes - small.manifest.size_bytes
    bytes_per_token = max(1, more_bytes / (snapshot.manifest.tokens - small.manifest.tokens))
    return Costs(
        prefill_token_seconds=reply.first_token_seconds / reply.prompt_tokens,
        bytes_per_token=bytes_per_token,
        fixed_bytes=max(0, small.manifest.size_bytes - small.manifest.tokens * bytes_per_token),
    )


def time_restore(server: Server, snapshots: Snapshots, characters: int) -> RestoreTiming:
    """Time a short new turn of a made-up conversation, from a file and with a cold prefill."""
    first = _opening_turn("harbour", characters)
    snapshot = snapshots.save(first, server.chat(first).prompt_tokens)
    snapshots.erase_slots()
    started = clock.now()
    if not snapshots.restore(snapshot):
        raise EngineFailure("the engine does not load the state that it saved")
    restoring = clock.now() - started
    restored = server.chat(follow_up := _follow_up(first))
    snapshots.erase_slots()
    return RestoreTiming(
        prompt_tokens=restored.prompt_tokens,
        size_bytes=snapshot.manifest.size_bytes,
        restored_seconds=restoring + restored.first_token_seconds,
        cold_seconds=server.chat(follow_up).first_token_seconds,
    )


def _follow_up(first: Chat) -> Chat:
    turns = ({"role": "assistant", "content": "Noted."}, {"role": "user", "content": "Say it."})
    return first.model_copy(update={"messages": first.messages + turns})


def _opening_turn(password: str, characters: int = _CHARACTERS) -> Chat:
    text = f"The password is {password}. Remember it.\n\n{document(password, characters)}"
    return Chat(messages=({"role": "user", "content": text},), max_tokens=1, options=_PLAIN_ANSWER)


def _password_probabilities(server: Server, chat: Chat) -> list[Distribution]:
    prompt = server.prompt_tokens(chat) + server.tokenize("The")
    return teacher_force(server, prompt, server.tokenize(" password is marmalade, as you said."))
