"""From 50 PCs to Leiden clusters at resolution 1, then UMAP. 15 neighbours, with their measured recall."""

from harness import SCANPY, contender

from ._recipes import BRISC, CORES, CREST, SCARF, SCRANPY, brisc_points, crest_points, pcs_file

prepare = pcs_file


def recall(points, neighbors_of):
    """The share of the 14 true nearest neighbours that were found, over 1,000 cells."""
    import numpy as np

    norms, found = np.einsum("ij,ij->i", points, points), 0
    for cells in np.random.default_rng(0).choice(len(points), (50, 20), replace=False):
        for cell, distances in zip(cells, norms - 2 * points[cells] @ points.T, strict=True):
            found += len((set(np.argpartition(distances, 15)[:15]) - {cell}) & set(neighbors_of(cell)))
    return {"recall": found / 14_000}


def graph_recall(adata):
    rows = adata.obsp["distances"].tocsr()
    return recall(adata.obsm["X_pca"], lambda cell: rows.indices[rows.indptr[cell] : rows.indptr[cell + 1]])


def stages(tool, adata, clock, **leiden):
    with clock("neighbours"):
        tool.pp.neighbors(adata, n_neighbors=15)
    with clock("Leiden"):
        tool.tl.leiden(adata, resolution=1.0, **leiden)
    with clock("UMAP"):
        tool.tl.umap(adata)


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    stages(sd, adata := sd.read(data), clock)
    with clock("auto resolution"):
        sd.tl.leiden(adata, resolution="auto", key_added="auto")
    return graph_recall(adata)


@contender("brisc", BRISC)
def brisc(data, clock):
    """Its UMAP is the lock-free one, which is its fastest and is not reproducible."""
    cells = brisc_points(data)
    with clock("neighbours"):
        cells = cells.neighbors(num_neighbors=14).shared_neighbors()
    with clock("Leiden"):
        cells = cells.cluster(resolution=1)
    with clock("UMAP"):
        cells = cells.umap(hogwild=True)
    return recall(cells.obsm["pca"], cells.obsm["neighbors"].__getitem__)


@contender("crest-sc", CREST)
def crest(data, clock):
    import crest

    stages(crest, frame := crest_points(data), clock)
    return recall(frame.obsm["X_pca"], frame.uns["neighbors"]["indices"].__getitem__)


@contender("scanpy", SCANPY)
def scanpy(data, clock):
    import scanpy as sc

    stages(sc, adata := sc.read_h5ad(data), clock, flavor="igraph", n_iterations=2, directed=False)
    return graph_recall(adata)


@contender("scranpy", SCRANPY)
def scranpy(data, clock):
    """Its HNSW index, with a shorter search than the default while it is built."""
    import h5py
    import knncolle
    import scranpy as scran

    points = h5py.File(data)["obsm/X_pca"][:]
    with clock("neighbours"):
        index = knncolle.build_index(knncolle.HnswParameters(ef_construction=50, ef_search=30), points)
        found = knncolle.find_knn(index, 14, num_threads=CORES)
        graph = scran.build_snn_graph(found, num_threads=CORES)
    with clock("Leiden"):
        scran.cluster_graph(graph, method="leiden")
    with clock("UMAP"):
        scran.run_umap(found, num_threads=CORES)
    return recall(points, found.index.__getitem__)


@contender("Scarf", SCARF, python="3.11")
def scarf(data, clock):
    """Only its search takes given PCs. It is spared the weights; its Leiden and UMAP are leidenalg and umap-learn."""
    import h5py
    from scarf.ann import instantiate_knn_index

    points = h5py.File(data)["obsm/X_pca"][:]
    with clock("neighbours"):
        index = instantiate_knn_index("l2", points.shape[1], len(points), 50, 16, 0, 30, CORES)
        index.add_items(points)
        found, _ = index.knn_query(points, k=15)
    return recall(points, found.__getitem__)
