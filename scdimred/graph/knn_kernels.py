"""Kernels that compare queries with lists of points and keep the nearest.

A panel holds WIDTH points, so that a SIMD vector has one coordinate of each. A list's points are kept twice. Its
panels hold them in 16 bits, relative to its centre, and give a lower bound on each distance at under half the cost of
float32. Only a point that passes that bound is measured exactly, as a sum of squared differences: nothing cancels
there, and duplicates are at exactly 0. So the rounding changes no result.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from ..engine.jit import empty, kernel, zeros
from ..engine.simd import (
    WIDTH,
    add_pair_products,
    add_scaled_integers,
    add_squared_gap,
    aligned_zeros,
    less_bits,
    load,
    load_first,
    prefetch,
    shift_in,
    splat,
    store,
    store_rounded_gap,
    sum_lanes,
    where_less,
)

ROWS = 6  # compared with a panel at once: their sums fill the registers
MOST_WAITING = 32
CODE_LENGTH = 32_000  # of a rounded point, so that a dot product of two fits in 32 bits


def empty_panels(n_panels: int, n_rows: int) -> np.ndarray:
    """Allocate panels filled with infinity, so that an unused slot is never a neighbour."""
    (panels := aligned_zeros((n_panels, n_rows, WIDTH), np.float32)).fill(np.inf)
    return panels


@kernel(inline=True)
def _square(left: np.ndarray, row: int, right: np.ndarray, other: int) -> np.float32:
    """Return the squared distance between a row of each table."""
    n_dims, total = left.shape[1], splat(np.float32(0))
    for dim in range(0, n_dims, WIDTH):
        ours, theirs = row * n_dims + dim, other * n_dims + dim
        total = add_squared_gap(total, load_first(left, ours, n_dims - dim), load_first(right, theirs, n_dims - dim))
    return sum_lanes(total)


@kernel(inline=True)
def _encode(
    points: np.ndarray, row: int, centers: np.ndarray, center: int, codes: np.ndarray, place: int
) -> tuple[np.float32, np.float32]:
    """Round a point's offset from a centre into `codes[place]`. Return its squared length and the size of a unit.

    The squared length is reduced by the most that the rounding can add to a distance.
    """
    n_dims, square = points.shape[1], _square(points, row, centers, center)
    unit = max(np.sqrt(square), np.float32(1e-12)) * np.float32(1 / CODE_LENGTH)
    for dim in range(0, n_dims, WIDTH):
        point = load_first(points, row * n_dims + dim, n_dims - dim)
        origin = load_first(centers, center * n_dims + dim, n_dims - dim)
        store_rounded_gap(codes, place * codes.shape[1] + dim // 2, point, origin, np.float32(1) / unit)
    error = np.float32(1.1 / CODE_LENGTH) * np.sqrt(np.float32(n_dims)) + np.float32(1e-5)
    return square * (np.float32(1) - error) - np.float32(1e-24), unit


@kernel(inline=True)
def _empty_codes(n_points: int, n_dims: int) -> np.ndarray:
    return empty((n_points, -(-n_dims // WIDTH) * (WIDTH // 2)), np.int32)


@kernel
def fill_panels(
    centers: np.ndarray, starts: np.ndarray, panels: np.ndarray, rows: np.ndarray, points: np.ndarray
) -> None:
    """Encode the points of each list. A panel has a row for each pair of dimensions, then the lengths and the units."""
    codes, pairs = _empty_codes(1, points.shape[1]), panels.view(np.int32)
    for center in range(len(centers)):
        for panel in range(starts[center], starts[center + 1]):
            for lane in range(WIDTH):
                square, unit = _encode(points, panel * WIDTH + lane, centers, center, codes, 0)
                for pair in range(panels.shape[1] - 2):
                    pairs[panel, pair, lane] = codes[0, pair]
                panels[panel, -2, lane], panels[panel, -1, lane] = square if rows[panel, lane] >= 0 else np.inf, unit


@kernel(inline=True)
def _bound(
    codes: np.ndarray, units: np.ndarray, limits: np.ndarray, panels: np.ndarray, panel: int, out: np.ndarray
) -> int:
    """Bound the squared distances from ROWS encoded queries to a panel's points, less the queries' squared lengths.

    Return a number that is zero if none is under its query's limit. Otherwise the bounds are in `out`.
    """
    s0 = s1 = s2 = s3 = s4 = s5 = splat(np.float32(0))
    n_pairs, start = panels.shape[1] - 2, panel * panels.shape[1] * WIDTH
    for pair in range(n_pairs):
        column = load(panels, start + pair * WIDTH)
        s0 = add_pair_products(s0, column, splat(codes[0, pair]))
        s1 = add_pair_products(s1, column, splat(codes[1, pair]))
        s2 = add_pair_products(s2, column, splat(codes[2, pair]))
        s3 = add_pair_products(s3, column, splat(codes[3, pair]))
        s4 = add_pair_products(s4, column, splat(codes[4, pair]))
        s5 = add_pair_products(s5, column, splat(codes[5, pair]))
    lengths, scales = load(panels, start + n_pairs * WIDTH), load(panels, start + (n_pairs + 1) * WIDTH)
    passed, products = 0, (s0, s1, s2, s3, s4, s5)
    for row in range(ROWS):
        bounds = add_scaled_integers(lengths, products[row], scales, units[row])
        store(out, row * WIDTH, bounds)
        passed |= less_bits(bounds, splat(limits[row]))
    return passed


@kernel(inline=True)
def _compare(points: np.ndarray, rows: np.ndarray, panels: np.ndarray, panel: int, out: np.ndarray) -> None:
    """Write to `out` the squared distances from ROWS points, those at `rows`, to the points of one float32 panel."""
    r0, r1, r2 = np.uint64(rows[0]), np.uint64(rows[1]), np.uint64(rows[2])
    r3, r4, r5 = np.uint64(rows[3]), np.uint64(rows[4]), np.uint64(rows[5])
    s0 = s1 = s2 = s3 = s4 = s5 = splat(np.float32(0))
    n_dims = points.shape[1]
    for dim in range(n_dims):
        column = load(panels, (panel * n_dims + dim) * WIDTH)
        s0 = add_squared_gap(s0, column, splat(points[r0, dim]))
        s1 = add_squared_gap(s1, column, splat(points[r1, dim]))
        s2 = add_squared_gap(s2, column, splat(points[r2, dim]))
        s3 = add_squared_gap(s3, column, splat(points[r3, dim]))
        s4 = add_squared_gap(s4, column, splat(points[r4, dim]))
        s5 = add_squared_gap(s5, column, splat(points[r5, dim]))
    store(out, 0, s0)
    store(out, WIDTH, s1)
    store(out, 2 * WIDTH, s2)
    store(out, 3 * WIDTH, s3)
    store(out, 4 * WIDTH, s4)
    store(out, 5 * WIDTH, s5)


@kernel(inline=True)
def _insert(squares: np.ndarray, found: np.ndarray, query: int, square: np.float32, point: np.int32) -> None:
    """Insert a point into a query's sorted neighbours, after any that tie with it."""
    new_square, new_point = splat(square), splat(point)
    for start in range(squares.shape[1] - WIDTH, -1, -WIDTH):
        at = query * squares.shape[1] + start
        edge = squares[query, start - 1] if start else np.float32(0)
        old_squares, old_points = load(squares, at), load(found, at)
        moved_squares = shift_in(splat(edge), old_squares)
        moved_points = shift_in(splat(found[query, start - 1] if start else point), old_points)
        kept_squares = where_less(new_square, old_squares, new_square, old_squares)
        kept_points = where_less(new_square, old_squares, new_point, old_points)
        store(squares, at, where_less(new_square, moved_squares, moved_squares, kept_squares))
        store(found, at, where_less(new_square, moved_squares, moved_points, kept_points))
        if edge <= square:
            break


