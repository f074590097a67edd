"""The labelled data sets of a folder, the default steps on them, and scores that count every cell."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData, read_h5ad

import scdimred as sd
from scdimred.pipeline.config.defaults import default_steps

SEEDED = ("pca", "harmony_integrate", "neighbors", "leiden")
NOT_TYPES = ("Doublet",)
MATCHING_F1 = 0.7


@dataclass(frozen=True)
class LabelledSet:
    name: str
    path: Path
    study: str
    scanpy_ari: float

    def read(self) -> tuple[AnnData, pd.Series]:
        """The data, and apart from it the labels, so that no step can see them."""
        adata = read_h5ad(self.path)
        adata.obs_names = pd.RangeIndex(adata.n_obs).astype(str)
        labels = adata.obs.pop("cell_type").astype(str)
        return adata, labels[~labels.isin(NOT_TYPES)]


def labelled_sets(folder: Path) -> list[LabelledSet]:
    """The RNA sets of every `index.json` below the folder. Names that begin with the same word are one study."""
    found = []
    for index in sorted(folder.rglob("index.json")):
        for name, entry in json.loads(index.read_text()).items():
            if entry.get("kind", "rna").startswith("rna"):
                first = name.split("_")[0]
                study = name if first == "pbmc" else first  # a tissue, not an author
                found.append(LabelledSet(name, index.parent / entry["file"], study, entry["scanpy"]["ari"]))
    return found


def run_defaults(adata: AnnData, seed: int, *, batch: str | None = None, until: str = "leiden") -> AnnData:
    """The default steps up to and including `until`, short of UMAP."""
    for step in default_steps(batch):
        if step.name != "umap" and (adapted := step.adapt(adata) if step.adapt else {}) is not None:
            step.call(adata, adapted | step.arguments | ({"random_state": seed} if step.name in SEEDED else {}))
        if step.name == until:
            break
    return adata


def ari(labels: pd.Series, clusters: pd.Series) -> float:
    return sd.metrics.adjusted_rand_index(labels, _with_dropped(labels, clusters), ignore_labels=None)


def type_f1(labels: pd.Series, clusters: pd.Series) -> pd.Series:
    """For each labelled type, the F1 of the cluster that matches it best."""
    counts = pd.crosstab(labels, _with_dropped(labels, clusters))
    return (2 * counts / np.add.outer(*(counts.sum(axis=axis).to_numpy() for axis in (1, 0)))).max(axis=1)


def _with_dropped(labels: pd.Series, clusters: pd.Series) -> pd.Series:
    return clusters.astype(str).reindex(labels.index, fill_value="dropped")
