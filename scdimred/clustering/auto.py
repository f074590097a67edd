"""Clustering without a resolution: over-cluster the graph into pieces, and merge those into a tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ..engine import budget
from ..matrix.matrix import Matrix
from ..matrix.row_arrays import Embedding
from ..partitions.adjacency import Adjacency, look_up
from ..partitions.storage import SharedArray
from ..stats.grouped import cross_table, crossed
from ..stats.moments import Groups
from .batches import balanced_sample, parts_own_type
from .borders import border_weights, redraw_borders
from .leiden import leiden_each
from .likeness import WEIGHTS, Features, chance_of_one_type, embedding_features, marker_features, tile_bytes
from .partitioned_levels import label_strengths
from .profiles import GeneProfiles, GeneTest, Profiles, embedding_profiles, gap_evidence
from .sizes import renumber_by_size
from .tree import LEVELS, Tree, average_linkage

RESOLUTIONS = 2.0, 10.0  # bounds on √n / 100, with which pieces grow in both number and size
MOST_PIECES = 1024  # only the largest are merged; the rest are fragments of a disconnected graph, and stay roots
MOST_DETECTED = 0.98  # if a larger share of the values is non-zero, genes are not treated as on or off
PLAIN_EVIDENCE = 3.0  # groups with more evidence are split at the fine level, however alike their markers
BYTES_PER_GENE, BYTES_PER_PAIR = 200, 64  # for the profiles of one split; for the features of a pair of pieces
OVERALL_SCORE = 1.25  # threshold for the root mean square of all genes' scores, which is up to 1 for noise
N_MARKERS = 5


@dataclass(frozen=True)
class Pieces:
    """An over-clustering of a graph, with gene and embedding profiles of the `joinable` pieces."""

    labels: np.ndarray
    joinable: np.ndarray
    graph: Adjacency
    genes: GeneProfiles | None
    places: Profiles
    batch_counts: list[np.ndarray]  # joinable pieces × batches, for each corrected column

    @classmethod
    def of(
        cls,
        graph: Adjacency,
        embedding: Embedding,
        expression: Matrix | None,
        n_iterations: int,
        seed: int,
        corrected: Sequence[Groups] = (),
    ) -> Self:
        """Over-cluster a graph and profile the pieces. `expression` holds normalised counts.

        `corrected` gives the nodes' batches, for each column whose effect was removed before the graph was built.
        """
        resolution = float(np.clip(np.sqrt(graph.n_nodes) / 100, *RESOLUTIONS))
        (labels,) = leiden_each(graph, [resolution], n_iterations=n_iterations, seed=seed)
        joinable, groups = _largest(graph, labels)
        width = expression.shape[1] if expression else 0
        budget.require(
            comparing_bytes(groups.count, width, embedding.shape[1]),
            f"Comparing {groups.count} clusters in {width:,} genes and {embedding.shape[1]} dimensions",
        )
        moved = redraw_borders(graph, embedding, groups)
        np.copyto(labels, look_up(joinable, moved), where=moved >= 0)
        del moved, groups
        joinable, groups = _largest(graph, labels)
        profiled = balanced_sample(groups, crossed(list(corrected))[0], seed) if corrected else groups
        genes = GeneProfiles.of(expression, profiled) if expression else None
        batch_counts = [cross_table(groups, batches) for batches in corrected]
        return cls(labels, joinable, graph, genes, embedding_profiles(embedding, groups), batch_counts)

    @property
    def rule(self) -> str:
        """The kind of features that pieces are compared by: a key of `WEIGHTS`."""
        return "markers" if self.genes and self.genes.share_detected < MOST_DETECTED else "embedding"

    @cached_property
    def likeness(self) -> np.ndarray:
        """For each pair of joinable pieces, the probability that they are the same cell type."""
        return chance_of_one_type(self.features(self.rule), WEIGHTS[self.rule])

    def features(self, rule: str) -> Features:
        if rule == "markers" and self.genes:
            return marker_features(self.genes)
        between, strengths = border_weights(self.graph, _among(self.joinable, self.labels))
        return embedding_features(self.places, between, strengths + 1e-12)


def comparing_bytes(n_pieces: int, n_genes: int, n_dims: int) -> int:
    """Return the memory that joining pieces takes, beside the tables of pieces × genes, which can go to scratch."""
    return n_pieces * (48 * n_dims**2 + BYTES_PER_PAIR * n_pieces) + BYTES_PER_GENE * n_genes + tile_bytes(n_genes)


def _largest(graph: Adjacency, labels: np.ndarray) -> tuple[np.ndarray, Groups]:
    """Renumber the pieces by size, in place. Return those that can be joined, and their cells."""
    n_pieces = len(renumber_by_size(labels))
    has_edges = label_strengths(graph, SharedArray.of(graph.to_nodes(labels), np.int32), n_pieces) > 0
    joinable = np.flatnonzero(has_edges if has_edges.any() else [True])[:MOST_PIECES].astype(np.int32)
    return joinable, _among(joinable, labels)


def _among(joinable: np.ndarray, labels: np.ndarray) -> Groups:
    codes = np.full(labels.max() + 1, -1, np.int32)
    codes[joinable] = np.arange(len(joinable))
    return Groups(look_up(codes, labels), len(joinable))


@dataclass(frozen=True)
class Splits:
    """A tree with, for each split, the `evidence` that its two sides differ and the marker genes of each."""

    tree: Tree
    evidence: np.ndarray
    markers: list[tuple[np.ndarray, np.ndarray]]


def join_pieces(pieces: Pieces, leaf_sizes: np.ndarray) -> Splits:
    """Merge the pieces into a tree by average linkage.

    A split's strength is the probability that two cells, one from each side, differ in type; 0 if it may be noise.
    """
    sizes, n_joined = pieces.places.sizes, len(pieces.joinable)
    children, strengths = average_linkage(1 - pieces.likeness, sizes)

    evidence, markers = np.zeros(len(children)), [(np.empty(0, int), np.empty(0, int))] * len(children)
    if pieces.genes:
        test = GeneTest(pieces.genes)
        for split, sides in enumerate(map(test.prepared, pieces.genes.pairs(children))):
            scores = test.scores(sides[:1], sides[1:])[0]
            overall = np.sqrt(np.square(scores).mean()) / OVERALL_SCORE  # in a small panel no gene need stand out
            evidence[split] = max(test.evidence(sides[:1], sides[1:])[0], overall)
            markers[split] = _markers(scores, sides.means)
    if pieces.rule == "embedding":
        evidence = gap_evidence(pieces.places.joined(children), children)

    for counts in pieces.batch_counts:
        raised = parts_own_type(counts, children) & (strengths >= LEVELS["_fine"])
        strengths = np.where(raised, np.maximum(strengths, LEVELS[""]), strengths)

    heights = np.zeros(n_joined + len(children))
    for split, pair in enumerate(children):
        below = heights[pair].max()
        if below or evidence[split] > 1:  # every ancestor of a real split is kept too
            least = LEVELS["_fine"] if evidence[split] > PLAIN_EVIDENCE else 0
            heights[n_joined + split] = max(strengths[split], least, below)
    order = np.argsort(heights[n_joined:], kind="stable")
    nodes = np.append(pieces.joinable, len(leaf_sizes) + np.argsort(order))
    tree = Tree(leaf_sizes, nodes[children[order]], heights[n_joined:][order])
    return Splits(tree, evidence[order], [markers[split] for split in order])


def _markers(scores: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the top genes of each side. Those that both sides express, such as ribosomal genes, count for less."""
    scores = scores * (1 - means.min(axis=0) / means.max(axis=0).clip(1e-12))
    order = np.argsort(scores, kind="stable")
    higher, lower = order[::-1][:N_MARKERS], order[:N_MARKERS]
    return higher[scores[higher] > 0], lower[scores[lower] < 0]
