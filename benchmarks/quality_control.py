"""Score cell calling, the damage filter and the doublet classifier on real cells with planted faults.

python benchmarks/quality_control.py {droplets,damaged,doublets,memory} FOLDER [--work FOLDER] [--peer PROGRAM]

The peer is an Rscript that has DropletUtils, or a Python that has pyscdblfinder. Its results are kept under --work.
All times are CPU seconds, without imports, compilation or reading the file.
"""

import argparse
import logging
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData, read_h5ad
from labelled_sets import labelled_sets, run_defaults
from sklearn.metrics import average_precision_score

import scdimred as sd

EMPTY_DROPS = """
suppressMessages(library(DropletUtils)); files <- commandArgs(TRUE); set.seed(0)
part <- function(name) as.vector(rhdf5::h5read(files[1], paste0("X/", name)))
counts <- Matrix::sparseMatrix(i=part("indices"), p=part("indptr"), x=as.numeric(part("data")), index1=FALSE)
seconds <- system.time(found <- emptyDrops(counts))
write.csv(data.frame(fdr=found$FDR, seconds=sum(seconds[1:2])), files[2])
"""
SCDBLFINDER = """
import sys, time, anndata, xgboost, pyscdblfinder
adata, start = anndata.read_h5ad(sys.argv[1]), time.process_time()
pyscdblfinder.ScDblFinder(adata, random_state=0).run(progress=False)
adata.obs.assign(seconds=time.process_time() - start).to_csv(sys.argv[2])
"""
UNDER_A_BUDGET = """
import re, sys, scdimred as sd
sd.settings.memory = "1GB"
sd.pp.call_cells(adata := sd.read(sys.argv[1]))
print(adata.n_obs, "cells kept; peak memory", re.search(r"VmHWM:\\s*(.*)", open("/proc/self/status").read())[1])
"""
# The share of all counts that is in empty droplets, then what differs from the plain simulation.
DROPLET_CASES = {
    "pbmc3k 20%": ("pbmc3k", 0.2, {}),
    "pbmc3k 80%": ("pbmc3k", 0.8, {}),
    "kang_ifnb 20%": ("kang_ifnb", 0.2, {}),
    "kang_ifnb 80%": ("kang_ifnb", 0.8, {}),
    "pbmc3k 50%, small cells, clumps": ("pbmc3k", 0.5, {"small": 0.3, "clumped": 0.03}),
}
PLANTED_SETS = ("pbmc3k", "kang_ifnb", "baron_human1", "zheng_pbmc_sorted")
OTHER_SETS = ("baron_mouse1", "moncada_pancreas_tumour", "packer_worm_embryo", "zeisel_4000genes")


def thinned(counts: sp.csr_matrix, share: float | np.ndarray, rng: np.random.Generator) -> sp.csr_matrix:
    """Keep each count with this probability, which may be given for each cell."""
    kept, shares = counts.copy(), np.broadcast_to(share, counts.shape[0]).repeat(np.diff(counts.indptr))
    kept.data = rng.binomial(counts.data.astype(np.int64), shares).astype(np.float32)
    kept.eliminate_zeros()
    return kept


def drawn(profile: np.ndarray, totals: np.ndarray, rng: np.random.Generator, clumped: float = 0) -> sp.csr_matrix:
    """Draw barcodes with these totals from a profile. A share `clumped` of the counts repeats the count before."""
    urn = rng.choice(len(profile), 2**22, p=profile / profile.sum()).astype(np.int32)
    genes = urn[rng.integers(len(urn), size=totals.sum(), dtype=np.int32)]
    for position in np.flatnonzero(rng.random(len(genes)) < clumped) if clumped else ():
        genes[position] = genes[position - 1]
    counts = sp.csr_matrix((np.ones(len(genes), "f4"), genes, np.r_[0, totals.cumsum()]), (len(totals), len(profile)))
    counts.sum_duplicates()
    return counts


def shuffled(parts: list[sp.csr_matrix], marked: int, rng: np.random.Generator) -> AnnData:
    """Join the parts in random order. `obs["truth"]` marks the rows of one of them."""
    truth = np.repeat(np.arange(len(parts)) == marked, [part.shape[0] for part in parts])
    order = rng.permutation(len(truth))
    adata = AnnData(sp.vstack(parts, format="csr", dtype="f4")[order])
    adata.obs["truth"] = truth[order]
    return adata


