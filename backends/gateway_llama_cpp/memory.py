"""Sizes a recurrent or hybrid model, whose every sequence has a state that is allocated at once."""

import llama_cpp as llama

from gateway_llama_cpp import devices
from gateway_llama_cpp.model import LoadedModel, place

FEWEST_SEQUENCES = 4
ALWAYS_AFFORDABLE_BYTES = 2**28


def sequences_that_fit(model: LoadedModel) -> int:
    """Their states may take half as much as the weights, and a quarter of what is free."""
    free = sum(devices.free_memory(devices.GPUS if model.is_on_gpu else devices.CPU))
    budget = min(max(llama.llama_model_size(model.handle) // 2, ALWAYS_AFFORDABLE_BYTES), free // 4)
    return max(budget // _state_bytes(model), FEWEST_SEQUENCES)


def _state_bytes(model: LoadedModel) -> int:
    """Measured in a small context, since each architecture has a formula of its own."""
    settings = model.context_settings()
    settings.n_ctx = settings.n_batch = settings.n_ubatch = 32
    with model.context(settings) as (context, batch):
        place(batch, [llama.llama_batch_ext_add_token(batch, 0, 0)], [(0, 0, 0, 0)])
        llama.llama_process(context, llama.LLAMA_PROCESS_TYPE_DECODE, batch)
        return max(int(llama.llama_state_seq_get_size(context, 0)), 1)
