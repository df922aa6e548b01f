"""Whether a checkpoint embeds or reranks, and how sentence-transformers would run it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from gateway import ModelSettings, SettingError, StartupError
from gateway_common.sources import CONFIG, MODULES, checkpoint_folder, local_path

Pooling: TypeAlias = Literal["mean", "cls", "last"]

SETTINGS = "sentence_bert_config.json"
POOLINGS: dict[str, Pooling] = {
    "mean": "mean",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "lasttoken": "last",
}


@dataclass(frozen=True)
class Recipe:
    pooling: Pooling | None = None
    """None leaves it to a GGUF file."""
    longest: int | None = None
    lowercases: bool = False
    reranks: bool = False


def find_recipe(settings: ModelSettings, pooling: Pooling | None) -> Recipe | None:
    """None for a model that generates text."""
    folder = checkpoint_folder(settings)
    if not pooling and is_cross_encoder(_read(folder / CONFIG) or {}):
        return Recipe(reranks=True)
    if not (pooling or (folder / MODULES).exists() or _is_encoder(_read(folder / CONFIG) or {})):
        return None
    if not local_path(settings).is_dir():
        _fetch_modules(settings.source, folder)
    return read_recipe(folder, pooling)


def read_recipe(folder: Path, pooling: Pooling | None = None) -> Recipe:
    modes = []
    for module in _read(folder / MODULES) or ():
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            modes += _modes(_read(folder / module["path"] / CONFIG) or {})
        elif kind != "Normalize" and (kind != "Transformer" or module["path"]):
            raise StartupError(f"its module {kind} is not supported: only pooling may follow.")
    if not pooling and (len(modes) > 1 or not POOLINGS.keys() >= set(modes)):
        problem = f"the model's own, {' and '.join(modes)}, is not supported. Name another."
        raise SettingError(("options", "pooling"), problem)
    own = _read(folder / SETTINGS) or {}
    pooling = pooling or POOLINGS[modes[0] if modes else "mean"]
    return Recipe(pooling, own.get("max_seq_length"), bool(own.get("do_lower_case")))


def is_cross_encoder(config: dict[str, Any]) -> bool:
    [name, *_] = config.get("architectures") or [""]
    return bool(name.endswith("ForSequenceClassification")) and len(config.get("id2label", ())) == 1


def _is_encoder(config: dict[str, Any]) -> bool:
    [name, *_] = config.get("architectures") or [""]
    return bool(name.endswith(("Model", "ForMaskedLM")) and "LMHead" not in name) and (
        "AutoModelForCausalLM" not in config.get("auto_map", ())
    )


def _fetch_modules(repository: str, snapshot: Path) -> None:
    from gateway_common import hub

    for name in (MODULES, SETTINGS):
        hub.fetch_if_there(repository, name, snapshot.name)
    for module in _read(snapshot / MODULES) or ():
        if module["type"].endswith(".Pooling"):
            hub.fetch_file(repository, f"{module['path']}/{CONFIG}", snapshot.name)


def _modes(config: dict[str, Any]) -> list[str]:
    if modes := config.get("pooling_mode"):
        return [modes] if isinstance(modes, str) else modes
    prefix = "pooling_mode_"
    return [key.removeprefix(prefix) for key, on in config.items() if on and key.startswith(prefix)]


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except ValueError as error:
        raise StartupError(f"{path} does not hold a JSON object: {error}") from error
