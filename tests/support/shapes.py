"""Random models in the three shapes that people run: plain attention, windowed and hybrid."""

from tests.support.checkpoints import save_checkpoint
from tests.support.lazy import torch, transformers

SHAPES = {"plain": "llama", "windowed": "gemma3_text", "hybrid": "qwen3_5_text"}
# As reasoning models' templates do, it shows only the thinking since the user last spoke.
TEMPLATE = (
    "{% set own = namespace(asked=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set own.asked = loop.index %}"
    "{% endif %}{% endfor %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ bos_token + m.role }}\n"
    "{% if m.role == 'assistant' and loop.index > own.asked %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}{% set f = call.function %}"
    '<tool_call>\n{"name": "{{ f.name }}", "arguments": '
    "{{ f.arguments if f.arguments is string else f.arguments | tojson }}}\n</tool_call>"
    "{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant\n<think>{% endif %}"
)


def save_shape(folder, tokenizer, shape, *, window, **config):
    tokenizer.chat_template = TEMPLATE
    config = {"max_position_embeddings": 131072, **config}
    config |= {"sliding_window": window} if shape == "windowed" else {}
    return save_checkpoint(folder, tokenizer, SHAPES[shape], **config)


def make_predictable(folder, weight, sharpness):
    """Scales its embeddings, so that the next token depends mostly on the last one."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    model.get_input_embeddings().weight *= weight
    model.lm_head.weight *= sharpness
    model.save_pretrained(folder)
    return folder


def head_for(width, noise):
    """An MTP head's projection. It passes on the last token, and some of the hidden state."""
    random = torch.randn(width, width, generator=torch.Generator().manual_seed(0))
    return 1000 * torch.cat((torch.eye(width), noise * random / width**0.5), 1)
