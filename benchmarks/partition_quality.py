"""Score clusters and layouts with tiny partitions and the quicker search, beside the same code with neither.

Both are meant for millions of cells, where no labels can judge them. So this forces them on the labelled sets of a
folder, and on a simulated branching continuum.
"""

import argparse
import logging
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from anndata import AnnData
from labelled_sets import ari, labelled_sets, run_defaults, type_f1
from sklearn.neighbors import NearestNeighbors

import scdimred as sd
from scdimred.pipeline.config.defaults import default_steps

RARE_SHARE, K, SCORED_CELLS = 0.02, 15, 500
FORCED = {
    "scdimred.partitions.adjacency.UNPARTITIONED": 0,
    "scdimred.partitions.adjacency.PARTITION_NODES": (256, 1024),
    "scdimred.graph.regions.LIST_POINTS": 32,
    "scdimred.graph.effort.QUICK_ABOVE": 0,
}


def continuum(n_cells: int = 30_000) -> tuple[AnnData, pd.Series]:
    """Cells along five branches that leave a trunk, in 30 noisy dimensions. A label is a third of a branch."""
    rng = np.random.default_rng(0)
    branch, along = rng.integers(6, size=n_cells), rng.random(n_cells)
    directions = rng.normal(size=(6, 30)) * 4
    trunk = np.where(branch == 0, along, branch / 5)[:, None] * directions[0] * 2
    points = trunk + ((branch > 0) * along)[:, None] * directions[branch] + rng.normal(size=(n_cells, 30))
    adata = AnnData(obs=pd.DataFrame(index=np.arange(n_cells).astype(str)), obsm={"X_pca": points.astype("f4")})
    return adata, pd.Series(3 * branch + (3 * along).astype(int), adata.obs_names).astype(str)


def layout_scores(points: np.ndarray, layout: np.ndarray, labels: pd.Series) -> dict[str, float]:
    """Trustworthiness, from a sample of the cells, and the share of neighbours in the layout with a cell's label."""
    near, n_cells = NearestNeighbors(n_neighbors=K).fit(layout).kneighbors()[1], len(points)
    rows = np.random.default_rng(0).permutation(n_cells)[:SCORED_CELLS]
    apart = np.square(points).sum(axis=1) - 2 * points[rows] @ points.T
    ranks = [np.searchsorted(np.sort(each), each[near[row]]) for row, each in zip(rows, apart, strict=True)]
    penalty = np.maximum(np.array(ranks) - K, 0).sum(axis=1).mean() * 2 / (K * (2 * n_cells - 3 * K - 1))
    codes = pd.factorize(labels)[0]
    return {"trustworthiness": 1 - penalty, "purity": (codes[near] == codes[:, None])[codes >= 0].mean()}


def seam_ratio(edges: Any, layout: np.ndarray, partition: np.ndarray) -> float:
    """The length in the layout of true edges between partitions over that of edges within them, as geometric means."""
    lengths = np.log(np.linalg.norm(layout[edges.row] - layout[edges.col], axis=1) + 1e-3)
    crosses = partition[edges.row] != partition[edges.col]
    return float(np.exp(lengths[crosses].mean() - lengths[~crosses].mean()))


def scores(prepared: AnnData, labels: pd.Series, seed: int) -> Iterator[dict[str, object]]:
    step = next(each for each in default_steps(None) if each.name == "neighbors")
    arguments = step.adapt(prepared) if prepared.X is not None else {}
    exact = sd.pp.neighbors(prepared, **arguments, recall=1, copy=True).obsp["distances"].tocoo()
    partition, shares = None, labels.value_counts(normalize=True)
    for way, recall in (("forced", None), ("forced, recall 0.8", 0.8), ("plain", None)):
        with ExitStack() as stack:
            for name, value in FORCED.items() if way != "plain" else ():
                stack.enter_context(patch(name, value))
            adata = sd.pp.neighbors(prepared, **arguments, recall=recall, random_state=seed, copy=True)
            sd.tl.leiden(adata, "auto", random_state=seed)
            sd.tl.leiden(adata, key_added="at 1", random_state=seed)
            sd.tl.umap(adata, random_state=seed)
        if partition is None:  # the same borders in every layout, so that the plain one shows what no seam is
            size = int(np.clip(2 ** ((adata.n_obs // 8).bit_length() - 1), 256, 1024))
            partition = adata.obsm.get("neighbors_order", np.arange(adata.n_obs)).ravel() // size
        yield {
            "way": way,
            "recall": adata.uns["neighbors"]["recall"],
            "ARI": ari(labels, adata.obs["leiden"]),
            "ARI at resolution 1": ari(labels, adata.obs["at 1"]),
            "rare F1": type_f1(labels, adata.obs["leiden"])[shares < RARE_SHARE].mean(),
            **layout_scores(adata.obsm["X_pca"], adata.obsm["X_umap"], labels.reindex(adata.obs_names)),
            "seam ratio": seam_ratio(exact, adata.obsm["X_umap"], partition) if partition.any() else np.nan,
        }


def agreement(pcs: np.ndarray) -> None:
    """Print the ARI between clusters from the default search and from two seeds of one at a recall of 0.95."""
    adata, found = AnnData(obs=pd.DataFrame(index=np.arange(len(pcs)).astype(str)), obsm={"X_pca": pcs}), {}
    for name, recall, seed in (("default", None, 2), ("0.95, seed 0", 0.95, 0), ("0.95, seed 1", 0.95, 1)):
        sd.pp.neighbors(adata, recall=recall, random_state=seed)
        for resolution in (1, "auto"):
            sd.tl.leiden(adata, resolution, random_state=seed)
            found.setdefault(resolution, {})[name] = adata.obs["leiden"]
    for resolution, labels in found.items():
        for one, other in combinations(labels, 2):
            print(
                f"At {resolution}, {one} and {other}: {sd.metrics.adjusted_rand_index(labels[one], labels[other]):.4f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="or a .npy file of millions of PCs, to compare the two searches")
    parser.add_argument("--seeds", type=int, default=3)
    options, rows = parser.parse_args(), []
    logging.getLogger("scdimred").setLevel(logging.ERROR)
    if options.folder.suffix == ".npy":
        return agreement(np.load(options.folder, mmap_mode="r")[:5_000_000])
    for each in [*labelled_sets(options.folder), None]:
        adata, labels = each.read() if each else continuum()
        prepared = run_defaults(adata, 0, until="pca") if each else adata
        for seed in range(options.seeds):
            rows += [row | {"set": each.name if each else "continuum"} for row in scores(prepared, labels, seed)]
    table = pd.DataFrame(rows).groupby(["set", "way"]).mean()
    print(table.round(3).to_string(), "\n\nMeans over the real sets:")
    print(table.drop("continuum").groupby("way").mean().round(4).to_string())


if __name__ == "__main__":
    main()
