"""Decides when to save a conversation's state, and when to restore it."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from inferenceos.dialogue import Dialogue
from inferenceos.engines import Loaded, Timing
from inferenceos.errors import EngineFailure
from inferenceos.models.memory import DEFAULT_MICRO_BATCH
from inferenceos.serving.client_request import ClientRequest
from inferenceos.serving.faults import fault_log
from inferenceos.serving.prompt_cache.check import Costs
from inferenceos.serving.prompt_cache.held import HeldTurns, Turn
from inferenceos.serving.prompt_cache.snapshots import Snapshots
from inferenceos.store.prompt_files import Snapshot
from inferenceos.units import GIB, MIB

MIN_TOKENS = 256
_MIN_NEW_TOKENS = 32
# A conversation is saved again once it has grown by a share that rises with its size. A quarter
# keeps all the writes of a large one under five times its final size.
_MAX_GROWTH, _GROWTH_PER_BYTE = 0.25, 1 / (2 * GIB)
# This is slower than a save or a restore was seen to be, to allow for a file that is not in memory.
_DISK_BYTES_PER_SECOND = 500 * MIB
# Work waits until the service has been idle this many times as long as the work should take.
_IDLE_FACTOR, _MIN_IDLE_SECONDS, _REPLAY_IDLE_SECONDS = 2, 0.5, 5
_MIN_REUSED_SHARE = 0.5
_ADAPTER_PATHS = ("/lora-adapters", "/control-vectors")


class _Job(NamedTuple):
    idle_seconds: float
    """How long the service must have been idle before it starts."""
    run: Callable[[], object]


class PromptCache:
    """The prompt cache for one engine process.

    The gateway calls `begin`, `prepare` and `finish` for each request that uses the model. Only
    `prepare` and the methods that save can block.
    """

    def __init__(
        self, snapshots: Snapshots, loaded: Loaded, costs: Costs, dialogue: Dialogue, lasting: bool
    ) -> None:
        """Unless it is `lasting`, it saves only in `save_all`, for a pause."""
        self.snapshots, self.lasting = snapshots, lasting
        self._loaded, self._costs, self._dialogue = loaded, costs, dialogue
        self._prefill_token_seconds = costs.prefill_token_seconds
        self._held = HeldTurns(loaded, costs.bytes_per_token)
        self._recent: deque[Turn] = deque(maxlen=self._held.own_slots)
        self._engine_lock = threading.Lock()
        self._running = self._started = self._started_alone = 0
        self._active_at = time.monotonic()
        self._is_off = False
        self._said: set[str] = set()
        self._openings_tried: set[int] = set()

    @property
    def may_have_work(self) -> bool:
        """Whether `prepare` must be called."""
        return self.lasting or self.snapshots.guards_window

    def notice(self, request: ClientRequest) -> None:
        """Stop if a request changes the adapters, since the files are tied to the first ones."""
        sets_them = request.method == "POST" and request.path.startswith(_ADAPTER_PATHS)
        if sets_them or "lora" in (request.fields or {}):
            self._is_off = True
            self._say_once("A client chose its adapters, so the prompt cache is off for now.")

    def begin(self) -> None:
        self._started += 1
        self._started_alone = 0 if self._running else self._started
        self._running += 1

    def prepare(self, turn: Turn) -> None:
        """Give the engine the longest prefix of this request that is worth the time."""
        with self._engine_lock:
            in_slot, self._held.in_slot = self._held.in_slot, None
            fingerprint = turn.fingerprint if turn.is_text_chat else None
            is_on = self.lasting and not self._is_off
            if self.snapshots.may_rewind_window(fingerprint):
                if is_on and in_slot and self._unsaved_tokens(in_slot) >= _MIN_NEW_TOKENS:
                    self._save_or_report(in_slot)
                with self._failures_reported():
                    self.snapshots.erase_slots()
                self._held.clear()
                in_slot = None
            continues = fingerprint and in_slot and fingerprint.extends(in_slot.fingerprint)
            if is_on and fingerprint and not (continues or turn.declines_reuse):
                with self._failures_reported():
                    self._switch_to(turn, in_slot)

    def finish(self, turn: Turn, timing: Timing | None, awaits_tool: bool) -> None:
        """`timing` is None if the request was not answered."""
        turn.ran_alone, self._held.in_slot = self._started_alone == self._started, None
        try:
            if timing:
                turn.prompt_tokens, turn.answer_tokens = timing.depth, timing.tokens
                turn.awaits_tool = awaits_tool
                self._remember(turn, timing)
        finally:
            self._active_at = time.monotonic()
            self._running -= 1

    def _remember(self, turn: Turn, timing: Timing) -> None:
        if not self.lasting:  # Parsing it can wait for a pause, which may never come.
            self._recent.append(turn)
        elif turn.is_text_chat:
            self._held.add(turn, turn.ran_alone)
            prefilled = timing.depth - (timing.cached or 0)
            if timing.prefill_seconds and prefilled >= MIN_TOKENS and turn.ran_alone:
                self._prefill_token_seconds = timing.prefill_seconds / prefilled

    def close(self) -> None:
        """Wait for any work to end, since the next engine's cache uses the same folder."""
        with self._engine_lock:
            self._is_off = True

    def judge_restore(self, turn: Turn, timing: Timing) -> None:
        """Report what the engine reused, and remove a snapshot that failed its own prompt."""
        snapshot, reused = turn.restored, timing.cached
        if snapshot and reused is None and turn.prefilled_before is not None:
            with contextlib.suppress(EngineFailure):
                total = self.snapshots.files.tokens_prefilled()
                if total is not None and self._held.in_slot is turn:
                    reused = max(0, timing.depth - (total - turn.prefilled_before))
        if not snapshot or reused is None:
            return
        if reused >= _MIN_REUSED_SHARE * self.snapshots.usable_tokens(snapshot, turn.fingerprint):
            self._dialogue.say(
                f"Restored {reused:,} of a prompt's {timing.depth:,} tokens from disk."
            )
        elif turn.ran_alone and turn.fingerprint.extends(snapshot.fingerprint):
            snapshot.remove()
            self._dialogue.say(
                f"The engine reused only {reused:,} of {snapshot.manifest.tokens:,} "
                "restored tokens. The chat template may write earlier turns differently each time."
            )

    def work_if_idle(self) -> None:
        """Do at most one job, so that a new request never waits for more."""
        if self._running or not self.lasting or self._is_off:
            return
        with self._engine_lock, self._failures_reported():
            idle_seconds = time.monotonic() - self._active_at
            job = next(self._jobs(), None) if idle_seconds >= _MIN_IDLE_SECONDS else None
            if job and job.idle_seconds <= idle_seconds and not self._running:
                job.run()

    def save_all(self) -> None:
        """Save what the engine holds, because it is about to stop."""
        with self._engine_lock:
            for turn in filter(lambda each: each.is_text_chat, self._recent):
                self._held.add(turn, turn.ran_alone and turn is self._recent[-1])
            self._recent.clear()
            for turn in self._held.turns:
                with self._failures_reported():
                    if not self._is_off and self._unsaved_tokens(turn) >= _MIN_NEW_TOKENS:
                        self._save(turn)

    def restore_all(self) -> None:
        """Load and remove what was saved for a pause."""
        with self._engine_lock:
            for snapshot in sorted(self.snapshots.folder.snapshots(), key=lambda s: -s.used_at):
                with self._failures_reported():
                    self.snapshots.restore(snapshot)
                snapshot.remove()

    def _switch_to(self, turn: Turn, in_slot: Turn | None) -> None:
        source = self._held.best_for(turn)
        held_tokens = source.tokens_shared_with(turn) if source else 0
        snapshot = self._snapshot_worth_restoring(turn, held_tokens)
        # A turn that the engine reuses only in part is cut short, and so is lost.
        is_cut = not snapshot and source and not turn.fingerprint.extends(source.fingerprint)
        cut = source if is_cut else None
        if in_slot and self._must_save_now(in_slot, held_tokens if cut is in_slot else None):
            if snapshot:
                snapshot.mark_used()  # The save must not remove it to make room.
            self._save_or_report(in_slot)
        if snapshot and self.snapshots.restore(snapshot):
            turn.restored, turn.prefilled_before = snapshot, self.snapshots.files.tokens_prefilled()
        elif snapshot and not snapshot.path.exists():
            self._say_once("A saved prompt was damaged, so it was removed and is prefilled again.")
        if not turn.restored and source and in_slot and source is not in_slot:
            self._make_way(in_slot, turn)
        if cut:
            self._held.drop(cut)

    def _make_way(self, in_slot: Turn, turn: Turn) -> None:
        """The engine would reuse a slot with the same opening, and not look in its host cache."""
        if self._held.own_slots == 1 and in_slot.tokens_shared_with(turn):
            self.snapshots.files.vacate_slot()

    def _snapshot_worth_restoring(self, turn: Turn, held_tokens: int) -> Snapshot | None:
        def seconds_gained(snapshot: Snapshot) -> float:
            tokens = self.snapshots.usable_tokens(snapshot, turn.fingerprint) - held_tokens
            restoring = snapshot.manifest.size_bytes / _DISK_BYTES_PER_SECOND
            return (tokens - _MIN_NEW_TOKENS) * self._prefill_token_seconds - restoring

        best = max(self.snapshots.folder.snapshots(), key=seconds_gained, default=None)
        return best if best and seconds_gained(best) > 0 else None

    def _must_save_now(self, turn: Turn, tokens_left: int | None) -> bool:
        """Return whether waiting for an idle moment would cost more than the save does.

        If the next request cuts the turn short, `tokens_left` is the part that it keeps.
        """
        if not self._unsaved_tokens(turn):
            return False
        if tokens_left is not None:
            at_stake = min(self._unsaved_tokens(turn), turn.prompt_tokens - tokens_left)
            at_stake = at_stake if at_stake >= MIN_TOKENS else 0  # It is an edit of the last turn.
        elif not self._held.survives_leaving_its_slot(turn):
            at_stake = self._unsaved_tokens(turn)
        else:  # Bringing it back into a slot later would drop its answer from the KV cache.
            at_stake = turn.answer_tokens if self._is_due(turn) else 0
        return at_stake * self._prefill_token_seconds > 2 * self._save_seconds(turn)

    def _jobs(self) -> Iterator[_Job]:
        for turn in self._held.turns:
            is_in_slot = turn is self._held.in_slot
            wait = _IDLE_FACTOR * self._save_seconds(turn)
            if self._is_due(turn):
                yield _Job(
                    wait if is_in_slot else wait + _REPLAY_IDLE_SECONDS, partial(self._save, turn)
                )
            elif is_in_slot and (tokens := self._unsaved_opening_tokens(turn)):
                wait += _IDLE_FACTOR * tokens * self._prefill_token_seconds
                yield _Job(wait, partial(self._save_opening, turn))

    def _unsaved_tokens(self, turn: Turn) -> int:
        if turn.cannot_be_saved or (self.lasting and turn.prompt_tokens < MIN_TOKENS):
            return 0
        shares = (
            each.fingerprint.characters / turn.fingerprint.characters
            for each in self._earlier_snapshots(turn)
        )
        return round((1 - max(shares, default=0)) * turn.prompt_tokens)

    def _is_due(self, turn: Turn) -> bool:
        growth = min(_MAX_GROWTH, self._size_bytes(turn) * _GROWTH_PER_BYTE)
        return self._unsaved_tokens(turn) >= max(_MIN_NEW_TOKENS, growth * turn.prompt_tokens)

    def _unsaved_opening_tokens(self, turn: Turn) -> int:
        """Only a model that needs an exact prefix needs its system prompt saved apart."""
        opening = turn.fingerprint.opening
        if not self.snapshots.needs_exact_prefix or hash(opening) in self._openings_tried:
            return 0
        if any(each.fingerprint == opening for each in self.snapshots.folder.snapshots()):
            return 0
        tokens = round(opening.characters / turn.fingerprint.characters * turn.prompt_tokens)
        return tokens if tokens >= MIN_TOKENS else 0

    def _earlier_snapshots(self, turn: Turn) -> list[Snapshot]:
        """Return the snapshots of this conversation's earlier turns, or of this one."""
        return [
            each
            for each in self.snapshots.folder.snapshots()
            if not each.manifest.is_opening and turn.fingerprint.extends(each.fingerprint)
        ]

    def _size_bytes(self, turn: Turn) -> int:
        return self._costs.size_bytes(turn.prompt_tokens + turn.answer_tokens)

    def _save_seconds(self, turn: Turn) -> float:
        seconds = self._size_bytes(turn) / _DISK_BYTES_PER_SECOND
        if self.snapshots.needs_exact_prefix:  # It is rewound to a checkpoint, and prefilled again.
            rewound = min(turn.prompt_tokens, self._loaded.micro_batch or DEFAULT_MICRO_BATCH)
            seconds += (rewound + turn.answer_tokens) * self._prefill_token_seconds
        return seconds

    def _save_or_report(self, in_slot: Turn) -> None:
        with self._failures_reported():
            self._save(in_slot, is_in_slot=True)

    def _save(self, turn: Turn, is_in_slot: bool = False) -> None:
        turn.cannot_be_saved = True  # A save that fails is not tried again.
        if not self.snapshots.folder.make_room(self._size_bytes(turn)):
            self._say_once("A conversation was not saved, as the prompt cache or the disk is full.")
            return
        if not (is_in_slot or turn is self._held.in_slot):
            if self.snapshots.may_rewind_window(turn.fingerprint):
                return  # The slots would have to be erased, and the whole prompt prefilled again.
            if in_slot := self._held.in_slot:
                self._make_way(in_slot, turn)
            self._held.in_slot = None
            self.snapshots.replay(turn.request)
            self._held.add(turn, ran_alone=not self._running)
        replaced = self._earlier_snapshots(turn)
        saved = self.snapshots.save(turn.chat, turn.prompt_tokens, turn.awaits_tool)
        # If the adapters changed during the save, the new file may hold state from both.
        for snapshot in [saved] if self._is_off else replaced:
            snapshot.remove()
        turn.cannot_be_saved = False

    def _save_opening(self, turn: Turn) -> None:
        self._openings_tried.add(hash(turn.fingerprint.opening))
        if self._unsaved_tokens(turn):
            self._save(turn)
        if self.snapshots.folder.make_room(self._size_bytes(turn)):
            self._held.drop(turn)  # Its next turn will come from the disk.
            saved = self.snapshots.save_opening(turn.chat)
            if self._is_off:
                saved.remove()

    @contextlib.contextmanager
    def _failures_reported(self) -> Iterator[None]:
        """No failure here may fail a request, which only has to be prefilled instead."""
        try:
            yield
        except OSError as error:
            self._say_once(f"The prompt cache could not use the disk: {error.strerror}.")
        # The HTTP client raises RuntimeError once a lost engine has been closed.
        except (EngineFailure, RuntimeError):
            self._say_once("The engine could not save or restore a conversation.")
        except Exception as error:
            fault_log.error("", exc_info=error)

    def _say_once(self, text: str) -> None:
        if text not in self._said and self.lasting:
            self._said.add(text)
            self._dialogue.say(text)
