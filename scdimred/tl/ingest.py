"""Mapping new cells onto a finished result."""

import os
from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.annotations import batches_of, column_of
from ..adapter.genes import aligned_genes
from ..adapter.lazy.array import as_element
from ..adapter.records.foreign_pca import with_model
from ..adapter.records.pca import stored_projection
from ..adapter.records.reference import prepared_like, search_space, values_to_map
from ..adapter.steps.decorator import step
from ..adapter.values.matrices import embedding_of
from ..engine import budget
from ..engine.progress import log
from ..engine.settings import settings
from ..errors import InputError, counted, out_of
from ..files.reading import read_without_input
from ..graph.placement import place_points
from ..graph.points import Points
from ..integration.novelty import misfit
from ..integration.transfer import aligned, landmarks, neighbors_in, transferred
from ..metrics.labels import encode_labels
from ..stats.moments import Groups

UNASSIGNED = "unassigned"
REFERENCE_BYTES = 2**25  # a budget to open it in, which leaves its graphs and large embeddings on disk


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _shared_genes(own: pd.DataFrame, var: pd.DataFrame, min_shared: float) -> np.ndarray:
    columns = aligned_genes(own, var)
    if (n_shared := int((columns >= 0).sum())) < max(min_shared * len(var), 1):
        raise InputError(
            f"The new cells have {n_shared} of the {len(var)} genes of the reference's PCA, too few. The reference has "
            f"names such as {var.index[columns.argmin()]!r}, and the new cells such as {own.index[0]!r}. Check the "
            f"species and the naming, fit the reference on the genes that both have, or lower min_shared={min_shared}."
        )
    if n_shared < len(var):
        log.info(f"The new cells have {n_shared} of the {len(var)} genes of the reference's PCA.")
    return columns


def _write_labels(adata: AnnData, key: str, codes: np.ndarray, names: pd.Index, confidence: np.ndarray) -> None:
    if key in adata.obs and f"{key}_confidence" not in adata.obs:
        adata.obs[f"{key}_original"] = adata.obs[key]
    categories = pd.Index([*map(str, names), UNASSIGNED], dtype=object).unique()
    codes = np.where(codes < 0, categories.get_loc(UNASSIGNED), codes)
    adata.obs[key], adata.obs[f"{key}_confidence"] = pd.Categorical.from_codes(codes, categories), confidence


