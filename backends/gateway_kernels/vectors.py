"""Operations on vectors that several kernels need."""

import math
from collections.abc import Callable, Sequence

from gateway_kernels.tracing import F32, I32, Value, concatenate, fma, select

# Adding this to a float leaves the nearest integer in its low bits.
ROUNDING = 1.5 * 2**23
LOG2_E = math.log2(math.e)
SMALLEST_EXPONENT = -64.0
# Of the polynomial for 2^x on [-1/2, 1/2], from the highest power. Its error is 2.4e-7.
EXP2_COEFFICIENTS = (1.32764721e-3, 9.67554133e-3, 5.55071327e-2, 0.240221197, 0.693146967, 1.0)


def load_transposed(rows: Sequence[Value]) -> list[Value]:
    """Four vectors of 32-bit words. Lane `r` of vector `w` is word `w` at the address `rows[r]`."""
    a, b, c, d = (concatenate([row.load(I32, 4) for row in rows[at::4]]) for at in range(4))

    def mix(left: Value, right: Value, *pattern: tuple[int, int]) -> Value:
        starts = range(0, left.lanes, 4)
        order = [start + at + side * left.lanes for start in starts for side, at in pattern]
        return left.shuffle(order, right)

    words = []
    for half in (0, 2):
        interleave = (0, half), (1, half), (0, half + 1), (1, half + 1)
        first, second = mix(a, b, *interleave), mix(c, d, *interleave)
        words += [mix(first, second, (0, at), (0, at + 1), (1, at), (1, at + 1)) for at in (0, 2)]
    return words


def fold(values: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Each lane of the result has all the lanes combined."""
    distance = values.lanes
    while distance := distance // 2:
        values = combine(values, values.shuffle([at ^ distance for at in range(values.lanes)]))
    return values


def sum_each(vectors: Sequence[Value]) -> Value:
    """For as many vectors as they have lanes: lane `i` of the result is the sum of vector `i`."""
    lanes, distance = vectors[0].lanes, 1
    while len(vectors) > 1:
        kept = [at + lanes * bool(at & distance) for at in range(lanes)]
        crossed = [(at ^ distance) + lanes * bool(at & distance) for at in range(lanes)]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(kept, b) + a.shuffle(crossed, b) for a, b in pairs]
        distance *= 2
    return vectors[0]


def rounded_product(values: Value, factor: Value) -> Value:
    """To the nearest integer, which must be under 2^22."""
    return fma(values, factor, ROUNDING).view(I32) - 0x4B400000


def exp2(exponent: Value) -> Value:
    """For exponents up to 127. Results too small to matter are 0, since denormals are slow."""
    shifted = exponent + ROUNDING
    fraction = exponent - (shifted - ROUNDING)
    power = fma(fraction, *EXP2_COEFFICIENTS[:2])
    for coefficient in EXP2_COEFFICIENTS[2:]:
        power = fma(power, fraction, coefficient)
    whole = ((shifted.view(I32) + 127) << 23).view(F32)
    return select(exponent < SMALLEST_EXPONENT, 0.0, power * whole)
