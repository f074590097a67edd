"""The data behind the report's picture of the cells: a sample to interact with, and images of all of them."""

from base64 import b64encode
from contextlib import suppress
from io import BytesIO
from typing import Any

import numpy as np

from ..adapter.records.trees import StoredTree
from ..adapter.values.matrices import embedding_of
from ..clustering.tree import Tree
from ..drawing.colors import MISSING, as_rgb, palette
from ..drawing.raster import View, balanced_sample, category_channels, dot_width, label_places, picture
from ..engine import budget
from ..engine.threads import thread_map
from ..errors import InputError
from ..qc.measures import MEASURES, Measure
from ..stats.moments import Groups
from .encoding import numbers, packed, packed_points
from .finished_run import FinishedRun, Grouping

PIXELS = 900
PIXEL_BYTES, CELL_BYTES = 100, 150  # to draw an image; that a finished run holds beside it
DRAWN_CELLS, RUN_LENGTH = 20_000, 100
MOST_COLORINGS, MOST_IMAGES = 8, 4
IMAGE_BYTES = 1_400_000  # of all the images together
EMBEDDINGS = {"X_umap": "UMAP", "X_pca_harmony": "corrected principal components", "X_pca": "principal components"}


def evenly_drawn(n_cells: int) -> np.ndarray:
    """Return the cells that are drawn whatever the groups turn out to be. Rare groups add a few of their own."""
    return balanced_sample([], n_cells, DRAWN_CELLS, RUN_LENGTH)


def _colorings(run: FinishedRun) -> list[Grouping]:
    """Return the columns that the picture can be coloured by. The clusters are first."""
    keys = [run.clusters.key if run.clusters else None, run.metrics["labels"], *(each.key for each in run.design)]
    return [each for key in dict.fromkeys([*keys, *run.clusterings]) if (each := run.grouping(key))][:MOST_COLORINGS]


def _tree_of(run: FinishedRun) -> StoredTree | None:
    if run.clusters and run.clusters.count == run.clusters.n_groups:
        with suppress(InputError):  # it has no tree, or a later step has changed its clusters
            return StoredTree.of(run.adata, run.clusters.key)
    return None


def _heirs(tree: Tree) -> np.ndarray:
    """Return each node's largest leaf, by way of its larger child. The node takes that leaf's colour and place."""
    sizes = tree.node_sizes()
    heirs = np.arange(len(sizes))
    for node, children in enumerate(tree.children, tree.n_leaves):
        heirs[node] = heirs[children[sizes[children].argmax()]]
    return heirs


