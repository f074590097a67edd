"""`sd.convert`: writing anything that `sd.read` opens as one store."""

from typing import Any

from anndata import AnnData

from ..adapter.lazy.origin import input_paths
from ..engine.settings import settings
from ..io.write.atomic import PathLike, check_output
from .reading import read
from .writing import elements_of, replaceable, write_output

CONVERSION_BUDGET = 10**9  # bytes; a small budget makes large elements stream instead of loading


def read_for_streaming(source: Any, **arguments: Any) -> AnnData:
    """Read data that will only be written again, and so leave its large elements on disk."""
    with settings.on_this_thread(memory=min(settings.memory, CONVERSION_BUDGET)):
        return read(source, **arguments)


def convert(source: Any, path: PathLike, overwrite: bool = False, **arguments: Any) -> None:
    """Convert anything that `sd.read` opens into one zarr store or h5ad file, without loading it whole.

    A dense matrix that is mostly zeros becomes sparse.

    Parameters
    ----------
    source
        As for `sd.read`.
    path, overwrite
        As for `sd.write`.
    **arguments
        For `sd.read`, such as `layer` or `obs`.
    """
    inputs = input_paths(source, arguments.get("obs"))
    check_output(path, overwrite=overwrite, inputs=inputs, is_ours=replaceable(path))  # before any slow reading
    adata = read_for_streaming(source, **arguments)
    write_output(adata, elements_of(adata, sparsify=True), path, overwrite)
