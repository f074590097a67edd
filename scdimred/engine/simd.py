"""SIMD operations for kernels, which numba would not generate by itself. A lane is one element of a vector.

LLVM lowers them to the instructions of whatever CPU it runs on. Offsets count elements of a contiguous array, and are
not checked. Cached kernels do not notice an edit to this file: delete `__pycache__` after one.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model
from numpy.typing import DTypeLike

WIDTH = 32 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 16  # two registers
ROW_STEP = 32

_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)
_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, WIDTH)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        super().__init__(manager, lanes, _VECTOR)


_LANES = _Lanes()


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(start, [arguments[1]]), _VECTOR.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(order)), order))


def _broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, WIDTH)(None), value, _INT(0))
    return _shuffle(builder, first, first, [0] * WIDTH)


def _call(builder: Any, name: str, result: Any, operands: list[Any]) -> Any:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    """Load WIDTH elements of a float32 or int32 array into a vector, without converting them."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return _LANES(array, types.intp), emit


@intrinsic
def load_first(typing: Any, array: Any, offset: Any, count: Any) -> Any:
    """Load at most `count` elements. The other lanes are zero, and their memory is not touched."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wanted = _broadcast(builder, builder.trunc(arguments[2], _INT))
        mask = builder.icmp_signed("<", _INTS(list(range(WIDTH))), wanted)
        operands = [_address(context, builder, signature, arguments), _INT(4), mask, _VECTOR(None)]
        return _call(builder, f"llvm.masked.load.v{WIDTH}f32.p0", _VECTOR, operands)

    return _LANES(array, types.intp, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, offset: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, _LANES), emit


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """Return a vector with the bits of one float32 or int32 in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _broadcast(builder, builder.bitcast(arguments[0], ir.FloatType()))

    return (_LANES(value), emit) if value in (types.float32, types.int32) else None


@intrinsic
def shift_in(typing: Any, first: Any, lanes: Any) -> Any:
    """Return `[first[0], *lanes[:-1]]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _shuffle(builder, *arguments, [0, *range(WIDTH, 2 * WIDTH - 1)])  # type: ignore[call-arg]

    return _LANES(_LANES, _LANES), emit


@intrinsic
def add_squared_gap(typing: Any, total: Any, left: Any, right: Any) -> Any:
    """Return `total + (left - right) ** 2`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        gap = builder.fsub(arguments[1], arguments[2])
        return _call(builder, f"llvm.fmuladd.v{WIDTH}f32", _VECTOR, [gap, gap, arguments[0]])

    return _LANES(_LANES, _LANES, _LANES), emit


@intrinsic
def sum_lanes(typing: Any, lanes: Any) -> Any:
    """Return the sum of the lanes, adding the upper half to the lower until one is left."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total = arguments[0]
        while half := total.type.count // 2:
            total = builder.fadd(*(_shuffle(builder, total, total, [*range(at, at + half)]) for at in (0, half)))
        return builder.extract_element(total, _INT(0))

    return types.float32(_LANES), emit


@intrinsic
def store_rounded_gap(typing: Any, array: Any, offset: Any, left: Any, right: Any, scale: Any) -> Any:
    """Store `(left - right) * scale`, rounded, as WIDTH int16 values. They fill WIDTH / 2 elements of `array`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        scaled = builder.fmul(builder.fsub(arguments[2], arguments[3]), _broadcast(builder, arguments[4]))
        whole = builder.fptosi(_call(builder, f"llvm.rint.v{WIDTH}f32", _VECTOR, [scaled]), _INTS)
        short = builder.trunc(whole, ir.VectorType(ir.IntType(16), WIDTH))
        place = builder.bitcast(_address(context, builder, signature, arguments), short.type.as_pointer())
        builder.store(short, place, align=4)

    return types.void(array, types.intp, _LANES, _LANES, types.float32), emit


@intrinsic
def add_pair_products(typing: Any, total: Any, left: Any, right: Any) -> Any:
    """Add to each int32 lane of `total` the dot product of the two int16 values in that lane of `left` and `right`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shorts, wide = (ir.VectorType(ir.IntType(bits), 2 * WIDTH) for bits in (16, 32))
        products = builder.mul(*(builder.sext(builder.bitcast(each, shorts), wide) for each in arguments[1:]))
        pairs = builder.add(*(_shuffle(builder, products, products, [*range(at, 2 * WIDTH, 2)]) for at in (0, 1)))
        return builder.bitcast(builder.add(builder.bitcast(arguments[0], _INTS), pairs), _VECTOR)

    return _LANES(_LANES, _LANES, _LANES), emit


@intrinsic
def add_scaled_integers(typing: Any, total: Any, integers: Any, scales: Any, scale: Any) -> Any:
    """Return `total + integers * scales * scale`, where the lanes of `integers` are int32."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.fmul(builder.sitofp(builder.bitcast(arguments[1], _INTS), _VECTOR), arguments[2])
        operands = [values, _broadcast(builder, arguments[3]), arguments[0]]
        return _call(builder, f"llvm.fmuladd.v{WIDTH}f32", _VECTOR, operands)

    return _LANES(_LANES, _LANES, _LANES, types.float32), emit


