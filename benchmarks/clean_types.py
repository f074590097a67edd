"""Count the clusters that the default steps find among clean simulated types.

python benchmarks/clean_types.py --cells 120000 [--types 9] [--depths 700 2000] [--seeds 7]

There are 8,000 genes with base rates exp N(0, 1.8), and each type raises 3% of them by e² to e³. Of several types, the
last has 0.05% of the cells, and at least 50. With --types 0 all genes have one rate: pure noise.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import h5py
import numba
import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from anndata.io import sparse_dataset, write_elem
from labelled_sets import ari, run_defaults

import scdimred as sd

N_GENES = 8000
URN_SLOTS = 2**20
BLOCK_CELLS = 50_000


@numba.njit
def _draw(urns: np.ndarray, types: np.ndarray, depths: np.ndarray, seed: int) -> tuple[np.ndarray, ...]:
    if seed >= 0:  # later blocks continue the stream
        np.random.seed(seed)
    indptr, counts = np.zeros(len(types) + 1, np.int64), np.zeros(N_GENES, np.int16)
    indices, data, filled = np.empty(depths.sum(), np.int32), np.empty(depths.sum(), np.int16), 0
    for cell in range(len(types)):
        for _ in range(depths[cell]):
            counts[urns[types[cell], int(np.random.random() * URN_SLOTS)]] += 1
        for gene in range(N_GENES):
            indices[filled], data[filled] = gene, counts[gene]
            filled += counts[gene] > 0
        counts[:], indptr[cell + 1] = 0, filled
    return data[:filled], indices[:filled], indptr


def simulate(n_cells: int, n_types: int, depth: int, seed: int, path: Path) -> tuple[AnnData, pd.Series]:
    rng, shape = np.random.default_rng(seed), (max(n_types, 1), N_GENES)
    logs = rng.normal(0, 1.8, N_GENES) + (rng.random(shape) < 0.03) * rng.uniform(2, 3, shape)
    ends = np.exp(logs * (n_types > 0)).cumsum(axis=1)
    urns = np.array([row.searchsorted((np.arange(URN_SLOTS) + 0.5) / URN_SLOTS * row[-1]) for row in ends], np.int16)
    types = rng.integers(max(n_types - 1, 1), size=n_cells)
    types[rng.choice(n_cells, max(n_cells // 2000, 50), replace=False)] = shape[0] - 1
    depths = rng.poisson(depth * rng.lognormal(0, 0.3, n_cells))
    AnnData(shape=(n_cells, N_GENES)).write_h5ad(path)
    with h5py.File(path, "a") as file:
        empty = sp.csr_matrix((0, N_GENES), dtype=np.int16)
        write_elem(file, "X", empty, dataset_kwargs={"indptr_dtype": np.int64, "chunks": (2**18,)})
        for start in range(0, n_cells, BLOCK_CELLS):
            block = slice(start, start + BLOCK_CELLS)
            entries = _draw(urns, types[block], depths[block], -1 if start else seed)
            sparse_dataset(file["X"]).append(sp.csr_matrix(entries, (len(types[block]), N_GENES)))
    adata = sd.read(path)
    return adata, pd.Series(types, adata.obs_names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cells", type=int, default=20_000, help="a million take 6 GB of temporary files")
    parser.add_argument("--types", type=int, default=9)
    parser.add_argument("--depths", type=int, nargs="+", default=[700, 2000])
    parser.add_argument("--seeds", type=int, default=7)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for depth in arguments.depths:
        for seed in range(arguments.seeds):
            with tempfile.TemporaryDirectory() as folder:
                adata, truth = simulate(arguments.cells, arguments.types, depth, seed, Path(folder, "cells.h5ad"))
                record = run_defaults(adata, seed).uns["leiden"]
            kept = ari(truth[adata.obs_names], adata.obs["leiden"])
            print(
                f"{depth} UMIs, seed {seed}: {len(record['leaf_cells'])} leaves, clusters {record['n_clusters']}, "
                f"ARI of the {adata.n_obs:,} kept cells {kept:.4f}",
                flush=True,
            )
            del adata


if __name__ == "__main__":
    main()
