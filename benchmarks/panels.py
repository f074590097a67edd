"""The quality of gene panels on the labelled sets of a folder that have eight or more types of 20 cells.

    panels.py markers FOLDER       against Wilcoxon markers, on a held-out 30%, also with a third of its counts
    panels.py unlabelled FOLDER    clusters from a panel without labels, against those from variable genes
    panels.py peers FOLDER --python PEERS/bin/python    against scGeneFit, NS-Forest and Spapros

scikit-learn's classifiers are the judges, and scores are balanced accuracies.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from labelled_sets import LabelledSet, labelled_sets
from panel_peers import LABELS, PEERS
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import scdimred as sd

SIZES = (10, 25, 50, 100, 300)
FEWEST_TYPES, FEWEST_CELLS = 8, 20
RACED_SIZE, UNLABELLED_SIZE = 50, 100
RESOLUTIONS = (0.3, 1.0)


def counts_of(found: LabelledSet) -> ad.AnnData | None:
    """Return the cells of the types that are large enough, or None if those are too few."""
    adata, labels = found.read()
    labels = labels[labels.map(labels.value_counts()) >= FEWEST_CELLS]
    if labels.nunique() < FEWEST_TYPES:
        return None
    adata = ad.AnnData(adata[labels.index].X.astype(np.float32), obs=labels.astype("category").to_frame(LABELS))
    sd.pp.filter_genes(adata, min_cells=3)
    return adata


def logged(counts: ad.AnnData, share: float = 1) -> ad.AnnData:
    adata = counts.copy()
    adata.X.data[:] = np.random.default_rng(0).binomial(adata.X.data.astype(np.int64), share)
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    return adata


def splits(counts: ad.AnnData, count: int) -> Iterator[tuple[ad.AnnData, dict[str, ad.AnnData]]]:
    """Yield the training cells, and the test cells at full depth and thinned."""
    full, thinned = logged(counts), logged(counts, 1 / 3)
    for seed in range(count):
        rows = train_test_split(np.arange(full.n_obs), test_size=0.3, stratify=full.obs[LABELS], random_state=seed)
        training, test = map(np.sort, rows)
        yield full[training].copy(), {"": full[test].copy(), ", thinned": thinned[test].copy()}


def judged(genes: list[str], training: ad.AnnData, tests: dict[str, ad.AnnData], standardize: bool) -> dict[str, float]:
    scores, columns = {}, training.var_names.get_indexer(genes)
    for name, judge in {
        "logistic": LogisticRegression(max_iter=1000),
        "15 neighbours": KNeighborsClassifier(15),
    }.items():
        model = make_pipeline(StandardScaler(with_std=standardize), judge)
        model.fit(training.X[:, columns].toarray(), training.obs[LABELS].cat.codes)
        for depth, test in tests.items():
            predicted = model.predict(test.X[:, columns].toarray())
            scores[name + depth] = balanced_accuracy_score(test.obs[LABELS].cat.codes, predicted)
    return scores


def our_panel(adata: ad.AnnData, size: int, labels: str | None = LABELS) -> list[str]:
    sd.tl.select_features(adata, labels, n_features=size, held_out=False)
    return adata.uns["select_features"]["genes"].tolist()


def wilcoxon_markers(adata: ad.AnnData, size: int) -> list[str]:
    """Return the best marker of each class, then the second best of each, and so on."""
    sd.tl.rank_genes_groups(adata, LABELS, method="wilcoxon", n_genes=size)
    return pd.unique(pd.DataFrame(adata.uns["rank_genes_groups"]["names"]).to_numpy().ravel())[:size].tolist()


def markers(counts: ad.AnnData, options: argparse.Namespace) -> Iterator[dict]:
    for training, tests in splits(counts, options.splits):
        for method, choose in {"panel": our_panel, "wilcoxon": wilcoxon_markers}.items():
            genes = choose(training, max(SIZES))
            for size in SIZES:
                yield {"method": method, "genes": size} | judged(genes[:size], training, tests, options.standardize)


def unlabelled(counts: ad.AnnData, options: argparse.Namespace) -> Iterator[dict]:
    """Yield the ARI of Leiden clusters, with the genes scaled and reduced to 30 components."""
    adata = logged(counts)
    labels = adata.obs.pop(LABELS)
    panels = {"panel": our_panel(adata, UNLABELLED_SIZE, None)}
    for flavor, values in {"seurat": adata, "seurat_v3": counts.copy()}.items():
        sd.pp.highly_variable_genes(values, n_top_genes=UNLABELLED_SIZE, flavor=flavor)
        panels[flavor] = values.var_names[values.var["highly_variable"]].tolist()
    for method, genes in panels.items():
        own, scores = adata[:, genes].copy(), {}
        sd.pp.scale(own, max_value=10)
        sd.pp.pca(own, 30, mask_var=None)
        sd.pp.neighbors(own)
        for resolution in RESOLUTIONS:
            sd.tl.leiden(own, resolution)
            scores[f"ARI at {resolution}"] = sd.metrics.adjusted_rand_index(labels, own.obs["leiden"])
        yield {"method": method, "genes": UNLABELLED_SIZE} | scores


def peers(counts: ad.AnnData, options: argparse.Namespace) -> Iterator[dict]:
    """Yield each peer's score and CPU time, and ours for as many genes."""
    training, tests = next(splits(counts, 1))
    our_panel(training.copy(), RACED_SIZE)  # loads the kernels
    with tempfile.TemporaryDirectory() as folder:
        training.write_h5ad(path := Path(folder) / "training.h5ad")
        for tool in options.peers:
            command = [options.python, Path(__file__).with_name("panel_peers.py"), tool, path, str(RACED_SIZE)]
            try:
                done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=options.limit, cwd=folder)
            except subprocess.SubprocessError as error:
                print(f"{tool}: {error}")
                continue
            theirs, started = json.loads(done.stdout.splitlines()[-1]), time.process_time()
            ours = {"genes": our_panel(training, len(theirs["genes"])), "seconds": time.process_time() - started}
            for method, found in {tool: theirs, f"panel beside {tool}": ours}.items():
                scores = judged(found["genes"], training, tests, options.standardize)
                yield {"method": method, "genes": len(found["genes"]), "CPU seconds": found["seconds"]} | scores


if __name__ == "__main__":
    checks = {"markers": markers, "unlabelled": unlabelled, "peers": peers}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", metavar="SET")
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--standardize", action="store_true", help="scale the genes before they are judged")
    parser.add_argument("--python", type=Path, help="of an environment with the peers")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--limit", type=float, default=1800, help="seconds for a peer on one set")
    options, rows = parser.parse_args(), []
    for found in labelled_sets(options.folder):
        if found.name in (options.only or [found.name]) and (counts := counts_of(found)) is not None:
            rows += [{"set": found.name} | row for row in checks[options.check](counts, options)]
    if not rows:
        raise SystemExit("No set was scored.")
    table = pd.DataFrame(rows)
    print(table.groupby(["set", "method", "genes"]).mean().round(3).to_string())
    means = table.drop(columns="set").groupby("method" if options.check == "peers" else ["genes", "method"]).mean()
    print(means.round(3).to_string())
