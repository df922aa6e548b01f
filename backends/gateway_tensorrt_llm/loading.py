"""From a model's settings to a running `LLM`."""

from typing import Any

from gateway import ModelSettings, SettingError, StartupError
from gateway_common.architecture import read_architecture
from gateway_common.sampling import publishers_sampling
from gateway_common.sizing import DEFAULT_CONTEXT_LIMIT
from gateway_common.sources import checkpoint_folder, local_path
from gateway_common.vocabulary import load_tokenizer
from gateway_tensorrt_llm.abilities import Abilities
from gateway_tensorrt_llm.generator import TensorRT
from gateway_tensorrt_llm.library import Library
from gateway_tensorrt_llm.options import Options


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

    arguments = options.model_dump(exclude={"stall_seconds"}, exclude_none=True)
    if options.guided_decoding_backend == "none" or options.max_beam_width > 1:
        del arguments["guided_decoding_backend"]
    if settings.revision:
        arguments |= {"revision": settings.revision, "tokenizer_revision": settings.revision}
    # Scoring a prompt generates one token after it, even at the end of the context.
    library = Library(
        source, arguments | {"max_seq_len": context_length + 1}, options.stall_seconds
    )
    try:
        abilities = Abilities(
            tokenizer,
            library.end_id if library.end_id in tokenizer.end_tokens else None,
            options.max_beam_width,
            has_penalties=options.sampler_type == "TRTLLMSampler" or options.max_beam_width > 1,
            has_guides="guided_decoding_backend" in arguments,
            can_spare_prompt="prompt_ignore_length" in library.fields,
        )
        generator = TensorRT(library, abilities, settings, context_length)
    except BaseException:
        library.close()
        raise
    generator.tolerance = {"float32": 0.01, "float16": 0.25}.get(options.dtype, 1.5)
    generator.architecture = read_architecture(config) | {"max_length": context_length}
    generator.sampling_defaults = publishers_sampling(checkpoint_folder(settings))
    return generator


def _context_length(settings: ModelSettings, options: Options, config: Any) -> int:
    trained = getattr(config, "max_position_embeddings", None) or 2**31
    limit = trained if options.enable_chunked_prefill else min(trained, options.max_num_tokens)
    if settings.context_length and settings.context_length > limit:
        problem = f"the model, with these options, reads at most {limit} tokens."
        raise SettingError(("context_length",), problem)
    return min(settings.context_length or DEFAULT_CONTEXT_LIMIT, limit, trained - 1)
