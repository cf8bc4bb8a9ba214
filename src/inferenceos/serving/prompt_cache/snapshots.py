"""Moves a conversation's state between the engine and the disk, in the way that the model needs."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from itertools import takewhile

from inferenceos.engines import Chat, Message, Server, SlotFiles
from inferenceos.errors import EngineFailure, Refused
from inferenceos.measure.fingerprint import SYSTEM_ROLES, Fingerprint
from inferenceos.models import Model
from inferenceos.models.memory import recurrent_layers, windowed_layers
from inferenceos.serving.client_request import ClientRequest
from inferenceos.store.prompt_files import STATE, Manifest, Snapshot, SnapshotFolder

# The last tokens before a template's boundary can merge with the text after it.
_BOUNDARY_TOKENS = 2
_GENERATION_PROMPT_TOKENS = 24
_NEXT_TURN = ({"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."})


def is_windowed(model: Model) -> bool:
    return any(windowed_layers(model))


class Snapshots:
    """A restored state usually serves any prompt that begins as it does.

    On llama.cpp, a model with recurrent or sliding-window layers can only continue from a restored
    state's last token. Its state is therefore cut back, before it is saved, to the part that the
    next prompt will repeat exactly.
    """

    def __init__(
        self, server: Server, files: SlotFiles, model: Model, folder: SnapshotFolder, digest: str
    ) -> None:
        self.files, self.folder = files, folder
        self._server, self._model, self._digest = server, model, digest
        self._has_window = is_windowed(model) and not files.saves_whole_state
        self.needs_exact_prefix = self._has_window or (
            any(recurrent_layers(model)) and not files.saves_whole_state
        )
        self._restored_windows: list[Snapshot] = []

    @property
    def guards_window(self) -> bool:
        return bool(self._restored_windows)

    def usable_tokens(self, snapshot: Snapshot, prompt: Fingerprint) -> int:
        """Estimate how many of the prompt's tokens the snapshot would spare."""
        share = snapshot.fingerprint.share_kept_by(prompt)
        return (
            0 if self.needs_exact_prefix and share < 1 else round(share * snapshot.manifest.tokens)
        )

    def replay(self, request: ClientRequest) -> None:
        """Bring a conversation back into a slot, by sending its request as the gateway did."""
        body = self._server.admit(request.method, request.path, request.fields)
        self.files.replay(request.path, json.loads(body or request.body))

    def save(self, chat: Chat, prompt_tokens: int, awaits_tool: bool = False) -> Snapshot:
        """Save the slot that last answered, whose prompt was `chat`."""
        slot = self.files.last_used_slot()
        with self._tidied():
            count = self.files.save(slot, STATE)
            if count < prompt_tokens - _GENERATION_PROMPT_TOKENS:
                raise EngineFailure("The slot no longer holds that conversation.")
            if not self.needs_exact_prefix:
                return self._add(Fingerprint.of(chat), count)
            tokens = self.files.saved_tokens(STATE)
            unstable = self._unstable_tokens(chat, awaits_tool and not self._has_window)
            snapshot = self._save_prefix(
                slot, tokens[: prompt_tokens - unstable], Fingerprint.of(chat)
            )
        # The next prompt may repeat the answer exactly, so the slot gets it back. It is never left
        # with only the prompt, since some builds crash if they are then sent that prompt again.
        if unstable <= _GENERATION_PROMPT_TOKENS and len(tokens) > prompt_tokens:
            self.files.prefill(slot, tokens)
        return snapshot

    def save_opening(self, chat: Chat) -> Snapshot:
        """Cut the slot that last answered back to its system prompt and tools, and save that."""
        slot = self.files.last_used_slot()
        system = tuple(takewhile(lambda each: each.get("role") in SYSTEM_ROLES, chat.messages))
        with self._tidied():
            self.files.save(slot, STATE)
            tokens = self.files.saved_tokens(STATE)
            others = (self._tokens(chat, (*system, {"role": "user", "content": c})) for c in "?!")
            length = min(_shared_length(tokens, other) for other in others) - _BOUNDARY_TOKENS
            return self._save_prefix(slot, tokens[:length], Fingerprint.of(chat).opening, True)

    def restore(self, snapshot: Snapshot) -> bool:
        """Load it into a vacated slot, and return whether that worked. Remove it if damaged."""
        with self._tidied():
            if not snapshot.link_into(self.files.folder):
                snapshot.remove()
                return False
            slot = self.files.vacate_slot()
            # This is noted first, since a restore that times out may still have happened.
            self._restored_windows += [snapshot] if self._has_window else []
            try:
                self.files.restore(slot, STATE)
            except EngineFailure as error:
                # In a shared KV cache, other requests may have left it no room. After any other
                # failure it is removed, since it may have crashed the engine.
                if not (isinstance(error, Refused) and self._server.loaded.unified_cache):
                    snapshot.remove()
                return False
        return True

    def may_rewind_window(self, prompt: Fingerprint | None) -> bool:
        """Return whether the slots must be erased before this prompt is sent.

        A file has only the cells inside the sliding window. After a short rewind the engine would
        not notice that earlier ones are missing, and would give another answer.
        """
        return any(
            not (prompt and prompt.extends(each.fingerprint)) for each in self._restored_windows
        )

    def erase_slots(self) -> None:
        for slot in range(self._server.loaded.slots or 1):
            self.files.erase(slot)
        self._restored_windows.clear()

    def _save_prefix(
        self, slot: int, tokens: Sequence[int], fingerprint: Fingerprint, is_opening: bool = False
    ) -> Snapshot:
        if not tokens:
            raise EngineFailure("The chat template leaves nothing that a later prompt repeats.")
        if any(len(tokens) <= each.manifest.tokens for each in self._restored_windows):
            self.erase_slots()
        self.files.prefill(slot, tokens)
        if self.files.save(slot, STATE) != len(tokens):
            raise EngineFailure("The engine did not cut the slot back.")
        return self._add(fingerprint, len(tokens), is_opening)

    def _unstable_tokens(self, chat: Chat, awaits_tool: bool) -> int:
        """Count the tokens at the prompt's end that the next prompt may not repeat.

        They are at least the start of the assistant's turn. At a new user message, many templates
        also drop the reasoning from all the turns since the last one.
        """
        now = self._tokens(chat, chat.messages)
        if awaits_tool:
            later = self._tokens(chat, chat.messages, add_generation_prompt=False)
        else:
            later = self._tokens(chat, chat.messages + _NEXT_TURN)
        return len(now) - _shared_length(now, later) + _BOUNDARY_TOKENS

    def _tokens(self, chat: Chat, messages: tuple[Message, ...], **options: object) -> list[int]:
        changed = {"messages": messages, "options": {**chat.options, **options}}
        return self._server.prompt_tokens(chat.model_copy(update=changed))

    def _add(self, fingerprint: Fingerprint, tokens: int, is_opening: bool = False) -> Snapshot:
        manifest = Manifest(
            model=self._model.label,
            model_digest=self._digest,
            fingerprint=fingerprint,
            tokens=tokens,
            is_opening=is_opening,
        )
        return self.folder.add(self.files.folder, manifest)

    @contextlib.contextmanager
    def _tidied(self) -> Iterator[None]:
        """Leave no state in the engine's folder, where the next save would write through a link."""
        try:
            yield
        finally:
            for path in self.files.folder.glob(f"{STATE}*"):
                path.unlink()


def _shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
