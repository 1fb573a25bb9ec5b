"""The sequences in a llama.cpp context: truncating, copying, swapping out and state checkpoints."""

import ctypes
from dataclasses import dataclass
from typing import IO

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from loadstone.engine.runtime import Span
from loadstone.runtimes.llama_cpp.params import has_recurrent_state

State = NDArray[np.uint8]

_BYTES = ctypes.POINTER(ctypes.c_uint8)
_WHOLE, _PARTIAL = 0, llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY  # recurrent states and sliding windows alone


@dataclass(frozen=True)
class SavedState:
    state: State
    times: list[int] | None = None

    @property
    def nbytes(self) -> int:
        return self.state.nbytes


class SequenceMemory:
    """The part of a runtime that needs no forward pass."""

    def __init__(self, model: llama.llama_model_p, context: llama.llama_context_p, *, swa_full: bool) -> None:
        self._context, self._memory = context, llama.llama_get_memory(context)
        self._recurrent, self._window = has_recurrent_state(model), llama.llama_model_n_swa(model)
        self._has_small_window = bool(self._window) and not swa_full
        self._takes_back: int = llama.llama_n_rs_seq(context)  # tokens, of a recurrent state
        self._borrower: int | None = None  # a copy that still shares its source's window
        # llama.cpp knows a token by its position. After a picture, M-RoPE makes that less than its index.
        self._times: dict[int, list[int]] = {}

    def can_truncate(self, sequence: int, length: int) -> bool:
        return not self._recurrent and self._has_window_at(sequence, length)

    def truncate(self, sequence: int, length: int) -> int:
        if length and self._cut(sequence, length) and self._has_window_at(sequence, length):
            return length
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        self._times.pop(sequence, None)
        self._forget_borrower(sequence)
        return 0

    def copy(self, source: int, target: int) -> None:
        self._unshare_window()
        if (
            self._takes_back
        ):  # a state that has been taken back is settled only by its next step, and a copy would miss that
            self._set(source, self._get(source, _PARTIAL), _PARTIAL)
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        self._set_times(target, self._times.get(source))
        self._borrower = target if self._has_small_window else None

    def snapshot_bytes(self, sequence: int) -> int:
        return self._size(sequence, _WHOLE)

    def snapshot(self, sequence: int) -> SavedState:
        return SavedState(self._get(sequence, _WHOLE), [*self._times.get(sequence, ())] or None)

    def restore(self, sequence: int, snapshot: SavedState) -> bool:
        self._unshare_window()
        self._set_times(sequence, snapshot.times)
        if not (restored := self._set(sequence, snapshot.state, _WHOLE)):
            self.truncate(sequence, 0)
        return restored

    def write_bytes(self, snapshot: SavedState, file: IO[bytes]) -> None:
        times = snapshot.times or []
        file.write(np.array([len(times), *times], "<i4").tobytes())
        file.write(snapshot.state.data)

    def from_bytes(self, data: bytes) -> SavedState:
        count = int.from_bytes(data[:4], "little")
        times = np.frombuffer(data, "<i4", count, offset=4).tolist()
        return SavedState(np.frombuffer(data, np.uint8, offset=4 + 4 * count), times or None)

    def checkpoint(self, sequence: int) -> SavedState:
        return SavedState(self._get(sequence, _PARTIAL))

    def roll_back(self, sequence: int, length: int, checkpoint: SavedState) -> bool:
        self._forget_borrower(sequence)
        self._unshare_window()
        if not self._set(sequence, checkpoint.state, _PARTIAL):
            return False
        return self._cut(sequence, length)

    def _note_times(self, span: Span) -> None:
        if span.positions is None:
            self._times.pop(span.sequence, None)
        elif span.sequence in self._times:
            self._times[span.sequence] += span.positions[0].tolist()
        else:
            self._times[span.sequence] = [*range(span.position), *span.positions[0].tolist()]

    def _set_times(self, sequence: int, times: list[int] | None) -> None:
        self._times.pop(sequence, None)
        if times:
            self._times[sequence] = [*times]

    def _position_after(self, sequence: int, length: int) -> int:
        times = self._times.get(sequence)
        return times[length - 1] + 1 if times and length else length

    def _cut(self, sequence: int, length: int) -> bool:
        position, times = self._position_after(sequence, length), self._times.get(sequence, [])
        if times[length:] and times[length] < position:  # inside a picture, whose tokens share a position
            return False
        del times[length:]
        return bool(llama.llama_memory_seq_rm(self._memory, sequence, position, -1))

    def _checkpoint_bytes(self, sequence: int) -> int:
        return self._size(sequence, _PARTIAL)

    def _has_window_at(self, sequence: int, length: int) -> bool:
        """Cells behind a sliding window are used again, by any sequence."""
        oldest: int = llama.llama_memory_seq_pos_min(self._memory, sequence)
        position = self._position_after(sequence, length)
        return 0 <= oldest <= (max(0, position - self._window + 1) if self._window else position)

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
