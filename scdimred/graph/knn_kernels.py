"""Kernels that compare queries with lists of points and keep the nearest.

Points lie in panels of shape (dimensions, WIDTH), so a SIMD vector holds one coordinate of WIDTH points. Squared
distances are sums of squared differences, never |p|² − 2 p·q + |q|²: nothing cancels, and duplicates are exactly 0.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from ..engine.jit import kernel
from ..engine.simd import (
    WIDTH,
    add_squared_gap,
    aligned_zeros,
    less_bits,
    load,
    prefetch,
    shift_in,
    splat,
    store,
    where_less,
)

ROWS = 6  # compared with a panel at once: their sums fill the registers


def empty_panels(n_panels: int, n_dims: int) -> np.ndarray:
    """Allocate panels filled with infinity, so that an unused slot is never a neighbour."""
    (panels := aligned_zeros((n_panels, n_dims, WIDTH), np.float32)).fill(np.inf)
    return panels


@kernel
def fill_panels(panels: np.ndarray, slots: np.ndarray, points: np.ndarray) -> None:
    for row in range(len(points)):
        panel, lane = divmod(np.uint64(slots[row]), np.uint64(WIDTH))
        for dim in range(points.shape[1]):
            panels[panel, dim, lane] = points[row, dim]


@kernel(inline=True)
def _compare(points: np.ndarray, rows: np.ndarray, first: int, panels: np.ndarray, panel: int, out: np.ndarray) -> None:
    """Write to `out` the squared distances from ROWS points, those at `rows[first:]`, to the points of one panel."""
    r0, r1, r2 = np.uint64(rows[first]), np.uint64(rows[first + 1]), np.uint64(rows[first + 2])
    r3, r4, r5 = np.uint64(rows[first + 3]), np.uint64(rows[first + 4]), np.uint64(rows[first + 5])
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
    members: np.ndarray,
    n_members: int,
    own: np.ndarray,
    panels: np.ndarray,
    points: np.ndarray,
    bounds: np.ndarray,
    last: int,
    squares: np.ndarray,
    found: np.ndarray,
    tile: np.ndarray,
) -> None:
    """Update the neighbours of the queries `members[:n_members]` from the panels `bounds[0]` up to `bounds[1]`."""
    for spare in range(n_members, n_members + ROWS):
        members[spare] = members[0]
    for first in range(0, n_members, ROWS):
        for panel in range(bounds[0], bounds[1]):
            _compare(queries, members, first, panels, panel, tile)
            improvable = False
            for row in range(min(ROWS, n_members - first)):
                query = members[first + row]
                worst = squares[query, last]
                improvable |= worst > 0
                hits = less_bits(load(tile, row * WIDTH), splat(worst))
                while hits:
                    lane = trailing_zeros(hits)
                    hits &= hits - 1
                    if points[panel, lane] != own[query]:
                        _insert(squares, found, query, tile[row, lane], points[panel, lane])
            if not improvable:  # or a mass of duplicates would take quadratic time
                break


@kernel
def search_homes(
    queries: np.ndarray,
    homes: np.ndarray,
    own: np.ndarray,
    to_home: np.ndarray,
    squares: np.ndarray,
    found: np.ndarray,
    last: int,
    centers: np.ndarray,
    starts: np.ndarray,
    panels: np.ndarray,
    points: np.ndarray,
) -> None:
    """Fill `squares` and `found` up to column `last` from each query's home list, leaving out its `own` row.

    Also write its squared distance from that list's centre to `to_home`.
    """
    tile, members, count = np.empty((ROWS, WIDTH), np.float32), np.empty(len(queries) + ROWS, np.uint32), 0
    for query in range(len(queries)):
        members[count], home, total = query, homes[query], np.float32(0)
        count += 1
        for dim in range(queries.shape[1]):
            gap = queries[query, dim] - centers[home, dim]
            total += gap * gap
        to_home[query] = total
        if query + 1 == len(queries) or homes[query + 1] != home:
            _scan_list(queries, members, count, own, panels, points, starts[home:], last, squares, found, tile)
            count = 0


@kernel
def search_nearby(
    queries: np.ndarray,
    homes: np.ndarray,
    own: np.ndarray,
    to_home: np.ndarray,
    squares: np.ndarray,
    found: np.ndarray,
    last: int,
    centers: np.ndarray,
    starts: np.ndarray,
    panels: np.ndarray,
    points: np.ndarray,
    chosen: np.ndarray,
    query_panels: np.ndarray,
    reach: float,
) -> None:
    """Improve the neighbours of the `chosen` queries from the lists within their reach, other than their homes.

    A list is within reach if its centre is nearer, in squared distance, than the home centre plus `reach` times the
    worst neighbour so far. What a query finds does not depend on the other queries.
    """
    n_chosen, n_lists, n_panels = len(chosen), len(centers), -(-len(chosen) // WIDTH)
    tile, limits = np.empty((ROWS, WIDTH), np.float32), np.zeros(n_panels * WIDTH, np.float32)
    places, members = np.empty((ROWS, n_chosen + 1), np.uint32), np.empty(n_chosen + ROWS, np.uint32)
    counts, lists, skipped = np.empty(ROWS, np.int64), np.empty(ROWS, np.uint32), np.empty(n_chosen, np.int32)
    for place in range(n_chosen):
        prefetch(queries, chosen[min(place + ROWS, n_chosen - 1)] * queries.shape[1])
        query, (panel, lane) = np.uint64(chosen[place]), divmod(np.uint64(place), np.uint64(WIDTH))
        limits[place], skipped[place] = to_home[query] + reach * squares[query, last], homes[query]
        for dim in range(queries.shape[1]):
            query_panels[panel, dim, lane] = queries[query, dim]

    for first in range(0, n_lists, ROWS):
        n_rows = min(ROWS, n_lists - first)
        for row in range(ROWS):
            lists[row], counts[row] = first + min(row, n_rows - 1), 0
        for panel in range(n_panels):
            _compare(centers, lists, 0, query_panels, panel, tile)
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
            bounds = starts[first + row :]
            _scan_list(queries, members, counts[row], own, panels, points, bounds, last, squares, found, tile)
            for member in range(counts[row]):
                query = members[member]
                limits[places[row, member]] = to_home[query] + reach * squares[query, last]
