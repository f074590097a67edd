"""Reads the Matrix Market files of 10x, STARsolo, kallisto, alevin-fry, BD and Parse, streaming them into scratch."""

from copy import copy
from dataclasses import dataclass
from functools import partial
from operator import call
from pathlib import Path
from typing import IO

import numpy as np

from ...engine import budget
from ...engine.progress import Progress, log
from ...engine.threads import thread_map
from ...errors import InputError, option
from ...matrix.block import Buffers
from ...matrix.matrix import Matrix
from ...matrix.source import Source, csr_source
from ..dataset import Dataset, FormatOptions
from ..delimited import open_bytes
from ..discover.folders import name_lists_of
from ..outline import MatrixOutline, Outline, count_feature_types
from ..storage.spool import Spool, entry_rows
from .features import chosen_features, types_by_name, with_features
from .name_lists import read_cells, read_genes
from .parsing import parse_entries

PIECE_BYTES = 2**23
LONGEST_LINE = 2**12
STREAMED_FIELDS = ("integer", "real", "double")


@dataclass(frozen=True)
class _Header:
    form: str  # "coordinate" or "array"
    field: str
    symmetry: str
    shape: tuple[int, int]
    n_entries: int


def _read_header(path: Path, file: IO[bytes]) -> _Header:
    """Read the banner and the sizes, leaving `file` at the first entry."""
    banner = file.readline(LONGEST_LINE).decode("utf-8-sig").lower().split()
    lines = iter(partial(file.readline, 2**24), b"")
    sizes = next((line.split() for line in lines if line.strip()[:1] not in (b"", b"%")), [])
    has_sizes = len(sizes) in (2, 3) and all(map(bytes.isdigit, sizes))
    if len(banner) != 5 or banner[0] != "%%matrixmarket" or not has_sizes:
        raise InputError(f"{path} does not start as a Matrix Market file does, with %%MatrixMarket and then its sizes.")
    n_rows, n_columns, *stated = map(int, sizes)
    return _Header(banner[2], banner[3], banner[4], (n_rows, n_columns), stated[0] if stated else n_rows * n_columns)


def _next_lines(file: IO[bytes]) -> list[np.ndarray]:
    """Read the next whole lines, as two arrays so that the long one need not be copied. Empty at the end."""
    text = file.read(PIECE_BYTES)
    cut = text.rfind(b"\n") + 1
    last = (text[cut:] + file.readline(LONGEST_LINE)).removesuffix(b"\n") + b"\n"
    return [np.frombuffer(text, np.uint8, cut), np.frombuffer(last, np.uint8)] if text else []


def _stream_to_scratch(path: Path, file: IO[bytes], header: _Header, by_genes: bool) -> Source:
    shape = header.shape[::-1] if by_genes else header.shape
    spool = Spool(str(path), shape[0], header.n_entries, np.int32 if header.field == "integer" else np.float32)
    buffers = Buffers()
    progress, done = Progress(f"Reading {path.name}", header.n_entries), 0

    def parse(text: np.ndarray) -> None:
        nonlocal done
        room = len(text) // len("1 1 1\n")
        rows, columns = buffers.get("rows", room, np.uint32), buffers.get("columns", room, np.uint32)
        values = buffers.get("values", room, np.float64)
        count, bad = parse_entries(text, *header.shape, rows, columns, values)
        if bad >= 0:
            line = text[bad : bad + 80].tobytes().partition(b"\n")[0].decode(errors="replace")
            raise InputError(
                f"{path}: entry {done + count + 1:,} is {line!r}, not a row up to {header.shape[0]}, a "
                f"column up to {header.shape[1]} and a finite number. Correct it, or copy the file again."
            )
        with np.errstate(invalid="ignore", over="ignore"):
            stored = values[:count].astype(spool.dtype)
        if header.field == "integer" and (changed := stored != values[:count]).any():
            raise InputError(
                f"{path} is declared to hold integers, but entry {done + changed.argmax() + 1:,} is "
                f"{values[changed.argmax()]:g}. Change 'integer' to 'real' in its first line."
            )
        spool.add(*((columns[:count], rows[:count]) if by_genes else (rows[:count], columns[:count])), stored)
        done += count
        progress.advance(max(count, 1))

    def parse_all(piece: list[np.ndarray]) -> list[np.ndarray]:
        for text in piece:
            parse(text)
        return []

    piece = _next_lines(file)
    while piece:  # one thread inflates the next piece while another parses this one
        piece, _ = thread_map(call, [partial(_next_lines, file), partial(parse_all, piece)])
    progress.close()
    if done != header.n_entries:
        extra = done - header.n_entries
        problem = f"truncated: it has {-extra:,} fewer" if extra < 0 else f"damaged: it has {extra:,} more"
        raise InputError(f"{path} is {problem} entries than the {header.n_entries:,} its header states. Copy it again.")
    return spool.source(shape)


