"""The sequences in a llama.cpp context: truncating, copying, swapping out and state checkpoints."""

import ctypes

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from loadstone.runtimes.llama_cpp.params import has_recurrent_state

State = NDArray[np.uint8]

_BYTES = ctypes.POINTER(ctypes.c_uint8)
_WHOLE, _PARTIAL = 0, llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY  # recurrent states and sliding windows alone


class SequenceMemory:
    """The part of a runtime that needs no forward pass."""

    def __init__(self, model: llama.llama_model_p, context: llama.llama_context_p, *, swa_full: bool) -> None:
        self._context, self._memory = context, llama.llama_get_memory(context)
        self._recurrent, self._window = has_recurrent_state(model), llama.llama_model_n_swa(model)
        self._has_small_window = bool(self._window) and not swa_full
        self._borrower: int | None = None  # a copy that still shares its source's window

    def can_truncate(self, sequence: int, length: int) -> bool:
        return not self._recurrent and self._has_window_at(sequence, length)

    def truncate(self, sequence: int, length: int) -> int:
        cut = length and llama.llama_memory_seq_rm(self._memory, sequence, length, -1)
        if cut and self._has_window_at(sequence, length):
            return length
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        self._forget_borrower(sequence)
        return 0

    def copy(self, source: int, target: int) -> None:
        self._unshare_window()
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        self._borrower = target if self._has_small_window else None

    def snapshot_bytes(self, sequence: int) -> int:
        return self._size(sequence, _WHOLE)

    def snapshot(self, sequence: int) -> State:
        return self._get(sequence, _WHOLE)

    def restore(self, sequence: int, snapshot: State) -> bool:
        self._unshare_window()
        if not (restored := self._set(sequence, snapshot, _WHOLE)):
            self.truncate(sequence, 0)
        return restored

    def checkpoint(self, sequence: int) -> State:
        return self._get(sequence, _PARTIAL)

    def roll_back(self, sequence: int, length: int, checkpoint: State) -> bool:
        self._forget_borrower(sequence)
        self._unshare_window()
        if not self._set(sequence, checkpoint, _PARTIAL):
            return False
        return bool(llama.llama_memory_seq_rm(self._memory, sequence, length, -1))

    def _checkpoint_bytes(self, sequence: int) -> int:
        return self._size(sequence, _PARTIAL)

    def _has_window_at(self, sequence: int, length: int) -> bool:
        """Cells behind a sliding window are used again, by any sequence."""
        oldest: int = llama.llama_memory_seq_pos_min(self._memory, sequence)
        return 0 <= oldest <= (max(0, length - self._window + 1) if self._window else length)

    def _unshare_window(self) -> None:
        """Before any cell is needed. llama.cpp never reuses a shared one, so a small window cache would fill up.

        It is left this late because most copies are rolled back, which gives them cells of their own anyway.
        """
        sequence, self._borrower = self._borrower, None
        if sequence is not None and not self._set(sequence, self._get(sequence, _PARTIAL), _PARTIAL):
            raise RuntimeError("llama.cpp has no room for a copy of a sliding window")

    def _forget_borrower(self, sequence: int) -> None:
        if self._borrower == sequence:
            self._borrower = None

    def _size(self, sequence: int, flags: int) -> int:
        return int(llama.llama_state_seq_get_size_ext(self._context, sequence, flags))

    def _get(self, sequence: int, flags: int) -> State:
        state = np.empty(self._size(sequence, flags), np.uint8)
        llama.llama_state_seq_get_data_ext(self._context, state.ctypes.data_as(_BYTES), len(state), sequence, flags)
        return state

    def _set(self, sequence: int, state: State, flags: int) -> bool:
        data = state.ctypes.data_as(_BYTES)
        return bool(llama.llama_state_seq_set_data_ext(self._context, data, len(state), sequence, flags))
