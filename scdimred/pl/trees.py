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
    """The tree of `tl.leiden(adata, "auto")`, with the strength of each split and the genes of its sides.

    Parameters
    ----------
    n_clusters
        Draw down to this cut. Default: the fine level, or 60 if it has more. Each row names its cluster in `obs[key]`,
        and the cells that it had when the tree was built.
    key
        The clustering whose tree is drawn.
    n_genes
        How many genes each branch names, up to 5.
    """
    check_numbers(0, whole=True, n_genes=n_genes)
    stored = StoredTree.of(adata, key)
    n_rows = dendrogram.default_rows(stored.tree) if n_clusters is None else stored.check_count(n_clusters)
    panel = axes(ax, dendrogram.figure_size(n_rows))
    dendrogram.draw(panel, stored.tree, n_rows, stored.leaf_names(), stored.genes(Symbols(adata)), n_genes)
    return finish(panel, panel.figure, show, save, ax)
