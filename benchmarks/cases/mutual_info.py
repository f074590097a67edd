"""Mutual information of every gene with the cell type, in memory. scikit-learn is handed our bins, untimed."""

from harness import contender

from ._recipes import CORES, logged

CELLS = 20_000
STAGE = "rank"


def _loaded(data):
    import scdimred as sd

    return logged(sd, sd.read(data).to_memory())


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    adata = _loaded(data)
    with clock(STAGE):
        sd.tl.rank_features(adata, "cell_type", "mutual_info")
    return {"sum of scores": adata.var["mutual_info"].sum()}


@contender("scikit-learn", warm_up=False)
def scikit_learn(data, clock):
    import numpy as np
    from sklearn.feature_selection import mutual_info_classif

    import scdimred as sd

    sd.tl.rank_features(adata := _loaded(data), "cell_type", "mutual_info")
    values, bins = adata.X.tocsc(), np.zeros(adata.shape, np.int8, order="F")
    for gene, edges in enumerate(adata.varm["mutual_info_edges"]):
        entries = slice(*values.indptr[gene : gene + 2])
        bins[values.indices[entries], gene] = 1 + np.searchsorted(edges, values.data[entries])
    labels = adata.obs["cell_type"].cat.codes.to_numpy()
    with clock(STAGE):
        scores = mutual_info_classif(bins, labels, discrete_features=True, n_jobs=CORES)
    return {"sum of scores": scores.sum()}
