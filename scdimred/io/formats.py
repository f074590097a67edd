"""Picks the reader for each sample."""

from collections.abc import Sequence

from .anndata_layout import read_anndata
from .containers import Container
from .dataset import Dataset, Options
from .locating import Sample


def read_samples(samples: Sequence[Sample], options: Options) -> list[Dataset]:
    datasets = []
    for sample in samples:
        container = Container(sample.location, sample.kind)
        with container.open() as root:
            datasets.append(read_anndata(container, root))
    return datasets
