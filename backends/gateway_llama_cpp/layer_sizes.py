"""What each of a model's layers would take on a device, by its file's header."""

import re
from collections import defaultdict
from dataclasses import dataclass

from gateway_llama_cpp.header import Header

EXPERTS = r"ffn_(up|down|gate|gate_up)_(ch|)exps"
RECURRENT = ("ssm_", "time_mix_", "shortconv.")
VALUE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}
# Every so many layers attend to all tokens, where the file does not say.
WINDOW_PATTERNS = {
    "gemma2": 2,
    "gpt-oss": 2,
    "gemma3n": 5,
    "ricursive": 5,
    "gemma3": 6,
    "plamo3": 8,
    **dict.fromkeys(("afmoe", "cohere2", "exaone4", "exaone-moe", "limite", "llama4"), 4),
    **dict.fromkeys(("mellum", "muse-glimmer", "olmo2", "cohere2moe", "laguna", "smallthinker"), 4),
}
# There such a layer begins its period, and does not end it.
FULL_FIRST = ("cohere2moe", "laguna", "smallthinker")
LARGEST_PART = 512  # llama.cpp runs a larger pass in parts of this size.


@dataclass(frozen=True)
class Layer:
    """In bytes."""

    weights: int
    """Without the experts."""
    experts: int = 0
    cache: float = 0


def layers_of(
    header: Header, tokens: int, states: int, sequences: int, cache_type: str
) -> list[Layer]:
    """Each block, and last the output layer. `states` counts the copies of a recurrent state."""
    blocks = defaultdict[int, dict[str, int]](dict)
    for name, size in header.tensor_bytes.items():
        if found := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            blocks[int(found[1])][found[2]] = size
    layers, first_sharing = [], len(blocks) - header.number("attention.shared_kv_layers")
    for block, tensors in sorted(blocks.items()):
        experts = sum(size for name, size in tensors.items() if re.match(EXPERTS, name))
        is_recurrent = any(name.startswith(RECURRENT) for name in tensors)
        cache: float = 4 * states * _state_values(header) if is_recurrent else 0
        if block < first_sharing and (not is_recurrent or "attn_k.weight" in tensors):
            window = _window_cells(header, block, sequences)
            values = _token_values(header, block, slides=bool(window))
            cache += min(tokens, window or tokens) * values * VALUE_BYTES[cache_type]
        layers.append(Layer(sum(tensors.values()) - experts, experts, cache))
    sizes = header.tensor_bytes
    return [*layers, Layer(sizes.get("output.weight") or sizes.get("token_embd.weight", 0))]


def _token_values(header: Header, block: int, *, slides: bool) -> int:
    if rank := header.number("attention.kv_lora_rank"):
        return rank + header.number("rope.dimension_count")
    heads = header.number("attention.head_count", block)
    usual = header.number("embedding_length") // max(heads, 1)
    width = 0
    for key in ("attention.key_length", "attention.value_length"):
        full = header.number(key, block, usual)
        width += header.number(f"{key}_swa", block, full) if slides else full
    return header.number("attention.head_count_kv", block, heads) * width


def _window_cells(header: Header, block: int, sequences: int) -> int:
    """0 for a layer that keeps every token."""
    usual = [WINDOW_PATTERNS.get(header.architecture, 1)]
    pattern = header.numbers.get("attention.sliding_window_pattern") or usual
    place = block if header.architecture in FULL_FIRST else block + 1
    slides = pattern[block % len(pattern)] if len(pattern) > 1 else place % max(pattern[0], 1)
    if not slides or not (window := header.number("attention.sliding_window")):
        return 0
    return -(-(window * sequences + LARGEST_PART) // 256) * 256


def _state_values(header: Header) -> int:
    number, width = header.number, header.number("embedding_length")
    if head := number("wkv.head_size"):
        return width * (2 + head)
    if length := number("shortconv.l_cache"):
        return width * (length - 1)
    inner, state = number("ssm.inner_size"), number("ssm.state_size")
    return (number("ssm.conv_kernel") - 1) * (
        inner + 2 * number("ssm.group_count") * state
    ) + inner * state
