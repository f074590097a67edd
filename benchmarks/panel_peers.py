"""Choose a panel with one tool, and print its genes and CPU seconds as JSON: panel_peers.py TOOL TRAINING.h5ad SIZE

panels.py runs this in an environment that has the peers. Each gets its defaults, and one core.
"""

import json
import sys
import time

import anndata as ad

LABELS = "cell_type"


def scgenefit(adata: ad.AnnData, size: int) -> list[str]:
    from scGeneFit.functions import get_markers

    chosen = get_markers(adata.X.toarray(), adata.obs[LABELS].cat.codes.to_numpy(), size, verbose=False)
    return adata.var_names[chosen].tolist()


def nsforest(adata: ad.AnnData, size: int) -> list[str]:
    """It decides the number of genes itself."""
    import nsforest as ns

    ns.pp.dendrogram(adata, LABELS)
    adata = ns.pp.prep_binary_scores(ns.pp.prep_medians(adata, LABELS), LABELS)
    return (
        ns.nsforesting.NSForest(adata, LABELS, n_jobs=1, output_folder="./")["NSForest_markers"]
        .explode()
        .dropna()
        .unique()
        .tolist()
    )


def spapros(adata: ad.AnnData, size: int) -> list[str]:
    import scanpy as sc
    from spapros import se

    sc.pp.highly_variable_genes(adata, n_top_genes=min(4000, adata.n_vars))  # it chooses among these
    selector = se.ProbesetSelector(adata, LABELS, n=size, verbosity=0, n_jobs=1)
    selector.select_probeset()
    return selector.probeset.index[selector.probeset["selection"]].tolist()


PEERS = {"scGeneFit": scgenefit, "nsforest": nsforest, "spapros": spapros}

if __name__ == "__main__":
    tool, path, size = sys.argv[1:]
    for module in ("scanpy", "scGeneFit.functions" if tool == "scGeneFit" else tool):
        __import__(module)  # before the clock starts
    training, started = ad.read_h5ad(path), time.process_time()
    genes = PEERS[tool](training, int(size))
    print("\n" + json.dumps({"genes": genes, "seconds": time.process_time() - started}))