@intrinsic
def where_less(typing: Any, left: Any, right: Any, yes: Any, no: Any) -> Any:
    """Return `np.where(left < right, yes, no)`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments[:2]), *arguments[2:])

    return _LANES(_LANES, _LANES, _LANES, _LANES), emit


@intrinsic
def less_bits(typing: Any, left: Any, right: Any) -> Any:
    """Return an integer whose bit i is `left[i] < right[i]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.bitcast(builder.fcmp_ordered("<", *arguments), ir.IntType(WIDTH)), ir.IntType(64))

    return types.int64(_LANES, _LANES), emit


@intrinsic
def add_lanes(typing: Any, table: Any, row: Any, values: Any) -> Any:
    """`table[row] += values`, for a contiguous 2-D table as wide as the tuple `values`, and of its type."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(context.get_value_type(table.dtype), len(values))
        start = context.make_array(table)(context, builder, arguments[0]).data
        index = context.cast(builder, arguments[1], row, types.uintp)
        place = builder.gep(start, [builder.mul(index, index.type(len(values)))])
        place = builder.bitcast(place, vector.as_pointer())
        addend = ir.Constant(vector, ir.Undefined)
        for lane, value in enumerate(cgutils.unpack_tuple(builder, arguments[2])):
            addend = builder.insert_element(addend, value, _INT(lane))
        builder.store(builder.fadd(builder.load(place, align=4, typ=vector), addend), place, align=4)

    fits = table.ndim == 2 and table.layout == "C" and values.dtype == table.dtype
    return (types.void(table, row, values), emit) if fits else None


@intrinsic
def add_scaled_rows(typing: Any, out: Any, at: Any, table: Any, rows: Any, weights: Any) -> Any:
    """`out[at] += sum(weight * table[row])` over two tuples, for contiguous tables of one type and one width.

    The width must be a multiple of ROW_STEP. This spares each call the loop's checks for overlap and remainder.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(context.get_value_type(out.dtype), ROW_STEP)
        sums, terms = (context.make_array(kind)(context, builder, arguments[n]) for kind, n in ((out, 0), (table, 2)))
        width = builder.extract_value(sums.shape, 1)

        def row_of(array: Any, number: Any, kind: Any) -> Any:
            start = builder.gep(array.data, [builder.mul(context.cast(builder, number, kind, types.uintp), width)])
            return builder.bitcast(start, vector.as_pointer())

        def spread(weight: Any) -> Any:
            weight = context.cast(builder, weight, weights.dtype, out.dtype)
            first = builder.insert_element(vector(None), weight, _INT(0))
            return builder.shuffle_vector(first, first, ir.VectorType(_INT, ROW_STEP)(None))

        target = row_of(sums, arguments[1], at)
        starts = [row_of(terms, number, rows.dtype) for number in cgutils.unpack_tuple(builder, arguments[3])]
        factors = [spread(weight) for weight in cgutils.unpack_tuple(builder, arguments[4])]
        with cgutils.for_range(builder, builder.udiv(width, width.type(ROW_STEP))) as loop:
            total = builder.load(place := builder.gep(target, [loop.index]), align=4)
            for start, factor in zip(starts, factors, strict=True):
                term = builder.load(builder.gep(start, [loop.index]), align=4)
                total = builder.fadd(total, builder.fmul(term, factor, flags=["contract"]), flags=["contract"])
            builder.store(total, place, align=4)

    fits = out.dtype == table.dtype and all(each.ndim == 2 and each.layout == "C" for each in (out, table))
    return (types.void(out, at, table, rows, weights), emit) if fits else None


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Start to bring an element into the cache. An offset past the end does no harm."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = builder.bitcast(_address(context, builder, signature, arguments), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [place.type, _INT, _INT, _INT])
        fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(fetch, [place, _INT(0), _INT(3), _INT(1)])  # to read, into every level, as data

    return types.void(array, types.intp), emit


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros that start on a cache line. Loading a vector that straddles two lines costs double."""
    n_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = np.zeros(n_bytes + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:n_bytes].view(dtype).reshape(shape)
