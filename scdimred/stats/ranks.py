"""Exact rank sums of groups of cells, by sorting each gene's values that are not zero."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ..engine import budget
from ..engine.jit import kernel
from ..engine.threads import thread_map
from ..matrix.matrix import Matrix
from ..matrix.scan import scan
from .bands import cut_by_weight, gene_bands
from .moments import Groups
from .totals import detected_at_most

ALL_CELLS = -1  # as a reference
SORT_ENTRIES = 2**17  # sorted at once, in cache
SIGN = np.uint32(2**31)


class RankSums(NamedTuple):
    """The sums of a band of genes, for each group against a reference group or against all other cells.

    `table` is 4 × groups × genes. It holds Σx; the detections; the lead, Σ sign(x − y) over the pairs of one of the
    group's cells and one of the others, which is 2U − n₁n₂; and Σ (t³ − t) over the sets of t equal values among both.
    """

    table: np.ndarray
    unresolved: int  # the most cells that one value is taken to tie with, but may not


def tie_term(size: np.ndarray) -> np.ndarray:
    size = np.asarray(size, np.float64)
    return size * (size * size - 1)


def _by_gene(n_groups: int, part: Matrix, codes: np.ndarray) -> list[sp.csc_matrix]:
    """Return the partition in gene order, with each cell's group in place of its row."""
    pieces = [block.to_csr(part.shape[1]).copy() for _, block in part.blocks()]
    columns = sp.vstack(pieces, format="csr").tocsc()
    columns.eliminate_zeros()
    arrays = columns.data, codes.astype(np.int32)[columns.indices], columns.indptr
    return [sp.csc_matrix(arrays, shape=(n_groups, part.shape[1]))]


def _are_pieces(shape: tuple[int, int], pieces: list[sp.csc_matrix]) -> bool:
    return all(each.format == "csc" and each.shape == shape and each.indices.dtype == np.int32 for each in pieces)


@kernel
def _pack(bounds: np.ndarray, bits: np.ndarray, codes: np.ndarray, code_bits: int, keys: np.ndarray) -> None:
    """Join each entry's gene, value and group in a key that sorts by them in turn. `bounds` is pieces × genes."""
    entry, shift = np.uint64(0), np.uint64(code_bits)
    for piece in range(len(bounds)):
        for gene in range(bounds.shape[1] - 1):
            for _ in range(bounds[piece, gene + 1] - bounds[piece, gene]):
                level = np.uint32(~bits[entry] if bits[entry] & SIGN else bits[entry] | SIGN)
                keys[entry] = (np.uint64(gene) << np.uint64(32) | np.uint64(level)) << shift | np.uint64(codes[entry])
                entry += np.uint64(1)


@kernel
def _unpack(keys: np.ndarray, code_bits: int, bits: np.ndarray, codes: np.ndarray) -> None:
    for entry in range(len(keys)):
        level = np.uint32(keys[entry] >> np.uint64(code_bits))
        bits[entry] = level ^ SIGN if level & SIGN else ~level
        codes[entry] = keys[entry] & np.uint64((1 << code_bits) - 1)


