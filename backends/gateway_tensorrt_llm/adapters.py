"""LoRA adapters, in the library's terms."""

from typing import Any

from gateway import ModelSettings, StartupError
from gateway_common.adapters import naming_adapter, peft_folder, read_config, read_peft

MODULES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}


def read_adapters(settings: ModelSettings, config: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments that `LLM` needs, and a `lora_request` for each name."""
    if not settings.adapters:
        return {}, {}
    from tensorrt_llm.executor import LoRARequest
    from tensorrt_llm.lora_helper import LoraConfig

    requests, folders, modules, rank = {}, [], set[str](), 0
    for number, (name, source) in enumerate(settings.adapters.items(), 1):
        with naming_adapter(name):
            folders.append(str(folder := peft_folder(source)))
            if any(map(read_config(folder).get, ("alpha_pattern", "rank_pattern"))):
                raise StartupError("TensorRT-LLM applies one rank and one alpha to all its layers.")
            for layer, lora in read_peft(folder, settings).items():
                if not (module := MODULES.get(layer.rpartition(".")[2])):
                    raise StartupError(f"it has a LoRA for {layer}, which is not applied here.")
                # The library would find this out only in a request, and fail the others with it.
                if config.hidden_size not in (len(lora.up), lora.down.shape[1]):
                    raise StartupError(f"it is for another base: {layer} has another width here.")
                modules.add(module)
                rank = max(rank, len(lora.down))
        requests[name] = LoRARequest(name, number, folders[-1])
    lora_config = LoraConfig(
        lora_dir=folders[:1],  # It takes one, as an example of their form.
        lora_target_modules=sorted(modules),
        max_lora_rank=rank,
        max_loras=len(folders),
        max_cpu_loras=len(folders),
    )
    return {"lora_config": lora_config}, requests
