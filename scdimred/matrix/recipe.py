"""A Matrix without its source, as plain values, ranges and arrays. Results and checkpoints both store it so."""

from dataclasses import fields
from typing import Any

import numpy as np

from .matrix import Matrix
from .source import Source
from .transforms import Transform


def recipe_of(matrix: Matrix, with_tokens: bool = False) -> dict[str, Any]:
    """The transforms' tokens are needed only where its cached statistics, which are filed under them, are kept too."""
    transforms = [
        {"kind": type(each).__name__}
        | {field.name: getattr(each, field.name) for field in fields(each) if with_tokens or field.name != "token"}
        for each in matrix.transforms
    ]
    kept = {"rows": matrix.rows, "genes": matrix.genes, "of": matrix.source.shape}
    return kept | {"dtype": matrix.dtype.name, "values": matrix.values, "transforms": transforms}


def are_positions(index: Any, length: int) -> bool:
    if isinstance(index, range):
        return index.step == 1 and (not index or 0 <= index.start < index.stop <= length)
    is_vector = isinstance(index, np.ndarray) and index.ndim == 1 and index.dtype.kind in "iu"
    return is_vector and (not len(index) or 0 <= index.min() <= index.max() < length)


def matrix_from(recipe: dict[str, Any], source: Source) -> Matrix:
    """Kernels trust a Matrix's arrays, so they are checked here. Raises KeyError, TypeError or ValueError."""
    kinds = {kind.__name__: kind for kind in Transform.__subclasses__()}
    transforms = tuple(
        kinds[each["kind"]](**{key: value for key, value in each.items() if key != "kind"})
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
