"""A vector of float32 for kernels, where the compiler would not keep the sums in registers by itself.

LLVM lowers these operations to the instructions of whatever CPU it runs on. Offsets count elements of a contiguous
array, and are not checked. Cached kernels do not notice an edit to this file: delete `__pycache__` after one.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

WIDTH = 32 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 16  # two registers

_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)
_INT = ir.IntType(32)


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
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, WIDTH), order))


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    """The bits of WIDTH elements of a float32 or int32 array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return _LANES(array, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, offset: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, _LANES), emit


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """The bits of one float32 or int32 in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), builder.bitcast(arguments[0], ir.FloatType()), _INT(0))
        return _shuffle(builder, first, first, [0] * WIDTH)

    return (_LANES(value), emit) if value in (types.float32, types.int32) else None


@intrinsic
def shift_in(typing: Any, first: Any, lanes: Any) -> Any:
    """`[first[0], *lanes[:-1]]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _shuffle(builder, *arguments, [0, *range(WIDTH, 2 * WIDTH - 1)])  # type: ignore[call-arg]

    return _LANES(_LANES, _LANES), emit


@intrinsic
def add_squared_gap(typing: Any, total: Any, left: Any, right: Any) -> Any:
    """`total + (left - right) ** 2`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{WIDTH}f32")
        gap = builder.fsub(arguments[1], arguments[2])
        return builder.call(multiply_add, [gap, gap, arguments[0]])

    return _LANES(_LANES, _LANES, _LANES), emit


@intrinsic
def where_less(typing: Any, left: Any, right: Any, yes: Any, no: Any) -> Any:
    """`np.where(left < right, yes, no)`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments[:2]), *arguments[2:])

    return _LANES(_LANES, _LANES, _LANES, _LANES), emit


@intrinsic
def less_bits(typing: Any, left: Any, right: Any) -> Any:
    """An integer whose bit i is `left[i] < right[i]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.bitcast(builder.fcmp_ordered("<", *arguments), ir.IntType(WIDTH)), ir.IntType(64))

    return types.int64(_LANES, _LANES), emit
