"""Reads the HDF5 files of Cell Ranger and CellBender. They are stored cell by cell, so they are read in place."""

from functools import partial

import numpy as np

from ...errors import InputError, check_choice, option
from ...matrix.source import CsrSource, Source
from ..dataset import Dataset, FormatOptions, frame_of
from ..outline import Outline, count_feature_types, outline_matrix
from ..storage.containers import Container, Node, is_array
from ..storage.deferred import DeferredSource
from ..storage.hdf5 import compressed_source
from ..storage.hdf5_strings import read_text
from ..storage.spool import Spool, entry_rows
from .features import chosen_features, with_features

_RENAMED = {"id": "gene_ids", "feature_type": "feature_types"}


def matrix_groups(root: Node) -> dict[str, Node]:
    """Return the groups that hold a matrix: one since Cell Ranger 3, and before that one for each genome."""
    groups = {name: root[name] for name in sorted(root)}
    return {name: each for name, each in groups.items() if not is_array(each) and {"barcodes", "indptr"} <= set(each)}


def _shape(group: Node) -> tuple[int, int]:
    n_genes, n_cells = group["shape"][:].tolist()
    return n_cells, n_genes


def _features(name: str, group: Node) -> dict[str, np.ndarray]:
    if "features" not in group:
        ids = read_text(group["genes"])
        return {"name": read_text(group["gene_names"]), "gene_ids": ids, "genome": np.full(len(ids), name, object)}
    shape = group["features/name"].shape
    arrays = {key: each for key, each in group["features"].items() if is_array(each) and each.shape == shape}
    arrays.pop("_all_tag_keys", None)
    return {
        _RENAMED.get(key, key): read_text(each) if each.dtype.kind in "SO" else each[:] for key, each in arrays.items()
    }


def _join_genomes(name: str, sources: list[CsrSource], shape: tuple[int, int]) -> Source:
    spool, left = Spool(name, shape[0], sum(source.data.length for source in sources), sources[0].dtype), 0
    for source in sources:
        for first, block in source.blocks(np.arange(shape[0]), spool.dtype):
            spool.add(entry_rows(block, first), block.indices + np.uint32(left), block.data)
        left += source.shape[1]
    return spool.source(shape)


def read_tenx(container: Container, root: Node, options: FormatOptions) -> Dataset:
    name, groups = str(container.location), matrix_groups(root)
    if len(groups) > 1 and options.genome is not None:
        check_choice("genome", options.genome, groups)
        groups = {options.genome: groups[options.genome]}
    sources = [compressed_source(group, _shape(group)) for group in groups.values()]
    barcodes, *others = (group["barcodes"] for group in groups.values())
    source: Source = sources[0]
    if others:
        if not all(np.array_equal(barcodes[:], other[:]) for other in others):
            raise InputError(
                f"{name} has different cells for each genome. Choose one with {option('genome')}: {', '.join(groups)}."
            )
        shape = len(barcodes), sum(each.shape[1] for each in sources)
        source = DeferredSource(name, shape, source.dtype, True, partial(_join_genomes, name, sources, shape), False)
    features = [_features(*item) for item in groups.items()]
    columns = {key: np.concatenate([each[key] for each in features]) for key in features[0]}
    symbols = columns.pop("name")
    matrix, var = with_features(source, symbols, columns, chosen_features(name, columns, len(symbols), options))
    cells = container.stored_names(barcodes)
    return Dataset(name, matrix, cells, frame_of({}, len(cells)), var)


def outline_tenx(root: Node) -> Outline:
    groups = matrix_groups(root)
    matrices = {
        "X" if len(groups) == 1 else f"genome {name}": outline_matrix(group, "csr", _shape(group))
        for name, group in groups.items()
    }
    types = root.get("matrix/features/feature_type")
    return Outline("10x HDF5", matrices, others=count_feature_types(() if types is None else read_text(types)))