def _jpeg(rgba: np.ndarray) -> str:
    from PIL import Image  # small runs have no image

    page = Image.new("RGB", rgba.shape[:2], "white")
    page.paste(cells := Image.fromarray(rgba), mask=cells)
    page.save(file := BytesIO(), "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}"


class Picture:
    """The cells that the page draws one by one: all of them, or a sample that includes every group."""

    def __init__(self, run: FinishedRun) -> None:
        self.run, self.colorings, self.tree = run, _colorings(run), _tree_of(run)
        codings = [each.codes for each in self.colorings] + ([self.tree.leaves] if self.tree else [])
        self.cells = balanced_sample(codings, run.adata.n_obs, DRAWN_CELLS, RUN_LENGTH)

    def data(self) -> dict[str, Any] | None:
        """Return the data of scripts/explorer.js, or None if the run made no embedding."""
        adata = self.run.adata
        widths = {key: adata.obsm[key].shape[1] for key in EMBEDDINGS if key in adata.obsm}
        flat, deep = (next((key for key, width in widths.items() if width >= least), None) for least in (2, 3))
        if flat is None:
            return None
        view = View.of(embedding_of(adata, flat), (0, 1))
        points = view.unit(view.at(self.cells))
        colorings = [self._coloring(each, points) for each in self.colorings]
        room = IMAGE_BYTES
        for coloring, image in zip(colorings, self._images(view), strict=False):
            if (room := room - len(image)) >= 0:
                coloring["image"] = image
        return {
            "flat": EMBEDDINGS[flat],
            "deep": deep and EMBEDDINGS[deep],
            "cells": adata.n_obs,
            "drawn": len(self.cells),
            "points": packed_points(points),
            "space": deep and self._space(deep),
            "colorings": colorings,
            "measures": [self._measure(each, column) for each in MEASURES if (column := each.column_in(adata.obs))],
            "tree": self.tree and self._tree(self.tree, points),
        }

    def _coloring(self, grouping: Grouping, points: np.ndarray) -> dict[str, Any]:
        codes = grouping.codes[self.cells]
        # Batches and donors should overlap everywhere, so a name on the picture would mark no place of theirs.
        places = {} if any(each is grouping for each in self.run.design) else label_places(points, codes)
        groups = [
            {"name": name, "color": color, "cells": int(cells), "place": numbers(places.get(code, []))}
            for code, (name, color, cells) in enumerate(
                zip(grouping.names, grouping.colors, grouping.cells, strict=True)
            )
        ]
        for group in groups if grouping is self.run.clusters and self.run.markers else ():
            if group["name"] in (markers := self.run.markers["names"]).dtype.names:
                group["note"] = ", ".join(self.run.symbols.of(markers[group["name"]][:3]))
        return {"key": grouping.key, "groups": groups, "codes": packed(codes, "<i2")}

    def _images(self, view: View) -> list[str]:
        def image(grouping: Grouping) -> str:
            sums = view.binned(category_channels(grouping.codes, as_rgb([*grouping.colors, MISSING])), side)
            return _jpeg(picture(sums, dot_width(n_cells, side)))

        if (n_cells := self.run.adata.n_obs) == len(self.cells):
            return []
        side = PIXELS if budget.fits(PIXEL_BYTES * PIXELS**2 + CELL_BYTES * n_cells, 0.5) else PIXELS // 2
        return thread_map(image, self.colorings[:MOST_IMAGES], task_bytes=PIXEL_BYTES * side**2)

    def _space(self, key: str) -> str:
        space = self.run.embedding_at(key, self.cells)[:, :3]
        space = space - space.mean(axis=0)
        radius = np.percentile(np.linalg.norm(space, axis=1), 99.9) or 1
        return packed_points(0.5 + space.T / (8 * radius))

    def _measure(self, measure: Measure, column: str) -> dict[str, Any]:
        """Return 255 levels between the outer half-percents of the drawn cells, and 255 for a missing value."""
        values = np.asarray(self.run.adata.obs[column].array[self.cells], float)
        values = np.log1p(values.clip(0)) if measure.log else values
        known = np.isfinite(values)
        ends = np.percentile(values[known], [0.5, 99.5]) if known.any() else np.zeros(2)
        levels = np.where(known, 254 * ((values - ends[0]) / (np.ptp(ends) or 1)).clip(0, 1), 255).round()
        limits = np.expm1(ends).round() if measure.log else ends
        return {"name": measure.name, "log": measure.log, "range": numbers(limits), "levels": packed(levels, "u1")}

    def _tree(self, stored: StoredTree, points: np.ndarray) -> dict[str, Any]:
        """Return the data of scripts/tree.js. A cluster's largest part keeps its colour at every finer level."""
        tree, clusters, leaves = stored.tree, self.colorings[0], stored.leaves[self.cells]
        heirs, places = _heirs(tree), label_places(points, leaves)
        code_of = {name: code for code, name in enumerate(clusters.names)}
        codes = [-1 if name is None else code_of[name] for name in stored.leaf_names()]
        tops = tree.tops(stored.record["n_clusters"]["default"])
        colors = {heirs[top]: clusters.colors[code] for top, code in zip(tops, codes, strict=True) if code >= 0}
        spare = iter(palette(clusters.count + tree.n_leaves)[clusters.count :])
        for leaf in [*heirs[tree.children[::-1].ravel()], *range(tree.n_leaves)]:  # the strongest splits first
            colors[leaf] = colors.get(leaf) or next(spare)
        return {
            "children": tree.children.tolist(),
            "strengths": numbers(tree.strengths),
            "genes": stored.genes(self.run.symbols),
            "sizes": tree.node_sizes().tolist(),
            "colors": [colors[leaf] for leaf in heirs],
            "places": [numbers(places.get(leaf, [])) for leaf in heirs],
            "leafCells": Groups(stored.leaves, tree.n_leaves).sizes().tolist(),
            "leafClusters": codes,
            "leaves": packed(leaves, "<i2"),
            "levels": {name: int(count) for name, count in stored.record["n_clusters"].items()},
            "prefix": stored.record.get("prefix", ""),
        }
