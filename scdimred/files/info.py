"""The text of `scdimred info`."""

from collections.abc import Sequence
from typing import Any

from ..engine.budget import format_size
from ..errors import counted
from ..io.dataset import FormatOptions
from ..io.discover.samples import Sample, locate, size_of
from ..io.outline import MatrixOutline, Outline, describe_values
from ..io.readers import outline_sample
from ..qc.damage import row_noun

LARGEST_ARCHIVE = 10**8  # bytes that are unpacked to look inside
MOST_LISTED = 20


def _listed(names: Sequence[str], total: int | None = None) -> str:
    more = len(names) > MOST_LISTED or total is None or total > len(names)
    return ", ".join(names[:MOST_LISTED]) + ", …" * more


def _size(samples: Sequence[Sample]) -> str:
    sizes = [size for sample in samples if (size := size_of(sample))]
    over = "" if all(whole for _, whole in sizes) else "over "
    return over + format_size(sum(n_bytes for n_bytes, _ in sizes)) if sizes else "remote"


def _matrix(matrix: MatrixOutline) -> str:
    parts = [matrix.layout]
    if matrix.shape:
        n_cells, n_genes = matrix.shape
        parts.insert(0, f"{counted(n_cells, 'cell or sample', row_noun(n_cells))} × {counted(n_genes, 'gene')}")
        if matrix.n_entries is not None:
            parts.append(f"{matrix.n_entries:,} non-zeros, density {matrix.n_entries / max(n_cells * n_genes, 1):.2%}")
    if matrix.first_values is not None and matrix.first_values.any():
        parts.append(f"starts with {describe_values(matrix.first_values)}")
    return "; ".join(parts)


def _rows(outline: Outline) -> list[tuple[str, str]]:
    rows = [(name, _matrix(matrix)) for name, matrix in outline.matrices.items()]
    for number, (key, (count, some)) in enumerate(outline.labels.items()):
        classes = "" if count is None else f" ({count:,})"
        rows.append(("" if number else "labels", f"{key}{classes}: {_listed(some, count)}"))
    return rows + [(name, _listed(items, len(items))) for name, items in outline.others.items() if items]


def _many(samples: Sequence[Sample], outlines: Sequence[Outline]) -> list[tuple[str, str]]:
    mains = [next(iter(outline.matrices.values()), MatrixOutline(None, outline.format)) for outline in outlines]
    rows = [("samples", f"{len(samples):,}")]
    if len(shapes := [main.shape for main in mains if main.shape]) == len(mains):
        fewest, most = min(shape[1] for shape in shapes), max(shape[1] for shape in shapes)
        genes = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
        rows.append(("in all", f"{sum(shape[0] for shape in shapes):,} cells; {genes} genes a sample"))
    rows += [(sample.name, _matrix(main)) for sample, main in zip(samples[:MOST_LISTED], mains, strict=False)]
    rows += [("…", f"{len(samples) - MOST_LISTED:,} more")] * (len(samples) > MOST_LISTED)
    labels = [*dict.fromkeys(["sample", *samples[0].columns, *(key for each in outlines for key in each.labels)])]
    return [*rows, ("labels", _listed(labels, len(labels)))]


def describe(source: Any, **options: Any) -> str:
    """Describe shape, density, layout, size and label columns from metadata alone. `options` are as in `sd.read`."""
    located = locate(source)
    size = _size(located.samples)
    archives = [size_of(sample) for sample in located.samples if sample.kind == "archive"]
    if sum(each[0] for each in archives if each) <= LARGEST_ARCHIVE:
        located = located.unpacked()
    outlines = [outline_sample(sample, FormatOptions(**options)) for sample in located.samples]
    rows = [("format", ", ".join(dict.fromkeys(outline.format for outline in outlines))), ("size", size)]
    rows += _rows(outlines[0]) if len(outlines) == 1 else _many(located.samples, outlines)
    width = max(len(name) for name, _ in rows)
    lines = (f"{name:<{width}}  {text}" for name, text in rows)
    return "\n".join("".join(each if each.isprintable() else "?" for each in line) for line in lines)
