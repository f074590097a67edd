"""Spectral initialisation of the layout: Laplacian eigenvectors of a coarsened graph, smoothed on the full one."""

import numpy as np
import scipy.sparse as sp

from ..engine.jit import kernel
from ..engine.threads import thread_map

REGIONS = 512
SMOOTHING_PASSES = 16
GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))


def spectral_start(graph: sp.csr_matrix, n_dims: int, seed: int = 0) -> np.ndarray:
    """Return initial coordinates for a symmetric CSR graph. Its components lie on a spiral, the largest inmost."""
    from scipy.sparse.csgraph import connected_components

    n_nodes, rng = graph.shape[0], np.random.default_rng(seed)
    seeds = rng.choice(n_nodes, min(REGIONS, n_nodes), replace=False)
    regions, links = _grow_regions(graph.indptr, graph.indices, graph.data, seeds)
    n_linked, linked = connected_components(links > 0, directed=False)
    components = np.r_[linked, n_linked + np.arange(regions.max() + 1 - len(seeds))]

    places = np.zeros((len(components), n_dims))
    for component in np.flatnonzero(np.bincount(linked) > 1):
        members = np.flatnonzero(linked == component)
        axes = _eigenvectors(links[np.ix_(members, members)], n_dims)
        places[members, : axes.shape[1]] = axes
    centers, radii = _spiral(np.bincount(components, np.bincount(regions)), n_dims)
    places = centers[components] + radii[components, None] * places
    strengths, blur = graph @ np.ones(n_nodes, np.float32), 0.1 * radii[components].astype(np.float32)[regions]
    noises = rng.spawn(n_dims)

    def smoothed(dim: int) -> np.ndarray:
        axis = places[:, dim].astype(np.float32)[regions] + blur * noises[dim].standard_normal(n_nodes, np.float32)
        for _ in range(SMOOTHING_PASSES):
            np.divide(graph @ axis, strengths, out=axis, where=strengths > 0)
        return axis

    return np.column_stack(thread_map(smoothed, range(n_dims)))


def _eigenvectors(links: np.ndarray, count: int) -> np.ndarray:
    """Return the leading non-constant eigenvectors of a connected graph's random walk, each scaled to [−1, 1]."""
    from scipy.linalg import eigh

    size, roots = len(links), np.sqrt(links.sum(axis=1))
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


@kernel
def _grow_regions(
    indptr: np.ndarray, neighbors: np.ndarray, weights: np.ndarray, seeds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Grow regions from all seeds by breadth-first search. Return each node's region, and the weights between them.

    A component without a seed becomes one more region.
    """
    n_nodes, n_seeds = len(indptr) - 1, len(seeds)
    regions, queue = np.full(n_nodes, -1, np.int32), np.empty(n_nodes, np.uint32)
    links = np.zeros((n_seeds, n_seeds))
    for region in range(n_seeds):
        regions[seeds[region]], queue[region] = region, seeds[region]
    n_queued, n_regions, unseen = n_seeds, n_seeds, 0
    for position in range(n_nodes):
        if position == n_queued:
            while regions[unseen] >= 0:
                unseen += 1
            regions[unseen], queue[n_queued] = n_regions, unseen
            n_regions, n_queued = n_regions + 1, n_queued + 1
        node = queue[position]
        region = regions[node]
        for edge in range(np.uint64(indptr[node]), np.uint64(indptr[node + 1])):
            other = np.uint32(neighbors[edge])
            if regions[other] < 0:
                regions[other], queue[n_queued] = region, other
                n_queued += 1
            if max(region, regions[other]) < n_seeds:
                links[region, regions[other]] += weights[edge]
    return regions, links + links.T
