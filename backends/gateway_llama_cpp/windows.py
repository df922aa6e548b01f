"""Frees the cells that have left the sliding windows of sequences that were forked.

The windows' cache has room for one window a sequence. llama.cpp uses a cell again once it has left
the window of its only sequence, but never one that two sequences share. Nor has it a call that
removes cells from that cache alone. Restoring a partial state does so, however: it replaces them.
"""

from typing import Any

import llama_cpp as llama

from gateway_llama_cpp.states import PARTIAL, get_state, set_state

# Two ids above the runner's own. A unified cache takes any up to this in its calls on cells.
MOST_SEQUENCES = 256 - 2
HOLDER, RESERVE = MOST_SEQUENCES, MOST_SEQUENCES + 1


class SharedWindows:
    def __init__(self, context: Any, window: int, beyond: int) -> None:
        """Sequence 0 must hold one token, at the position `beyond`, which no real token reaches."""
        self._context, self._memory = context, llama.llama_get_memory(context)
        self._window, self._beyond = window, beyond
        self.forked: set[int] = set()
        self._one_cell = get_state(context, 0, PARTIAL)
        llama.llama_memory_seq_rm(self._memory, 0, -1, -1)
        self._replace_with_one_cell(0)

    def free_old_cells(self) -> None:
        memory = self._memory
        for sequence in self.forked:
            first = llama.llama_memory_seq_pos_max(memory, sequence) + 2 - self._window
            if 0 <= llama.llama_memory_seq_pos_min(memory, sequence) < first:
                llama.llama_memory_seq_cp(memory, sequence, HOLDER, first, -1)
                self._replace_with_one_cell(sequence)
                llama.llama_memory_seq_cp(memory, HOLDER, sequence, -1, -1)
                llama.llama_memory_seq_rm(memory, HOLDER, -1, -1)

    def _replace_with_one_cell(self, sequence: int) -> None:
        """That cell then goes to `RESERVE`, so that even a full cache has one for the next time."""
        llama.llama_memory_seq_rm(self._memory, RESERVE, -1, -1)
        set_state(self._context, sequence, PARTIAL, self._one_cell)
        llama.llama_memory_seq_cp(self._memory, sequence, RESERVE, self._beyond, -1)
        llama.llama_memory_seq_rm(self._memory, sequence, self._beyond, -1)
