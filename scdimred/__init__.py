"""Gene selection, dimensionality reduction and clustering of single-cell atlases, from disk, in bounded memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .engine.settings import settings
from .errors import InputError, not_offered
from .io.storage.blosc_threads import import_zarr_keeping_blosc_setting

if TYPE_CHECKING:
    from . import estimators, get, metrics, pl, pp, tl
    from .adapter.subclusters import merge_subclusters
    from .files.conversion import convert
    from .files.exporting import export
    from .files.reading import read
    from .files.saving import save
    from .files.writing import write
    from .pipeline import run

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "convert",
    "estimators",
    "export",
    "get",
    "merge_subclusters",
    "metrics",
    "pl",
    "pp",
    "read",
    "run",
    "save",
    "settings",
    "tl",
    "write",
]

_HOMES = {
    "read": "files.reading",
    "write": "files.writing",
    "convert": "files.conversion",
    "export": "files.exporting",
    "run": "pipeline",
    "save": "files.saving",
    "merge_subclusters": "adapter.subclusters",
}

import_zarr_keeping_blosc_setting()


def __getattr__(name: str) -> Any:
    """Import on first use: anndata and numba cost a second that `--help` should not pay."""
    if name in __all__:
        import_zarr_keeping_blosc_setting()
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    if name in __all__:
        return import_module(f".{name}", __name__)
    return not_offered(__name__, name)


def __dir__() -> list[str]:
    return __all__
