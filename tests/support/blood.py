"""A simulated study of blood, in the files that the manual's recipes start from."""

import gzip

import anndata as ad
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp

MARKERS = {
    "T cell": ["CD3D", "CD3E", "IL7R"],
    "monocyte": ["CD14", "LYZ", "S100A8"],
    "B cell": ["MS4A1", "CD79A", "CD79B"],
    "NK cell": ["GNLY", "NKG7", "KLRD1"],
}
SHARES = [0.45, 0.25, 0.18, 0.12]
INTERFERON = ["ISG15", "IFI6", "IFIT1", "MX1", "OAS1"]
_NAMED = [*(gene for genes in MARKERS.values() for gene in genes), *INTERFERON, "MT-CO1", "MT-ND1", "MALAT1", "RPL13"]
GENES = pd.Index([*_NAMED, *(f"GENE{number}" for number in range(600 - len(_NAMED)))], object)
IDS = pd.Index([f"ENSG{number:011}" for number in range(len(GENES))], object)


def _profiles():
    """The mean counts of each type. A type has its named markers, and 20 weaker ones."""
    means = np.tile(np.random.default_rng(0).lognormal(0, 1, len(GENES)), (len(MARKERS), 1))
    means[:, GENES.isin(INTERFERON)] = 1
    means[:, GENES.str.startswith("MT-")] = 15
    for number, genes in enumerate(MARKERS.values()):
        for columns, mean in ((GENES.isin(genes), 4), (slice(100 + 20 * number, 120 + 20 * number), 1.5)):
            means[:, columns] = 0.05
            means[number, columns] = mean
    return means


def donor(number, n_cells=200):
    """Donors are numbered from 1. From 4 on they have flu, which raises the interferon genes of their monocytes."""
    rng, means, has_flu = np.random.default_rng(number), _profiles(), number > 3
    means *= rng.lognormal(0, 0.1, len(GENES))
    means[1, GENES.isin(INTERFERON)] *= 4 if has_flu else 1
    types = rng.choice(len(MARKERS), n_cells, p=SHARES)
    obs = {
        "cell_type": pd.Categorical.from_codes(types, list(MARKERS)),
        "donor": f"d{number}",
        "disease": "flu" if has_flu else "healthy",
    }
    return ad.AnnData(
        sp.csr_matrix(rng.poisson(means[types] * rng.lognormal(0.5, 0.25, (n_cells, 1))), dtype="f4"),
        obs=pd.DataFrame(obs, pd.Index([f"d{number}c{cell}-1" for cell in range(n_cells)], object)),
        var=pd.DataFrame(index=GENES),
    )


def study():
    return ad.concat([donor(number) for number in range(1, 7)])


def write_cell_ranger(folder, cells):
    (folder := folder / "outs/filtered_feature_bc_matrix").mkdir(parents=True)
    with gzip.open(folder / "matrix.mtx.gz", "wb", compresslevel=1) as file:
        scipy.io.mmwrite(file, cells.X.T.astype(int))
    features = pd.DataFrame({"symbol": GENES, "type": "Gene Expression"}, IDS)
    features.to_csv(folder / "features.tsv.gz", sep="\t", header=False)
    cells.obs[[]].to_csv(folder / "barcodes.tsv.gz", header=False)


def write_cellxgene(path, cells):
    """Logged values in X, counts in raw, genes by id, and the authors' own UMAP."""
    cells.var = pd.DataFrame({"feature_name": pd.Categorical(GENES)}, IDS)
    cells.obs = cells.obs.rename(columns={"donor": "donor_id"})
    cells.raw = cells.copy()
    cells.X = sp.csr_matrix(cells.X.multiply(1e4 / cells.X.sum(axis=1))).log1p()
    cells.obsm["X_umap"] = np.random.default_rng(0).normal(size=(cells.n_obs, 2))
    cells.write_h5ad(path, compression="gzip")
