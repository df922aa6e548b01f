"""Values and control flow that emit LLVM's IR as the Python that uses them runs.

Python's own `for` and `if` act while the kernel is traced, so they unroll and specialise it.
`loop` and `when` act while it runs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, TypeAlias

from llvmlite import ir

Type: TypeAlias = Any
Operand: TypeAlias = "Value | int | float"

BOOL, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16, F32, POINTER, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()
CACHE_LINE = 64

_builder: ContextVar[Any] = ContextVar("builder")


def vector(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes)


def bits_of(element: Type) -> int:
    return 16 if element == F16 else 32 if element == F32 else int(element.width)


def _operator(for_integers: str, for_floats: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        name = for_floats if left.element == F32 else for_integers
        return Value(getattr(_builder.get(), name)(*_alike(left, right)))

    return apply


def _comparison(symbol: str) -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        builder = _builder.get()
        compare = builder.fcmp_ordered if left.element == F32 else builder.icmp_signed
        return Value(compare(symbol, *_alike(left, right)))

    return apply


class Value:
    """A number, a pointer or a vector. Beside a vector, a number stands for each of its lanes."""

    def __init__(self, raw: Any) -> None:
        self.raw, self.type = raw, raw.type
        is_vector = isinstance(raw.type, ir.VectorType)
        self.lanes: int = raw.type.count if is_vector else 0
        self.element: Type = raw.type.element if is_vector else raw.type

    __sub__ = _operator("sub", "fsub")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    shift_signed = _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __add__(self, other: Operand) -> "Value":
        """A pointer moves by so many bytes."""
        if self.type != POINTER:
            return _operator("add", "fadd")(self, other)
        return Value(_builder.get().gep(self.raw, [as_value(other).raw], source_etype=I8))

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> NoReturn:
        raise TypeError("this value is known only when the kernel runs: use `when`")

    def to(self, element: Type) -> "Value":
        """Converts each lane. Integers are signed."""
        builder, target = _builder.get(), vector(element, self.lanes) if self.lanes else element
        if element == self.element:
            return self
        if element == F32:
            convert = builder.fpext if self.element == F16 else builder.sitofp
        else:
            convert = builder.sext if element.width > self.element.width else builder.trunc
        return Value(convert(self.raw, target))

    def view(self, element: Type) -> "Value":
        """The same bits, as lanes of another type."""
        lanes = (self.lanes or 1) * bits_of(self.element) // bits_of(element)
        target = vector(element, lanes) if self.lanes or lanes > 1 else element
        return Value(_builder.get().bitcast(self.raw, target))

    def splat(self, lanes: int) -> "Value":
        empty = ir.Constant(vector(self.type, 1), None)
        return Value(_builder.get().insert_element(empty, self.raw, I32(0))).shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes of `other` are numbered after its own."""
        second = self if other is None else other
        mask = ir.Constant(vector(I32, len(order)), list(order))
        return Value(_builder.get().shuffle_vector(self.raw, second.raw, mask))

    def reduce(self, operation: str) -> "Value":
        """Over its lanes, by one of LLVM's integer reductions, such as `add` or `umax`."""
        return call(f"llvm.vector.reduce.{operation}.{_suffix(self.type)}", self.element, self)

    def load(self, kind: Type, lanes: int = 0) -> "Value":
        kind = vector(kind, lanes) if lanes else kind
        return Value(_builder.get().load(self.raw, typ=kind, align=1))

    def store(self, value: Operand) -> None:
        _builder.get().store(as_value(value).raw, self.raw, align=1)

    def load_atomic(self) -> "Value":
        return Value(_builder.get().load_atomic(self.raw, "acquire", 8, typ=I64))

    def add_atomic(self, amount: int) -> "Value":
        """Returns the number that was there."""
        return Value(_builder.get().atomic_rmw("add", self.raw, I64(amount), "acq_rel"))

    def prefetch(self) -> None:
        """Into the second level of cache. The address need not be valid."""
        call("llvm.prefetch.p0", VOID, self, *(constant(each, I32) for each in (0, 2, 1)))


class Variable:
    """What changes inside `loop` or `when`."""

    def __init__(self, first: Operand) -> None:
        first = as_value(first)
        self._type, self._place = first.type, _allocate(first.type)
        self.value = first

    @property
    def value(self) -> Value:
        return self._place.load(self._type)

    @value.setter
    def value(self, new: Value) -> None:
        self._place.store(new)


