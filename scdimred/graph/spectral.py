"""Spectral initialisation of the layout: Laplacian eigenvectors of a graph whose nodes are merged into regions."""

import numpy as np

from ..clustering.leiden import total_weight
from ..clustering.levels import Level, aggregate, refine, shuffled
from ..clustering.partitioned_levels import coarsened
from ..clustering.sizes import label_sizes
from ..engine.threads import spans
from ..partitions.adjacency import CHUNK_NODES, Adjacency, Rows

REGIONS = 512
RESOLUTION = 8.0  # of the merges, which keeps the regions of about one size
BLUR = 0.02  # of a component's radius
GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))


def spectral_start(graph: Adjacency, n_dims: int, seed: int = 0) -> np.ndarray:
    """Return initial coordinates for the nodes of a symmetric graph. Components lie on a spiral, the largest inmost."""
    from scipy.sparse.csgraph import connected_components

    rng, penalty = np.random.default_rng(seed), RESOLUTION / (total_weight(graph) or 1.0)
    coarse, region_of, node_of = coarsened(graph, None, penalty, rng)
    level = aggregate(Level.of(Rows(*coarse.parts[0])), region_of)
    n_components = connected_components(level.to_csr(), directed=False)[0]
    while (excess := (count := len(level.strengths)) - n_components) >= REGIONS:
        merged = refine(level, np.zeros(count, np.uint32), shuffled(count, rng), penalty, 1.0)
        if count - int(merged.max()) - 1 < excess / 4:  # the penalty holds merges back, as it does around hubs
            penalty /= 8
        level, region_of = aggregate(level, merged), merged[region_of]
    links = level.to_csr()
    components = connected_components(links, directed=False)[1]

    places = np.zeros((count, n_dims))
    for component in np.flatnonzero(np.bincount(components) > 1):
        members = np.flatnonzero(components == component)
        axes = _eigenvectors(links[members][:, members].toarray().astype(float), level.strengths[members], n_dims)
        places[members, : axes.shape[1]] = axes
    centers, radii = _spiral(np.bincount(components[region_of], label_sizes(node_of)), n_dims)
    places = (centers[components] + radii[components, None] * places).astype(np.float32)[region_of]
    blur, start = (
        (BLUR * radii[components, None]).astype(np.float32)[region_of],
        np.empty((graph.n_nodes, n_dims), "f4"),
    )
    for nodes in spans(graph.n_nodes, CHUNK_NODES):
        noise = rng.standard_normal(start[nodes].shape, np.float32)
        start[nodes] = places.take(node_of[nodes], axis=0) + noise * blur.take(node_of[nodes], axis=0)
    return start


def _eigenvectors(links: np.ndarray, strengths: np.ndarray, count: int) -> np.ndarray:
    """Return the leading non-constant eigenvectors of a connected graph's random walk, each scaled to [−1, 1]."""
    from scipy.linalg import eigh

    size, roots = len(links), np.sqrt(strengths)
    np.fill_diagonal(links, strengths - links.sum(axis=1))
    _, vectors = eigh(links / np.outer(roots, roots), subset_by_index=(max(size - 1 - count, 0), size - 1))
    modes = vectors[:, -2::-1] / roots[:, None]
    return 2 * (modes - modes.min(axis=0)) / np.maximum(np.ptp(modes, axis=0), 1e-300) - 1


def _spiral(sizes: np.ndarray, n_dims: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres and radii of discs with areas proportional to `sizes`, on a sunflower spiral."""
    ranks = np.argsort(np.argsort(-sizes, kind="stable"))
    shares = sizes / sizes.sum()
    reach = np.sqrt(np.cumsum(np.sort(shares)[::-1])[ranks] - shares / 2) * (ranks > 0)
    centers = np.zeros((len(sizes), max(n_dims, 2)))
    centers[:, 0], centers[:, 1] = reach * np.cos(ranks * GOLDEN_ANGLE), reach * np.sin(ranks * GOLDEN_ANGLE)
    return centers[:, :n_dims], np.sqrt(shares) / 2
