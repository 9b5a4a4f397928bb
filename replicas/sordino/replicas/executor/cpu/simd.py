"""Sixteen floats that compiled code handles as one value, in whatever registers the CPU has.

A compiler's own vectoriser may reorder sums and finish loops with different code. With explicit
lanes, the order of the arithmetic is the order in the source.
"""

import contextlib
import math
import operator
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

# Numba's typing and LLVM's builder have no static types.
Lanes: TypeAlias = Any
Pointer: TypeAlias = Any
Array: TypeAlias = Any
Kernel = Callable[..., Any]

_SOURCES_DIGEST = zlib.crc32(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
)
# Only x86 can lack FMA. Left to choose, LLVM might fuse in one tile and not in another.
_HAS_FMA = binding.get_host_cpu_features().get("fma", True)
_F32, _I32 = ir.FloatType(), ir.IntType(32)
FLOATS, _INTS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)


def kernel(function: Kernel) -> Kernel:
    """Compile a function that Python calls. Its code is kept on disk, if anywhere is writable."""
    # Numba notices changes only to the function's own file, so the name covers the others too.
    function.__qualname__ += f"_{_SOURCES_DIGEST:x}"
    compiled = _compile(function)
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return compiled  # type: ignore[no-any-return]


def helper(function: Kernel) -> Kernel:
    """Compile a function that only other kernels call."""
    return _compile(function, no_cpython_wrapper=True)  # type: ignore[no-any-return]


def inlined(function: Kernel) -> Kernel:
    return _compile(function, no_cpython_wrapper=True, forceinline=True)  # type: ignore[no-any-return]


def _compile(function: Kernel, **options: bool) -> Any:
    """Compile without reference counts, which threads would fight over.

    As a result, kernels cannot allocate.
    """
    njit: Kernel = numba.njit
    return njit(
        function, nogil=True, _nrt=False, error_model="numpy", no_cfunc_wrapper=True, **options
    )


def primitive(typer: Kernel) -> Kernel:
    """Define an operation in LLVM's own instructions.

    `typer` gets the arguments' types, and returns a signature and the code's generator.
    """
    made: Kernel = intrinsic(typer)
    return made


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


class _LanesType(types.Type):
    pass


lanes = _LanesType("Lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


@primitive
def address(_: Any, array: Any) -> Any:
    """Return a pointer to an array's first element."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), emit


@primitive
def pointer_to(_: Any, number: Any, like: Any) -> Any:
    """Turn an address into a pointer to elements of the type that the array `like` has."""
    kind = types.CPointer(like.dtype)
    return kind(types.int64, like), lambda c, b, _s, a: b.inttoptr(a[0], c.get_value_type(kind))


@primitive
def advance(_: Any, pointer: Any, elements: Any) -> Any:
    return pointer(pointer, types.intp), lambda _c, builder, _s, a: builder.gep(a[0], [a[1]])


@primitive
def load(_: Any, pointer: Any, offset: Any) -> Any:
    """Load 16 lanes from float32, or from bfloat16 paired as 32-bit words of lanes (n, n + 8)."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        at = builder.gep(args[0], [args[1]])
        if pointer.dtype == types.float32:
            return builder.load(builder.bitcast(at, FLOATS.as_pointer()), align=4)
        words = ir.VectorType(_I32, LANES // 2)
        pairs = builder.load(builder.bitcast(at, words.as_pointer()), align=2)
        low, high = builder.shl(pairs, words(16)), builder.and_(pairs, words(-1 << 16))
        return builder.bitcast(builder.shuffle_vector(low, high, _INTS([*range(LANES)])), FLOATS)

    return lanes(pointer, types.intp), emit


@primitive
def store(_: Any, pointer: Any, offset: Any, value: Any) -> Any:
    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        at = builder.bitcast(builder.gep(args[0], [args[1]]), FLOATS.as_pointer())
        builder.store(args[2], at, align=4)

    return types.void(pointer, types.intp, lanes), emit


@primitive
def prefetch(_: Any, pointer: Any, offset: Any) -> Any:
    """Hint that memory will be read soon. This is harmless past an array's end."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        at = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), at, _I32(0), _I32(3), _I32(1))

    return types.void(pointer, types.intp), emit


@primitive
def splat(_: Any, value: Any) -> Any:
    """Put one value in every lane."""

    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        first = builder.insert_element(FLOATS(None), args[0], _I32(0))
        return builder.shuffle_vector(first, first, _INTS(None))

    return lanes(types.float32), emit


@primitive
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        if _HAS_FMA:
            return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, *args)
        return builder.fadd(builder.fmul(*args[:2]), args[2])

    return lanes(lanes, lanes, lanes), emit


@primitive
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args[:2]), *args[2:])

    return lanes(lanes, lanes, lanes, lanes), emit


@primitive
def lane(_: Any, value: Any, index: Any) -> Any:
    return types.float32(lanes, types.intp), lambda _c, b, _s, args: b.extract_element(*args)


@primitive
def _low_bits_as_exponent(_: Any, value: Any) -> Any:
    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(args[0], _INTS), _INTS(23)), FLOATS)

    return lanes(lanes), emit


def _define(operation: Kernel, instruction: str) -> None:
    @primitive
    def apply(_: Any, a: Any, b: Any) -> Any:
        return lanes(lanes, lanes), lambda _c, b, _s, args: getattr(b, instruction)(*args)

    overload(operation)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == lanes else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")

_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a whole number, with its bias, in the low bits
_LN2_HIGH = 355 / 512  # few enough bits that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_TAYLOR = tuple(1 / math.factorial(n) for n in reversed(range(8)))
_NEGLIGIBLE = -60  # gives exactly 0, well before slow denormals


@inlined
def exp(x: Lanes) -> Lanes:
    """Compute e to the power of each lane. Inputs above 88 count as 88, and below -60 give 0."""
    x = if_less(splat(88), x, splat(88), x)
    rounded = multiply_add(x, splat(1 / math.log(2)), splat(_ROUNDER))
    doublings = rounded - splat(_ROUNDER)
    rest = multiply_add(doublings, splat(-_LN2_LOW), multiply_add(doublings, splat(-_LN2_HIGH), x))
    series = splat(0)
    for coefficient in _TAYLOR:
        series = multiply_add(series, rest, splat(coefficient))
    return if_less(x, splat(_NEGLIGIBLE), splat(0), series * _low_bits_as_exponent(rounded))


@inlined
def total(value: Lanes) -> Any:
    """Add up the lanes, in order."""
    result = np.float32(0)
    for index in range(LANES):
        result += lane(value, index)
    return result