@kernel
def _scan_list(
    queries: np.ndarray,
    own: np.ndarray,
    squares: np.ndarray,
    found: np.ndarray,
    last: int,
    lists: tuple[np.ndarray, ...],
    center: int,
    members: np.ndarray,
    n_members: int,
    work: tuple[np.ndarray, ...],
) -> None:
    """Update the neighbours of the queries `members[:n_members]` from the list of one centre."""
    (centers, starts, panels, rows, points), (codes, units, lengths, limits, tile, waiting) = lists, work
    n_waiting = 0  # pairs of a query and a slot that passed the bound, and wait while their point is fetched
    for first in range(0, n_members, ROWS):
        for row in range(ROWS):
            query = np.int64(members[min(first + row, n_members - 1)])
            lengths[row], unit = _encode(queries, query, centers, center, codes, row)
            units[row] = -2 * unit
            coming = np.int64(members[min(first + row + ROWS, n_members - 1)])
            prefetch(squares, coming * squares.shape[1] + last)
            _fetch_row(queries, coming)
        is_open = _set_limits(squares, last, members, first, n_members, lengths, limits)
        for panel in range(starts[center], starts[center + 1]):
            if not is_open:  # or a mass of duplicates would take quadratic time
                break
            if not _bound(codes, units, limits, panels, panel, tile):
                continue
            for pair in range(0, ROWS, 2):
                hits = less_bits(load(tile, pair * WIDTH), splat(limits[pair]))
                hits |= less_bits(load(tile, (pair + 1) * WIDTH), splat(limits[pair + 1])) << WIDTH
                while hits:
                    half, lane = divmod(np.uint64(trailing_zeros(hits)), np.uint64(WIDTH))
                    query, slot = np.int64(members[first + pair + np.int64(half)]), panel * WIDTH + np.int64(lane)
                    waiting[n_waiting, 0], waiting[n_waiting, 1] = query, slot
                    n_waiting += 1
                    hits &= hits - 1
                    _fetch_row(points, slot)
                    prefetch(rows, slot)
                    prefetch(found, query * found.shape[1])
            if n_waiting >= MOST_WAITING:
                n_waiting = _measure(queries, own, squares, found, rows, points, waiting, n_waiting)
                is_open = _set_limits(squares, last, members, first, n_members, lengths, limits)
    _measure(queries, own, squares, found, rows, points, waiting, n_waiting)


