"""Writing clusters.csv, which has a row for each cell.

Its columns repeat few values, so each value is turned into text once. That is several times faster than pandas.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from ..adapter.lazy.names import cell_names
from ..adapter.values.matrices import embedding_of
from ..engine.scratch import read_rows
from ..engine.threads import spans
from ..io.delimited import FORMULA_STARTS, as_spreadsheet_text
from ..qc.measures import MEASURES
from .finished_run import FinishedRun

CHUNK_CELLS = 2**17
DECIMALS = 3
NEEDS_CARE = re.compile(f'[",\r\n]|\0[{re.escape("".join(FORMULA_STARTS))}]')


def _fields(texts: list[str]) -> list[str]:
    """Return texts as fields of a CSV file. They are quoted, and kept from running as formulas, if any needs that."""
    if not NEEDS_CARE.search("\0" + "\0".join(texts)):
        return texts
    return ['"' + text.replace('"', '""') + '"' for text in as_spreadsheet_text(pd.Index(texts, object))]


def _as_text(values: pd.api.extensions.ExtensionArray | np.ndarray) -> list[str]:
    """Return each value as safe text, and a missing one as empty text."""
    codes, distinct = pd.factorize(values)
    texts = list(map(str, distinct))
    texts = texts if pd.api.types.is_numeric_dtype(np.asarray(distinct)) else _fields(texts)
    return np.array([*texts, ""], object)[codes].tolist()


def _rounded(values: pd.api.extensions.ExtensionArray | np.ndarray) -> list[str]:
    codes, distinct = pd.factorize(np.asarray(values, float).round(DECIMALS))
    return np.array([*map("{:.15g}".format, distinct.tolist()), ""], object)[codes].tolist()


def write_cell_table(run: FinishedRun, path: Path) -> None:
    """Write each cell's clusters and labels, its sample, condition and donor, its measures of quality, and its UMAP."""
    adata, obs = run.adata, run.adata.obs
    named = [*run.metrics["clusterings"], *run.transferred, *(each.key for each in (run.samples, *run.design) if each)]
    labels = [key for key in dict.fromkeys([*named, "predicted_doublet"]) if key in obs]
    measures = [column for each in MEASURES if (column := each.column_in(obs))]
    if run.transferred:
        measures += [*(f"{key}_confidence" for key in run.transferred), "ingest_misfit"]
    umap = embedding_of(adata, "X_umap") if "X_umap" in adata.obsm else np.empty((adata.n_obs, 0))
    header = ["cell", *labels, *measures, *(f"UMAP{number + 1}" for number in range(umap.shape[1]))]
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(_fields(header)) + "\r\n")
        for rows in spans(adata.n_obs, CHUNK_CELLS):
            columns = [_fields(cell_names(adata, rows).tolist())]
            columns += [_as_text(obs[key].array[rows]) for key in labels]
            columns += map(_rounded, [*(obs[key].array[rows] for key in measures), *read_rows(umap, rows).T])
            file.write("\r\n".join(map(",".join, zip(*columns, strict=True))) + "\r\n")
