"""Write a droplet-like count matrix with known cell types, as h5ad or as a store, in bounded memory.

A cell draws its UMIs from a blend of its type's expression profile, a sibling type's profile (so types shade into
each other), a few activity programs and its batch's ambient profile.
"""

import argparse
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd

import scdimred as sd
from scdimred.adapter.lazy.array import lazy_array
from scdimred.engine.jit import kernel
from scdimred.engine.threads import spans
from scdimred.matrix.block import Block
from scdimred.matrix.matrix import Matrix
from scdimred.matrix.scan import load_dense, load_sparse
from scdimred.matrix.source import PARTITION_ROWS, Source

LINEAGES, TYPES_PER_LINEAGE, PROGRAMS, BATCHES = 8, 4, 40, 12
TYPES = LINEAGES * TYPES_PER_LINEAGE
TABLE_BITS = 20
BLOCK = 256


def profiles(rng, genes):
    """Expression profiles, one a row: types, then programs, then batches."""
    base = rng.normal(0, 2.1, genes)

    def shift(fraction, size):
        return (rng.random(genes) < fraction) * rng.normal(0, size, genes)

    rows = []
    for _ in range(LINEAGES):
        lineage = base + shift(0.08, 1.3)
        rows += [lineage + shift(0.02, 1.1) for _ in range(TYPES_PER_LINEAGE)]
    rows += [base + shift(0.02, 2.2) for _ in range(PROGRAMS)]
    rows += [base + shift(0.10, 0.8) for _ in range(BATCHES)]
    weights = np.exp(np.minimum(rows, 7.5))
    return weights / weights.sum(axis=1, keepdims=True)


def sampling_tables(rng, weights):
    """For each profile, a shuffled urn of genes in which each gene has its share of the slots."""
    slots = (np.arange(2**TABLE_BITS) + 0.5) / 2**TABLE_BITS
    urns = [np.searchsorted(np.cumsum(row), slots).clip(max=len(row) - 1) for row in weights]
    return np.stack([rng.permutation(urn) for urn in urns]).astype(np.int32)


@kernel
def draw_block(urns, sources, umis, genes, seed):
    np.random.seed(seed)
    indptr = np.zeros(len(sources) + 1, np.int64)
    indices = np.empty(umis.sum() + 1, np.int32)
    data = np.empty(umis.sum() + 1, np.float32)
    counts = np.zeros(genes, np.int32)
    filled, mask = 0, urns.shape[1] - 1
    for cell in range(len(sources)):
        for part in range(sources.shape[1]):
            urn, left = urns[sources[cell, part]], umis[cell, part]
            while left > 0:  # short runs from random places of a shuffled urn
                start, run = np.random.randint(mask), min(left, 16)
                for slot in range(start, start + run):
                    counts[urn[slot & mask]] += 1
                left -= run
        for gene in range(genes):
            indices[filled], data[filled] = gene, counts[gene]
            filled += counts[gene] > 0
            counts[gene] = 0
        indptr[cell + 1] = filled
    return indptr, indices[:filled], data[:filled]


def blend(rng, cell_type, batch, median_depth):
    """Which profiles each cell draws from, and how many UMIs from each."""
    n = len(cell_type)
    lineage = cell_type // TYPES_PER_LINEAGE
    sibling = lineage * TYPES_PER_LINEAGE + rng.integers(TYPES_PER_LINEAGE, size=n)
    programs = TYPES + (lineage[:, None] * 5 + rng.integers(12, size=(n, 4))) % PROGRAMS
    sources = np.column_stack([cell_type, sibling, programs, TYPES + PROGRAMS + batch])
    shares = rng.dirichlet([7, 1.5, 0.5, 0.5, 0.5, 0.5, 1], size=n)
    depth = rng.lognormal(np.log(median_depth), 0.55, n)
    depth[rng.random(n) < 0.01] *= 0.03  # nearly empty droplets
    return sources, rng.poisson(shares * depth[:, None])