@kernel(inline=True)
def _fetch_row(table: np.ndarray, row: int) -> None:
    for dim in range(0, table.shape[1] + 15, 16):
        prefetch(table, row * table.shape[1] + dim)


@kernel(inline=True)
def _set_limits(
    squares: np.ndarray,
    last: int,
    members: np.ndarray,
    first: int,
    n_members: int,
    lengths: np.ndarray,
    limits: np.ndarray,
) -> bool:
    """Set the bound under which a point may be a neighbour of each of ROWS queries. Return whether any can improve."""
    is_open = False
    for row in range(ROWS):
        worst = squares[members[min(first + row, n_members - 1)], last]
        limits[row] = worst - lengths[row] if worst > 0 and first + row < n_members else -np.inf
        is_open |= worst > 0
    return is_open


@kernel(inline=True)
def _measure(
    queries: np.ndarray,
    own: np.ndarray,
    squares: np.ndarray,
    found: np.ndarray,
    rows: np.ndarray,
    points: np.ndarray,
    waiting: np.ndarray,
    n_waiting: int,
) -> int:
    """Insert the waiting points among their queries' neighbours, by their exact distances. None is left waiting."""
    for place in range(n_waiting):
        query, slot = waiting[place, 0], waiting[place, 1]
        row = rows[np.uint64(slot) // np.uint64(WIDTH), np.uint64(slot) % np.uint64(WIDTH)]
        square = _square(queries, query, points, slot)
        _insert(squares, found, query, square if row != own[np.uint64(query)] else np.float32(np.inf), row)
    return 0


@kernel(inline=True)
def _work_space(n_dims: int) -> tuple[np.ndarray, ...]:
    units, lengths, limits = empty(ROWS, np.float32), empty(ROWS, np.float32), empty(ROWS, np.float32)
    tile, waiting = empty((ROWS, WIDTH), np.float32), empty((MOST_WAITING + ROWS * WIDTH, 2), np.int64)
    return _empty_codes(ROWS, n_dims), units, lengths, limits, tile, waiting


@kernel
def search_homes(
    queries: np.ndarray,
    homes: np.ndarray,
    own: np.ndarray,
    to_home: np.ndarray,
    squares: np.ndarray,
    found: np.ndarray,
    last: int,
    lists: tuple[np.ndarray, ...],
) -> None:
    """Fill `squares` and `found` up to column `last` from each query's home list, leaving out its `own` row.

    Also write its squared distance from that list's centre to `to_home`.
    """
    work, members, count = _work_space(queries.shape[1]), empty(len(queries), np.uint32), np.int64(0)
    for query in range(len(queries)):
        members[count], home = query, np.int64(homes[query])
        count += 1
        to_home[query] = _square(queries, query, lists[0], home)
        if query + 1 == len(queries) or homes[query + 1] != home:
            _scan_list(queries, own, squares, found, last, lists, home, members, count, work)
            count = np.int64(0)


@kernel
def search_nearby(
    queries: np.ndarray,
    homes: np.ndarray,
    own: np.ndarray,
    to_home: np.ndarray,
    squares: np.ndarray,
    found: np.ndarray,
    last: int,
    lists: tuple[np.ndarray, ...],
    chosen: np.ndarray,
    query_panels: np.ndarray,
    reaches: np.ndarray,
) -> None:
    """Improve the neighbours of the `chosen` queries from the lists within their reach, other than their homes.

    A list is within reach if its centre is nearer, in squared distance, than the home centre plus its reach times its
    worst neighbour so far. What a query finds does not depend on the other queries.
    """
    centers, work = lists[0], _work_space(queries.shape[1])
    n_chosen, n_lists, n_panels = len(chosen), len(centers), -(-len(chosen) // WIDTH)
    tile, limits = empty((ROWS, WIDTH), np.float32), zeros(n_panels * WIDTH, np.float32)
    places, members = empty((ROWS, n_chosen + 1), np.uint32), empty(n_chosen, np.uint32)
    counts, compared, skipped = empty(ROWS, np.int64), empty(ROWS, np.uint32), empty(n_chosen, np.int32)
    for place in range(n_chosen):
        prefetch(queries, chosen[min(place + ROWS, n_chosen - 1)] * queries.shape[1])
        query, (own_panel, lane) = np.uint64(chosen[place]), divmod(np.uint64(place), np.uint64(WIDTH))
        limits[place], skipped[place] = to_home[query] + reaches[query] * squares[query, last], homes[query]
        for dim in range(queries.shape[1]):
            query_panels[own_panel, dim, lane] = queries[query, dim]

    for first in range(0, n_lists, ROWS):
        n_rows = min(ROWS, n_lists - first)
        for row in range(ROWS):
            compared[row], counts[row] = first + min(row, n_rows - 1), 0
        for panel in range(n_panels):
            _compare(centers, compared, query_panels, panel, tile)
            for row in range(n_rows):
                hits = less_bits(load(tile, row * WIDTH), load(limits, panel * WIDTH))
                while hits:
                    place = panel * WIDTH + trailing_zeros(hits)
                    hits &= hits - 1
                    places[row, counts[row]] = place
                    counts[row] += skipped[place] != first + row
        for row in range(n_rows):
            for member in range(counts[row]):
                members[member] = chosen[places[row, member]]
            if counts[row]:
                _scan_list(queries, own, squares, found, last, lists, first + row, members, counts[row], work)
            for member in range(counts[row]):
                query = members[member]
                limits[places[row, member]] = to_home[query] + reaches[query] * squares[query, last]
