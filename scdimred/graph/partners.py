"""The neighbours that attract each node in the epochs of a layout, drawn once from its edges by weight.

An epoch then reads one number for each pull, and not every edge. The table covers a few epochs, and is used in turn.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Self

import numpy as np

from ..clustering.levels import Level
from ..engine.jit import empty, kernel
from ..engine.threads import thread_map
from ..partitions.adjacency import Adjacency, Partition, slices_of
from ..partitions.storage import Parts

TILE = 256  # nodes that step together; a partition is a whole number of tiles
MOST_STEPS = 32
FEWEST_EPOCHS, SMALL_TABLE = 8, 2**21  # a small graph gets as many epochs as fill this many entries
NOBODY = 2**32 - 1
GOLDEN = 0.6180339887498949  # in the order of its multiples, any run of epochs samples the edges evenly


@dataclass(frozen=True, eq=False)
class Partners:
    """For each partition, a table of epochs × tiles × steps × TILE, and the length of each node's steps."""

    bounds: np.ndarray
    parts: Parts

    @classmethod
    def of(cls, graph: Adjacency, n_epochs: int, seed: int) -> Self:
        # UMAP visits a node in proportion to its strength, which scales pull and push alike and so does not change
        # where it comes to rest. Here all nodes take the mean number of steps, and the weaker ones take shorter steps.
        totals, maxima = zip(*graph.map(_total_and_heaviest), strict=True)
        heaviest = max(maxima) or 1.0
        n_steps = int(np.clip(np.rint(sum(totals) / graph.n_nodes / heaviest), 1, MOST_STEPS))
        period = max(min(SMALL_TABLE // (graph.n_nodes * n_steps), n_epochs), FEWEST_EPOCHS)
        parts = Parts(len(graph.parts), 4 * graph.n_nodes * (period * n_steps + 1), graph.n_nodes)
        draw = partial(_draw, period, n_steps, heaviest, seed, parts)
        graph.map(draw, label="Drawing neighbours", per_edge=8 + 4 * period * n_steps * graph.n_nodes / graph.n_edges)
        return cls(graph.bounds, parts)

    def at(self, epoch: int, nodes: slice) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield runs of these nodes, which start on a tile, each with its table for an epoch and its paces."""
        first, last = np.searchsorted(self.bounds, [nodes.start + 1, nodes.stop]).tolist()
        for number, part in enumerate(slices_of(self.bounds[first - 1 : last + 1]), first - 1):
            start, stop = max(nodes.start - part.start, 0), min(nodes.stop, part.stop) - part.start
            table, paces = self.parts[number]
            tiles = table[epoch % len(table), start // TILE : ceil(stop / TILE)]
            yield slice(part.start + start, part.start + stop), tiles, paces[start:stop]


def _total_and_heaviest(part: Partition) -> tuple[float, float]:
    return float(Level.of(part.edges).strengths.sum()), float(part.edges.data.max(initial=0))


def _draw(period: int, n_steps: int, heaviest: float, seed: int, parts: Parts, part: Partition) -> None:
    level = Level.of(part.edges)
    n_nodes, rng = len(level.strengths), np.random.default_rng([seed, 2, part.number])
    table, phases = np.empty((period, ceil(n_nodes / TILE), n_steps, TILE), np.uint32), rng.random(n_nodes, np.float32)
    turns = np.argsort(np.argsort(np.arange(period) * GOLDEN % 1)).astype(np.float32) / period
    starts = rng.integers(n_steps, size=table.shape[1] * TILE, dtype=np.uint8)

    def choose(epoch: int) -> None:
        first_steps = (starts + np.uint8(epoch % n_steps)) % np.uint8(n_steps)
        _choose(*level, part.nodes.start, phases, turns[epoch], first_steps, table[epoch])

    thread_map(choose, range(period))
    parts[part.number] = table, np.minimum(level.strengths / (heaviest * n_steps), 1).astype(np.float32)


@kernel
def _choose(
    starts: np.ndarray,
    stops: np.ndarray,
    neighbors: np.ndarray,
    weights: np.ndarray,
    strengths: np.ndarray,
    first: int,
    phases: np.ndarray,
    turn: np.float32,
    first_steps: np.ndarray,
    table: np.ndarray,
) -> None:
    """Choose the neighbour that attracts each node at each step, by systematic sampling of its edges by weight.

    The last pull moves a node most, and its edges are sorted. So each node begins at its own one of `first_steps`, or
    all would drift towards the higher numbers, and tear the layout where those jump.
    """
    n_steps = table.shape[1]
    partners = empty((n_steps + 1, TILE), np.uint32)  # the last row takes what lies past the last step
    for tile in range(len(table)):
        partners.fill(NOBODY)
        for lane in range(min(TILE, len(starts) - tile * TILE)):
            node = np.uint64(tile * TILE + lane)
            partners[0, lane] = first + tile * TILE + lane
            along, stretch = phases[node] + turn, np.float32(n_steps / max(strengths[node], 1e-30))
            along -= np.floor(along)
            for edge in range(starts[node], stops[node]):
                partners[np.uint32(min(int(along), n_steps)), lane] = neighbors[edge]
                along += stretch * weights[edge]
        for step in range(n_steps):
            for lane in range(TILE):
                if step and partners[step, lane] == NOBODY:  # a heavy edge gets several steps
                    partners[step, lane] = partners[step - 1, lane]
                place = step + first_steps[tile * TILE + lane]
                table[tile, np.uint64(place - n_steps * (place >= n_steps)), lane] = partners[step, lane]
