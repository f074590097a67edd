"""Run the public steps under a memory budget, and measure the process's peak from outside.

    python benchmarks/budget.py atlas.zarr 4GB [STEP...]

The data needs the columns `cell_type` and `batch`, as simulated atlases have.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

from cases._commands import scdimred
from run import WORK, measure


def steps(sd, adata, data, reference, folder):
    """Those before `pca` always run, and `pca` with them."""

    def genes():
        return adata.var_names[adata.var["highly_variable"]][:20].tolist()

    return {
        "filter_cells": lambda: sd.pp.filter_cells(adata, min_genes=200),
        "filter_genes": lambda: sd.pp.filter_genes(adata, min_cells=3),
        "normalize_total": lambda: sd.pp.normalize_total(adata, target_sum=1e4),
        "log1p": lambda: sd.pp.log1p(adata),
        "highly_variable_genes": lambda: sd.pp.highly_variable_genes(adata, n_top_genes=2000),
        "pca": lambda: sd.pp.pca(adata, n_comps=50, scale=True, max_value=10),
        "kmeans": lambda: sd.tl.kmeans(adata, 32),
        "harmony_integrate": lambda: sd.pp.harmony_integrate(adata, "batch"),
        "neighbors": lambda: sd.pp.neighbors(adata),
        "leiden": lambda: sd.tl.leiden(adata, "auto"),
        "umap": lambda: sd.tl.umap(adata),
        "rank_genes_groups": lambda: sd.tl.rank_genes_groups(adata, "cell_type", method="wilcoxon"),
        "aggregate": lambda: sd.get.aggregate(adata, ["cell_type", "batch"], "sum"),
        "select_features": lambda: sd.tl.select_features(adata, "cell_type", "forward", n_features=20),
        "scrublet": lambda: sd.pp.scrublet(adata, batch_key="batch"),
        "ingest": lambda: sd.tl.ingest(adata, reference, obs="cell_type"),
        "calculate_qc_metrics": lambda: sd.pp.calculate_qc_metrics(sd.read(data), inplace=True),
        "seurat_v3": lambda: sd.pp.highly_variable_genes(sd.read(data), flavor="seurat_v3"),
        "rank_features": lambda: sd.tl.rank_features(adata, "cell_type", "mutual_info"),
        "cross_validate": lambda: sd.tl.cross_validate(adata, "cell_type", genes="highly_variable", reselect=False),
        "compare": lambda: sd.tl.compare(adata, "cell_type", methods=["pca", "fisher"], n_features=10),
        "score_genes": lambda: sd.tl.score_genes(adata, genes()),
        "name_clusters": lambda: sd.tl.name_clusters(adata, "cell_type", markers={"one": genes()}),
        "embedding": lambda: sd.pl.embedding(adata, "pca", color=["cell_type", genes()[0]], save=f"{folder}/a.png"),
        "dotplot": lambda: sd.pl.dotplot(adata, genes(), "cell_type", save=f"{folder}/b.png"),
        "randomized": lambda: sd.pp.pca(adata, svd_solver="randomized", scale=True),
        "incremental": lambda: sd.pp.pca(adata, svd_solver="incremental", scale=True),
        "subset": lambda: sd.pp.subset(adata, obs={"n_genes": {"mads": 5}}, by="batch"),
        "variance_threshold": lambda: sd.pp.variance_threshold(adata, 0.001),
        "drop_correlated": lambda: sd.pp.drop_correlated(adata),
        "scale": lambda: sd.pp.scale(adata, max_value=10),
        "restore_counts": lambda: sd.pp.restore_counts(adata),
        "write": lambda: sd.write(adata, f"{folder}/copy.zarr"),
    }


def reference_for(data):
    """The result of one donor, to ingest into. Another process makes it, once."""
    result = WORK / f"{data.stem}-reference"
    subset = "steps=[{subset: {obs: {batch: donor00}}}, {defaults: {rank_genes_groups: false}}]"
    if not (result / "metrics.json").exists():
        scdimred("run", data, "--out", result, "--set", subset)
    return result / "result.zarr"


def inside(reference, data, memory, *wanted):
    import scdimred as sd

    sd.settings.memory, failed = memory, False
    adata = sd.read(data)
    with tempfile.TemporaryDirectory() as folder:
        prepared = False
        for name, step in steps(sd, adata, data, reference, folder).items():
            if not wanted or name in wanted or not prepared:
                started = time.perf_counter()
                try:
                    step()
                except sd.InputError as refusal:
                    print(f"{name} was refused: {refusal}")
                    failed = True
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
                print(f"{name}: {time.perf_counter() - started:.1f} s, peak so far {peak:.2f} GB", flush=True)
            prepared |= name == "pca"
    for key in {"kmeans", "leiden"} & set(adata.obs):
        pair = adata.obs["cell_type"], adata.obs[key]
        print(f"{key}: Rand index {sd.metrics.rand_index(*pair):.3f}, ARI {sd.metrics.adjusted_rand_index(*pair):.3f}")
    return failed


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        sys.exit(inside(*sys.argv[2:]))
    else:
        command = [sys.executable, __file__, "--inside", reference_for(Path(sys.argv[1])), *sys.argv[1:]]
        status, seconds, peak = measure(command)
        print(f"{seconds:.0f} s, peak {peak / 1e9:.2f} GB of {sys.argv[2]}")
        sys.exit(status)