@kernel
def _walk(
    starts: np.ndarray, values: np.ndarray, codes: np.ndarray, sizes: np.ndarray, reference: int, out: np.ndarray
) -> None:
    """Fill `out`, 4 × genes × groups, from each gene's ascending values."""
    n_base = sizes.sum() if reference < 0 else sizes[reference]
    run_sizes = np.zeros(len(sizes))
    for gene in range(len(starts) - 1):
        total, detected, lead, ties = out[0, gene], out[1, gene], out[2, gene], out[3, gene]
        first, last = starts[gene], starts[gene + 1]
        negative, positive = 0, 0
        for entry in range(first, last):
            if reference < 0 or codes[entry] == reference:
                negative, positive = negative + (values[entry] < 0), positive + (values[entry] > 0)
        zeros, below, base_ties = n_base - negative - positive, 0, 0.0
        while first < last:
            stop, equal = first, 0
            while stop < last and values[stop] == values[first]:
                equal += reference < 0 or codes[stop] == reference
                stop += 1
            margin = 2 * (below + zeros * (values[first] > 0)) + equal - n_base
            for entry in range(first, stop):
                group = codes[entry]
                lead[group] += margin
                total[group] += values[entry]
                detected[group] += 1
                if reference >= 0:  # one more in a tie of t adds 3t(t + 1)
                    size = equal + run_sizes[group]
                    ties[group] += 3 * size * (size + 1)
                    run_sizes[group] += 1
            if reference >= 0:
                for entry in range(first, stop):
                    run_sizes[codes[entry]] = 0
            base_ties += float(equal) ** 3 - equal
            first, below = stop, below + equal
        for group in range(len(sizes)):
            own_zeros = sizes[group] - detected[group]
            tied = float(zeros) if reference < 0 else zeros + own_zeros
            lead[group] += own_zeros * (negative - positive)
            ties[group] += base_ties + tied**3 - tied


def _rank_span(pieces: list[sp.csc_matrix], sizes: np.ndarray, reference: int, out: np.ndarray, span: slice) -> None:
    width = span.stop - span.start
    bounds = np.array([piece.indptr[span.start : span.stop + 1] for piece in pieces], np.int64)
    values = np.concatenate([piece.data[at[0] : at[-1]] for piece, at in zip(pieces, bounds, strict=True)])
    codes = np.concatenate([piece.indices[at[0] : at[-1]] for piece, at in zip(pieces, bounds, strict=True)])
    codes, distinct = codes.view(np.uint32), None
    if values.dtype != np.float32:  # their places among the distinct values sort as the bits of a float32 do
        distinct, places = np.unique(values, return_inverse=True)
        values = places.astype(np.uint32)
    # Genes × groups is at most about SORT_ENTRIES in a span, so both numbers fit in the key beside the value.
    bits, keys, code_bits = values.view(np.uint32), np.empty(len(values), np.uint64), len(sizes).bit_length()
    _pack(bounds, bits, codes, code_bits, keys)
    keys.sort()
    _unpack(keys, code_bits, bits, codes)
    values, sums = values if distinct is None else distinct[bits], np.zeros((4, width, len(sizes)))
    _walk((bounds - bounds[:, :1]).sum(axis=0), values.astype(np.float64), codes, sizes, reference, sums)
    out[:, :, span] = sums.transpose(0, 2, 1)


def _band_sums(matrix: Matrix, groups: Groups, reference: int, entries: np.ndarray) -> RankSums:
    sizes, fits = groups.sizes(), partial(_are_pieces, (groups.count, matrix.shape[1]))
    pieces = scan(matrix, partial(_by_gene, groups.count), per_cell=[groups.codes], label="Ranking", fits=fits)
    table, spans = np.empty((4, groups.count, matrix.shape[1])), cut_by_weight(entries + groups.count, SORT_ENTRIES)
    rank = partial(_rank_span, pieces, sizes, reference, table)
    thread_map(rank, spans, task_bytes=64 * (SORT_ENTRIES + entries.max()))
    if matrix.offset is not None:
        table[0] += np.outer(sizes, matrix.offset)
    return RankSums(table, 0)


def exact_rank_sums(matrix: Matrix, groups: Groups, reference: int = ALL_CELLS) -> Iterator[RankSums]:
    """Yield the rank sums, in one pass for each band of genes that fits the budget. Every cell must have a group."""
    n, n_genes = matrix.shape
    entries = np.full(n_genes, n) if matrix.has_dense_blocks else detected_at_most(matrix.before())
    budget.require(64 * entries.max(), "Exact ranks")
    index_bytes = 4 * len(matrix.partitions())
    for band in gene_bands(entries * 3 * (4 + matrix.dtype.itemsize) + 32 * groups.count + index_bytes):
        yield _band_sums(matrix.take(genes=band), groups, reference, entries[band])
