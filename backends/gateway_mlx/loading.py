"""From a model's settings to a runner."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_reduce
from mlx_lm.utils import load_model

from gateway import Feed, ModelSettings, StartupError
from gateway_common import hub
from gateway_common.architecture import read_architecture
from gateway_common.cache_memory import COPIES, CacheCost, reserved_bytes, room_on_host
from gateway_common.fingerprints import stamps
from gateway_common.sampling import publishers_sampling
from gateway_common.sanity import require_numbers
from gateway_common.sizing import Sizes, check_context, plan_capacity
from gateway_common.sources import CONFIG, SMALL_FILES, checkpoint_folder, local_path
from gateway_common.vocabulary import load_tokenizer
from gateway_mlx.runner import MlxRunner

logger = logging.getLogger("gateway.mlx")

WEIGHTS = "model*.safetensors"
TOLERANCES = {mx.float32: 0.01, mx.float16: 0.25}
FEWEST_SEQUENCES = 4


def load_runner(settings: ModelSettings, sizes: Sizes, dtype: str) -> MlxRunner:
    folder = checkpoint_folder(settings)
    if not local_path(settings).is_dir():
        for patterns in (SMALL_FILES, [WEIGHTS]):
            hub.fetch_files(settings.source, patterns, commit=folder.name)
    files = stamps([folder])  # Before they are read, since others may replace them meanwhile.
    tokenizer, config = load_tokenizer(str(folder), trust_remote_code=False)
    trained = getattr(config, "max_position_embeddings", None)
    check_context(sizes, settings.context_length, trained)
    model, on_gpu = _model_in(folder, dtype), mx.metal.is_available()
    runner, kind = MlxRunner(model, tokenizer), model(mx.array([[0]])).dtype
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
    room = room_on_host(CacheCost(COPIES * token_bytes, sizes.max_sequences * state_bytes))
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


def _model_in(folder: Path, dtype: str) -> Any:
    try:
        model, _ = load_model(folder, model_config=_in_its_terms(folder))
    except Exception as error:  # mlx-lm has no exception classes of its own for these.
        first_line = str(error).strip().partition("\n")[0]
        raise StartupError(f"mlx-lm cannot load it: {first_line}") from error
    if dtype != "auto":
        model.set_dtype(getattr(mx, dtype))
    mx.eval(model.state)  # Another thread could not finish what this one has begun.
    if mx.metal.is_available():  # Or macOS may page the weights out between passes.
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
    return model


def _in_its_terms(folder: Path) -> dict[str, Any]:
    """mlx-lm reads older keys than transformers 5 writes, and would quietly use its defaults."""
    config, own = json.loads((folder / CONFIG).read_bytes()), dict[str, Any]()
    kinds, rope = config.get("layer_types") or [], config.get("rope_parameters") or {}
    if "full_attention" in kinds:
        period = kinds.index("full_attention") + 1
        own |= {"sliding_window_pattern": period, "full_attention_interval": period}
    if local := rope.get("sliding_attention"):
        own["rope_local_base_freq"] = local["rope_theta"]
    if "rope_theta" in (rope := rope.get("full_attention", rope)):
        own["rope_theta"] = rope["rope_theta"]
        own |= {"rope_scaling": rope} if rope.get("rope_type", "default") != "default" else {}
    own = {key: value for key, value in own.items() if config.get(key) is None}
    return own | ({"model_type": "qwen3_5"} if config["model_type"] == "qwen3_5_text" else {})