def _read_with_scipy(path: Path, header: _Header, by_genes: bool) -> Source:
    """Load into memory the forms that no pipeline writes: dense, symmetric and pattern."""
    import scipy.io
    import scipy.sparse as sp

    budget.require(48 * header.n_entries, f"Reading {path}, which is not in the usual 'coordinate general' form,")
    try:
        with open_bytes(path) as file:
            matrix = sp.coo_matrix(scipy.io.mmread(file, spmatrix=False))
    except ValueError as error:
        raise InputError(f"{path} cannot be read: {error} Correct it, or copy the file again.") from error
    return csr_source(str(path), (matrix.T if by_genes else matrix).tocsr())


def _is_by_genes(path: Path, shape: tuple[int, int], named: tuple[int, int], orientation: str | None) -> bool:
    """Return whether the rows are genes, from the lengths of the name lists or else from their file names."""
    cells, genes = name_lists_of(path)
    fitting = [by_genes for by_genes in (False, True) if named == (shape[::-1] if by_genes else shape)]
    if not fitting:
        raise InputError(
            f"{path} is {shape[0]} × {shape[1]}, but {cells.name} names {named[0]} cells and {genes.name} names "
            f"{named[1]} genes. Check that the three files belong together and are whole."
        )
    if orientation is not None:
        if (orientation == "genes_by_cells") not in fitting:
            raise InputError(f"orientation={orientation!r} does not fit the names beside {path}. Leave it out.")
        return orientation == "genes_by_cells"
    if len(fitting) == 1:
        return fitting[0]
    if "barcodes.tsv" in cells.name or ".barcodes.txt" in cells.name:  # 10x, or kallisto
        return ".tsv" in cells.name
    if "quants_mat_rows" in cells.name or "all_genes" in genes.name:  # alevin-fry, or Parse
        return False
    raise InputError(
        f"{path} is square, so its shape does not show which side the genes are. Use "
        f"{option('orientation', 'cells_by_genes')} if its rows are cells, or "
        f"{option('orientation', 'genes_by_cells')}."
    )


def _n_usa_genes(ids: np.ndarray) -> int:
    """Return the number of genes if alevin-fry's USA mode lists each thrice (plain, -U, -A), and otherwise 0."""
    n = len(ids) // 3
    thrice = n and len(ids) == 3 * n and ids[-1] == f"{ids[n - 1]}-A"
    return n if thrice and (ids[n:] == np.r_[ids[:n] + "-U", ids[:n] + "-A"]).all() else 0


def _sum_usa_parts(source: Source, n_genes: int) -> Source:
    """Add up the spliced, unspliced and ambiguous parts of a matrix in USA mode."""
    n_cells = source.shape[0]
    spool = Spool(source.name, n_cells, source.data.length, source.dtype)  # type: ignore[attr-defined]
    for first, block in source.blocks(np.arange(n_cells), spool.dtype) if n_cells else ():
        folded = block._replace(indices=block.indices % np.uint32(n_genes)).to_csr(n_genes).copy()
        folded.sum_duplicates()
        spool.add(entry_rows(folded, first), folded.indices, folded.data)
    return spool.source((n_cells, n_genes))


def read_mtx(path: Path, options: FormatOptions) -> Dataset:
    cell_list, gene_list = name_lists_of(path)
    (cells, obs), (symbols, columns) = read_cells(cell_list), read_genes(gene_list)
    if "feature_types" not in columns:
        columns |= types_by_name(symbols)
    with open_bytes(path) as file:
        header = _read_header(path, file)
        by_genes = _is_by_genes(path, header.shape, (len(cells), len(symbols)), options.orientation)
        kept = chosen_features(str(path), columns, len(symbols), options)  # may raise, so before the slow part
        if (header.form, header.symmetry) == ("coordinate", "general") and header.field in STREAMED_FIELDS:
            source = _stream_to_scratch(path, file, header, by_genes)
        else:
            source = _read_with_scipy(path, header, by_genes)
    layers = {}
    if n := _n_usa_genes(columns.get("gene_ids", symbols)):
        log.info(f"{path}: X is the sum of the spliced, unspliced and ambiguous counts, which are also layers.")
        symbols, kept, columns = symbols[:n], kept[:n], {key: values[:n] for key, values in columns.items()}
        for part, name in enumerate(("spliced", "unspliced", "ambiguous")):  # results need a distinct source for each
            layers[name] = Matrix.of(copy(source)).take(genes=part * n + np.flatnonzero(kept))
        source = _sum_usa_parts(source, n)
    matrix, var = with_features(source, symbols, columns, kept)
    return Dataset(str(path), matrix, cells, obs, var, layers)


def outline_mtx(path: Path) -> Outline:
    with open_bytes(path) as file:
        header = _read_header(path, file)
    symbols, columns = read_genes(name_lists_of(path)[1])
    n_cells = header.shape[1] if header.shape[0] == len(symbols) else header.shape[0]
    n_genes = _n_usa_genes(columns.get("gene_ids", symbols)) or len(symbols)
    matrix = MatrixOutline((n_cells, n_genes), f"text, {header.field}", header.n_entries)
    return Outline("Matrix Market", {"X": matrix}, others=count_feature_types(columns.get("feature_types", ())))
