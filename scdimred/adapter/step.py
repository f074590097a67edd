"""What every public step does before its own work."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, TypeVar, cast

from anndata import AnnData

from ..engine import budget
from ..engine.blas import one_blas_thread
from ..errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])


def step(function: Function) -> Function:
    """Checks the AnnData that comes first, parts a view from its parent, makes room, and holds BLAS to one thread."""
    first = next(iter(signature(function).parameters))

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        adata = args[0] if args else kwargs.get(first)
        if not isinstance(adata, AnnData):
            raise InputError(
                f"{function.__name__} takes an AnnData, not {type(adata).__name__}. "
                "Open a file with sd.read(path), or wrap an array as anndata.AnnData(array)."
            )
        if adata.isbacked:
            raise InputError(f"This AnnData is in backed mode. Open it with sd.read({str(adata.filename)!r}) instead.")
        if adata.is_view:
            adata._init_as_actual(adata.copy())
        budget.give_back()
        with one_blas_thread():
            return function(*args, **kwargs)

    return cast(Function, checked)