def among_droplets(
    cells: sp.csr_matrix, share: float, near_empty: int = 200_000, small: float = 0, clumped: float = 0
) -> AnnData:
    """Hide cells among empty droplets of 60 to 300 counts. A share `small` of the cells is cut to 150 to 500 counts."""
    rng, totals, profile = np.random.default_rng(0), cells.sum(axis=1).A1, cells.sum(axis=0).A1.astype(float)
    sizes = np.where(rng.random(len(totals)) < small, rng.uniform(150, 500, len(totals)), totals)
    empty = rng.integers(60, 301, int(totals.sum() * share / (1 - share) / 180))
    others = [drawn(profile, each, rng, clumped) for each in (empty, rng.geometric(0.4, near_empty))]
    return shuffled([thinned(cells, np.minimum(sizes / totals, 1), rng), *others], 0, rng)


def with_doublets(cells: sp.csr_matrix, seed: int) -> AnnData:
    """Replace pairs of cells by their sums, thinned to 75%, until one cell in 12 is a doublet."""
    rng, n = np.random.default_rng(seed), cells.shape[0] // 13
    first, second, rest = np.split(rng.permutation(cells.shape[0]), [n, 2 * n])
    return shuffled([cells[rest], thinned(cells[first] + cells[second], 0.75, rng)], 1, rng)


def with_mitochondria(counts: sp.csr_matrix, mitochondrial: np.ndarray, shares: np.ndarray) -> sp.csr_matrix:
    """Give each cell as many mitochondrial counts as make up this share of it."""
    others, rng = counts @ sp.diags((~mitochondrial).astype("f4")), np.random.default_rng(0)
    totals = np.rint(others.sum(axis=1).A1 * shares / (1 - shares)).astype(int)
    return others + drawn(counts.sum(axis=0).A1.astype(float) * mitochondrial, totals, rng)


def cpu_seconds(step: Callable[[AnnData], None], adata: AnnData) -> float:
    step(adata.copy())  # loads the kernels
    start = time.process_time()
    step(adata)
    return time.process_time() - start


def peer_result(command: list[str], adata: AnnData, file: Path) -> pd.DataFrame | None:
    if not file.exists() and command[0]:
        adata.write_h5ad(data := file.with_suffix(".h5ad"))
        subprocess.run([*command, data, file], check=True)
        data.unlink()
    return pd.read_csv(file) if file.exists() else None


def droplets(sets: dict[str, Path], work: Path, peer: str) -> pd.DataFrame:
    rows = {}
    for case, (name, share, options) in DROPLET_CASES.items():
        adata = among_droplets(read_h5ad(sets[name]).X, share, **options)
        truth, calls = adata.obs["truth"], {}
        if (found := peer_result([peer, "-e", EMPTY_DROPS], adata, work / f"{case}.csv")) is not None:
            calls = {f"emptyDrops {fdr}": (found["fdr"] <= fdr, found["seconds"][0]) for fdr in (0.001, 0.01)}
        seconds = cpu_seconds(sd.pp.call_cells, adata)
        calls["scdimred"] = truth.index.isin(adata.obs_names), seconds
        for tool, (called, seconds) in calls.items():
            kept = truth[np.asarray(called)]
            rows[case, tool] = {"cells kept": kept.sum() / truth.sum(), "empty": 1 - kept.mean(), "seconds": seconds}
    return pd.DataFrame(rows).T


def memory(sets: dict[str, Path], work: Path, peer: str) -> str:
    if not (file := work / "six_million.h5ad").exists():
        among_droplets(read_h5ad(sets["pbmc3k"]).X, 0.7, near_empty=6_000_000).write_h5ad(file)
    return subprocess.run([sys.executable, "-c", UNDER_A_BUDGET, file], check=True, stdout=-1, text=True).stdout


