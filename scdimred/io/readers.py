"""Chooses the format of each sample, and reads or outlines it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..engine.threads import thread_map
from ..errors import InputError
from .combine.gene_alignment import GenePool
from .dataset import Dataset, FormatOptions
from .discover.repeated_cells import refuse_repeated_cells
from .discover.samples import Sample
from .formats.anndata_layout import outline_anndata, read_anndata
from .formats.loom import outline_loom, read_loom
from .formats.tenx import matrix_groups, outline_tenx, read_tenx
from .outline import Outline
from .storage.containers import Container, is_array

TEXT_READER_BYTES = 2**27

OPTIONS_OF = {
    "AnnData": ("feature_types",),
    "loom": ("feature_types",),
    "10x HDF5": ("feature_types", "genome"),
    "Matrix Market": ("feature_types", "orientation"),
    "table": ("feature_types", "orientation", "annotations"),
}


class _Reader(NamedTuple):
    format: str  # a key of OPTIONS_OF
    read: Callable[[], Dataset]
    outline: Callable[[], Outline]


@contextmanager
def _open(sample: Sample, options: FormatOptions, n_samples: int = 1) -> Iterator[_Reader]:
    """Open a sample with the reader of its format. The text readers are imported only when they are needed."""
    path = Path(sample.location)
    if sample.kind == "mtx":
        from .formats.matrix_market import outline_mtx, read_mtx

        yield _Reader("Matrix Market", partial(read_mtx, path, options), partial(outline_mtx, path))
        return
    if sample.kind == "table":
        from .formats.count_tables import outline_count_table, read_count_table

        yield _Reader("table", partial(read_count_table, path, options), partial(outline_count_table, path, options))
        return
    container = Container(sample.location, sample.kind)
    with container.open() as root:
        if container.kind == "zarr" or "obs" in root or "X" in root:
            yield _Reader("AnnData", partial(read_anndata, container, root, n_samples), partial(outline_anndata, root))
        elif "matrix" in root and is_array(root["matrix"]) and "col_attrs" in root:
            yield _Reader("loom", partial(read_loom, container, root), partial(outline_loom, root))
        elif matrix_groups(root):
            yield _Reader("10x HDF5", partial(read_tenx, container, root, options), partial(outline_tenx, root))
        else:
            raise InputError(
                f"{path} is HDF5, but not h5ad, loom or a 10x matrix: it holds "
                f"{', '.join(list(root)[:6]) or 'nothing'}. From Cell Ranger, read filtered_feature_bc_matrix.h5."
            )


def outline_sample(sample: Sample, options: FormatOptions) -> Outline:
    if sample.kind == "archive":
        return Outline("archive, too large to look into at once", {})
    with _open(sample, options) as reader:
        return reader.outline()


def read_samples(samples: Sequence[Sample], options: FormatOptions) -> list[Dataset]:
    """Read each sample, refusing options that none of them uses and folders that hold the same cells twice."""
    genes = GenePool()

    def read(sample: Sample) -> tuple[str, Dataset]:
        with _open(sample, options, len(samples)) as reader:
            dataset = reader.read()
        for part in (dataset, dataset.raw) if len(samples) > 1 else ():
            if part:
                part.var = genes.shared(part.var)
        for matrix in dataset.matrices().values():
            matrix.source.bound_to_process |= sample.in_scratch  # a cluster's workers may not see our scratch
        return reader.format, dataset

    if len(samples) > 1 and any(sample.kind in ("mtx", "table") for sample in samples):
        found = thread_map(read, samples, label="Reading", task_bytes=TEXT_READER_BYTES)
    else:  # h5py runs one call at a time, and a single text file is already read on several threads
        found = list(map(read, samples))
    formats = sorted({name for name, _ in found})
    options.refuse_unused({option for name in formats for option in OPTIONS_OF[name]}, f"{' or '.join(formats)} input")
    refuse_repeated_cells(samples, datasets := [dataset for _, dataset in found])
    return datasets
