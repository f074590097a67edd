"""Chooses the granularity of a clustering without labels: cut the graph too finely, then join what is alike."""

from functools import partial
from math import sqrt

import numpy as np

from ..engine import budget
from ..engine.threads import thread_map
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from ..stats.moments import add_powers
from .leiden import Level, aggregate, leiden_each
from .merging import Moments, merge_alike
from .sizes import renumber_by_size

MIN_MEAN_SIZE = 100  # cells a community, above resolution 1: smaller pieces have ragged borders and chance markers
CLUSTER_COST = 0.25  # islands: a finer cut wins if over a quarter of the clusters that it adds stand apart
MAX_COMMUNITIES = 1024  # the largest ones; past these are only scraps of a disconnected graph, which stay as they are
COVARIANCE_CELLS = 4096


def choose_clusters(
    graph: Level, embedding: np.ndarray, expression: Matrix | None, *, n_iterations: int = 2, seed: int = 0
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each cell's cluster, and the sweep that it was chosen from. `expression` holds logged values."""
    n_cells = len(embedding)
    finest = max(4.0, sqrt(n_cells) / 100)  # the pieces grow in number and in size together
    resolutions = np.round([0.5, 1.0, sqrt(finest), finest], 1)
    cuts = leiden_each(graph, resolutions.tolist(), n_iterations=n_iterations, seed=seed)
    for labels in cuts:
        renumber_by_size(labels)
    n_communities = np.array([labels.max() + 1 for labels in cuts])
    counts = np.minimum(n_communities, MAX_COMMUNITIES)
    budget.require(
        24 * counts.max() * embedding.shape[1] ** 2, f"Comparing clusters in {embedding.shape[1]} dimensions"
    )
    genes = [None] * len(cuts) if expression is None else _gene_moments(expression, cuts, counts)

    def merged(number: int) -> tuple[np.ndarray, int]:
        labels, count = cuts[number], counts[number]
        clusters = np.arange(n_communities[number])
        clusters[:count], n_islands = merge_alike(
            _touching(graph, labels, count), _embedding_moments(embedding, labels, count), genes[number]
        )
        return np.unique(clusters, return_inverse=True)[1].astype(np.int32)[labels], n_islands

    alternatives, n_islands = zip(*thread_map(merged, range(len(cuts))), strict=True)
    n_clusters = np.array([labels.max() + 1 for labels in alternatives])
    criterion = np.array(n_islands) - CLUSTER_COST * n_clusters
    # Below resolution 1 a community may mix types, which no joining can undo.
    eligible = (resolutions == 1) | ((resolutions > 1) & (n_cells >= MIN_MEAN_SIZE * n_communities))
    chosen = int(np.where(eligible, criterion, -np.inf).argmax())
    return alternatives[chosen], {
        "resolution": resolutions,
        "n_communities": n_communities,
        "n_clusters": n_clusters,
        "n_islands": np.array(n_islands),
        "criterion": criterion,
        "eligible": eligible,
        "chosen": np.arange(len(cuts)) == chosen,
    }


def _touching(graph: Level, labels: np.ndarray, count: int) -> np.ndarray:
    merged, touching = aggregate(graph, labels), np.zeros((count, count), bool)
    for community in range(count):
        others = merged.neighbors[merged.starts[community] : merged.stops[community]]
        touching[community, others[others < count]] = True
    return touching


def _embedding_moments(embedding: np.ndarray, labels: np.ndarray, count: int) -> Moments:
    sizes, n_dims = np.bincount(labels)[:count], embedding.shape[1]
    found = Moments(sizes.astype(float), np.empty((count, n_dims)), np.empty((count, n_dims, n_dims)))
    by_community = np.argsort(np.minimum(labels, count).astype(np.uint16), kind="stable")
    for community, members in enumerate(np.split(by_community, np.cumsum(sizes))[:count]):
        points = embedding[members[:: -(-len(members) // COVARIANCE_CELLS)]].astype(float)
        found.means[community] = points.mean(axis=0)
        points -= found.means[community]
        found.spreads[community] = points.T @ points / len(points)
    return found


def _gene_moments(expression: Matrix, cuts: list[np.ndarray], counts: np.ndarray) -> list[Moments]:
    """For every cut in one pass."""
    tables = scan(
        expression,
        partial(_power_sums, counts),
        per_cell=cuts,
        label="Comparing clusters",
        partial_bytes=16 * counts.sum() * expression.shape[1],
    )
    found = []
    for labels, table in zip(cuts, tables, strict=True):
        sizes = np.bincount(labels)[: len(table)].astype(float)
        means, squares = (table[..., power] / sizes[:, None] for power in range(2))
        found.append(Moments(sizes, means, np.maximum(squares - means**2, 0)))
    return found


def _power_sums(counts: np.ndarray, part: Matrix, *cuts: np.ndarray) -> tuple[np.ndarray, ...]:
    tables = tuple(np.zeros((count, part.shape[1], 2)) for count in counts)
    for rows, block in part.blocks():
        for labels, table in zip(cuts, tables, strict=True):
            add_powers(*block, np.where(labels[rows] < len(table), labels[rows], np.int64(-1)), table, None)
    return tables
