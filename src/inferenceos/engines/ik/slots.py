"""Saves and restores the slots of an ik_llama.cpp server."""

import re

from inferenceos.engines.llamacpp.slots import LlamaSlots


class IkSlots(LlamaSlots):
    saves_whole_state = True  # Its files hold the checkpoints too, and every cell of a window.

    def tokens_prefilled(self) -> int | None:
        """Its answers in the Messages and Responses APIs give no count of cached tokens."""
        with self._http.failures():
            total = re.search(r"(?m)^\S*prompt_tokens_total (\d+)", self._http.get_text("/metrics"))
        return int(total[1]) if total else None