@step(
    needs=["obs/{batch_key}"],
    makes=[
        *("uns/ingest", "obsm/X_pca", "obsm/X_pca_harmony", "obsm/X_umap", "obs/ingest_misfit"),
        *("obs/{obs}", "obs/{obs}_confidence", "obs/{obs}_original"),
    ],
    choices={"embedding_method": ("pca", "umap")},
    computed=True,
)
def ingest(
    adata: AnnData,
    reference: AnnData | str | os.PathLike[str],
    *,
    obs: str | Sequence[str] | None = None,
    embedding_method: str | Sequence[str] | None = None,
    batch_key: str | None = None,
    k: int = 15,
    min_confidence: float = 0.0,
    max_misfit: float | None = None,
    min_shared: float = 0.5,
    random_state: int = 0,
    inplace: bool = True,
) -> AnnData | None:
    """Map new cells onto a reference, and transfer its labels to them.

    The new cells' counts are normalised as the reference's were, but X is left as it is. Writes `obsm["X_pca"]`, and
    `obsm["X_pca_harmony"]` and `obsm["X_umap"]` if the reference has them.

    For each label it writes `obs[label]` and `obs[label + "_confidence"]`. A column that was there moves to
    `obs[label + "_original"]`. `obs["ingest_misfit"]` says how unlike the reference each cell is. Cells with a high
    misfit are labelled "unassigned".

    Parameters
    ----------
    reference
        An AnnData after `pp.pca`, the output of `get.reference`, or the path of either. Its counts are not read. The
        PCA may also be scanpy's, if the reference still has the values that reproduce it.
    obs
        The reference's columns of labels to transfer.
    embedding_method
        "pca", "umap" or both. Default: those that the reference has.
    batch_key
        The column of `obs` that names the new cells' samples, each of which is aligned on its own.
    k
        The number of nearest reference cells that vote on each label.
    min_confidence
        Leave a cell unassigned if less than this share of the votes agree.
    max_misfit
        Leave a cell unassigned if its misfit is above this. Default: 0.3, or more under a batch effect.
    min_shared
        Refuse if the new cells have less than this share of the genes of the reference's PCA.
    random_state
        Seed of the clusterings and the search.
    inplace
        If False, return a copy with the results.
    """
    if not isinstance(reference, AnnData):
        with settings.override(memory=budget.RUNTIME + REFERENCE_BYTES):
            reference = read_without_input(reference)
        budget.give_back()
    reference = with_model(reference)
    model, var, preparation = stored_projection(reference)
    methods = ["pca", "umap"][: 1 + ("X_umap" in reference.obsm)] if embedding_method is None else embedding_method
    methods = _listed(methods)
    if "umap" in methods and "X_umap" not in reference.obsm:
        raise InputError("The reference has no obsm['X_umap']. Run tl.umap on it, or pass embedding_method='pca'.")
    if not adata.n_obs or k < 1:
        raise InputError(
            f"ingest needs at least one cell and k of 1 or more, and got {counted(adata.n_obs, 'cell')} and k={k}."
        )
    labels = {key: encode_labels(column_of(reference.obs, key, "the reference's obs"), None) for key in _listed(obs)}
    adata = adata if inplace else adata.copy()
    batches = batches_of(adata, batch_key)[0] if batch_key else Groups(np.zeros(adata.n_obs, np.int8), 1)
    values = values_to_map(adata, preparation)
    columns = _shared_genes(values.var, var, min_shared)
    matrix = prepared_like(adata, values, reference, preparation)
    genes, model = columns[columns >= 0], model.of_genes(columns >= 0)

    space, sigma = search_space(reference)
    rows = landmarks(embedding_of(reference, space), random_state)

    def at_landmarks(key: str) -> np.ndarray:
        return Points(embedding_of(reference, key), "euclidean").take(rows)

    scores, targets = model.transform(matrix.take(genes=genes)), at_landmarks(space)
    moved = aligned(scores, batches, targets, sigma, random_state)
    embeddings = {space: moved, "X_pca": scores} if "pca" in methods else {}
    record = {"n_shared_genes": len(genes), "n_reference_genes": len(var), "space": space}
    record["reference_error"] = reference.uns["pca"]["model"].get("error", 0.0)
    if labels or "umap" in methods:
        neighbors, record["recall"] = neighbors_in(targets, moved, min(k, len(rows)), random_state)
    if "umap" in methods:
        embeddings["X_umap"] = place_points(at_landmarks("X_umap"), neighbors)
    if labels:
        pcs = at_landmarks("X_pca") if space != "X_pca" else targets
        found = misfit(matrix, genes, model, pcs, neighbors, batches, random_state)
        foreign = found.foreign if max_misfit is None else found.values > max_misfit
        if foreign.any():
            log.info(
                f"Labelled {out_of(foreign.sum(), adata.n_obs, 'cells')} {UNASSIGNED!r}, as unlike any cell of the "
                "reference."
            )
        for key, (codes, names) in labels.items():
            voted, confidence = transferred(codes[rows], neighbors)
            confidence[foreign | (voted < 0)] = 0
            _write_labels(adata, key, np.where(foreign | (confidence < min_confidence), -1, voted), names, confidence)
        adata.obs["ingest_misfit"] = found.values
    for key, embedding in embeddings.items():
        adata.obsm[key] = as_element(embedding)
    adata.uns["ingest"] = record
    return None if inplace else adata
