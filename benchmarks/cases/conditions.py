"""From pseudobulk sums to a paired test of every gene in every cell type.

An input of your own needs `donor`, `cell_type` and a `condition` with two values. In simulated data the batches stand
for donors, and every second cell is treated. All contenders get the same genes of each type.
"""

from harness import contender

from ._edger import edger
from ._recipes import CREST

CELLS, STAGE = 20_000, "sums to tests"


def prepare(data, work):
    import numpy as np

    import scdimred as sd

    adata = sd.read(data)
    if "condition" not in adata.obs:
        adata.obs["donor"], adata.obs["condition"] = adata.obs["batch"], np.arange(adata.n_obs) % 2
    sums = sd.get.aggregate(adata, ["cell_type", "donor", "condition"], "sum")
    codes = {name: sums.obs[name].cat.codes.to_numpy() for name in ("cell_type", "donor", "condition")}
    np.savez(path := work / f"{data.stem}-pseudobulk.npz", counts=sums.layers["sum"].astype(np.int32), **codes)
    return path


def tables(data):
    """Yield counts, donors and conditions of each type, cut to the donors with both and to the expressed genes."""
    import numpy as np

    sums = dict(np.load(data))
    for cell_type in np.unique(sums["cell_type"]):
        rows = np.flatnonzero(sums["cell_type"] == cell_type)
        rows = rows[np.bincount(sums["donor"][rows])[sums["donor"][rows]] == 2]
        counts = sums["counts"][rows]
        if len(rows) >= 6 and (expressed := (counts >= 10).sum(axis=0) >= 2).sum() >= 100:
            yield counts[:, expressed], sums["donor"][rows], sums["condition"][rows]


def labels(donors, conditions):
    return {"donor": [f"d{each}" for each in donors], "condition": [f"c{each}" for each in conditions]}


@contender("scdimred")
def ours(data, clock):
    from anndata import AnnData

    import scdimred as sd

    for counts, *columns in tables(data):
        adata = AnnData(counts, labels(*columns))
        with clock(STAGE):
            sd.tl.differential_expression(adata, "condition", donor="donor", min_cells=1)


@contender("edgeR", warm_up=False)
def r_edger(data, clock):
    import pandas as pd

    counts, jobs = {}, []
    for number, (table, donors, conditions) in enumerate(tables(data)):
        counts[f"{number}.csv"] = table
        job = {"job": number, "table": f"{number}.csv", "column": range(len(donors)), "donor": donors}
        jobs.append(pd.DataFrame(job | {"treated": conditions, "paired": True, "robust": True, "filter": "design"}))
    clock.seconds[STAGE] = edger(counts, pd.concat(jobs))[1]


@contender("crest-sc", CREST)
def crest_sc(data, clock):
    import crest
    import polars as pl

    for counts, *columns in tables(data):
        with clock(STAGE):
            fit = crest.tl.DESeq2(counts, pl.DataFrame(labels(*columns)), "~ donor + condition", quiet=True)
            fit.results(contrast=("condition", "c1", "c0"))


@contender("edgepython", ["edgepython"])
def edgepython(data, clock):
    import edgepython as ep
    import numpy as np

    for counts, donors, conditions in tables(data):
        design = np.column_stack([donors[:, None] == np.unique(donors), conditions]).astype(float)
        with clock(STAGE):
            normalized = ep.calc_norm_factors(ep.make_dgelist(counts=counts.T))
            ep.glm_ql_ftest(ep.glm_ql_fit(normalized, design), coef=design.shape[1] - 1)


@contender("pydeseq2", ["pydeseq2"], warm_up=False)
def pydeseq2(data, clock):
    import pandas as pd
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    for counts, *columns in tables(data):
        samples = pd.DataFrame(labels(*columns))
        with clock(STAGE):
            fit = DeseqDataSet(counts=pd.DataFrame(counts), metadata=samples, design="~ donor + condition", quiet=True)
            fit.deseq2()
            DeseqStats(fit, contrast=["condition", "c1", "c0"], quiet=True).summary()
