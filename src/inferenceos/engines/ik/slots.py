"""Saves and restores the slots of an ik_llama.cpp server."""

import json
import re

from inferenceos.engines.llamacpp.slots import LlamaSlots
from inferenceos.errors import EngineFailure


class IkSlots(LlamaSlots):
    saves_whole_state = True  # Its files hold the checkpoints too, and every cell of a window.

    def save(self, slot: int, name: str) -> int:
        """Check the files, since it reports success even if the disk filled up."""
        report = self._act("save", slot, filename=name)
        files = (self.folder / name, self.folder / f"{name}.checkpoints")
        with self._http.failures():
            json.loads((self.folder / f"{name}.tokens.json").read_bytes())
        if report["n_written"] != sum(path.stat().st_size for path in files if path.exists()):
            raise EngineFailure("The engine wrote only a part of the slot's files.")
        return int(report["n_saved"])

    def tokens_prefilled(self) -> int | None:
        """Its answers in the Messages and Responses APIs give no count of cached tokens."""
        with self._http.failures():
            total = re.search(r"(?m)^\S*prompt_tokens_total (\d+)", self._http.get_text("/metrics"))
        return int(total[1]) if total else None
