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
    """Cut the tree of `tl.leiden(adata, "auto")` into `n_clusters`, by its strongest splits. It reads no matrix.

    Cuts are nested, and "0" is the largest cluster. On a subset of the cells, each keeps the cluster that it has
    among all of them, so some of the `n_clusters` may be absent.

    Parameters
    ----------
    n_clusters
        From the number of the tree's roots, which is 1 unless some cells have no edges, to that of its leaves.
    key
        The clustering whose tree is cut.
    key_added
        The column of `obs` to write. Default: as in `leiden_k12`.
    """
    stored = StoredTree.of(adata, key)
    if key_added in (key, key + LEAF):
        raise InputError(
            f"key_added={key_added!r} would overwrite a column that the tree needs. Choose another key_added."
        )
    column = _column({"key": key, "key_added": key_added, "n_clusters": n_clusters})
    adata.obs[column] = stored.column(stored.check_count(n_clusters))
