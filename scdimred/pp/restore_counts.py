"""Resetting X to the counts, in order to analyse some cells of a result again."""

from collections.abc import Mapping

from anndata import AnnData

from ..adapter.records.graph import graph_keys
from ..adapter.steps.declaration import entries_in, remove, usual_results
from ..adapter.steps.decorator import step
from ..adapter.values.depth import COLUMN, RECORD, keep_earlier_totals
from ..adapter.values.expression import counts_of
from ..adapter.values.matrices import set_matrix


@step(makes=[f"obs/{COLUMN}", f"uns/{RECORD}"], gives="counts")
def restore_counts(adata: AnnData) -> None:
    """Reset X to the counts, so that a result or some of its cells can be analysed again.

    The marks of variable genes, the embeddings, the graphs and the markers are dropped. `obs` stays, with the clusters
    and labels. On data from disk nothing is read or copied. In memory, the counts must be in `layers["counts"]` or in
    raw.

    If genes were dropped after normalising, each cell's earlier total goes to `obs["n_counts_of_all_genes"]`. The next
    `pp.normalize_total` uses it.

    Examples
    --------
    >>> result = sd.read("results/result.zarr")
    >>> t_cells = result[result.obs["leiden"].isin(["0", "3"])]
    >>> sd.pp.restore_counts(t_cells)
    """
    counts = counts_of(adata, "restore_counts")
    keep_earlier_totals(adata, counts)
    set_matrix(adata, counts.matrix)
    for key, record in list(adata.uns.items()):  # graphs and markers, under whatever key
        if isinstance(record, Mapping) and ("connectivities_key" in record or "logfoldchanges" in record):
            for matrix in ("connectivities_key", "distances_key"):
                adata.obsp.pop(record.get(matrix, ""), None)
            remove(adata, entries_in(adata, [each for each in graph_keys(key) if each.part == "obsm"]))
            del adata.uns[key]
    computed = [key for keys in usual_results(only_computed=True).values() for key in keys if key.part != "obs"]
    remove(adata, entries_in(adata, computed))
