"""From a model's settings to a runner."""

import logging
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_reduce
from mlx_lm.utils import load_model

from gateway import Feed, ModelSettings, StartupError
from gateway_common import hub
from gateway_common.architecture import read_architecture, rope_of, stretched_context
from gateway_common.cache_memory import COPIES, CacheCost, budget_on_host, reserved_bytes
from gateway_common.fingerprints import stamps
from gateway_common.inspection import checkpoint_footprint
from gateway_common.sampling import publishers_sampling
from gateway_common.sanity import require_numbers
from gateway_common.sizing import EngineOptions, check_context, plan_capacity
from gateway_common.sources import CONFIG, SMALL_FILES, checkpoint_folder, local_path, read_json
from gateway_common.vocabulary import auto_tokenizer, read_tokenizer
from gateway_mlx.runner import MlxRunner

logger = logging.getLogger("gateway.mlx")

WEIGHTS = "model*.safetensors"
TOLERANCES = {mx.float32: 0.01, mx.float16: 0.25}
FEWEST_SEQUENCES = 4
# MLX keeps the buffers that are freed. A growing cache frees one of each size, and reuses none.
POOL_BYTES = 2**30


def fetch_checkpoint(settings: ModelSettings, sizes: EngineOptions) -> Path:
    folder = checkpoint_folder(settings)
    footprint = checkpoint_footprint(settings, folder, weight_width=None, cache_width=2)
    footprint.require_room(settings, sizes)
    if not local_path(settings).is_dir():
        for patterns in (SMALL_FILES, [WEIGHTS]):
            hub.fetch_files(settings.source, patterns, commit=folder.name)
    return folder


def load_runner(settings: ModelSettings, sizes: EngineOptions, dtype: str) -> MlxRunner:
    folder = fetch_checkpoint(settings, sizes)
    files = stamps([folder])  # Before they are read, since others may replace them meanwhile.
    # mlx-lm knows some architectures that transformers does not, so the config is read as it is.
    whole = read_json(folder / CONFIG)
    config = SimpleNamespace(**whole | (whole.get("text_config") or {}))
    source = auto_tokenizer(str(folder), trust_remote_code=False)
    trained = getattr(config, "max_position_embeddings", None)
    if trained and settings.context_length:
        trained = stretched_context(rope_of(config), trained)
    check_context(sizes, settings.context_length, trained)
    model, on_gpu = _model_in(folder, whole, dtype), mx.metal.is_available()
    logits = model(mx.array([[0]]))
    ends = read_json(folder / "generation_config.json", optional=True) or vars(config)
    ends = SimpleNamespace(eos_token_id=ends.get("eos_token_id"))
    runner, kind = MlxRunner(model, read_tokenizer(source, logits.shape[-1], ends)), logits.dtype
    weights = tree_reduce(lambda total, it: total + it.nbytes, model.parameters(), 0)
    require_numbers(runner.forward([Feed(0, 0, [0] * 4, 1)])[0].values)
    size = runner.state_size(0)
    runner.forward([Feed(0, 4, [0] * 4, 1)])
    token_bytes = (runner.state_size(0) - size) / 4
    runner.release(0)
    # A sequence takes the memory for its recurrent layers while it is in use.
    state_bytes = max(size - 4 * token_bytes, 1)
    if "max_sequences" not in sizes.model_fields_set:
        fitting = max(int(max(weights / 2, 2**28) // state_bytes), FEWEST_SEQUENCES)
        sizes = sizes.model_copy(update={"max_sequences": min(sizes.max_sequences, fitting)})
    room = budget_on_host(CacheCost(COPIES * token_bytes, sizes.max_sequences * state_bytes))
    capacity = plan_capacity(sizes, settings.context_length, room, trained=trained, on_gpu=on_gpu)
    runner.capacity = replace(
        capacity,
        can_trim=runner.can_trim,
        can_save=True,
        token_bytes=token_bytes,
        sequence_bytes=state_bytes,
    )
    runner.tolerance = TOLERANCES.get(kind, 1.5)
    runner.fingerprint = repr((mlx_lm.__version__, files, str(kind), on_gpu))
    footprint = {"weight_bytes": weights, "gpu_bytes": weights * on_gpu}
    footprint["reserved_bytes"] = reserved_bytes(runner.capacity)
    runner.architecture = read_architecture(config) | footprint
    runner.sampling_defaults = publishers_sampling(folder)
    logger.info(
        "%s in %s on %s: a context of %d tokens, a cache of %d",
        *(config.model_type, str(kind).rpartition(".")[2], "Metal" if on_gpu else "the CPU"),
        *(capacity.context_length, capacity.tokens),
    )
    return runner


def _model_in(folder: Path, config: dict[str, Any], dtype: str) -> Any:
    try:
        model, _ = load_model(folder, model_config=_in_its_terms(config) | _tying(folder))
    except Exception as error:  # mlx-lm has no exception classes of its own for these.
        raise StartupError(
            f"mlx-lm cannot load it: {' '.join(str(error).split())[:300]}"
        ) from error
    if dtype != "auto":
        model.set_dtype(getattr(mx, dtype))
    mx.eval(model.state)  # Another thread could not finish what this one has begun.
    if mx.metal.is_available():  # Or macOS may page the weights out between passes.
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
    mx.set_cache_limit(POOL_BYTES)
    return model


def _tying(folder: Path) -> dict[str, bool]:
    """As in transformers, an output layer that was saved counts, whatever the config says."""
    has_head = any("lm_head.weight" in mx.load(str(file)) for file in folder.glob(WEIGHTS))
    return {"tie_word_embeddings": False} if has_head else {}


def _in_its_terms(config: dict[str, Any]) -> dict[str, Any]:
    """mlx-lm reads older keys than transformers 5 writes, and would quietly use its defaults."""
    own = _with_older_keys(config)
    if isinstance(config.get("text_config"), dict):
        own["text_config"] = _with_older_keys(config["text_config"])
    if config.get("model_type") == "gemma3":  # Its text model gets the size that the outer one has.
        own.setdefault("vocab_size", own["text_config"].get("vocab_size", 262208))
    return own | ({"model_type": "qwen3_5"} if config.get("model_type") == "qwen3_5_text" else {})


def _with_older_keys(config: dict[str, Any]) -> dict[str, Any]:
    own = dict[str, Any]()
    kinds, rope = config.get("layer_types") or [], config.get("rope_parameters") or {}
    if "full_attention" in kinds:
        period = kinds.index("full_attention") + 1
        own |= {"sliding_window_pattern": period, "full_attention_interval": period}
    if local := rope.get("sliding_attention"):
        own["rope_local_base_freq"] = local["rope_theta"]
    if "rope_theta" in (rope := rope.get("full_attention", rope)):
        own["rope_theta"] = rope["rope_theta"]
        own["rope_scaling"] = rope if rope.get("rope_type", "default") != "default" else None
    own = config | {key: value for key, value in own.items() if config.get(key) is None}
    if config.get("model_type") == "exaone4" and kinds:  # There it has a letter for each layer.
        letters = "".join("G" if kind == "full_attention" else "L" for kind in kinds)
        own["sliding_window_pattern"] = letters if "L" in letters else None
    return own
