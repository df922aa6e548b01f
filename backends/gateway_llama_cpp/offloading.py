"""Which layers go to which GPU."""

import re
from collections import Counter
from itertools import accumulate
from pathlib import Path

from gateway import SettingError
from gateway_common.cache_memory import USUAL_TOKENS
from gateway_llama_cpp import devices
from gateway_llama_cpp.native import logger
from gateway_llama_cpp.options import Options
from gateway_llama_cpp.ready_made import parts_of

MARGIN_BYTES = 2**30  # On each GPU, for the compute buffers. llama-server leaves the same.


def plan_offloading(
    path: Path, context_length: int | None, options: Options
) -> tuple[int, list[float]]:
    """How many layers, or -1 for all, and each GPU's share of them."""
    free, shares = devices.free_memory(devices.GPUS), options.tensor_split
    if len(shares) > len(free):
        problem = f"it has {len(shares)} shares, and llama.cpp finds {len(free)} GPUs."
        raise SettingError(("options", "tensor_split"), problem)
    if options.gpu_layers != "auto":
        return options.gpu_layers, shares
    rooms = [max(each - MARGIN_BYTES, 0) for each in free]
    if not any(rooms):
        return 0, shares
    shares = shares or list(map(float, rooms))
    # The GPU that fills first decides.
    room = min(
        own * sum(shares) / share for own, share in zip(rooms, shares, strict=False) if share
    )
    tokens = options.cache_tokens or max(context_length or 0, USUAL_TOKENS)
    sizes = _layer_bytes(path, tokens, options.kv_cache_type or "f16")
    layers = sum(total <= room for total in accumulate(reversed(sizes)))
    logger.info("%d of %d layers fit on the GPU", layers, len(sizes))
    return layers, shares


def _layer_bytes(path: Path, tokens: int, cache_type: str) -> list[float]:
    """Each block with its KV cache, and last the output layer, which llama.cpp offloads first."""
    import gguf  # It would add to every start.

    readers = [gguf.GGUFReader(path.with_name(part)) for part in parts_of(path.name)]
    sizes = Counter[str]()
    for tensor in (tensor for reader in readers for tensor in reader.tensors):
        block = re.match(r"blk\.(\d+)\.", tensor.name)
        sizes[block[1] if block else tensor.name] += tensor.n_bytes
    fields = {name.partition(".")[2]: field for name, field in readers[0].fields.items()}

    def by_block(name: str, usual: list[int]) -> list[int]:
        value = fields[name].contents() if name in fields else usual
        return value if isinstance(value, list) else [value] * len(usual)

    blocks = fields["block_count"].contents()
    heads = by_block("attention.head_count", [0] * blocks)
    usual = [fields["embedding_length"].contents() // max(count, 1) for count in heads]
    keys, values = (by_block(f"attention.{kind}_length", usual) for kind in ("key", "value"))
    count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[cache_type.upper()]]
    widths = zip(by_block("attention.head_count_kv", heads), keys, values, strict=True)
    caches = (tokens * own * (key + value) * size / count for own, key, value in widths)
    output = sizes["output.weight"] or sizes["token_embd.weight"]
    return [*(sizes[str(block)] + cache for block, cache in enumerate(caches)), output]
