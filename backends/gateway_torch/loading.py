"""From a model's settings to a runner, or an embedder."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoModelForTextEncoding,
    AutoProcessor,
)

from gateway import ModelSettings, SettingError, StartupError
from gateway_common.architecture import read_architecture, rope_of, stretched_context
from gateway_common.cache_memory import USUAL_TOKENS, reserved_bytes
from gateway_common.cores import usable_cores
from gateway_common.fingerprints import stamps
from gateway_common.pooling import PoolingConfig, find_pooling_config
from gateway_common.sampling import publishers_sampling
from gateway_common.sanity import require_numbers
from gateway_common.sizing import check_context, plan_capacity
from gateway_common.threads import on_a_temporary_thread
from gateway_common.vocabulary import affixes, read_tokenizer
from gateway_kernels.jit import version
from gateway_torch.adapters import Adapters
from gateway_torch.checkpoint import Pretrained, find_checkpoint
from gateway_torch.embedder import TorchEmbedder
from gateway_torch.hub_kernels import hub_kernels
from gateway_torch.options import Options
from gateway_torch.products import speed_up_products
from gateway_torch.quantization import quantized_bytes
from gateway_torch.runner import TorchRunner
from gateway_torch.selection import RunnerSelection
from gateway_torch.vision import TorchVision
from gateway_torch.whisper.loading import load_whisper
from gateway_torch.whisper.runner import WhisperRunner

logger = logging.getLogger("gateway.torch")

Loaded: TypeAlias = TorchRunner | TorchEmbedder | WhisperRunner

CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "seq_length")


def fetch_model(settings: ModelSettings, options: Options) -> None:
    find_checkpoint(settings, options, _device(options.device)).fetch_weights()
    find_pooling_config(settings, options.pooling)


def load_model(settings: ModelSettings, options: Options) -> Loaded:
    checkpoint = find_checkpoint(settings, options, _device(options.device))
    try:
        with hub_kernels(are_trusted=options.trust_remote_code):
            if recipe := find_pooling_config(settings, options.pooling):
                return on_a_temporary_thread(partial(_load_embedder, checkpoint, recipe))
            return on_a_temporary_thread(partial(_load_runner, checkpoint))
    except StartupError:
        raise
    except Exception as error:  # transformers has no exception classes of its own for these.
        logger.debug("Loading failed", exc_info=True)
        if "trust_remote_code" in str(error) and not options.trust_remote_code:
            problem = "the checkpoint brings its own code. Read it, and set this to true to run it."
            raise SettingError(("options", "trust_remote_code"), problem) from error
        first_line = str(error).strip().partition("\n")[0]
        raise StartupError(f"{type(error).__name__}: {first_line}") from error


def _load_embedder(checkpoint: Pretrained, recipe: PoolingConfig) -> TorchEmbedder:
    config, source = checkpoint.fetch(AutoConfig), checkpoint.tokenizer()
    kind: Any = AutoModelForSequenceClassification if recipe.reranks else AutoModel
    if not recipe.reranks and config.model_type in ("t5", "mt5", "umt5"):
        kind = AutoModelForTextEncoding
    model = checkpoint.model(kind, config)
    trained = _settle_context(config, checkpoint.settings.context_length) or USUAL_TOKENS
    # RoBERTa and its kin count positions from after the padding's id.
    if (padding := getattr(getattr(model, "embeddings", None), "padding_idx", None)) is not None:
        trained -= padding + 1
    tokenizer = read_tokenizer(source, model.get_input_embeddings().num_embeddings, config)
    tokenizer = replace(tokenizer, prompt_suffix=affixes(source)[1])
    role = "as a reranker" if recipe.reranks else f"with {' and '.join(recipe.poolings)} pooling"
    logger.info("%s on %s, %s", type(model).__name__, model.device, role)
    embedder = TorchEmbedder(
        model, tokenizer, checkpoint.settings, checkpoint.options, recipe, trained
    )
    if recipe.reranks:
        letter, pair = source.encode("a", add_special_tokens=False), source.encode("a", "a")
        inner = pair[len(tokenizer.prompt_prefix) : len(pair) - len(tokenizer.prompt_suffix)]
        embedder.separator = tuple(inner[len(letter) : -len(letter)])
    return embedder


def _load_runner(checkpoint: Pretrained) -> TorchRunner | WhisperRunner:
    options, wanted = checkpoint.options, checkpoint.settings.context_length
    config = checkpoint.fetch(AutoConfig)
    if config.model_type == "whisper":
        return load_whisper(checkpoint, config)
    if config.is_encoder_decoder:  # transformers would load some of these without their encoder.
        raise StartupError(
            f"{config.model_type} has an encoder and a decoder. Of those, only Whisper runs here."
        )
    trained = _settle_context(config.get_text_config(decoder=True), wanted)
    on_gpu = checkpoint.device.type != "cpu"
    check_context(options, wanted, trained)
    source = checkpoint.tokenizer()
    kind = type(config)
    has_vision = (
        kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    model = checkpoint.model(
        AutoModelForImageTextToText if has_vision else AutoModelForCausalLM, config
    )
    threads = options.threads or usable_cores()
    # The logits may be padded beyond the tokens, and no key of the config gives their width surely.
    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    logits = model(input_ids=ids, use_cache=False, return_dict=True)["logits"]
    require_numbers(logits.detach().float().cpu().numpy())
    # After a pass, since compressed weights are unpacked in the first.
    if not on_gpu and not checkpoint.settings.deterministic:  # A timing must not change a reply.
        speed_up_products(model, threads)
    width = logits.shape[-1]
    tokenizer = read_tokenizer(source, width, getattr(model, "generation_config", model.config))
    vision, lora = None, Adapters(model, checkpoint.settings)
    if has_vision:
        vision, template = _load_vision(checkpoint, model, lora, threads)
        tokenizer = replace(tokenizer, chat_template=template or tokenizer.chat_template)
    plan = partial(plan_capacity, options, wanted, trained=trained, on_gpu=on_gpu)
    runner = RunnerSelection(model, tokenizer, options, threads).fastest(plan)
    runner.fingerprint = _fingerprint(checkpoint, model, runner, lora)
    runner.vision, runner.lora, runner.adapters = vision, lora, set(checkpoint.settings.adapters)
    size = model.get_memory_footprint() + quantized_bytes(model)
    footprint = {"weight_bytes": size, "gpu_bytes": size * on_gpu}
    footprint["reserved_bytes"] = 0 if on_gpu else reserved_bytes(runner.capacity)
    runner.architecture = read_architecture(config.get_text_config(decoder=True)) | footprint
    runner.sampling_defaults = publishers_sampling(checkpoint.folder)
    precision = options.quantization or str(model.dtype).removeprefix("torch.")
    logger.info(
        "%s in %s on %s, %s: a context of %d tokens, a cache of %d, %d threads",
        *(type(model).__name__, precision, model.device, runner.way),
        *(runner.capacity.context_length, runner.capacity.tokens, threads),
    )
    return runner


def _fingerprint(checkpoint: Pretrained, model: Any, runner: TorchRunner, lora: Adapters) -> str:
    files = checkpoint.stamps, stamps(lora.sources), checkpoint.settings.adapters
    rope = rope_of(model.config.get_text_config(decoder=True))  # `_settle_context` may change it.
    versions = torch.__version__, transformers.__version__
    precision = (model.dtype, version()) if checkpoint.options.quantization else model.dtype
    return repr((versions, files, rope, type(runner).__name__, precision, model.device))


def _load_vision(
    checkpoint: Pretrained, model: Any, lora: Adapters, threads: int
) -> tuple[TorchVision | None, str | None]:
    """Also the processor's chat template."""
    template = None
    try:
        processor = checkpoint.fetch(AutoProcessor)
        template = getattr(processor, "chat_template", None)
        return TorchVision(model, processor, lora, threads), template
    except (NotImplementedError, ImportError, OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        logger.warning("The model takes only text on torch: %s", reason)
        return None, template


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.ones(1).to(name).cpu().to(name).device
    except Exception as error:  # Each kind of device has its own way of being absent.
        reason = str(error).partition("\n")[0]
        raise SettingError(("options", "device"), f"torch cannot use '{name}': {reason}") from error


def _settle_context(config: Any, wanted: int | None) -> int | None:
    """The most tokens that the model reads, where it has a limit."""
    limits = (getattr(config, key, None) for key in CONTEXT_KEYS)
    trained: int | None = next((limit for limit in limits if limit and limit > 0), None)
    rope = rope_of(config)
    if rope.get("rope_type", rope.get("type")) != "longrope":
        return stretched_context(rope, trained) if wanted and trained else trained
    # transformers swaps its factors when a batch grows long, which would spoil all that is cached.
    key = "original_max_position_embeddings"
    short: int = rope.get(key) or getattr(config, key)
    if not wanted or wanted <= short:
        return short
    rope["short_factor"] = rope["long_factor"]
    return trained
