"""Working out how another tool, such as scanpy, prepared the values of a PCA, so that new cells can be projected.

scanpy records neither the total, nor the clipping, nor which matrix it used. So each likely recipe is tried on a sample
of the reference's cells, and only one that gives back their stored PCs is accepted.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from ...engine.progress import log
from ...errors import InputError
from ...graph.points import Points
from ...matrix.matrix import Matrix
from ...matrix.scan import load_dense
from ...preprocessing.scaling import Scaler
from ...stats.matmul import project
from ...stats.moments import moments
from ...stats.reductions import extremes
from ..genes import numbered
from ..steps.rollback import shallow_copy
from ..values.depth import earlier_target, smallest_values, unlogged
from ..values.held import held_in, traces_of
from ..values.matrices import elements_in, embedding_of
from ..values.notes import Element, sample_values
from ..values.preparation import UNRECORDED_SCALING, Normalization, Preparation, stored_normalization, stored_scaler
from .pca import stored_loadings

EXACT, QUIET, ACCEPTED = 1e-5, 1e-3, 0.05  # errors of the PCs, relative to their spread
EQUAL_TOTALS = 1e-3  # relative
USUAL_LIMIT = 10.0  # of clipping, in scanpy's tutorials and in Seurat
ROUNDING = 1e-4  # of a zero that was scaled and unscaled in float32


class _Values(NamedTuple):
    """Normalised values of the reference, logged to `base` unless that is None."""

    element: Element
    base: float | None
    sample: sp.csr_matrix  # of all the element's genes, before the logarithm


class _Recipe(NamedTuple):
    error: float
    values: _Values
    scaler: Scaler | None
    prepared: Matrix  # what the PCA took
    shift: np.ndarray  # of the PCs, which is the same for all cells


def _limit(scaled: Element) -> float | None:
    """Return the value that scaling clipped to, which shows as a largest value that is a round number."""
    largest = float(extremes(scaled.matrix, by_cell=False).max())
    return round(largest, 1) if np.isclose(largest, round(largest, 1), rtol=1e-6) else None


def _before_scaling(adata: AnnData, scaled: Element, limit: float | None) -> _Values | None:
    """Undo scanpy's scaling with the means and deviations in `var`. None if that does not give logged counts."""
    pilot = scaled.matrix.pilot()
    as_stored = load_dense(pilot)
    scaler = stored_scaler(adata, {"zero_center": bool((as_stored < 0).any()), "max_value": limit})
    if scaler is None or not scaled.var.index.equals(adata.var_names):
        return None
    logged, clipped = load_dense(scaler.inverse_transform(pilot)), np.abs(as_stored) >= np.float32(scaler.limit)
    if logged.min() < -ROUNDING:  # as after regress_out
        return None
    sample = sp.csr_matrix(np.where(clipped | (logged < ROUNDING), 0, logged))
    element = scaled._replace(matrix=scaler.inverse_transform(scaled.matrix))
    marked = adata.uns.get("log1p")
    if (base := traces_of(element, sample).base if marked is None else marked.get("base") or np.e) is None:
        return None
    sample = unlogged(sample, base)
    # Clipped values are of rare genes, so most were a single count.
    single_counts = sp.csr_matrix(clipped).multiply(np.nan_to_num(smallest_values(sample))[:, None])
    return _Values(element, base, sp.csr_matrix(sample + single_counts))


def _sources(adata: AnnData, scaled: list[Element], limit: float | None) -> Iterator[_Values]:
    """Yield the values that the PCA may have started from. Those with most genes tell most about the totals."""
    for element in sorted(elements_in(adata), key=lambda each: -len(each.var)):
        element = element._replace(matrix=element.matrix.unscaled())
        if (held := held_in(element)).kind in ("log", "normalized"):
            yield _Values(element, held.base, unlogged(sample_values(element.matrix), held.base))
    yield from filter(None, (_before_scaling(adata, element, limit) for element in scaled))


def _scalers(adata: AnnData, matrix: Matrix, genes: np.ndarray, limit: float | None) -> Iterator[Scaler | None]:
    """Yield the likely scalings: none, that in `var`, and one fitted now, for a PCA that ran on a scaled copy."""
    yield None
    stored = stored_scaler(adata, {"zero_center": True}, genes)
    for scaler in (stored or Scaler().fit(matrix) for stored in dict.fromkeys([stored, None])):
        for max_value in dict.fromkeys([limit, USUAL_LIMIT]):
            for zero_center in (True, False):
                yield Scaler.of(scaler.mean_, scaler.std_, zero_center, max_value)


