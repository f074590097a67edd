"""From a file to 50 PCs in each tool: filter cells and genes, normalise, log, 2,000 variable genes, scale, PCA."""

import os
from pathlib import Path
from typing import Any

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
BRISC, CREST = ("brisc==0.2.3",), ("crest-sc==0.4.0",)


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


def pcs_file(data: Path, work: Path) -> Path:
    """An h5ad file of the cells' annotations and 50 PCs, so that every tool starts from the same points."""
    import anndata as ad
    import numpy as np
    import scipy.sparse as sp

    if not (path := work / f"{data.stem}-pcs.h5ad").exists():
        adata = scdimred_pcs(data)
        one_gene = sp.csr_matrix(np.ones((adata.n_obs, 1), "f4"))
        obs = adata.obs.select_dtypes("category")
        ad.AnnData(one_gene, obs, obsm={"X_pca": np.asarray(adata.obsm["X_pca"])}).write_h5ad(path)
    return path


def brisc_points(pcs: Path) -> Any:
    from brisc import SingleCell

    return SingleCell(pcs).skip_qc().rename_obsm({"X_pca": "pca"})


def crest_points(pcs: Path) -> Any:
    import crest
    import h5py

    (frame := crest.read_h5ad(pcs)).obsm["X_pca"] = h5py.File(pcs)["obsm/X_pca"][:]
    return frame
