"""Vector adds for kernels, which numba would not make by itself.

Cached kernels do not notice an edit to this file: delete `__pycache__` after one.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike


@intrinsic
def add_lanes(context: Any, table: Any, row: Any, values: Any) -> Any:
    """`table[row] += values`, for a contiguous 2-D table as wide as the tuple `values`, and of its type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(context.get_value_type(table.dtype), len(values))
        start = context.make_array(table)(context, builder, arguments[0]).data
        index = context.cast(builder, arguments[1], row, types.uintp)
        place = builder.gep(start, [builder.mul(index, index.type(len(values)))])
        place = builder.bitcast(place, vector.as_pointer())
        addend = ir.Constant(vector, ir.Undefined)
        for lane, value in enumerate(cgutils.unpack_tuple(builder, arguments[2])):
            addend = builder.insert_element(addend, value, ir.IntType(32)(lane))
        builder.store(builder.fadd(builder.load(place, align=4, typ=vector), addend), place, align=4)

    fits = table.ndim == 2 and table.layout == "C" and values.dtype == table.dtype
    return (types.void(table, row, values), generate) if fits else None


ROW_STEP = 32


@intrinsic
def add_scaled_rows(context: Any, out: Any, at: Any, table: Any, rows: Any, weights: Any) -> Any:
    """`out[at] += sum(weight * table[row])` over two tuples, for contiguous tables of one type and one width.

    The width must be a multiple of ROW_STEP. This spares each call the loop's checks for overlap and remainder.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(context.get_value_type(out.dtype), ROW_STEP)
        sums, terms = (context.make_array(kind)(context, builder, arguments[n]) for kind, n in ((out, 0), (table, 2)))
        width = builder.extract_value(sums.shape, 1)

        def row_of(array: Any, number: Any, kind: Any) -> Any:
            start = builder.gep(array.data, [builder.mul(context.cast(builder, number, kind, types.uintp), width)])
            return builder.bitcast(start, vector.as_pointer())

        def spread(weight: Any) -> Any:
            weight = context.cast(builder, weight, weights.dtype, out.dtype)
            first = builder.insert_element(vector(None), weight, ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), ROW_STEP)(None))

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
    return (types.void(out, at, table, rows, weights), generate) if fits else None


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Starts on a cache line: a vector that straddles two costs double."""
    n_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = np.zeros(n_bytes + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:n_bytes].view(dtype).reshape(shape)
