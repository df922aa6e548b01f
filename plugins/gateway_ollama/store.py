"""Reads Ollama's store: a manifest for each name, which lists its layers by their digests."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from gateway import LocalModel
from gateway_common.warnings import warn_once
from gateway_ollama.go_templates import as_jinja
from gateway_ollama.options import FIELDS, Options

# The second is that of the service which Ollama's installer sets up on Linux.
USUAL_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
MEDIA_TYPE = "application/vnd.ollama.image."
ENGINE_OPTIONS = ("num_ctx", "num_thread", "num_gpu")
USUAL_LAST_N = 64
USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
NOT_APPLIED = {"messages": "MESSAGE", "draft": "DRAFT", "embed": "EMBED"}
READ = ("model", "projector", "adapter", "system", "template", "prompt", "params", "license")
PARAMETERS = TypeAdapter(dict[str, Any])
NO_TEMPLATE = (
    "{{ raise_exception('its GGUF has no template, and that of its Modelfile cannot be read. "
    "Set `chat_template`.') }}"
)


class Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str = Field(pattern=r"^sha256[:-][0-9a-fA-F]{64}$")
    size: int = 0


class Manifest(BaseModel):
    layers: list[Layer] | None = None


def models(folder: Path | None) -> Iterator[LocalModel]:
    named = folder or os.environ.get("OLLAMA_MODELS")
    for store in [named] if named else USUAL_STORES:
        root = Path(os.path.expanduser(store)).absolute()
        try:
            os.scandir(root / "manifests").close()  # `glob` passes over what it may not read.
            manifests = sorted(root.glob("manifests/*/*/*/[!.]*"))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            warn_once(f"Ollama's store in {root} cannot be read: {error.strerror}.")
            continue
        for manifest in manifests:
            name = _name(*manifest.parts[-4:])
            try:
                yield _read(name, manifest, root / "blobs")
            except ValidationError:
                warn_once(
                    f"Ollama's {name} is not offered: its manifest or its parameters are damaged."
                )
            except (OSError, ValueError) as error:
                warn_once(f"Ollama's {name} is not offered: {error}")


def _name(host: str, namespace: str, model: str, tag: str) -> str:
    """As `ollama list` has it."""
    if host != "registry.ollama.ai":
        return f"{host}/{namespace}/{model}:{tag}"
    return f"{model}:{tag}" if namespace == "library" else f"{namespace}/{model}:{tag}"


def _read(name: str, manifest: Path, blobs: Path) -> LocalModel:
    layers = Manifest.model_validate_json(manifest.read_bytes()).layers or []
    files: dict[str, list[Path]] = {}
    for layer in layers:
        kind = layer.media_type.removeprefix(MEDIA_TYPE)
        files.setdefault(kind, []).append(blobs / layer.digest.replace(":", "-"))
    if "model" not in files:
        raise ValueError("it has no GGUF file. It runs in Ollama's cloud, or on its own engine.")
    for kind in ("model", "projector", "adapter"):
        if len(files.get(kind, ())) > 1:
            raise ValueError(f"it has more than one {kind}.")
        for file in files.get(kind, ()):
            file.stat()

    def text(kind: str) -> str:
        return files[kind][-1].read_bytes().decode() if kind in files else ""

    parameters = PARAMETERS.validate_json(text("params") or "{}")
    settings = _settings(parameters)
    if system := text("system"):
        settings["defaults"]["system_prompt"] = system
    for kind, option in (("projector", "mmproj"), ("adapter", "adapter")):
        if kind in files:
            settings["options"][option] = str(files[kind][0])
    unused = sorted(parameters.keys() - {*FIELDS, *ENGINE_OPTIONS})
    left = [f"PARAMETER {it}" for it in unused]
    left += [NOT_APPLIED.get(kind, f"the layer '{kind}'") for kind in files if kind not in READ]
    notes = [f"These parts of its Modelfile are not applied: {', '.join(left)}."] if left else []
    template = text("template") or text("prompt")
    short = [name.removesuffix(":latest")] if name.endswith(":latest") else []
    aliases = [
        *short,
        *(it.removeprefix("hf.co/") for it in (name, *short) if it.startswith("hf.co/")),
    ]
    return LocalModel(
        name,
        str(files["model"][0]),
        "Ollama",
        sum(layer.size for layer in layers),
        aliases=tuple(aliases),
        settings=settings,
        chat_template=(as_jinja(template) or NO_TEMPLATE) if template else None,
        notes=tuple(notes),
    )


def _settings(parameters: dict[str, Any]) -> dict[str, Any]:
    known = {name: it for name, it in parameters.items() if name in Options.model_fields}
    options = Options.model_validate(known)
    defaults: dict[str, Any] = USUAL_SAMPLING | {
        name: it for name, it in options.as_fields().items() if it is not None
    }
    if defaults.get("max_tokens", 0) < 0:
        del defaults["max_tokens"]
    if defaults.get("repetition_penalty", 1) != 1:
        defaults.setdefault("repeat_last_n", USUAL_LAST_N)
    settings: dict[str, Any] = {"defaults": defaults, "options": {}}
    # With other numbers, Ollama chooses for itself.
    if options.num_thread and options.num_thread > 0:
        settings["options"]["threads"] = options.num_thread
    if options.num_gpu is not None and options.num_gpu >= 0:
        settings["options"]["gpu_layers"] = options.num_gpu
    if options.num_ctx and options.num_ctx > 1:
        settings["context_length"] = options.num_ctx
    return settings
