"""The decorator of every public step."""

import warnings
from collections.abc import Callable
from functools import partial, wraps
from inspect import signature
from typing import Any, TypeVar, cast, overload

from anndata import AnnData

from ...engine import budget
from ...engine.blas import one_blas_thread
from ...engine.shelves import release_shelves
from ...errors import InputError
from ..lazy.opened import refuse_backed
from ..memory import held_by
from .declaration import Declaration, entries_in
from .outdating import outdate, record_subject
from .rollback import all_or_nothing, shallow_copy

Function = TypeVar("Function", bound=Callable[..., Any])

# Joining the columns of a wide obs, as pandas advises, would copy them all.
warnings.filterwarnings("ignore", "DataFrame is highly fragmented", module=r"scdimred\.")


@overload
def step(function: Function, /) -> Function: ...
@overload
def step(**declared: Any) -> Callable[[Function], Function]: ...
def step(function: Any = None, /, **declared: Any) -> Any:
    """Make a function of an AnnData a step, with the fields of `Declaration`.

    A step checks its arguments, turns a view into a copy, runs BLAS on one thread, outdates what described the entries
    that it replaces, and changes nothing unless it completes.
    """
    if function is None:
        return partial(step, **declared)
    declaration, parameters = Declaration(function, **declared), list(signature(function).parameters)

    def run(adata: AnnData, arguments: dict[str, Any], call: Callable[[], Any]) -> Any:
        if adata.is_view:
            adata._init_as_actual(adata.copy())
        before = None if declaration.drops_cells else shallow_copy(adata)  # it would keep the dropped cells in memory
        result = call()
        apart = arguments.get("copy") or not declaration.with_defaults(arguments).get("inplace", True)
        if before is not None and isinstance(changed := result if apart else adata, AnnData):
            made = entries_in(changed, declaration.made(arguments))
            outdate(changed, before, made)
            if subject := declaration.subject(arguments):
                record_subject(changed, subject, made)
        return result

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(parameters, args, strict=False)) | kwargs
        adata = _usable(arguments.get(parameters[0]), function.__name__)
        declaration.check_choices(arguments)
        release_shelves()
        budget.give_back()
        with one_blas_thread(), budget.holding(held_by(adata)):
            change = partial(run, adata, arguments, partial(function, *args, **kwargs))
            return all_or_nothing(adata, change, declaration.drops_cells)

    cast(Any, checked).declaration = declaration
    return checked


def _usable(adata: Any, name: str) -> AnnData:
    if not isinstance(adata, AnnData):
        raise InputError(
            f"{name} takes an AnnData, not {type(adata).__name__}. "
            "Open a file with sd.read(path), or wrap an array as anndata.AnnData(array)."
        )
    refuse_backed(adata)
    return adata
