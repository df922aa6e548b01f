"""All that depends on ggml's layouts and numbers. The binding lacks these calls."""

import ctypes
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import llama_cpp as llama

F32, F16, I32 = 0, 1, 26
CPU_DEVICE, EVERY_THREAD = 0, -1
SOURCES = 10
# Of a product's parameters: the sums' precision, then a hint, and last the inputs' least precision.
SUMS_PRECISION, INPUT_PRECISION, EIGHT_BITS = 0, 3, 30
# Attention's are its scale, ALiBi's bias, a soft cap, the sums' precision and a bound on the keys.
ATTENTION_PARAMETERS = 5


class Tensor(ctypes.Structure):
    """`ne` has the sizes and `nb` the strides, with the fastest dimension first."""

    def source(self, index: int) -> Any:
        return self.src[index].contents if self.src[index] else None


TENSOR = ctypes.POINTER(Tensor)
Tensor._fields_ = (
    ("type", c_int),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),
    ("nb", c_size_t * 4),
    ("op", c_int),
    ("op_params", ctypes.c_int32 * 16),
    ("flags", c_int),
    ("src", TENSOR * SOURCES),
    ("view_src", c_void_p),
    ("view_offs", c_size_t),
    ("data", c_void_p),
    ("name", ctypes.c_char * 64),
    ("extra", c_void_p),
)


class CustomParameters(ctypes.Structure):
    """A custom operation's `op_params`. ggml reads the first three."""

    _fields_ = (
        ("function", c_void_p),
        ("threads", c_int),
        ("workspace", c_void_p),
        ("kernel", c_void_p),
    )


class ContextParameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


def _function(name: str, result: Any, *arguments: Any) -> Any:
    # The wheel has several copies of each library. Through libllama, these are the ones it uses.
    return ctypes.CFUNCTYPE(result, *arguments)((f"ggml_{name}", llama.llama_cpp._lib))


type_name = _function("type_name", c_char_p, c_int)
type_size = _function("type_size", c_size_t, c_int)
block_size = _function("blck_size", c_int64, c_int)
quantize = _function(
    "quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p
)
init = _function("init", c_void_p, ContextParameters)
free = _function("free", None, c_void_p)
new_tensor = _function("new_tensor_4d", TENSOR, c_void_p, c_int, *[c_int64] * 4)
permute = _function("permute", TENSOR, c_void_p, TENSOR, *[c_int] * 4)
mul_mat = _function("mul_mat", TENSOR, c_void_p, TENSOR, TENSOR)
flash_attention = _function("flash_attn_ext_rows", TENSOR, c_void_p, *[TENSOR] * 5, *[c_float] * 3)
custom = _function(
    "custom_4d", TENSOR, c_void_p, c_int, *[c_int64] * 4, c_void_p, c_int, c_void_p, c_int, c_void_p
)
new_graph = _function("new_graph", c_void_p, c_void_p)
build_graph = _function("build_forward_expand", None, c_void_p, TENSOR)
allocate = _function("backend_alloc_ctx_tensors_from_buft", c_void_p, c_void_p, c_void_p)
free_buffer = _function("backend_buffer_free", None, c_void_p)
set_tensor = _function("backend_tensor_set", None, TENSOR, c_void_p, c_size_t, c_size_t)
device_count = _function("backend_dev_count", c_size_t)
device_by_type = _function("backend_dev_by_type", c_void_p, c_int)
supports = _function("backend_dev_supports_op", c_bool, c_void_p, TENSOR)
plain_buffer_type = _function("backend_cpu_buffer_type", c_void_p)
new_backend = _function("backend_dev_init", c_void_p, c_void_p, c_char_p)
free_backend = _function("backend_free", None, c_void_p)
compute = _function("backend_graph_compute", c_int, c_void_p, c_void_p)
_op_name = _function("op_name", c_char_p, c_int)
_registry_of = _function("backend_dev_backend_reg", c_void_p, c_void_p)
_procedure = _function("backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)


def _op(name: bytes) -> int:
    return next(op for op in range(256) if _op_name(op) == name)


NO_OP, MUL_MAT, MUL_MAT_ID, FLASH_ATTN_EXT, CUSTOM = map(
    _op, (b"NONE", b"MUL_MAT", b"MUL_MAT_ID", b"FLASH_ATTN_EXT", b"CUSTOM")
)


def set_threads(backend: int, threads: int) -> None:
    _cpu_function("set_n_threads", None, c_void_p, c_int)(backend, threads)


def repacking_buffer_types() -> list[int]:
    """Those in which llama.cpp rearranges weights for kernels of its own, the best first."""
    listed = _cpu_function("dev_get_extra_bufts", ctypes.POINTER(c_void_p), c_void_p)
    kinds, found = listed(device_by_type(CPU_DEVICE)), list[int]()
    while kind := kinds[len(found)]:
        found.append(kind)
    return found


def _cpu_function(name: str, result: Any, *arguments: Any) -> Any:
    address = _procedure(_registry_of(device_by_type(CPU_DEVICE)), f"ggml_backend_{name}".encode())
    return ctypes.CFUNCTYPE(result, *arguments)(address)


def has_these_layouts() -> bool:
    """Has ggml make a node, and looks for what it was given."""
    context = init(ContextParameters(2**14, None, False))
    try:
        leaf = new_tensor(context, F16, 2, 3, 5, 7)
        node = custom(context, I32, 4, 3, 2, 1, ctypes.byref(leaf), 1, 11, 12, 13).contents
        own = CustomParameters.from_buffer(node.op_params)
        found = node.type, node.ne[:], node.nb[:], node.op, own.function, own.threads, own.workspace
        return (
            found == (I32, [4, 3, 2, 1], [4, 16, 48, 96], CUSTOM, 11, 12, 13)
            and ctypes.addressof(node.source(0)) == ctypes.addressof(leaf.contents)
            and 0 < node.data - ctypes.addressof(node) < 2**10
            and not node.extra
        )
    finally:
        free(context)
