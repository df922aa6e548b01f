"""Decides which side computes each node of one model's graphs, by what was measured."""

import ctypes
import math
from collections import Counter
from typing import Any

import llama_cpp as llama

from gateway_common.threads import on_a_temporary_thread
from gateway_kernels.calls import Kernel
from gateway_kernels.isa import PORTABLE, best_isa
from gateway_kernels.jit import version
from gateway_kernels.matmul import Matmul
from gateway_kernels.prefill_attention import PrefillAttention
from gateway_llama_cpp.accelerator import ggml, timing
from gateway_llama_cpp.accelerator.callback import Callback
from gateway_llama_cpp.accelerator.nodes import SMALLEST_WEIGHT, format_of, kernel_for, rows_of
from gateway_llama_cpp.accelerator.timing import Times
from gateway_llama_cpp.header import Header
from gateway_llama_cpp.native import logger

# For a deterministic model, whose replies must not depend on a timing. By the bits of a weight.
FIXED_FEWEST_ROWS = {16: 32}


class Accelerator:
    def __init__(self, header: Header, threads: int, *, is_timed: bool) -> None:
        self._threads, self._is_timed = threads, is_timed
        self._callbacks: list[Callback] = []
        self.version = f"{best_isa().name} {version()}"
        sizes = Counter[int]()
        for name, kind in header.tensor_types.items():
            size = header.tensor_bytes[name]
            is_large = size * ggml.block_size(kind) >= SMALLEST_WEIGHT * ggml.type_size(kind)
            if name.startswith("blk.") and is_large:
                sizes[kind] += size
        kinds = [kind for kind, _ in sizes.most_common()]
        self.repacks, choices = on_a_temporary_thread(lambda: self._plan(kinds))
        """Whether llama.cpp should rearrange the weights, which only its own kernels can read."""
        logger.info("CPU kernels in %s take %s", best_isa().name, choices or "nothing here")

    def attach(self, settings: Any) -> None:
        """To the settings of one context, of llama.cpp's or of libmtmd's."""
        callback = Callback(self._choose)
        self._callbacks.append(callback)
        settings.cb_eval = ctypes.cast(callback.function, llama.ggml_backend_sched_eval_callback)
        settings.cb_eval_user_data = callback.user_data

    def _plan(self, kinds: list[int]) -> tuple[bool, str]:
        known = [kind for kind in kinds if format_of(kind)]
        repacks = not kinds or kinds[0] not in known or self._repacking_wins(kinds[0])
        choices = []
        for kind in known:
            name, rows = ggml.type_name(kind).decode(), self._fewest_rows(kind)
            times = timing.product_times(kind, self._threads)[1]
            if times.ours == math.inf:
                logger.warning("The CPU kernel for %s disagrees with llama.cpp, and is off.", name)
            elif rows < math.inf and not (repacks and times.repacked < math.inf):
                choices.append(f"{name} products of {rows} or more rows")
        for tokens, stage in (timing.PREFILL_TOKENS, "prefill"), (timing.DECODE_TOKENS, "decoding"):
            if self._attends(tokens):
                choices.append(f"attention in {stage}")
        return repacks, ", ".join(choices)

    def _choose(self, node: ggml.Tensor) -> Kernel | None:
        kernel = kernel_for(node, self._threads)
        if isinstance(kernel, Matmul):
            return kernel if rows_of(node) >= self._fewest_rows(node.source(0).type) else None
        is_prefill = isinstance(kernel, PrefillAttention)
        tokens = timing.PREFILL_TOKENS if is_prefill else timing.DECODE_TOKENS
        return kernel if kernel and self._attends(tokens) else None

    def _fewest_rows(self, kind: int) -> float:
        times, form = timing.product_times(kind, self._threads), format_of(kind)
        if not self._is_timed and form:
            is_right = all(each.ours < math.inf for each in times.values())
            return FIXED_FEWEST_ROWS.get(form.bits, 1) if is_right else math.inf
        return fewest_rows(times)

    def _attends(self, tokens: int) -> bool:
        times = timing.attention_times(self._threads)[tokens]
        return times.ours < (times.plain if self._is_timed else math.inf)

    def _repacking_wins(self, kind: int) -> bool:
        return self._is_timed and repacking_wins(timing.product_times(kind, self._threads))


def fewest_rows(times: dict[int, Times]) -> float:
    """From which on our product is the faster."""
    fewest = math.inf
    for rows in sorted(times, reverse=True):
        if times[rows].ours > times[rows].plain:
            break
        fewest = rows
    return fewest


def repacking_wins(times: dict[int, Times]) -> bool:
    """On the geometric mean, since a model both prefills and decodes."""
    return math.prod(it.repacked / min(it.ours, it.plain) for it in times.values()) < 1


def find_accelerator(header: Header, threads: int, *, is_timed: bool) -> Accelerator | None:
    if ggml.device_count() > 1:
        reason = "llama.cpp has a GPU or another accelerator"
    elif best_isa() == PORTABLE:
        reason = "they need an x86-64 processor with AVX2"
    elif not ggml.has_these_layouts():
        reason = "this build of llama.cpp lays out its tensors in another way"
    else:
        return Accelerator(header, threads, is_timed=is_timed)
    logger.info("The CPU kernels are off: %s", reason)
    return None