def damaged(sets: dict[str, Path], work: Path, peer: str) -> pd.DataFrame:
    rows, rng, pbmc = {}, np.random.default_rng(0), read_h5ad(sets["pbmc3k"])
    mitochondrial, types = np.asarray(pbmc.var_names.str.startswith("MT-")), pbmc.obs["cell_type"].to_numpy(str)
    dying = thinned(pbmc.X[rng.choice(pbmc.n_obs, 250, replace=False)], 1 / 3, rng)
    dying = with_mitochondria(dying, mitochondrial, rng.uniform(0.4, 0.7, 250))
    b_cells, others = pbmc.X[types == "B"], pbmc.X[types != "B"]
    variants = {"as they are": b_cells, "with a fifth of their RNA": thinned(b_cells, 0.2, rng)}
    for low, high in ((20, 40), (40, 70)):
        shares = rng.uniform(low, high, b_cells.shape[0]) / 100
        variants[f"at {low}% to {high}%"] = with_mitochondria(b_cells, mitochondrial, shares)
    for name, changed in variants.items():
        for n_dying in (250, 0):
            labels = pd.Series([*types[types != "B"], *types[types == "B"], *["dying"] * n_dying]).rename(str)
            adata = AnnData(sp.vstack([others, changed, dying[:n_dying]], format="csr"), var=pbmc.var)
            sd.pp.filter_damaged(adata)
            rows[f"B cells {name}, {n_dying} dying"] = shares_kept(labels, adata)
    for name, path in sets.items():
        labels = (adata := read_h5ad(path)).obs.pop("cell_type")
        sd.pp.filter_damaged(alone := adata.copy())
        by_default = shares_kept(labels, run_defaults(adata, 0, until="normalize_total"))
        rows[name] = shares_kept(labels, alone) | {f"{key}, all filters": each for key, each in by_default.items()}
    return pd.DataFrame(rows).T.dropna(axis=1, how="all")


def shares_kept(labels: pd.Series, adata: AnnData) -> dict[str, float]:
    kept, healthy = pd.Series(labels.index.isin(adata.obs_names), labels.index), labels != "dying"
    types = kept[healthy].groupby(labels, observed=True).agg(["mean", "size"]).query("size >= 50")
    return {"healthy": kept[healthy].mean(), "worst type": types["mean"].min(), "dying": kept[~healthy].mean()}


def doublet_cases(sets: dict[str, Path]) -> dict[str, AnnData]:
    hashed = read_h5ad(sets["hashed_cell_lines"])
    hashed.obs = (hashed.obs[["cell_type"]] == "Doublet").rename(columns={"cell_type": "truth"})
    planted = [(name, seed) for name in PLANTED_SETS for seed in (0, 1)] + [(name, 0) for name in OTHER_SETS]
    cases = {f"{name} {seed}": with_doublets(read_h5ad(sets[name]).X, seed) for name, seed in planted}
    return {"hashed_cell_lines": hashed} | cases


def doublets(sets: dict[str, Path], work: Path, peer: str) -> pd.DataFrame:
    rows = {}
    for case, adata in doublet_cases(sets).items():
        truth, results = adata.obs["truth"].to_numpy(bool), {}
        if (found := peer_result([peer, "-c", SCDBLFINDER], adata, work / f"{case}.csv")) is not None:
            called = (found["scDblFinder_class"] == "doublet").to_numpy()
            results["pyscdblfinder"] = found["scDblFinder_score"].to_numpy(), called, found["seconds"][0]
        for step in (sd.pp.doublets, sd.pp.scrublet):
            seconds, obs = cpu_seconds(step, adata), adata.obs
            results[step.__name__] = obs["doublet_score"].fillna(0).values, obs["predicted_doublet"].values, seconds
        results["total counts"] = adata.X.sum(axis=1).A1, np.zeros(len(truth), bool), 0
        allowed = next(iter(results.values()))[1][~truth].sum()
        for tool, (scores, called, seconds) in results.items():
            rows[case, tool] = {
                "average precision": average_precision_score(truth, scores),
                "recall": called[truth].mean(),
                "false calls": called[~truth].sum(),
                "recall at the first's false calls": np.mean(scores[truth] > np.sort(scores[~truth])[-allowed - 1]),
                "seconds": seconds,
            }
    return pd.DataFrame(rows).T


def main() -> None:
    checks = {each.__name__: each for each in (droplets, damaged, doublets, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=checks)
    parser.add_argument("folder", type=Path, help="of labelled sets, as for quality.py")
    parser.add_argument("--work", type=Path, default=Path.home() / ".cache" / "scdimred-quality-control")
    parser.add_argument("--peer", default="", help="the Rscript or Python that runs the peer")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    pd.options.display.float_format = "{:.4g}".format
    sets = {each.name: each.path for each in labelled_sets(arguments.folder)}
    result = checks[arguments.check](sets, arguments.work, arguments.peer)
    print(result if isinstance(result, str) else result.to_string())


if __name__ == "__main__":
    main()
