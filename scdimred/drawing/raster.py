"""Rasterising embeddings of any size. A bin gets the mean colour of its cells, so no cell hides another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..engine.jit import kernel
from ..engine.scratch import read_rows
from ..engine.threads import spans
from ..matrix.row_arrays import Embedding

CHUNK_CELLS = 2**17  # binning holds about 100 bytes for each

Channels = Callable[[slice], np.ndarray]  # gives the values of some cells, as channels × cells


@dataclass(frozen=True)
class View:
    """The plotted dimensions of an embedding, which may be on disk, and their bounding box."""

    embedding: Embedding
    dimensions: Sequence[int]
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, embedding: Embedding, dimensions: Sequence[int]) -> "View":
        low, high = np.full((2, len(dimensions)), np.nan)
        for _, points in _chunks(embedding, dimensions):
            low, high = np.fmin(low, np.fmin.reduce(points, axis=1)), np.fmax(high, np.fmax.reduce(points, axis=1))
        low, high = np.nan_to_num([low, high], posinf=0, neginf=0)
        margin = np.where(high > low, 0.03 * (high - low), 1)
        return cls(embedding, dimensions, low - margin, high + margin)

    def unit(self, points: np.ndarray) -> np.ndarray:
        """Scale dimensions × cells so that the bounding box runs from 0 to 1."""
        return (points - self.low[:, None].astype(np.float32)) / (self.high - self.low)[:, None].astype(np.float32)

    def at(self, cells: np.ndarray) -> np.ndarray:
        """Return the coordinates of these sorted cells, as dimensions × cells."""
        chunks = _chunks(self.embedding, self.dimensions)
        return np.hstack([p[:, cells[(cells >= rows.start) & (cells < rows.stop)] - rows.start] for rows, p in chunks])

    def binned(self, channels: Channels, side: int) -> np.ndarray:
        """Return each grid bin's number of cells, then its sum of each channel. Cells with a NaN are left out."""
        shape = (side,) * len(self.dimensions)
        sums = np.zeros((1 + len(channels(slice(0, 0))), np.prod(shape) + 1))
        for rows, points in _chunks(self.embedding, self.dimensions):
            values = channels(rows)
            places = np.nan_to_num(self.unit(points) * side, posinf=0, neginf=0).astype(np.int32)
            valid = np.isfinite(points).all(axis=0) & np.isfinite(values).all(axis=0)
            bins = np.where(valid, np.ravel_multi_index(tuple(places), shape, mode="clip"), sums.shape[1] - 1)
            for total, weights in zip(sums, (1.0, *values.astype(np.float64)), strict=True):
                np.add.at(total, bins, weights)
        return sums[:, :-1].reshape(-1, *shape)


def _chunks(embedding: Embedding, dimensions: Sequence[int]) -> Iterator[tuple[slice, np.ndarray]]:
    for rows in spans(embedding.shape[0], CHUNK_CELLS):
        yield rows, np.ascontiguousarray(read_rows(embedding, rows).T[list(dimensions)])


def category_channels(codes: np.ndarray, colors: np.ndarray) -> Channels:
    """Colour cells by category. `colors` has an RGB row for each code, and a last row for missing values."""
    return lambda rows: colors.T[:, codes[rows]]


def dot_width(n_cells: int, side: int) -> int:
    """Return a dot's width in pixels: larger for fewer cells, and always enough to see a single cell."""
    return int(np.clip(round(0.4 * side / np.sqrt(max(n_cells, 1))), 3, side // 80)) | 1


@kernel
def _spread(sums: np.ndarray, ahead: int, behind: int, pixels: np.ndarray) -> None:
    """Add each bin that holds cells to the square of pixels around it. Most bins are empty, and cost nothing."""
    side = len(pixels)
    for x in range(side):
        for y in range(side):
            if sums[0, x, y]:
                for near_y in range(max(y - behind, 0), min(y + ahead + 1, side)):
                    for near_x in range(max(x - behind, 0), min(x + ahead + 1, side)):
                        for channel in range(len(sums)):
                            pixels[side - 1 - near_y, near_x, channel] += sums[channel, x, y]


def picture(sums: np.ndarray, width: int, colors_of: Callable[[np.ndarray], np.ndarray] | None = None) -> np.ndarray:
    """Render 2-D `View.binned` sums as RGBA bytes, top row first. `colors_of` maps mean channels to RGB."""
    side = sums.shape[1]
    spread = np.zeros((side, side, len(sums)), np.float32)
    _spread(np.ascontiguousarray(sums), width // 2, (width - 1) // 2, spread)
    rows, columns = np.nonzero(spread[:, :, 0])
    image = np.zeros((side, side, 4), np.uint8)
    if len(found := spread[rows, columns]):
        means, density = found[:, 1:] / found[:, :1], np.log(found[:, 0])
        image[rows, columns, :3] = np.round(255 * (means if colors_of is None else colors_of(means)).clip(0, 1))
        image[rows, columns, 3] = 255 * (0.7 + 0.3 * (density / max(density.mean(), 0.1)).clip(max=1))
    return image


def balanced_sample(codings: Sequence[np.ndarray], n_cells: int, size: int, run_length: int = 1) -> np.ndarray:
    """Return a sorted, evenly spread sample of cells, plus a few of each category that would be rare or absent in it.

    It is drawn in runs of `run_length` consecutive cells, which are much cheaper to read than scattered ones.
    """
    if n_cells <= size:
        return np.arange(n_cells)
    starts = np.linspace(0, n_cells - run_length, size // run_length).astype(int)
    picked = [(starts[:, None] + np.arange(run_length)).ravel()]
    for codes in codings:
        counts = np.bincount(codes[picked[0]].astype(int) + 1, minlength=int(codes.max(initial=0)) + 2)
        wanted = (max(min(20, size // len(counts)), 1) - counts).clip(0)
        for rows in spans(n_cells, CHUNK_CELLS) if wanted.any() else ():
            own = codes[rows].astype(np.int32) + 1
            candidates = np.flatnonzero(wanted[own])
            for code in np.unique(own[candidates]):
                picked.append(rows.start + candidates[own[candidates] == code][: wanted[code]])
                wanted[code] -= len(picked[-1])
    return np.unique(np.concatenate(picked))


def label_places(points: np.ndarray, codes: np.ndarray) -> dict[int, np.ndarray]:
    """Return a position for each category's label: its cell nearest to the median, so that it lies on the group."""
    places, codes = {}, np.where(np.isfinite(points).all(axis=0), codes, -1)
    for code in np.unique(codes[codes >= 0]):
        own = points[:, np.flatnonzero(codes == code)]
        places[int(code)] = own[:, np.abs(own - np.median(own, axis=1, keepdims=True)).sum(axis=0).argmin()]
    return places
