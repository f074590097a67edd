"""Seconds of every public function: from Python, as the steps of a config, and on worker processes.

    python benchmarks/every_step.py DATA... [--memory 4GB] [--interfaces api cli cluster] [--steps NAME...]

Each interface has a fresh process and no warm-up, so a step's time includes loading its kernels and libraries.
The data needs the columns `cell_type` and `batch`.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from cases._commands import scdimred
from run import WORK, markdown, measure

LABELS = {"labels": "cell_type"}


def steps(reference, genes, folder):
    """By title, each step's arguments. Those up to the first `pca` always run."""
    return {
        "calculate_qc_metrics": {"inplace": True},
        "filter_cells": {"min_genes": 200},
        "filter_genes": {"min_cells": 3},
        "normalize_total": {"target_sum": 1e4},
        "log1p": {},
        "highly_variable_genes": {"n_top_genes": 2000},
        "pca": {"n_comps": 50, "scale": True, "max_value": 10},
        "kmeans": {"n_clusters": 32},
        "harmony_integrate": {"key": "batch"},
        "neighbors": {},
        "leiden": {},
        "leiden, auto": {"resolution": "auto"},
        "cut_clusters": {"n_clusters": 8},
        "umap": {},
        "rank_genes_groups, t-test": {"groupby": "cell_type"},
        "rank_genes_groups, Wilcoxon": {"groupby": "cell_type", "method": "wilcoxon"},
        "aggregate": {"by": ["cell_type", "batch"], "func": "sum"},
        "score_genes": {"gene_list": genes},
        "score_genes_cell_cycle": {"s_genes": genes[::2], "g2m_genes": genes[1::2]},
        "name_clusters": {"groupby": "cell_type", "markers": {"one": genes}},
        "rank_features": LABELS | {"method": "mutual_info"},
        "select_features, panel": LABELS | {"n_features": 20},
        "select_features, forward": LABELS | {"method": "forward", "n_features": 20},
        "cross_validate": LABELS | {"genes": "highly_variable", "reselect": False},
        "compare": LABELS | {"methods": ["pca", "fisher"], "n_features": 10},
        "call_cells": {"batch_key": "batch"},
        "filter_damaged": {"batch_key": "batch"},
        "doublets": {"batch_key": "batch"},
        "scrublet": {"batch_key": "batch"},
        "ingest": {"reference": str(reference), "obs": "leiden"},
        "reference": {"obs": "cell_type"},
        "pca, randomized": {"svd_solver": "randomized", "scale": True},
        "pca, incremental": {"svd_solver": "incremental", "scale": True},
        "subset": {"obs": {"n_genes": {"mads": 5}}, "by": "batch"},
        "variance_threshold": {"threshold": 0.001},
        "drop_correlated": {},
        "regress_out": {"keys": ["total_counts", "pct_counts_mt"]},
        "scale": {"max_value": 10},
        "restore_counts": {},
        "highly_variable_genes, seurat_v3": {"flavor": "seurat_v3"},
        "write": {"path": f"{folder}/copy.zarr"},
        "clr": {},
        "restore_counts, after clr": {},
        "tfidf": {},
        "restore_counts, after tfidf": {},
        "normalize_pearson_residuals": {},
    }


def plots_and_scores(sd, adata, genes, folder):
    """What only Python offers; a run calls these for its report."""
    save, pair = {"save": f"{folder}/figure.png"}, (adata.obs["cell_type"], adata.obs["kmeans"])
    return {
        "pl.umap": partial(sd.pl.umap, adata, color="cell_type", **save),
        "pl.pca, by a gene": partial(sd.pl.pca, adata, color=genes[0], **save),
        "pl.dotplot": partial(sd.pl.dotplot, adata, genes, "cell_type", **save),
        "pl.confusion": partial(sd.pl.confusion, adata, "cell_type", "kmeans", **save),
        "pl.variance_ratio": partial(sd.pl.variance_ratio, adata, **save),
        "pl.selection_curve": partial(sd.pl.selection_curve, adata, **save),
        "pl.comparison": partial(sd.pl.comparison, adata, **save),
        "metrics.clustering_scores": partial(sd.metrics.clustering_scores, *pair),
        "metrics.classification_report": partial(sd.metrics.classification_report, pair[0], pair[0]),
        "metrics.batch_mixing": partial(sd.metrics.batch_mixing, adata.obsm["X_pca"], adata.obs["batch"]),
    }


