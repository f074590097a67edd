"""A vector add for kernels. numba does not join neighbouring scalar adds, and these loops are bound by stores."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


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
