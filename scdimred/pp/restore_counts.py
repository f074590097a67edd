"""Starting again from the counts, to zoom in on some cells of a result."""

from collections.abc import Mapping

from anndata import AnnData

from ..adapter.expression import counts_of
from ..adapter.matrices import set_matrix
from ..adapter.step import step

_STALE = {
    "uns": ("normalize_total", "log1p", "regress_out", "scale", "hvg", "pca", "harmony", "umap", "ingest"),
    "obsm": ("X_pca", "X_pca_harmony", "X_umap"),
    "varm": ("PCs",),
}
_STALE_COLUMNS = r"highly_variable(_.*)?|means?|std|(dispersions|variances)(_norm)?"


@step
def restore_counts(adata: AnnData) -> None:
    """Make X the counts again, and drop the genes, embeddings, graphs and markers that were computed from it.

    `obs` stays, with the clusters and labels. On data from disk nothing is read or copied. In memory, the counts
    must be in `layers["counts"]` or in raw.

    Examples
    --------
    >>> result = sd.read("results/result.zarr")
    >>> t_cells = result[result.obs["leiden"].isin(["0", "3"])]
    >>> sd.pp.restore_counts(t_cells)
    """
    set_matrix(adata, counts_of(adata, "restore_counts"))
    for key, record in list(adata.uns.items()):
        if isinstance(record, Mapping) and ("connectivities_key" in record or "logfoldchanges" in record):
            for matrix in ("connectivities_key", "distances_key"):
                adata.obsp.pop(record.get(matrix, ""), None)
            adata.obsm.pop(record.get("sketch", {}).get("anchors_key", ""), None)
            del adata.uns[key]
    for part, keys in _STALE.items():
        for key in keys:
            getattr(adata, part).pop(key, None)
    adata.var = adata.var.loc[:, ~adata.var.columns.astype(str).str.fullmatch(_STALE_COLUMNS)]
