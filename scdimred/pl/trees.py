"""The dendrogram of a tree of clusters."""

from anndata import AnnData
from matplotlib.axes import Axes

from ..adapter.records.summaries import Symbols
from ..adapter.records.trees import StoredTree
from ..drawing import dendrogram
from ..errors import check_numbers
from .figures import Save, axes, finish


def cluster_tree(
    adata: AnnData,
    n_clusters: int | None = None,
    *,
    key: str = "leiden",
    n_genes: int = 2,
    ax: Axes | None = None,
    show: bool | None = None,
    save: Save = None,
) -> Axes | None:
    """Draw the cluster tree of `tl.leiden(adata, "auto")`, with each split's strength and marker genes.

    Each row names its cluster in `obs[key]`, and the number of cells that it had when the tree was built.

    Parameters
    ----------
    n_clusters
        Draw the tree down to this many clusters. Default: its fine level, up to 60.
    key
        The clustering whose tree is drawn.
    n_genes
        How many genes each branch names, up to 5.
    ax, show, save
        As for `pl.embedding`.
    """
    check_numbers(0, whole=True, n_genes=n_genes)
    stored = StoredTree.of(adata, key)
    n_rows = dendrogram.default_rows(stored.tree) if n_clusters is None else stored.check_count(n_clusters)
    panel = axes(ax, dendrogram.figure_size(n_rows))
    dendrogram.draw(panel, stored.tree, n_rows, stored.leaf_names(), stored.genes(Symbols(adata)), n_genes)
    return finish(panel, panel.figure, show, save, ax)
