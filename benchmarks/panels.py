"""Held-out balanced accuracy of 20-gene panels: python benchmarks/panels.py LABELLED.h5ad...

Each file holds counts in X and labels in obs["cell_type"]. Every method chooses its genes without the fold that tests
them, and all are scored by the same model on the same five folds.
"""

import sys
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc

import scdimred as sd
from scdimred.adapter.labelled import labelled
from scdimred.adapter.values.matrices import matrix_of
from scdimred.metrics.classification import ClassCounts, Scoring
from scdimred.selection.by_fold import FoldSelector
from scdimred.selection.classifiers.models import Model
from scdimred.selection.classifiers.prediction import predict_folds
from scdimred.selection.options import SelectionOptions
from scdimred.selection.splits import split

SIZE, LABELS = 20, "cell_type"


def wilcoxon_markers(train: ad.AnnData) -> np.ndarray:
    """scanpy's best marker of each class, then the second best of each, and so on."""
    sizes = train.obs[LABELS].value_counts()
    sc.tl.rank_genes_groups(train, LABELS, groups=sizes.index[sizes > 1].tolist(), method="wilcoxon", n_genes=SIZE)
    in_turns = pd.unique(pd.DataFrame(train.uns["rank_genes_groups"]["names"]).to_numpy().ravel())
    return train.var_names.get_indexer(in_turns[:SIZE])


def panel_scores(path: Path) -> dict[str, float]:
    adata = ad.read_h5ad(path)
    adata.var_names_make_unique()
    sd.pp.filter_genes(adata, min_cells=3)
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    found = labelled(adata, matrix_of(adata), LABELS, None, "unknown")
    cells, folds = found.cells, split(found.cells, 5, seed=0)
    study, tested = FoldSelector(cells, folds), range(folds.count)
    panels = {
        method: dict(enumerate(panel.genes for panel in study.select(SelectionOptions(method, SIZE), tested)))
        for method in ("forward", "mrmr", "fisher")
    }
    panels["wilcoxon"] = {fold: wilcoxon_markers(adata[found.mask][folds.codes != fold].copy()) for fold in tested}
    predictions = predict_folds(cells, folds, list(panels.values()), Model())
    pooled = (predictions.confusions(cells, folds, number).sum(axis=0) for number in range(len(panels)))
    return {name: float(Scoring()(ClassCounts.of(confusion))) for name, confusion in zip(panels, pooled, strict=True)}


if __name__ == "__main__":
    table = pd.DataFrame({Path(path).stem: panel_scores(Path(path)) for path in sys.argv[1:]}).T
    table.loc["mean"] = table.mean()
    print(table.round(3).to_string())
