"""From a model's settings to a running `LLM`."""

import logging
from typing import Any

from gateway import ModelSettings, SettingError, StartupError
from gateway_common.architecture import read_architecture
from gateway_common.cache_memory import USUAL_TOKENS
from gateway_common.sampling import publishers_sampling
from gateway_common.sources import checkpoint_folder, local_path
from gateway_common.vocabulary import load_tokenizer
from gateway_tensorrt_llm.abilities import Abilities
from gateway_tensorrt_llm.adapters import read_adapters
from gateway_tensorrt_llm.generator import TensorRT
from gateway_tensorrt_llm.library import Library
from gateway_tensorrt_llm.options import LibraryOptions, Options

logger = logging.getLogger("gateway.tensorrt_llm")

TOLERANCES = {"float32": 0.01, "float16": 0.25}


def load_generator(settings: ModelSettings, options: Options) -> TensorRT:
    source = str(path) if (path := local_path(settings)).is_dir() else settings.source
    revision = {"revision": settings.revision} if settings.revision else {}
    tokenizer, config = load_tokenizer(
        source, trust_remote_code=options.trust_remote_code, **revision
    )
    if not tokenizer.end_tokens:
        raise StartupError("TensorRT-LLM needs a model with an end token.")
    if options.max_beam_width > 1 and options.sampler_type == "TorchSampler":
        raise SettingError(("options", "sampler_type"), "it ignores a beam's length_penalty.")
    context_length = _context_length(settings, options, config)

    gpus = options.tensor_parallel_size * options.pipeline_parallel_size
    runs_inline = gpus == options.max_beam_width == 1 and not options.overlap_scheduler
    arguments = _arguments(options, runs_inline)
    if settings.revision:
        arguments |= {"revision": settings.revision, "tokenizer_revision": settings.revision}
    # Scoring a prompt generates one token after it, even at the end of the context.
    arguments["max_seq_len"] = context_length + 1
    for_adapters, requests = read_adapters(settings, config)
    library = Library(
        source, arguments | for_adapters, options.stall_seconds, in_process=runs_inline
    )
    library.adapters = requests
    try:
        abilities = Abilities(
            tokenizer,
            library.end_id if library.end_id in tokenizer.end_tokens else None,
            options.max_beam_width,
            has_penalties=options.sampler_type == "TRTLLMSampler" or options.max_beam_width > 1,
            has_guides="guided_decoding_backend" in arguments,
            can_spare_prompt="prompt_ignore_length" in library.fields,
            runs_inline=runs_inline,
        )
        generator = TensorRT(library, abilities, settings, options, context_length)
    except BaseException:
        library.close()
        raise
    generator.adapters = set(requests)
    generator.tolerance = TOLERANCES.get(_dtype(options, config), 1.5)
    generator.architecture = read_architecture(config) | {"max_length": context_length}
    generator.sampling_defaults = publishers_sampling(checkpoint_folder(settings))
    return generator


def _arguments(options: Options, runs_inline: bool) -> dict[str, Any]:
    arguments = options.model_dump(include=set(LibraryOptions.model_fields), exclude_none=True)
    guides = arguments.pop("guided_decoding_backend")
    wants_guides = guides == "llguidance" or (guides == "auto" and not runs_inline)
    if wants_guides and options.max_beam_width == 1:
        arguments["guided_decoding_backend"] = "llguidance"
    if options.sampler_type == "auto":  # Releases after 1.2 have no such argument.
        del arguments["sampler_type"]
    # With overlap, a processor is called before the last token is known.
    return arguments | {"disable_overlap_scheduler": runs_inline}


def _dtype(options: Options, config: Any) -> str:
    dtype = str(config.get_text_config().dtype or config.dtype).removeprefix("torch.")
    if options.dtype not in ("auto", dtype):
        logger.warning("options.dtype: TensorRT-LLM runs the checkpoint's own, %s.", dtype)
    return dtype


def _context_length(settings: ModelSettings, options: Options, config: Any) -> int:
    trained = getattr(config, "max_position_embeddings", None) or 2**31
    limit = trained if options.enable_chunked_prefill else min(trained, options.max_num_tokens)
    if settings.context_length and settings.context_length > limit:
        problem = f"the model, with these options, reads at most {limit} tokens."
        raise SettingError(("context_length",), problem)
    return min(settings.context_length or USUAL_TOKENS, limit, trained - 1)
