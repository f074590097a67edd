"""Storing and reading a tree of clusters: its splits in `uns`, and each cell's leaf and levels in `obs`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from ...clustering.auto import Splits
from ...clustering.tree import LEVELS, Tree
from ...errors import InputError
from .clusters import Restriction, cluster_column
from .summaries import Symbols

LEAF = "_leaf"
COLUMNS = (*LEVELS, LEAF)  # the suffixes of a tree's columns in obs


def store_tree(
    adata: AnnData, key: str, splits: Splits, leaves: np.ndarray, genes: pd.Index, restriction: Restriction | None
) -> None:
    """Add the tree to `uns[key]` and its levels to `obs`. Cells outside a restriction get the leaf −1."""
    tree, table = splits.tree, {"strength": splits.tree.strengths, "evidence": splits.evidence}
    for side, name in enumerate(("left", "right")):
        table |= {name: tree.children[:, side], f"{name}_cells": tree.node_sizes()[tree.children[:, side]]}
        table[f"{name}_genes"] = np.array([", ".join(map(str, genes[pair[side]])) for pair in splits.markers], object)
    adata.uns[key] |= {"tree": table, "leaf_cells": tree.leaf_sizes, "n_clusters": {}}
    for suffix, strength in LEVELS.items():
        adata.uns[key]["n_clusters"][suffix.lstrip("_") or "default"] = n_clusters = tree.n_clusters_at(strength)
        labels = tree.cut(n_clusters)[leaves]
        adata.obs[key + suffix] = restriction.column(labels) if restriction else cluster_column(labels)
    column = np.full(adata.n_obs, -1, np.min_scalar_type(-tree.n_leaves))
    column[restriction.cells if restriction else slice(None)] = leaves
    adata.obs[key + LEAF] = column
    if restriction:
        adata.uns[key]["prefix"] = restriction.prefix


def has_tree(adata: AnnData, key: str) -> bool:
    return isinstance(adata.uns.get(key), Mapping) and "tree" in adata.uns[key]


def level_of(adata: AnnData, column: str) -> str | None:
    """If `column` is the coarse or fine level of a tree, return the key of that tree's clustering."""
    keys = (column.removesuffix(suffix) for suffix in LEVELS if suffix and column.endswith(suffix))
    return next((key for key in keys if has_tree(adata, key)), None)


def drop_tree(adata: AnnData, key: str) -> None:
    """Remove the extra columns of the tree of `obs[key]`, before that clustering is replaced."""
    for suffix in filter(None, COLUMNS) if has_tree(adata, key) else ():
        if key + suffix in adata.obs:
            del adata.obs[key + suffix]


@dataclass(frozen=True)
class StoredTree:
    """A tree read from an AnnData and checked against its cells, which may have been subset, sorted or renamed."""

    tree: Tree
    record: Mapping[str, Any]
    leaves: np.ndarray
    clusters: pd.Categorical  # the default level, as `obs` now has it

    @classmethod
    def of(cls, adata: AnnData, key: str) -> Self:
        again = "Run tl.leiden with resolution='auto'" + ("" if key == "leiden" else f" and key_added={key!r}")
        if not has_tree(adata, key):
            raise InputError(f"There is no tree of clusters in uns[{key!r}]. {again} first.")
        for column in (key, key + LEAF):
            if column not in adata.obs:
                raise InputError(f"The tree in uns[{key!r}] needs obs[{column!r}], which is gone. {again} again.")
        record = adata.uns[key]
        children = np.column_stack([record["tree"]["left"], record["tree"]["right"]]).astype(np.int64)
        tree = Tree(np.asarray(record["leaf_cells"]), children, np.asarray(record["tree"]["strength"]))
        found = cls(tree, record, adata.obs[key + LEAF].to_numpy(), pd.Categorical(adata.obs[key]))
        if not found._matches_obs():
            raise InputError(
                f"The clusters or the cells of obs[{key!r}] have changed since its tree was built. {again} again."
            )
        return found

    def _matches_obs(self) -> bool:
        """Whether the leaves in `obs` are valid, and the tree's default cut still matches the clusters."""
        lowest, leaves = -1 if "prefix" in self.record else 0, self.leaves
        if leaves.dtype.kind not in "iu" or not ((leaves >= lowest) & (leaves < self.tree.n_leaves)).all():
            return False
        inside = leaves >= 0
        if (np.bincount(leaves[inside], minlength=self.tree.n_leaves) > self.tree.leaf_sizes).any():
            return False
        names, codes = self.leaf_codes(), self.clusters.codes[inside]
        pairs = np.unique(np.c_[names, self.tree.cut(self.record["n_clusters"]["default"])][names >= 0], axis=0)
        one_to_one = all(len(np.unique(side)) == len(pairs) for side in pairs.T)
        return bool(one_to_one and (codes >= 0).all() and (names[leaves[inside]] == codes).all())

    def leaf_codes(self) -> np.ndarray:
        """Return each leaf's code in `clusters`, or −1 if none of its cells is left."""
        codes = np.full(self.tree.n_leaves + 1, -1, self.clusters.codes.dtype)
        codes[self.leaves] = self.clusters.codes
        return codes[:-1]

    def check_count(self, n_clusters: int) -> int:
        """Return `n_clusters` if the tree can be cut into that many, and raise otherwise."""
        fewest, most = self.tree.n_roots, self.tree.n_leaves
        if not pd.api.types.is_integer(n_clusters) or not fewest <= n_clusters <= most:
            raise InputError(
                f"n_clusters={n_clusters!r} must be a whole number from {fewest} to {most}, the finest level of the "
                "tree. For more, run tl.leiden with a high resolution or with restrict_to."
            )
        return int(n_clusters)

    def leaf_names(self) -> list[str | None]:
        """Return the name of each leaf's cluster, or None if none of its cells is left."""
        return [None if code < 0 else str(self.clusters.categories[code]) for code in self.leaf_codes()]

    def genes(self, symbols: Symbols) -> list[list[list[str]]]:
        """Return, for each split, the symbols of the marker genes of its left and of its right side."""
        pairs = zip(self.record["tree"]["left_genes"], self.record["tree"]["right_genes"], strict=True)
        return [[symbols.of(filter(None, side.split(", "))) for side in pair] for pair in pairs]

    def column(self, n_clusters: int) -> pd.Categorical:
        """Return the labels of a cut. The whole tree is cut, so subsetting the cells changes no label."""
        labels = self.tree.cut(n_clusters)[self.leaves]
        if "prefix" not in self.record:
            return cluster_column(labels).remove_unused_categories()
        parts = pd.Index([f"{self.record['prefix']}{number}" for number in range(n_clusters)], dtype=object)
        column = self.clusters.set_categories(self.clusters.categories.astype(object).append(parts).unique())
        codes = np.where(self.leaves >= 0, column.categories.get_indexer(parts)[labels], column.codes)
        return pd.Categorical.from_codes(codes, column.categories).remove_unused_categories()
