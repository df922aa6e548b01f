"""Images through libmtmd."""

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gateway import SplitImage, StartupError, Tile, Vision
from gateway_common.fingerprints import stamps
from gateway_llama_cpp.model import LoadedModel
from gateway_llama_cpp.native import log_callback, owned, take_errors

MOST_SHRINKS = 8


class MtmdVision(Vision):
    def __init__(self, model: LoadedModel, path: Path, batch_tokens: int) -> None:
        try:
            from llama_cpp import mtmd_cpp
        except (OSError, RuntimeError) as error:
            raise StartupError(
                "this build of llama-cpp-python lacks libmtmd, which reads images. Install it "
                "again with `pip install --force-reinstall --no-deps --no-cache-dir`."
            ) from error
        self.stamps = stamps([path])
        self._mtmd: Any = mtmd_cpp
        mtmd = self._mtmd
        mtmd.mtmd_log_set(log_callback, ctypes.c_void_p())
        settings = mtmd.mtmd_context_params_default()
        settings.use_gpu, settings.n_threads = model.is_on_gpu, model.threads
        # Warming up takes its buffers now, before the KV cache is fitted to what is left.
        settings.print_timings, settings.warmup = False, model.is_on_gpu
        settings.flash_attn_type = model.context_settings().flash_attn_type
        model.accelerate(settings)
        context = mtmd.mtmd_init_from_file(bytes(path), model.handle, settings)
        self._context = model.keep(owned(context, mtmd.mtmd_free, f"libmtmd cannot read {path}"))
        if not mtmd.mtmd_support_vision(context):
            raise StartupError(f"{path} has no encoder for images.")
        self._width, self._batch_tokens = llama.llama_model_n_embd_inp(model.handle), batch_tokens

    def split(self, pixels: NDArray[np.uint8], adapter: str | None) -> SplitImage:
        return shrunk_to_fit(self._split, pixels, self._batch_tokens)

    def _split(self, pixels: NDArray[np.uint8]) -> SplitImage:
        mtmd, (height, width, _) = self._mtmd, pixels.shape
        data = np.ascontiguousarray(pixels).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        bitmap, owner = mtmd.mtmd_bitmap_init(width, height, data), mtmd.mtmd_input_chunks_init()
        chunks: list[Any] = []

        def encode(index: int) -> NDArray[np.float32]:
            if code := mtmd.mtmd_encode_chunk(self._context, chunks[index]):
                raise RuntimeError(f"libmtmd failed an image with code {code}: {take_errors()}")
            shape = mtmd.mtmd_input_chunk_get_n_tokens(chunks[index]), self._width
            return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._context), shape).copy()

        weakref.finalize(encode, mtmd.mtmd_input_chunks_free, owner)
        marker = mtmd.mtmd_get_marker(self._context)
        text = ctypes.byref(mtmd.mtmd_input_text(marker, len(marker), False, True))
        code = mtmd.mtmd_tokenize(self._context, owner, text, (ctypes.c_void_p * 1)(bitmap), 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if code:
            raise RuntimeError(f"libmtmd cannot resize an image: {take_errors()}")
        count = mtmd.mtmd_input_chunks_size(owner)
        chunks += (mtmd.mtmd_input_chunks_get(owner, index) for index in range(count))
        return SplitImage(list(map(self._part, chunks)), encode)

    def _part(self, chunk: Any) -> Tile | Sequence[int]:
        mtmd, count = self._mtmd, ctypes.c_size_t()
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
            return list(tokens[: count.value]) if count.value else []
        length, positions = mtmd.mtmd_input_chunk_get_n_tokens(chunk), None
        if mtmd.mtmd_decode_use_mrope(self._context):
            image = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
            found = (mtmd.mtmd_image_tokens_get_decoder_pos(image, 0, at) for at in range(length))
            after = [mtmd.mtmd_input_chunk_get_n_pos(chunk)] * 3 + [0]
            positions = np.array([*([it.t, it.y, it.x, it.z] for it in found), after], np.int32)
        return Tile(length, mtmd.mtmd_decode_use_non_causal(self._context, chunk), positions)


def shrunk_to_fit(
    split: Callable[[NDArray[np.uint8]], SplitImage], pixels: NDArray[np.uint8], most: int
) -> SplitImage:
    """Rows that attend both ways must share a pass. Some models make fewer of a smaller image."""
    whole, (height, width, _), scale = split(pixels), pixels.shape, 1.0
    found = whole
    for _ in range(MOST_SHRINKS):
        tiles = (each for each in found.parts if isinstance(each, Tile) and each.is_bidirectional)
        if (rows := max((tile.length for tile in tiles), default=0)) <= most:
            return found
        scale *= 0.95 * math.sqrt(most / rows)
        size = max(int(width * scale), 1), max(int(height * scale), 1)
        found = split(np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)))
    return whole
