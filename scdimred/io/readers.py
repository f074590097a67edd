"""Picks the reader for each sample. Those of text are imported only for text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..engine.threads import thread_map
from ..errors import InputError
from .combine.gene_alignment import GenePool
from .dataset import Dataset, Options
from .discover.repeated_cells import refuse_repeated_cells
from .discover.samples import Sample
from .formats.anndata_layout import read_anndata
from .formats.loom import read_loom
from .formats.tenx import matrix_groups, read_tenx
from .storage.containers import Container, is_array

TEXT_READER_BYTES = 2**27

OPTIONS_OF = {
    "AnnData": (),
    "loom": (),
    "10x HDF5": ("feature_types", "genome"),
    "Matrix Market": ("feature_types", "orientation"),
    "table": ("feature_types", "orientation", "annotations"),
}


def layout_in(container: Container, root: Any) -> str:
    if container.kind == "zarr" or "obs" in root or "X" in root:
        return "AnnData"
    if "matrix" in root and is_array(root["matrix"]) and "col_attrs" in root:
        return "loom"
    if matrix_groups(root):
        return "10x HDF5"
    raise InputError(
        f"{container.location} is HDF5, but not h5ad, loom or a 10x matrix: it holds "
        f"{', '.join(list(root)[:6]) or 'nothing'}. From Cell Ranger, read filtered_feature_bc_matrix.h5."
    )


def read_sample(sample: Sample, options: Options, n_samples: int = 1) -> tuple[str, Dataset]:
    """Its format, and its contents."""
    if sample.kind == "mtx":
        from .formats.matrix_market import read_matrix_market

        return "Matrix Market", read_matrix_market(Path(sample.location), options)
    if sample.kind == "table":
        from .formats.count_tables import read_count_table

        return "table", read_count_table(Path(sample.location), options)
    container = Container(sample.location, sample.kind)
    with container.open() as root:
        layout = layout_in(container, root)
        if layout == "10x HDF5":
            return layout, read_tenx(container, root, options)
        return layout, read_loom(container, root) if layout == "loom" else read_anndata(container, root, n_samples)


def read_samples(samples: Sequence[Sample], options: Options) -> list[Dataset]:
    genes = GenePool()

    def read(sample: Sample) -> tuple[str, Dataset]:
        name, dataset = read_sample(sample, options, len(samples))
        for part in (dataset, dataset.raw) if len(samples) > 1 else ():
            if part:
                part.var = genes.shared(part.var)
        for matrix in dataset.matrices().values():
            matrix.source.bound_to_process |= sample.in_scratch  # a cluster's workers may not see our scratch
        return name, dataset

    if len(samples) > 1 and any(sample.kind in ("mtx", "table") for sample in samples):
        found = thread_map(read, samples, label="Reading", task_bytes=TEXT_READER_BYTES)
    else:  # h5py runs one call at a time, and a single text file uses the threads itself
        found = list(map(read, samples))
    formats = sorted({name for name, _ in found})
    options.refuse_unused({option for name in formats for option in OPTIONS_OF[name]}, f"{' or '.join(formats)} input")
    refuse_repeated_cells(samples, datasets := [dataset for _, dataset in found])
    return datasets
