"""The report's views of the embedding: an image of all cells for each colouring, and a sample to interact with."""

from base64 import b64encode
from io import BytesIO
from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.colors import to_hex, to_rgba_array
from PIL import Image

from ..adapter.records.summaries import categories_of
from ..adapter.values.matrices import embedding_of
from ..drawing.colors import FIRST, MISSING
from ..drawing.raster import View, balanced_sample, category_channels, dot_width, label_places, picture
from ..engine.threads import thread_map
from ..stats.moments import Groups

PIXELS = 900
SAMPLE_CELLS = 20_000
MAX_COLORINGS = 6
MAX_CATEGORIES = 500  # in a legend; the smaller ones are still drawn


def _uint16_base64(values: np.ndarray) -> str:
    return b64encode(np.ascontiguousarray(values, "<u2").tobytes()).decode()


def _image(rgba: np.ndarray) -> str:
    """Return a JPEG data URL. Being lossy, it stays under a megabyte for any content."""
    page = Image.new("RGB", rgba.shape[:2], "white")
    page.paste(cells := Image.fromarray(rgba), mask=cells)
    page.save(file := BytesIO(), "JPEG", quality=88, subsampling=0)
    return f"data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}"


def embedding_views(adata: AnnData, keys: list[str]) -> dict[str, Any] | None:
    """Return the data for page.js, coloured by the columns `keys`. "flat" is the 2D view, and "deep" the 3D one."""
    widths = {key: adata.obsm[key].shape[1] for key in ("X_umap", "X_pca_harmony", "X_pca") if key in adata.obsm}
    flat, deep = (next((key for key, width in widths.items() if width >= least), None) for least in (2, 3))
    if flat is None:
        return None
    colorings = {key: categories_of(adata, key) for key in keys[:MAX_COLORINGS]}
    colorings = colorings or {"cells": (np.zeros(adata.n_obs, np.int8), ["all cells"], [FIRST[0]])}
    cells = balanced_sample([codes for codes, _, _ in colorings.values()], adata.n_obs, SAMPLE_CELLS)
    view = View.of(embedding_of(adata, flat), (0, 1))
    points = view.unit(view.at(cells))

    def coloring(key: str) -> dict[str, Any]:
        codes, names, colors = colorings[key]
        sums = view.binned(category_channels(codes, to_rgba_array([*colors, MISSING])[:, :3]), PIXELS)
        sizes = Groups(codes, len(names)).sizes()
        listed = np.sort(np.argsort(-sizes, kind="stable")[: min(MAX_CATEGORIES, np.count_nonzero(sizes))])
        numbers = np.full(len(names) + 1, len(listed))
        numbers[listed] = np.arange(len(listed))
        places = label_places(points, own := numbers[codes[cells]])
        categories = [
            {"name": str(names[code]), "color": to_hex(colors[code]), "cells": int(sizes[code])}
            | {"place": np.round(places.get(number, []), 3).tolist()}
            for number, code in enumerate(listed)
        ]
        image, others = _image(picture(sums, dot_width(adata.n_obs, PIXELS))), adata.n_obs - int(sizes[listed].sum())
        return {"key": key, "image": image, "categories": categories, "others": others, "codes": _uint16_base64(own)}

    names = {"X_umap": "UMAP", "X_pca_harmony": "corrected principal components", "X_pca": "principal components"}
    views = {"flat": names[flat], "sampled": len(cells), "points": _uint16_base64(65535 * np.nan_to_num(points).T)}
    if deep is not None:
        space = View(embedding_of(adata, deep), (0, 1, 2), np.zeros(3), np.ones(3)).at(cells)
        space = np.nan_to_num(space - np.nanmean(space, axis=1, keepdims=True))
        space /= np.percentile(np.linalg.norm(space, axis=0), 99.9) or 1
        views |= {"deep": names[deep], "space": _uint16_base64((32768 + 8192 * space.T).clip(0, 65535))}
    return views | {"colorings": thread_map(coloring, colorings, task_bytes=100 * PIXELS**2)}
