"""Make a huge store out of a small one by repeating its cells, on almost no disk.

    python benchmarks/tile_store.py small.zarr huge.zarr --cells 63500000

The files of X are hard-linked again and again, so a reader decodes every value, but from the page cache: this
measures compute and memory, not the disk. The repeated rows are the first `uns["tile_cells"]` of the result, which
gives every statistic a known answer. Each cell has exact twins, so neighbours found on it mean nothing.
The input is a zarr v3 store with a CSR X, on the same file system as the output.
"""

import argparse
import json
import math
import os
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import zarr

from scdimred.io.write.atomic import atomic_output
from scdimred.io.write.elements import Frame, Streamed, encoding, write_element, write_rows
from scdimred.io.write.zarr_sink import ZarrSink


def file_length(array):
    return (array.shards or array.chunks)[0]


def link_array(source, target, n_files, repeats, length):
    metadata = json.loads((source / "zarr.json").read_text())
    (target / "c").mkdir(parents=True)
    (target / "zarr.json").write_text(json.dumps(metadata | {"shape": [length]}))
    for number in range(n_files * repeats):
        os.link(source / "c" / str(number % n_files), target / "c" / str(number))


def generated(length, dtype, values_at, kind="array"):
    def rows_at(rows):
        return values_at(np.arange(rows.start, rows.stop))

    return Streamed(partial(write_rows, shape=(length,), dtype=np.dtype(dtype), rows_at=rows_at, kind=kind))


def tile(small, huge, cells):
    """Returns the cells of the tile, its repeats, and the non-zeros of the result."""
    source = zarr.open_group(small, mode="r")
    arrays = {name: source["X"][name] for name in ("data", "indices")}
    unit = math.lcm(*map(file_length, arrays.values()))
    nnz = arrays["data"].shape[0] // unit * unit
    if nnz == 0:
        raise SystemExit("X must fill at least one whole file.")
    starts = source["X/indptr"][:].astype(np.int64)
    starts = starts[starts < nnz]  # the tile's last cell is cut where its last whole file ends
    n, repeats = len(starts), math.ceil(cells / len(starts))
    labels = ad.io.read_elem(source["obs"]).select_dtypes("category").iloc[:n]
    obs = pd.DataFrame(
        {name: column.array[np.tile(np.arange(n, dtype="i4"), repeats)] for name, column in labels.items()}
    )
    names = generated(n * repeats, object, lambda rows: rows.astype("T").astype(object), "string-array")
    offsets = generated(n * repeats + 1, np.int64, lambda rows: rows // n * nnz + starts[rows % n])

    with atomic_output(huge, inputs=[small]) as work:
        sink = ZarrSink(work)
        write_element(sink, "var", var := ad.io.read_elem(source["var"]))
        write_element(sink, "uns", {"tile_cells": n})
        write_element(sink, "obs", Frame(obs, names))
        sink.group("X", encoding("csr_matrix", shape=[n * repeats, len(var)]))
        write_element(sink, "X/indptr", offsets)
        for name, array in arrays.items():
            link_array(small / "X" / name, work / "X" / name, nnz // file_length(array), repeats, nnz * repeats)
        # An unmarked root, since each linked shard is sealed for its first place.
        root = {"zarr_format": 3, "node_type": "group", "attributes": encoding("anndata")}
        (work / "zarr.json").write_text(json.dumps(root))
    return n, repeats, nnz * repeats


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cells", type=int, required=True, help="rounded up to whole repeats")
    arguments = parser.parse_args()
    n, repeats, nnz = tile(arguments.source, arguments.out, arguments.cells)
    print(f"{n * repeats} cells ({repeats} x {n}), {nnz:.3g} non-zeros")