def constant(number: float | Sequence[float], kind: Type = I64, lanes: int = 0) -> Value:
    if isinstance(number, Sequence):
        return Value(ir.Constant(vector(kind, len(number)), list(number)))
    return constant([number] * lanes, kind) if lanes else Value(ir.Constant(kind, number))


def as_value(operand: Operand) -> Value:
    if isinstance(operand, Value):
        return operand
    return constant(operand, F32 if isinstance(operand, float) else I64)


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return Value(_builder.get().select(condition.raw, *_alike(chosen, otherwise)))


def minimum(left: Value, right: Operand) -> Value:
    return select(left < right, left, right)


def maximum(left: Value, right: Operand) -> Value:
    return select(left > right, left, right)


def ceil_divide(number: Value, divisor: Operand) -> Value:
    return (number + divisor - 1) // divisor


def fma(left: Operand, right: Operand, addend: Operand) -> Value:
    operands = [Value(each) for each in _alike(left, right, addend)]
    return call(f"llvm.fmuladd.{_suffix(operands[0].type)}", operands[0].type, *operands)


def concatenate(parts: Sequence[Value]) -> Value:
    """Their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    first, second = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)


def call(function: str | Value, result: Type, *arguments: Operand) -> Value:
    """Calls one of LLVM's intrinsics or of C's functions by its name, or else a pointer."""
    builder, values = _builder.get(), [as_value(each).raw for each in arguments]
    signature = ir.FunctionType(result, [each.type for each in values])
    if isinstance(function, Value):
        callee = builder.inttoptr(builder.ptrtoint(function.raw, I64), signature.as_pointer())
    else:
        module = builder.module
        callee = module.globals.get(function) or ir.Function(module, signature, function)
    return Value(builder.call(callee, values))


def in_order(value: Value, constraint: str) -> Value:
    """Makes LLVM compute the value by this point, in a register that the constraint names."""
    kind = ir.FunctionType(value.type, [value.type])
    return Value(_builder.get().asm(kind, "", f"={constraint},0", [value.raw], side_effect=True))


def scratch(size: int) -> Value:
    """So many bytes of the thread's stack, with whatever was left there."""
    return _allocate(ir.ArrayType(I8, size))


def clear(target: Value, size: Operand) -> None:
    call("llvm.memset.p0.i64", VOID, target, constant(0, I8), size, constant(0, BOOL))


def copy(target: Value, source: Value, size: Operand) -> None:
    call("llvm.memcpy.p0.p0.i64", VOID, target, source, size, constant(0, BOOL))


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with _builder.get().if_then(condition.raw):
        yield


@contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    builder = _builder.get()
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().raw, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


def loop(stop: Operand, *, start: Operand = 0, step: Operand = 1) -> Iterator[Value]:
    """Yields once: the body that is traced meanwhile runs for each index."""
    index = Variable(start)
    with while_(lambda: index.value < stop):
        yield index.value
        index.value += step


def trace(body: Callable[..., Value | None], result: Type, arguments: Sequence[Type]) -> str:
    """A module whose function `main` does what `body` describes."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(result, arguments), "main")
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    token = _builder.set(builder)
    try:
        start = builder.append_basic_block()  # The block before it is for the stack's contents.
        builder.branch(start)
        builder.position_at_end(start)
        returned = body(*map(Value, function.args))
        if returned is None:
            builder.ret_void()
        else:
            builder.ret(returned.raw)
    finally:
        _builder.reset(token)
    return str(module)


def _allocate(kind: Type) -> Value:
    builder = _builder.get()
    with builder.goto_entry_block():
        place = builder.alloca(kind)
    place.align, place.type = CACHE_LINE, POINTER
    return Value(place)


def _alike(*operands: Operand) -> list[Any]:
    """Gives Python's numbers, and single values beside a vector, the type of the others."""
    values = [each for each in operands if isinstance(each, Value)] or [as_value(operands[0])]
    widest = max(values, key=lambda each: each.lanes)

    def widen(operand: Operand) -> Value:
        if not isinstance(operand, Value):
            return constant(operand, widest.element, widest.lanes)
        return operand.splat(widest.lanes) if operand.lanes < widest.lanes else operand

    return [widen(each).raw for each in operands]


def _suffix(kind: Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)
