"""Cutting a tree of clusters into a chosen number of clusters."""

from anndata import AnnData

from ..adapter.records.trees import LEAF, StoredTree
from ..adapter.steps.declaration import Arguments, Key
from ..adapter.steps.decorator import step
from ..errors import InputError


def _column(arguments: Arguments) -> str:
    return arguments["key_added"] or f"{arguments['key']}_k{arguments['n_clusters']}"


@step(needs=["obs/{key}_leaf"], makes=[lambda arguments: [Key("obs", _column(arguments))]], clusters=True)
def cut_clusters(adata: AnnData, n_clusters: int, *, key: str = "leiden", key_added: str | None = None) -> None:
    """Cut the cluster tree of `tl.leiden(adata, "auto")` into a chosen number of clusters.

    The strongest splits are kept, so each cut divides the clusters of a coarser one. "0" is the largest cluster. On a
    subset, each cell keeps the cluster that it has in the whole data, so some clusters may be absent.

    Parameters
    ----------
    n_clusters
        At most the number of the tree's leaves. At least 1, or more if some cells have no edges in the graph.
    key
        The clustering whose tree is cut.
    key_added
        The column of `obs` to write. Default: `key` and the number, as in `leiden_k12`.
    """
    stored = StoredTree.of(adata, key)
    if key_added in (key, key + LEAF):
        raise InputError(
            f"key_added={key_added!r} would overwrite a column that the tree needs. Choose another key_added."
        )
    column = _column({"key": key, "key_added": key_added, "n_clusters": n_clusters})
    adata.obs[column] = stored.column(stored.check_count(n_clusters))