def plan(data, folder, wanted):
    """The steps to take, and 20 genes. Ingest's reference is the result of one batch, made once."""
    import scdimred as sd

    if not ((result := WORK / f"{data.stem}-reference") / "metrics.json").exists():
        first = sd.read(data).obs["batch"].iloc[0]
        scdimred("run", data, "--out", result, f"--set=steps=[{{subset: {{obs: {{batch: '{first}'}}}}}}, defaults]")
    genes = sd.read(result / "result.zarr").var.query("highly_variable").nlargest(20, "means").index.tolist()
    every = steps(result / "result.zarr", genes, folder)
    always = list(every)[: list(every).index("pca") + 1]
    return {title: every[title] for title in every if not wanted or title in (*always, *wanted)}, genes


def through_api(data, chosen, genes, folder, whole):
    import scdimred as sd
    from scdimred.pipeline.config.steps import catalogue
    from scdimred.pipeline.runs.run_record import measured

    found = {}

    def timed(title, call):
        with measured(record := found.setdefault(title, {})):
            result = call()
        print(title, record, file=sys.stderr)
        return result

    adata = timed("read", partial(sd.read, data))
    for title, arguments in chosen.items():
        timed(title, partial(catalogue()[title.split(",")[0]], adata, **arguments))
        for other, call in plots_and_scores(sd, adata, genes, folder).items() if whole and title == "compare" else ():
            timed(other, call)
    return found


def whole_process(*words):
    status, seconds, peak = measure([sys.executable, *words])
    if status:
        sys.exit(status)
    return {"whole process": {"seconds": seconds, "peak_memory": peak}}


def api(data, chosen, genes, folder, options):
    job = json.dumps([options.memory, str(data), chosen, genes, str(folder), not options.steps])
    whole = whole_process(__file__, "--inside", job)
    return json.loads((folder / "api.json").read_text()) | whole


def cli(data, chosen, genes, folder, options, **compute):
    config = {"input": str(data), "output": str(folder / "run"), "compute": {"memory": options.memory, **compute}}
    config["steps"] = [{title.split(",")[0]: arguments} for title, arguments in chosen.items()]
    (folder / "config.json").write_text(json.dumps(config))
    whole = whole_process("-m", "scdimred", "run", folder / "config.json")
    records = json.loads((folder / "run/metrics.json").read_text())["provenance"]["steps"]
    return dict(zip(["read", *chosen], records, strict=True)) | whole


INTERFACES = {"api": api, "cli": cli, "cluster": partial(cli, cluster="local")}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--memory", default="16GB")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--steps", nargs="+", metavar="NAME", help="of those after pca; default: all")
    options, columns = parser.parse_args(), {}
    for data in map(Path.absolute, options.data):
        for name in options.interfaces:
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as pool:  # keeps this process small
                chosen, genes = pool.submit(plan, data, folder, options.steps).result()
                pool.shutdown()
                columns[f"{data.stem}, {name}"] = INTERFACES[name](data, chosen, genes, Path(folder), options)

    def cell(record):
        return f"{record['seconds']:.{2 if record['seconds'] < 10 else 0}f}" if record else ""

    titles = dict.fromkeys(title for column in columns.values() for title in column)
    rows = [[title, *(cell(column.get(title)) for column in columns.values())] for title in titles]
    peaks = [f"{column['whole process']['peak_memory'] / 1e9:.1f}" for column in columns.values()]
    print(markdown(["Seconds", *columns], [*rows, ["its peak, GB", *peaks]]))


def inside(memory, data, chosen, genes, folder, whole):
    import scdimred as sd

    sd.settings.memory = memory
    Path(folder, "api.json").write_text(json.dumps(through_api(data, chosen, genes, folder, whole)))


if __name__ == "__main__":
    inside(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--inside"] else main()