def _recipes(adata: AnnData, genes: np.ndarray, axes: np.ndarray) -> Iterator[_Recipe]:
    """Yield each likely recipe, with the error of the PCs that it gives."""
    scaled = [each for each in elements_in(adata) if held_in(each).kind == "scaled"]
    limit, names = _limit(scaled[0]) if scaled else None, numbered(adata.var_names)[genes]
    for values in _sources(adata, scaled, limit):
        if (columns := numbered(values.element.var.index).get_indexer(names)).min() < 0:
            continue
        matrix = values.element.matrix.take(genes=columns)
        stored = Points(embedding_of(adata, "X_pca"), "euclidean").take(matrix.pilot_rows())
        for scaler in _scalers(adata, matrix, genes, limit):
            prepared = scaler.transform(matrix) if scaler else matrix
            excess = project(prepared.pilot(), np.zeros(len(genes)), axes, np.float64)[:] - stored
            error = float(np.sqrt(excess.var(axis=0).sum() / stored.var(axis=0).sum()))
            yield _Recipe(error, values, scaler, prepared, excess.mean(axis=0))


def _best_recipe(adata: AnnData, genes: np.ndarray, axes: np.ndarray) -> _Recipe:
    best = None
    for recipe in _recipes(adata, genes, axes):
        if recipe.error < EXACT:
            return recipe
        best = recipe if best is None or recipe.error < 0.99 * best.error else best  # ties go to the first
    if best is None or not best.error < ACCEPTED:
        cause = (
            f"the closest attempt is off by {best.error:.0%}" if best else "it holds no logged values of their genes"
        )
        raise InputError(
            f"The reference's PCs cannot be reproduced by normalising, logging and scaling: {cause}. That happens "
            "after regress_out, ComBat or a rough solver, or when X, the genes or the PCs were changed later. Fit them "
            "again, with sd.pp.pca(reference, scale=True) on its logged values. Its labels and UMAP stay usable."
        )
    return best


def _normalization(adata: AnnData, values: _Values) -> tuple[float | None, Normalization | None]:
    """Return the total that the values were normalised to, and the record of the genes in it, where they are known."""
    if (record := stored_normalization(adata)) and Preparation.of(adata).target_sum == record.target_sum:
        return record.target_sum, record
    totals = values.sample.sum(axis=1).A1
    totals = totals[totals > 0]
    if np.ptp(totals) > EQUAL_TOTALS * totals.max():
        if target := earlier_target(adata, values.sample):
            log.warning(f"The reference has lost genes. Its values suggest that all were normalised to {target:.5g}.")
        return target, None
    target = float(f"{totals.mean():.6g}")
    return target, Normalization(target, np.empty(0, object), values.element.var.index.to_numpy(object))


def _recovered(reference: AnnData) -> AnnData:
    """Return a shallow copy whose PCA is on record as ours are."""
    loadings, width = np.nan_to_num(stored_loadings(reference).astype(np.float64)), reference.obsm["X_pca"].shape[1]
    if width > loadings.shape[1] or not loadings.any():
        raise InputError("The reference's obsm['X_pca'] does not come from its varm['PCs']. Run sd.pp.pca on it.")
    loadings = loadings[:, :width]
    genes = np.flatnonzero(loadings.any(axis=1))
    axes = loadings[genes]
    recipe = _best_recipe(reference, genes, axes)
    # The PCA's centre is the mean only if it centred, and if no cell has been dropped since.
    mean = moments(recipe.prepared).mean
    center = mean + axes @ (recipe.shift - mean @ axes)
    target, normalization = _normalization(reference, recipe.values)
    steps = Preparation(target, recipe.values.base, recipe.scaler)
    names = reference.var_names[genes].to_numpy(object)
    model = {"genes": names, "center": center, "recipe": steps.record(), "error": recipe.error}
    copy = shallow_copy(reference)
    copy.varm["PCs"], copy.uns["pca"] = loadings, {"params": {}, "model": model}
    copy.uns["normalize_total"] = normalization._asdict() if normalization else {}
    return copy


def with_model(reference: AnnData) -> AnnData:
    """Return the reference, or a shallow copy of it, with a PCA on record from which new cells can be projected."""
    if "PCs" not in reference.varm or "X_pca" not in reference.obsm:
        raise InputError(
            "The reference needs a PCA, in obsm['X_pca'] and varm['PCs']. Run sd.pp.pca on it, or use a result.zarr."
        )
    pca = reference.uns.get("pca", {})
    recipe = pca.get("model", {}).get("recipe", {})
    if "model" not in pca or "layer" in pca["params"] or recipe.get("other") == UNRECORDED_SCALING:
        recovered = _recovered(reference)
        if (error := recovered.uns["pca"]["model"]["error"]) > QUIET:
            log.warning(f"The reference's PCs are reproduced only to within {error:.1%}, and so are the new cells'.")
        return recovered
    if "base" in recipe and not recipe.keys() & {"target_sum", "other"}:  # our PCA, of values that another tool logged
        with suppress(InputError):  # new cells that are logged alike can be mapped without the total
            if (recovered := _recovered(reference)).uns["pca"]["model"]["error"] < QUIET:
                return recovered
    return reference
