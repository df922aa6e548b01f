"""Compiles a kernel once for each machine, and keeps the result in the user's cache."""

import hashlib
import inspect
import logging
import os
import tempfile
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Protocol

import llvmlite
from llvmlite import binding

from gateway_kernels.isa import Isa
from gateway_kernels.tracing import Type, trace

logger = logging.getLogger("gateway.kernels")

DIGEST_BYTES = 32
_lock = threading.Lock()
_loaded: dict["Function", tuple[int, object]] = {}


class Function(Protocol):
    """A frozen dataclass, whose fields are all that its code depends on."""

    result: ClassVar[Type]
    arguments: ClassVar[Sequence[Type]]

    @property
    def isa(self) -> Isa: ...

    @property
    def emit(self) -> Any:
        """Traces its body, given its arguments."""


def address_of(function: Function) -> int:
    """Of its machine code, which stays for as long as the process does."""
    with _lock:
        if function not in _loaded:
            name = f"{function!r} {_digest_of(Path(inspect.getfile(type(function))))}"
            code = recall(name)
            if code is None:
                code = _target_machine(function.isa).emit_object(_optimized(function))
                remember(name, code)
            empty = binding.parse_assembly("")
            engine = binding.create_mcjit_compiler(empty, _target_machine(function.isa))
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[function] = engine.get_function_address("main"), engine
        return _loaded[function][0]


def assembly_of(function: Function) -> str:
    """The instruction set need not be this processor's."""
    with _lock:
        return str(_target_machine(function.isa).emit_assembly(_optimized(function)))


def recall(name: str) -> bytes | None:
    """What was remembered on this processor, with this version of the kernels, if it is whole."""
    try:
        stored = _path_for(name).read_bytes()
    except OSError:
        return None
    digest, content = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def remember(name: str, content: bytes) -> None:
    path = _path_for(name)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(content).digest() + content)
        Path(file.name).replace(path)
    except OSError as error:  # It only costs time at the next start.
        logger.debug("Cannot write %s: %s", path, error)


@cache
def version() -> str:
    """Changes with the kernels' source, with LLVM and with the processor."""
    sources = map(_digest_of, sorted(Path(__file__).parent.glob("*.py")))
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    return hashlib.sha256(repr((*sources, llvmlite.__version__, processor)).encode()).hexdigest()


def _path_for(name: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    digest = hashlib.sha256(f"{version()} {name}".encode()).hexdigest()
    return cache / "gateway" / "kernels-v1" / digest[:32]


def _digest_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _optimized(function: Function) -> Any:
    machine = _target_machine(function.isa)
    module = binding.parse_assembly(trace(function.emit, function.result, function.arguments))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The kernels are unrolled and ordered by hand. LLVM's full pipeline would undo that.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    return module


def _target_machine(isa: Isa) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # Without this, LLVM splits VNNI's product of shorts in two, to shorten a chain that is hidden.
    tuning = ["fast-dpwssd"] if isa.features else []
    features = ",".join(f"+{each}" for each in (*isa.features, *tuning))
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(features=features, reloc="pic", codemodel="small", jit=True)