class Simulation(Source):
    """Each block of cells has a seed of its own, so any rows can be drawn, in any order, on any thread."""

    name, dtype = "the simulation", np.dtype(np.float32)

    def __init__(self, cells, genes, depth, seed):
        rng = np.random.default_rng(seed)
        self.shape, self.depth, self.seed = (cells, genes), depth, seed
        self.urns = sampling_tables(rng, profiles(rng, genes))
        shares = rng.dirichlet(np.full(TYPES, 1.5))
        self.batch, self.cell_type = np.sort(rng.integers(BATCHES, size=cells)), rng.choice(TYPES, cells, p=shares)

    def blocks(self, rows, dtype):
        for start in (np.unique(rows // BLOCK) * BLOCK).tolist():
            rng, cells = np.random.default_rng([self.seed, start]), slice(start, start + BLOCK)
            sources, umis = blend(rng, self.cell_type[cells], self.batch[cells], self.depth)
            indptr, indices, data = draw_block(self.urns, sources, umis, self.shape[1], rng.integers(2**31))
            yield start, Block(indptr, indices.view(np.uint32), data.astype(dtype))

    def annotations(self, labels, batches):
        """More labels or batches than were simulated are parts of those, which nothing tells apart."""
        places = np.arange(n := self.shape[0])
        label = self.cell_type if labels == TYPES else np.argsort(np.argsort(self.cell_type)) * labels // n
        batch = self.batch if batches == BATCHES else places * batches // n
        obs = {
            "cell_type": pd.Categorical.from_codes(label, [f"type{i:02}" for i in range(labels)]),
            "batch": pd.Categorical.from_codes(batch, [f"donor{i:02}" for i in range(batches)]),
        }
        return ad.AnnData(
            obs=pd.DataFrame(obs, index=[f"cell{i}" for i in range(self.shape[0])]),
            var=pd.DataFrame(index=[f"MT-{i}" if i < 13 else f"G{i}" for i in range(self.shape[1])]),
        )


def write_h5ad(adata, matrix, path, compression):
    """With h5py alone, so that the file favours no reader."""
    adata.write_h5ad(unfinished := path.with_suffix(".part.h5ad"))
    with h5py.File(unfinished, "a") as file:
        x = file.create_group("X")
        x.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": matrix.shape})
        layout = {"maxshape": (None,), "chunks": (2**18,), "compression": compression}
        data = x.create_dataset("data", (0,), np.float32, **layout)
        indices = x.create_dataset("indices", (0,), np.int32, **layout)
        indptr = np.zeros(matrix.shape[0] + 1, np.int64)
        for rows in spans(matrix.shape[0], 2 * PARTITION_ROWS):
            piece, offset = load_sparse(matrix.take(rows)), indptr[rows.start]
            indptr[rows.start : rows.stop + 1] = offset + piece.indptr.astype(np.int64)
            for dataset, part in ((data, piece.data), (indices, piece.indices)):
                dataset.resize((offset + len(part),))
                dataset[offset:] = part
        x["indptr"] = indptr.astype(np.int32) if indptr[-1] < 2**31 else indptr
    unfinished.rename(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="ends in .h5ad or .zarr")
    parser.add_argument("--cells", type=int, default=250_000)
    parser.add_argument("--genes", type=int, default=25_000)
    parser.add_argument("--depth", type=float, default=3300, help="median UMIs a cell")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--labels", type=int, default=TYPES)
    parser.add_argument("--batches", type=int, default=BATCHES)
    parser.add_argument("--layout", choices=("sparse", "gzip", "dense"), default="sparse", help="of an h5ad file")
    args = parser.parse_args()

    simulation = Simulation(args.cells, args.genes, args.depth, args.seed)
    adata, matrix = simulation.annotations(args.labels, args.batches), Matrix.of(simulation)
    if args.layout == "dense":
        adata.X = load_dense(matrix)
        adata.write_h5ad(args.out)
    elif args.out.suffix == ".h5ad":
        write_h5ad(adata, matrix, args.out, "gzip" if args.layout == "gzip" else None)
    else:
        adata.X = lazy_array(matrix)
        sd.write(adata, args.out)


if __name__ == "__main__":
    main()
