"""Whether a checkpoint embeds or reranks, and how sentence-transformers would run it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from gateway import ModelSettings, StartupError
from gateway_common.sources import CONFIG, MODULES, checkpoint_folder, local_path, read_json

Pooling: TypeAlias = Literal["mean", "cls", "last"]

SETTINGS, MODEL_SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# By an older config's flags, in the order in which several are joined.
POOLINGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "last",
}
AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
# Each other setting of the transformer must be empty, or have its value here.
FREE_SETTINGS = ("max_seq_length", "do_lower_case", "unpad_inputs")
PLAIN_SETTINGS = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}


class Module(NamedTuple):
    kind: str
    folder: Path


@dataclass(frozen=True)
class PoolingConfig:
    poolings: tuple[str, ...] = ()
    """Their vectors are joined. With none, it is left to a GGUF file."""
    longest: int | None = None
    lowercases: bool = False
    reranks: bool = False
    prompt: str = ""
    """It goes before every text."""
    pools_prompt: bool = True
    modules: tuple[Module, ...] = ()
    """Those after the pooling."""
    dimensions: int | None = None


def find_pooling_config(settings: ModelSettings, pooling: Pooling | None) -> PoolingConfig | None:
    """None for a model that generates text."""
    folder = checkpoint_folder(settings)
    config = read_json(folder / CONFIG, optional=True)
    if not pooling and is_cross_encoder(config):
        return PoolingConfig(reranks=True)
    if not (pooling or (folder / MODULES).exists() or is_encoder(config)):
        return None
    if not local_path(settings).is_dir():
        _fetch_modules(settings.source, folder)
    return read_pooling_config(folder, pooling)


def read_pooling_config(folder: Path, pooling: Pooling | None = None) -> PoolingConfig:
    modules = _modules(folder)
    if modules[:1] == [Module("Transformer", folder)]:
        del modules[0]
    config = {}
    if modules and modules[0].kind == "Pooling":
        config = read_json(modules.pop(0).folder / CONFIG, optional=True)
    for module in modules:
        if module.kind not in AFTER_POOLING:
            raise StartupError(f"its module {module.kind} is not supported in that place.")
    own, model = (read_json(folder / name, optional=True) for name in (SETTINGS, MODEL_SETTINGS))
    for key, value in own.items():
        if value and key not in FREE_SETTINGS and value != PLAIN_SETTINGS.get(key):
            raise StartupError(f"the {key} in its {SETTINGS} is not supported.")
    prompt = (model.get("prompts") or {}).get(model.get("default_prompt_name")) or ""
    return PoolingConfig(
        (pooling,) if pooling else _poolings(config),
        own.get("max_seq_length") or _tokenizers_limit(folder),
        lowercases=bool(own.get("do_lower_case")),
        prompt=prompt,
        pools_prompt=config.get("include_prompt", True) or not prompt,
        modules=tuple(modules),
        dimensions=model.get("truncate_dim"),
    )


def is_cross_encoder(config: dict[str, Any]) -> bool:
    [name, *_] = config.get("architectures") or [""]
    return bool(name.endswith("ForSequenceClassification")) and len(config.get("id2label", ())) == 1


def is_encoder(config: dict[str, Any]) -> bool:
    [name, *_] = config.get("architectures") or [""]
    return bool(name.endswith(("Model", "ForMaskedLM")) and "LMHead" not in name) and (
        "AutoModelForCausalLM" not in config.get("auto_map", ())
    )


def _modules(folder: Path) -> list[Module]:
    try:
        listed = read_json(folder / MODULES, list, optional=True)
        named = [(each["type"].rpartition(".")[2], folder / each["path"]) for each in listed]
    except (KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{folder / MODULES} is damaged: {error!r}") from error
    if any(".." in path.relative_to(folder).parts for _, path in named if folder in path.parents):
        raise StartupError(f"{folder / MODULES} names a module outside its folder.")
    return [Module(*each) for each in named]


def _tokenizers_limit(folder: Path) -> int | None:
    """Later releases of sentence-transformers keep the limit only there."""
    if not (folder / MODULES).exists():
        return None
    limit = read_json(folder / "tokenizer_config.json", optional=True).get("model_max_length")
    return limit if isinstance(limit, int) and limit <= 8192 else None


def _fetch_modules(repository: str, snapshot: Path) -> None:
    from gateway_common import hub

    for name in (MODULES, SETTINGS, MODEL_SETTINGS):
        hub.fetch_if_there(repository, name, snapshot.name)
    for kind, folder in _modules(snapshot):
        path = folder.relative_to(snapshot).as_posix()
        if kind in ("Pooling", "Dense", "LayerNorm"):
            hub.fetch_file(repository, f"{path}/{CONFIG}", snapshot.name)
        for name in MODULE_WEIGHTS if kind in ("Dense", "LayerNorm") else ():
            if not any((folder / each).exists() for each in MODULE_WEIGHTS):
                hub.fetch_if_there(repository, f"{path}/{name}", snapshot.name)


def _poolings(config: dict[str, Any]) -> tuple[str, ...]:
    given = config.get("pooling_mode")
    if not given:
        given = [name for flag, name in POOLINGS.items() if config.get(f"pooling_mode_{flag}")]
    names = [POOLINGS.get(name, name) for name in ([given] if isinstance(given, str) else given)]
    for name in names:
        if name not in POOLINGS.values():
            raise StartupError(f"its pooling, {name}, is not supported.")
    return tuple(names) or ("mean",)
