"""Encodes pictures with llama.cpp's mtmd library, from a model's mmproj file."""

import ctypes
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import llama_cpp as llama
import numpy as np
from llama_cpp import mtmd_cpp as mtmd

from loadstone.engine.pictures import Embeds, Grid, Layout, Tile
from loadstone.errors import BadFileError, LoadError
from loadstone.message import Image
from loadstone.pictures import as_rgb
from loadstone.runtimes.configs import LlamaCppConfig
from loadstone.runtimes.llama_cpp.embeds import is_mrope
from loadstone.runtimes.llama_cpp.libraries import gpu_handles

_LARGE_SIZES = ((4096, 4096), (4096, 3072), (4096, 2304), (4096, 1024), (4096, 256))


class _Chunks:
    """mtmd's parts of one picture. With no pixels, they can be counted but not encoded."""

    def __init__(self, context: Any, size: tuple[int, int], pixels: bytes | None) -> None:
        whole = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, whole)
        bitmap = mtmd.mtmd_bitmap_init(*size, ctypes.cast(ctypes.c_char_p(pixels), ctypes.POINTER(ctypes.c_uint8)))
        marker = mtmd.mtmd_get_marker(context)
        text = mtmd.mtmd_input_text(text=marker, text_len=len(marker), add_special=False, parse_special=True)
        failed = mtmd.mtmd_tokenize(context, whole, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            raise BadFileError(f"This model cannot take a picture of {size[0]} by {size[1]} pixels. Crop or resize it.")
        self.all = [mtmd.mtmd_input_chunks_get(whole, at) for at in range(mtmd.mtmd_input_chunks_size(whole))]
        self.tiles = [one for one in self.all if mtmd.mtmd_input_chunk_get_type(one) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT]


class MtmdEncoder:
    def __init__(
        self, model: llama.llama_model_p, config: LlamaCppConfig, on_log: Any, said: Callable[[], str]
    ) -> None:
        """`said` gives the first error that has reached `on_log`."""
        vision = config.vision
        assert vision
        assert vision.projector
        mtmd.mtmd_log_set(on_log, ctypes.c_void_p(0))
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.n_threads, params.print_timings = vision.place != "cpu", config.threads, False
        if isinstance(vision.place, int) and (cards := gpu_handles()[vision.place :]):
            params.device = cards[0]
        if is_mrope(model):
            params.image_max_tokens = vision.most_tokens
        self._context = mtmd.mtmd_init_from_file(os.fsencode(vision.projector), model, params)
        if not self._context:
            raise LoadError(f"llama.cpp cannot use {vision.projector.name} with it: {said()}")
        if not mtmd.mtmd_support_vision(self._context):
            raise LoadError(f"{vision.projector.name} is not for pictures.")
        self._vocabulary, self._width = llama.llama_model_get_vocab(model), llama.llama_model_n_embd_inp(model)
        self._said = said
        self._last: tuple[str, _Chunks] | None = None  # a picture's tiles are asked for in turn

    def largest_bidirectional_tile(self) -> int:
        """llama.cpp reads such a tile only if its batch has room for all of it."""
        if not mtmd.mtmd_decode_use_non_causal(self._context, None):
            return 0
        pictures = [_Chunks(self._context, size, None) for size in _LARGE_SIZES]
        return max(int(mtmd.mtmd_input_chunk_get_n_tokens(tile)) for picture in pictures for tile in picture.tiles)

    def layout(self, image: Image, mark: str) -> Layout:
        """mtmd knows each model's marks itself."""
        chunks = _Chunks(self._context, as_rgb(image).size, None)
        return tuple(
            self._tile(one, chunks.tiles.index(one)) if one in chunks.tiles else self._text(one) for one in chunks.all
        )

    def encode(self, image: Image, index: int) -> Mapping[int, Embeds]:
        if self._last is None or self._last[0] != image.digest:
            picture = as_rgb(image)
            self._last = image.digest, _Chunks(self._context, picture.size, picture.tobytes())
        chunks = self._last[1]
        if index == len(chunks.tiles) - 1:
            self._last = None
        if mtmd.mtmd_encode_chunk(self._context, chunks.tiles[index]):
            raise RuntimeError(self._said().rstrip("."))
        shape = mtmd.mtmd_input_chunk_get_n_tokens(chunks.tiles[index]), self._width
        return {index: np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._context), shape).copy()}

    def _text(self, chunk: Any) -> str:
        count, piece, text = ctypes.c_size_t(), ctypes.create_string_buffer(256), b""
        tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
        for token in tokens[: count.value]:
            if token >= 0:  # it gives -1 for a mark that the vocabulary lacks
                length = llama.llama_token_to_piece(self._vocabulary, token, piece, len(piece), 0, True)
                text += piece.raw[:length]
        return text.decode(errors="replace")

    def _tile(self, chunk: Any, index: int) -> Tile:
        length, grid = mtmd.mtmd_input_chunk_get_n_tokens(chunk), None
        if mtmd.mtmd_decode_use_mrope(self._context):
            tokens = mtmd.mtmd_input_chunk_get_tokens_image(chunk)

            def positions(start: int) -> Any:
                found = (mtmd.mtmd_image_tokens_get_decoder_pos(tokens, start, at) for at in range(length))
                return np.array([(one.t, one.y, one.x, one.z) for one in found], np.int32).T

            grid = Grid(at_zero := positions(0), positions(1) - at_zero, mtmd.mtmd_input_chunk_get_n_pos(chunk))
        return Tile(index, length, bool(mtmd.mtmd_decode_use_non_causal(self._context, chunk)), grid)
