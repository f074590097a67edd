"""Check the tests between conditions on real donors, beside edgeR.

The input is an h5ad of counts with `donor`, `cell_type` and a `condition` with two values, in which every donor has
both. edgeR's results are kept under --work.
"""

import argparse
import logging
import time
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData, read_h5ad
from cases._edger import edger
from run import WORK, markdown

import scdimred as sd

FDR, THEIR_TOP, OUR_TOP = 0.05, 200, 250
COLUMNS = {"donor": "donor", "groupby": "cell_type"}
KEYS = ["trial", "group"]
EDGER = {  # The first is the reference. The others show how much the ranking depends on edgeR's own options.
    "robust": {"filter": "design", "robust": True},
    "not-robust": {"filter": "design", "robust": False},
    "filtered-by-group": {"filter": "group", "robust": True},
}


def trials(obs):
    """Return, for each kind of trial, each trial's condition of every row of `obs`: 1 treated, 0 not, NaN unused."""
    donors, treated = list(obs["donor"].cat.categories), obs["condition"].cat.codes.to_numpy()
    halves = [obs["donor"].isin(half).to_numpy() for half in combinations(donors[1:], len(donors) // 2)]
    return {
        "real": [treated.astype(float)],
        "swapped": [(treated ^ half).astype(float) for half in halves],
        "split": [np.where(treated, np.nan, half) for half in halves],
    }


def ours(step, adata, conditions, **options):
    tables = []
    for number, treated in enumerate(conditions):
        adata.obs["treated"] = treated
        tables.append(step(adata, "treated", **COLUMNS, **options).assign(trial=number))
    return pd.concat(tables)


def theirs(sums, conditions, kind, way, cache):
    """Return edgeR's tests of the same trials, in our columns. `sums` has a row for each type, donor and condition."""
    if not cache.exists():
        tables, jobs, keys = {}, [], []
        for number, (group, rows) in enumerate(sums.obs.groupby("cell_type", observed=True).indices.items()):
            tables[f"{number}.csv"] = sums.X[rows]
            for trial, treated in enumerate(conditions):
                job = {"job": len(keys), "table": f"{number}.csv", "column": range(len(rows))} | EDGER[way]
                job |= {"donor": sums.obs["donor"].cat.codes.to_numpy()[rows], "treated": treated[rows]}
                jobs.append(pd.DataFrame(job | {"paired": kind != "split"}).dropna())
                keys.append((trial, group))
        found = edger(tables, pd.concat(jobs))[0].join(pd.DataFrame(keys, columns=KEYS), on="job")
        found.assign(gene=sums.var_names[found["gene"]]).to_csv(cache, index=False)
    return pd.read_csv(cache, keep_default_na=False)


def share_with_a_finding(table, keys=KEYS):
    def finds(pvalues):
        return (np.sort(pvalues) <= FDR * np.arange(1, len(pvalues) + 1) / len(pvalues)).any()

    return table.groupby(keys)["pvalue"].agg(finds).mean()


def agreement(own, other):
    """Return a row for each type: the correlation of the fold changes, and the share of edgeR's top genes in ours."""
    rows = {}
    for group, reference in other.groupby("group"):
        found, reference = own[own["group"] == group].set_index("gene"), reference.set_index("gene")
        best, top = reference["pvalue"].nsmallest(THEIR_TOP).index, found["pvalue"].nsmallest(OUR_TOP).index
        rows[group] = found["log2fc"].corr(reference["log2fc"]), best.isin(top).mean()
    return pd.DataFrame(rows, index=["correlation", "top genes"]).T


def abundance(obs, removed_type):
    """Print how often the nulls find anything, and what is found after half of one type's treated cells are removed."""
    cells, step, rng = AnnData(obs=obs), sd.tl.differential_abundance, np.random.default_rng(0)
    for kind, conditions in trials(obs).items():
        found = ours(step, cells, conditions)
        halved = [
            np.where(
                (obs["cell_type"] == removed_type) & (treated == 1) & (rng.random(len(obs)) < 0.5), np.nan, treated
            )
            for treated in conditions * (20 if kind == "real" else 1)
        ]
        after = ours(step, cells, halved)
        called, hit = after["padj"] <= FDR, after["group"] == removed_type
        change = after["log2fc"][hit].mean()
        print(
            f"Abundance, {kind}: {share_with_a_finding(found, ['trial']):.1%} of the trials find a type. With "
            f"{removed_type} halved, {called[hit].mean():.0%} find it, at a log2fc of {change:.2f}, "
            f"and {called[~hit].mean():.1%} of the other types."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--removed-type", default="B")
    parser.add_argument("--work", type=Path, default=WORK)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    logging.getLogger("scdimred").setLevel(logging.ERROR)

    adata = read_h5ad(options.data)
    sums = sd.get.aggregate(adata, ["cell_type", "donor", "condition"], "sum")
    sums.X = sums.layers["sum"]
    for (kind, of_cells), of_sums in zip(trials(adata.obs).items(), trials(sums.obs).values(), strict=True):
        start = time.process_time()
        own = ours(sd.tl.differential_expression, adata, of_cells)
        print(f"\n{kind}: {(time.process_time() - start) / len(of_cells):.2f} CPU seconds a trial, from the cells")
        others = {
            way: theirs(sums, of_sums, kind, way, options.work / f"{options.data.stem}-{kind}-{way}.csv")
            for way in (EDGER if kind == "real" else ["robust"])
        }
        if kind == "real":
            for way, other in others.items():
                table = agreement(own, other).assign(itself=agreement(others["robust"], other)["top genes"])
                rows = [[name, *(f"{value:.3f}" for value in row)] for name, row in table.iterrows()]
                print(markdown([f"edgeR, {way}", "Correlation", "Top genes in ours", "In robust edgeR's"], rows))
        else:
            shares = share_with_a_finding(own), share_with_a_finding(others["robust"])
            print("Pairs of a trial and a type that find a gene: ours {:.1%}, edgeR {:.1%}".format(*shares))
    abundance(adata.obs, options.removed_type)


if __name__ == "__main__":
    main()
