"""Runs described by a config: its checks, its steps, resume, sweeps, plans and submission."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..errors import called_with

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData


def run(config: str | os.PathLike[str] | Mapping[str, Any]) -> "AnnData | pd.DataFrame":
    """Run a config, as `scdimred run` does. A second call continues a stopped run, or redoes only what has changed.

    Parameters
    ----------
    config
        A YAML file, or a dict with the same keys. Relative paths in a file start from its own folder.

    Returns
    -------
    AnnData or DataFrame
        The result, which is also saved in the output folder. For a sweep, the table of scores, whose `error` column
        says why a run failed.

    Examples
    --------
    >>> adata = sd.run({"input": "atlas.h5ad", "output": "results", "labels": "cell_type"})
    """
    from ..files.reading import read
    from ..files.saving import remember_stored, result_at
    from ..io.discover.folders import RESULT
    from .config.model import load_config
    from .runs.runner import run_single
    from .sweep import run_sweep

    with called_with(config=True):
        loaded = load_config(config)
        if loaded.sweep:
            return run_sweep(loaded)
        _, result = run_single(loaded)
    if result is None:
        return read(loaded.output / RESULT)
    if stored := result_at(loaded.output / RESULT):
        remember_stored(result, *stored)
    return result
