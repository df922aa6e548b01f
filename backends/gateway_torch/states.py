"""A model's state as bytes: a pickle of its structure, and then its tensors' own bytes."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 64


class StateCodec:
    def __init__(self) -> None:
        self._classes = set[tuple[str, str]]()

    def allow_classes_of(self, state: object) -> None:
        """Unpickling runs code, so it is held to the classes of a state that the model has made."""
        _Unpickler(self.pack(state), (), self._classes, is_learning=True).load()

    def size(self, state: object) -> int:
        return _Pickler(state, ()).size

    def pack(self, state: object, omitted: Sequence[object] = ()) -> memoryview:
        pickler = _Pickler(state, omitted)
        structure = pickler.structure.getvalue()
        packed = np.empty(pickler.size + len(structure) + 8, np.uint8).data
        for start, tensor in pickler.tensors.values():
            _view(packed, start, tensor.dtype, tensor.shape).copy_(tensor)
        packed[pickler.size :] = structure + pickler.size.to_bytes(8)
        return packed

    def unpack(self, packed: memoryview, omitted: Sequence[object] = ()) -> Any:
        """`omitted` take the places of those that `pack` was given."""
        return _Unpickler(packed, omitted, self._classes, is_learning=False).load()


class _Pickler(pickle.Pickler):
    def __init__(self, state: object, omitted: Sequence[object]) -> None:
        self.structure, self.size = io.BytesIO(), 0
        self.tensors: dict[int, tuple[int, Tensor]] = {}
        self._omitted = {id(each): at for at, each in enumerate(omitted)}
        super().__init__(self.structure)
        self.dump(state)

    def persistent_id(self, it: object) -> object:
        if not isinstance(it, Tensor):
            return self._omitted.get(id(it))
        if id(it) not in self.tensors:
            self.tensors[id(it)] = self.size, it
            self.size += it.nbytes + -it.nbytes % ALIGNMENT
        dtype = str(it.dtype).removeprefix("torch.")
        return self.tensors[id(it)][0], dtype, tuple(it.shape), str(it.device)


class _Unpickler(pickle.Unpickler):
    def __init__(
        self,
        packed: memoryview,
        omitted: Sequence[object],
        classes: set[tuple[str, str]],
        *,
        is_learning: bool,
    ) -> None:
        super().__init__(io.BytesIO(packed[int.from_bytes(packed[-8:]) : -8]))
        self._packed, self._omitted = packed, omitted
        self._classes, self._is_learning = classes, is_learning
        self._tensors: dict[object, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if self._is_learning:
            self._classes.add((module, name))
        if (module, name) not in self._classes:
            raise pickle.UnpicklingError(f"a state has no place for {module}.{name}")
        return super().find_class(module, name)

    def persistent_load(self, key: Any) -> object:
        if isinstance(key, int):
            return self._omitted[key]
        if key not in self._tensors:
            start, dtype, shape, device = key
            view = _view(self._packed, start, getattr(torch, dtype), shape)
            self._tensors[key] = view.to(device, copy=True)
        return self._tensors[key]


def _view(packed: memoryview, start: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    if not (count := int(np.prod(shape))):
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(packed, dtype=dtype, count=count, offset=start).view(shape)
