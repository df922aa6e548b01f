"""LoRA adapters and control vectors. PEFT's are written as a GGUF, which is quick and not kept."""

import ctypes
import os
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from gateway import ModelSettings, SettingError, StartupError
from gateway_common.adapters import Lora, naming_adapter, peft_folder, read_peft
from gateway_common.control_vectors import read_gguf_adapter
from gateway_common.fingerprints import stamps
from gateway_llama_cpp.convert.checkpoint import FAMILIES
from gateway_llama_cpp.convert.inventory import language_key
from gateway_llama_cpp.input_rows import read_tables
from gateway_llama_cpp.model import LoadedModel
from gateway_llama_cpp.native import metadata, owned, take_errors

QUANTIZATION_ERROR = 0.15  # Of an output layer, which is kept at five bits or more.


class Adapters:
    def __init__(self, model: LoadedModel, settings: ModelSettings, always: str | None) -> None:
        """`always` is the file of a LoRA that applies to every request, beneath any other."""
        self._active: str | None = ""  # None is no adapter, and none has this name.
        self._handles: dict[str, Any] = {}
        self._directions: dict[str, NDArray[np.float32]] = {}
        self.stamps: list[object] = []
        self._shape = (
            llama.llama_model_n_layer(model.handle),
            llama.llama_model_n_embd(model.handle),
        )
        self._always: list[Any] = []
        if always:
            try:
                self.stamps += stamps([path := Path(os.path.expanduser(always))])
                self._always.append(_open_lora(model, path))
            except (StartupError, OSError) as error:
                raise SettingError(("options", "adapter"), str(error)) from error
        for name, source in settings.adapters.items():
            with naming_adapter(name), tempfile.TemporaryDirectory() as folder:
                if ready := read_gguf_adapter(source, *self._shape):
                    self.stamps += stamps([path := ready.path])
                    if ready.directions is not None:
                        self._directions[name] = ready.directions[1:]  # The first layer takes none.
                        continue
                else:
                    self.stamps += stamps([peft := peft_folder(source)])
                    layers = read_peft(peft, settings)
                    _write(layers, model, path := Path(folder) / "adapter.gguf")
                self._handles[name] = _open_lora(model, path)

    def activate(self, context: Any, name: str | None) -> None:
        if name != self._active:
            chosen = self._always + ([self._handles[name]] if name in self._handles else [])
            handles: Any = (llama.llama_adapter_lora_p_ctypes * 2)(*chosen)
            scales: Any = (ctypes.c_float * 2)(1, 1)
            llama.llama_set_adapters_lora(context, handles, len(chosen), scales)
            if self._directions:
                self._steer(context, self._directions.get(name or ""))
            self._active = name

    def _steer(self, context: Any, directions: NDArray[np.float32] | None) -> None:
        data: Any = None if directions is None else np.ctypeslib.as_ctypes(directions.ravel())
        layers, width = self._shape
        if llama.llama_set_adapter_cvec(context, data, len(data or ()), width, 1, layers - 1):
            raise RuntimeError(f"llama.cpp cannot apply a control vector: {take_errors()}")


def _open_lora(model: LoadedModel, path: Path) -> Any:
    handle = llama.llama_adapter_lora_init(model.handle, bytes(path))
    failure = "llama.cpp cannot apply it to this base"
    model.keep(owned(handle, llama.llama_adapter_lora_free, failure))
    if llama.llama_adapter_get_alora_n_invocation_tokens(handle):
        raise StartupError("it is an activated LoRA, and only a plain one is applied.")
    return handle


def _require_same_layer(model: LoadedModel, name: str, lora: Lora) -> None:
    if not (rows := read_tables(model.path).get(f"{name}.weight")):
        raise StartupError("llama.cpp cannot adapt an output layer that is tied. Use torch.")
    try:
        lora.require_base(rows, QUANTIZATION_ERROR)
    except (IndexError, ValueError):
        raise StartupError(f"it is for another base: {name} has another shape here.") from None


def _write(layers: Mapping[str, Lora], model: LoadedModel, path: Path) -> None:
    import gguf  # Serving has no other use for it.

    from gateway_llama_cpp.convert.weights import gguf_name, with_neighbours_paired

    kind = str(metadata(model.handle, "general.architecture"))
    if not (family := next((it for it in FAMILIES.values() if it.name == kind), None)):
        raise StartupError(
            f"a PEFT adapter for {kind} is not converted here. Give the GGUF that llama.cpp's "
            "convert_lora_to_gguf.py makes of it."
        )
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[kind.upper()], llama.llama_model_n_layer(model.handle)
    )
    usual = llama.llama_model_n_embd(model.handle) // llama.llama_model_n_head(model.handle)
    head_width = int(metadata(model.handle, f"{kind}.attention.key_length") or usual)
    with closing(gguf.GGUFWriter(path, kind)) as writer:
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", 0)  # Which means that the scale is in the weights.
        for layer, lora in layers.items():
            name, up = gguf_name(names, language_key(layer)), lora.up
            is_rotated = family.pairs_neighbours and layer.endswith((".q_proj", ".k_proj"))
            if not name or (is_rotated and len(up) % head_width):
                raise StartupError(f"it is for another base: this model has no such {layer}.")
            if lora.base is not None:
                _require_same_layer(model, name, lora)
            writer.add_tensor(f"{name}.weight.lora_a", lora.down)
            up = with_neighbours_paired(up, head_width) if is_rotated else up
            writer.add_tensor(f"{name}.weight.lora_b", up)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
