"""The stored form of a Matrix in results and checkpoints: all but its source, as plain values and arrays."""

from dataclasses import fields
from typing import Any

import numpy as np

from .matrix import Matrix
from .source import Source
from .transforms import TRANSFORMS


def recipe_of(matrix: Matrix, with_tokens: bool = False) -> dict[str, Any]:
    """Return the stored form. Tokens are the keys of cached statistics, so they are needed only beside those."""
    transforms = [
        {"kind": type(each).__name__}
        | {field.name: getattr(each, field.name) for field in fields(each) if with_tokens or field.name != "token"}
        for each in matrix.transforms
    ]
    kept = {"rows": matrix.rows, "genes": matrix.genes, "of": matrix.source.shape}
    return kept | {"dtype": matrix.dtype.name, "values": matrix.values, "transforms": transforms}


def are_positions(index: object, length: int) -> bool:
    if isinstance(index, range):
        return index.step == 1 and (not index or 0 <= index.start < index.stop <= length)
    if not isinstance(index, np.ndarray) or index.ndim != 1 or index.dtype.kind not in "iu":
        return False
    return not len(index) or 0 <= index.min() <= index.max() < length


def matrix_from(recipe: dict[str, Any], source: Source) -> Matrix:
    """Rebuild a Matrix and check its arrays, which kernels trust. Raises KeyError, TypeError or ValueError."""
    if unknown := {each["kind"] for each in recipe["transforms"]} - TRANSFORMS.keys():
        raise ValueError(f"this version has no transform called {unknown.pop()!r}")
    transforms = tuple(
        TRANSFORMS[each["kind"]](**{key: value for key, value in each.items() if key != "kind"})
        for each in recipe["transforms"]
    )
    matrix = Matrix(source, recipe["rows"], recipe["genes"], np.dtype(recipe["dtype"]), transforms, recipe["values"])
    genes = matrix.gene_numbers()
    if (
        tuple(recipe["of"]) != source.shape
        or matrix.dtype.kind not in "biuf"
        or not all(map(are_positions, (matrix.rows, genes), source.shape))
        or len(np.unique(genes)) != len(genes)
        or not all(each.fits(matrix.shape) for each in transforms)
    ):
        raise ValueError(f"its cells and genes do not fit {source.name}")
    return matrix
