"""From a file to 50 PCs in each tool: filter cells and genes, normalise, log, 2,000 variable genes, scale, PCA."""

import os
import tempfile
from pathlib import Path
from typing import Any

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
BRISC, CREST = ("brisc==0.2.3",), ("crest-sc==0.4.0",)
SCRANPY, SCARF, BPCELLS = ("scranpy==0.3.1", "anndata"), ("scarf==0.32.5",), ("bpcells==0.3.0rc2",)


def logged(tool: Any, adata: Any) -> Any:
    """scanpy and scdimred take the same calls."""
    tool.pp.filter_cells(adata, min_genes=min(200, adata.n_vars // 10))
    tool.pp.filter_genes(adata, min_cells=3)
    tool.pp.normalize_total(adata, target_sum=1e4)
    tool.pp.log1p(adata)
    return adata


def scdimred_pcs(source: Any) -> Any:
    import scdimred as sd

    adata = logged(sd, sd.read(source))
    sd.pp.highly_variable_genes(adata, n_top_genes=2000)
    sd.pp.scale(adata, max_value=10)
    sd.pp.pca(adata, n_comps=50)
    return adata


def scanpy_pcs(adata: Any) -> Any:
    import scanpy as sc

    sc.pp.highly_variable_genes(logged(sc, adata), n_top_genes=2000, subset=True)
    sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, n_comps=50, svd_solver="covariance_eigh")
    return adata


def scanpy_dask_pcs(data: Path) -> Any:
    """Genes are not scaled, which would make the blocks dense."""
    import anndata as ad
    import h5py
    import scanpy as sc
    import zarr

    store = zarr.open_group(data, mode="r") if data.is_dir() else h5py.File(data)
    sparse = "encoding-type" in store["X"].attrs and "csr" in store["X"].attrs["encoding-type"]
    adata = ad.AnnData(obs=ad.io.read_elem(store["obs"]), var=ad.io.read_elem(store["var"]))
    adata.X = ad.experimental.read_elem_lazy(store["X"], chunks=(10_000 if sparse else 2000, adata.n_vars))
    sc.pp.highly_variable_genes(logged(sc, adata), n_top_genes=2000)
    sc.pp.pca(adata, n_comps=50, svd_solver="covariance_eigh")
    adata.obsm["X_pca"] = adata.obsm["X_pca"].compute()
    return adata


def brisc_pcs(source: Any) -> Any:
    from brisc import SingleCell

    cells = source if isinstance(source, SingleCell) else SingleCell(source)
    least = min(200, cells.shape[1] // 10)
    cells = cells.qc(max_mito_fraction=None, min_genes=least, nonzero_MALAT1=False, allow_float=True)
    return cells.hvg(num_genes=min(2000, cells.shape[1])).normalize(method="logCP10k", inplace=True).pca()


def crest_pcs(data: Path) -> Any:
    import crest

    frame = crest.read_h5ad(data)
    frame = crest.pp.filter_genes(crest.pp.filter_cells(frame, min_genes=min(200, frame.n_vars // 10)), min_cells=3)
    crest.pp.normalize_total(frame, target_sum=1e4)
    crest.pp.log1p(frame)
    crest.pp.highly_variable_genes(frame, n_top_genes=2000, flavor="seurat")
    crest.pp.scale(frame, max_value=10)
    crest.tl.pca(frame, n_comps=50)
    return frame


def scranpy_counts(adata: Any) -> Any:
    """Genes by cells, without a copy. It refuses the types that h5py gives, whose byte order is spelled out."""
    if not hasattr(counts := adata.X.T, "indices"):
        return counts.view(counts.dtype.name)
    counts.data, counts.indices = (each.view(each.dtype.name) for each in (counts.data, counts.indices))
    return counts


def scranpy_pcs(data: Path) -> Any:
    """It reads no h5ad, so anndata does. Genes are chosen by its own trend, and scaled values are not clipped."""
    import anndata as ad
    import numpy as np
    import scranpy as scran
    from delayedarray import DelayedArray
    from mattress import initialize

    counts = scranpy_counts(ad.read_h5ad(data))
    metrics = scran.compute_rna_qc_metrics(counts, [], num_threads=CORES)
    cells = np.flatnonzero(metrics["detected"] >= min(200, counts.shape[0] // 10))
    counts, factors = DelayedArray(counts)[:, cells], metrics["sum"][cells] / 1e4

    def logged_values(values: Any) -> Any:
        return scran.normalize_counts(initialize(values), factors, log_base=np.e)  # deferred, in C++

    trend = scran.model_gene_variances(logged_values(counts), num_threads=CORES)["statistics"]
    genes = scran.choose_highly_variable_genes(trend["residual"], top=2000, keep_ties=False)
    return scran.run_pca(logged_values(counts[genes, :]), 50, scale=True, num_threads=CORES)["components"].T


def scarf_pcs(data: Path) -> Any:
    """It works from a store of its own, which it must write first. Scaled values are not clipped.

    Its PCA is a part of `make_graph`. These are the same calls, spared the neighbour index and k-means.
    """
    import numpy as np
    import scarf
    from scarf.ann import AnnStream
    from scarf.utils import clean_array, controlled_compute

    class OnlyPCA(AnnStream):
        def _fit_ann(self) -> None:
            pass

    scarf.set_verbosity("ERROR")
    with tempfile.TemporaryDirectory() as folder:
        reader = scarf.H5adReader(str(data), feature_name_key="_index")
        batch = next(size for size in range(1000, 2000) if reader.nCells % size)  # it fails on a full last batch
        scarf.H5adToZarr(reader, folder).dump(batch)
        least = min(200, reader.nFeatures // 10)
        store = scarf.DataStore(folder, min_features_per_cell=least, min_cells_per_feature=3, nthreads=CORES)
        store.mark_hvgs(top_n=2000, min_cells=3, show_plot=False)
        store.RNA.sf = 1e4
        values = store.RNA.save_normalized_data("I", "hvgs", 1000, "normed__I__hvgs", True, False, True)
        mean, deviation = (controlled_compute(each, CORES) for each in (values.mean(axis=0), values.std(axis=0)))
        options = dict.fromkeys(["loadings", "ann_metric", "ann_efc", "ann_ef", "ann_m", "ann_idx", "lsi_params"])
        options |= dict.fromkeys(["ann_parallel", "do_kmeans_fit", "disable_scaling", "lsi_skip_first"], False)
        options |= {"mu": mean, "sigma": clean_array(deviation, 1), "use_for_pca": np.ones(len(values), bool)}
        fitted = OnlyPCA(values, 14, 2, "pca", 50, nthreads=CORES, rand_state=0, harmonize=False, **options)
        return np.vstack([fitted.reducer(block) for block in fitted.iter_blocks()])


def bpcells_pcs(data: Path) -> Any:
    """Its Python package only packs a matrix on disk and slices it, so scipy does the arithmetic, with `svds`.

    Genes are ranked by their variance over that of genes with a similar mean. Scaled values are not clipped.
    """
    import numpy as np
    import pandas as pd
    from bpcells.experimental import DirMatrix
    from scipy.sparse.linalg import aslinearoperator, svds

    with tempfile.TemporaryDirectory() as folder:
        counts = DirMatrix.from_h5ad(data, Path(folder, "counts"))
        counts.threads = CORES
        (n_cells, n_genes), cells, factors, sums = counts.shape, [], [], 0
        for start in range(0, n_cells, 10_000):
            block = counts[start : start + 10_000, :].tocsr()
            kept, block = np.flatnonzero(np.diff(block.indptr) >= min(200, n_genes // 10)), block.astype("f4")
            cells.append(start + kept)
            factors.append(1e4 / (block := block[kept]).sum(axis=1).A1)
            block.data = np.log1p(block.data * np.repeat(factors[-1], np.diff(block.indptr)))
            sums += np.array([block.sum(axis=0).A1, block.power(2).sum(axis=0).A1], float)
        cells, factors = np.concatenate(cells), np.concatenate(factors)
        mean, variance = sums[0] / len(cells), pd.Series(sums[1] / len(cells) - (sums[0] / len(cells)) ** 2)
        excess = variance / variance.groupby(pd.qcut(mean, n_genes // 100, duplicates="drop")).transform("median")
        genes = np.sort(excess[variance > 0].nlargest(2000).index)
        values = counts[:, genes].tocsr()[cells]
    values, scales = values.tocsr().astype("f4"), variance.to_numpy("f4")[genes] ** -0.5
    values.data = np.log1p(values.data * np.repeat(factors, np.diff(values.indptr))) * scales[values.indices]
    ones, offsets = np.ones((len(cells), 1), "f4"), (mean[genes] * scales).astype("f4")[None]
    left, singular, _ = svds(aslinearoperator(values) - aslinearoperator(ones) @ aslinearoperator(offsets), 50)
    return (left * singular)[:, ::-1]


def pcs_file(data: Path, work: Path) -> Path:
    """An h5ad file of the cells' annotations and 50 PCs, so that every tool starts from the same points."""
    import anndata as ad
    import numpy as np
    import scipy.sparse as sp

    if not (path := work / f"{data.stem}-pcs.h5ad").exists():
        adata = scdimred_pcs(data)
        one_gene = sp.csr_matrix(np.ones((adata.n_obs, 1), "f4"))
        obs, partial = adata.obs.select_dtypes("category"), path.with_suffix(".partial")
        ad.AnnData(one_gene, obs, obsm={"X_pca": np.asarray(adata.obsm["X_pca"])}).write_h5ad(partial)
        partial.rename(path)
    return path


def brisc_points(pcs: Path) -> Any:
    from brisc import SingleCell

    return SingleCell(pcs).skip_qc().rename_obsm({"X_pca": "pca"})


def crest_points(pcs: Path) -> Any:
    import crest
    import h5py

    (frame := crest.read_h5ad(pcs)).obsm["X_pca"] = h5py.File(pcs)["obsm/X_pca"][:]
    return frame
