"""Pearson residuals for genes, TF-IDF for peaks and log ratios for antibodies. On data from disk they are deferred."""

from typing import Any

from anndata import AnnData
from dask.array import Array

from ..adapter.modalities import ANTIBODIES, feature_types, require_one_modality
from ..adapter.steps.decorator import step
from ..adapter.values.held import checked_counts
from ..adapter.values.matrices import array_like, element_of, obsm_element, set_matrix, set_obsm
from ..engine.progress import log
from ..errors import counted
from ..matrix.matrix import Matrix
from ..preprocessing.log_ratios import AXES, FLAVORS, CenteredLogRatio, LogRatio
from ..preprocessing.pearson import PearsonModel, PearsonResiduals
from ..preprocessing.tfidf import LogTfidf, Tfidf

RESIDUALS_KEY = "pearson_residuals_normalization"  # in uns, as in scanpy
ANTIBODIES_KEY = "protein_clr"


def _array_of(adata: AnnData, layer: str | None, obsm: str | None) -> Any:
    return adata.obsm[obsm] if obsm else adata.layers[layer] if layer else adata.X


def _replace_keeping_counts(adata: AnnData, matrix: Matrix, layer: str | None) -> None:
    """Set X or a layer. An X in memory that loses its zeros stays as a layer, which markers and clustering need."""
    if layer is None and not matrix.keeps_zeros and not isinstance(adata.X, Array) and "counts" not in adata.layers:
        adata.layers["counts"] = adata.X
    set_matrix(adata, matrix, layer)


@step(
    makes=[f"uns/{RESIDUALS_KEY}"],
    needs=["obsm/{obsm}"],
    takes=["counts"],
    gives=PearsonResiduals.yields,
    spares_x=["obsm"],
    computed=True,
)
def normalize_pearson_residuals(
    adata: AnnData,
    *,
    theta: float = 100,
    clip: float | None = None,
    check_values: bool = True,
    layer: str | None = None,
    obsm: str | None = None,
    inplace: bool = True,
    copy: bool = False,
) -> AnnData | dict[str, Any] | None:
    """Replace the counts by their Pearson residuals, instead of normalising, logging and scaling.

    The residual of a count x is (x − μ) / √(μ + μ²/θ), where μ is the cell's total times the gene's share of all
    counts. Dropping cells or genes later changes neither. The parameters go to
    `uns["pearson_residuals_normalization"]`.

    On data from disk this takes no extra memory. On data in memory the result is dense, so keep only the variable genes
    first. The counts then stay in `layers["counts"]`, unless there is such a layer already.

    Parameters
    ----------
    theta
        The overdispersion θ of the negative binomial model. Infinity gives the Poisson model.
    clip
        Clip the residuals to between −clip and clip. Default: the square root of the number of cells.
    check_values
        If False, accept values that are not whole numbers as counts, unless they are known to be transformed.
    layer, obsm
        Normalise this layer, or this entry of `obsm`, instead of X.
    inplace
        If False, change nothing, and return a dict of the residuals (`X`) and the parameters.
    copy
        Return a normalised copy.
    """
    name, model = "normalize_pearson_residuals", PearsonModel(theta, clip)
    adata = adata.copy() if copy else adata
    element = element_of(adata, layer) if obsm is None else obsm_element(adata, obsm, layer)
    require_one_modality(element.var, name)
    matrix = model.fit_transform(checked_counts(element, name, check_values))
    record = {"theta": theta, "clip": clip, "computed_on": layer or obsm or "adata.X"}
    if not inplace:
        return {"X": array_like(_array_of(adata, layer, obsm), matrix), **record}
    if obsm is None:
        _replace_keeping_counts(adata, matrix, layer)
    else:
        set_obsm(adata, obsm, element._replace(matrix=matrix), like=adata.obsm[obsm])
    adata.uns[RESIDUALS_KEY] = record | {"clip": model.clip_}
    return adata if copy else None


@step(makes=["uns/tfidf", "var/idf"], takes=["counts"], gives=LogTfidf.yields, computed=True)
def tfidf(adata: AnnData, *, scale_factor: float = 1e4, layer: str | None = None, copy: bool = False) -> AnnData | None:
    """Normalise the counts of ATAC peaks by TF-IDF, as Signac does by default.

    Each count becomes log(1 + scale_factor · TF · IDF). TF is the count divided by its cell's total. IDF is the number
    of cells divided by the peak's total, and is written to `var["idf"]`. For latent semantic indexing, follow it with
    `pp.pca(zero_center=False, max_depth_correlation=0.75)`.

    Parameters
    ----------
    scale_factor
        Multiplies the product before the logarithm.
    layer
        Normalise this layer instead of X.
    copy
        Return a normalised copy.
    """
    adata = adata.copy() if copy else adata
    require_one_modality(adata.var, "tfidf")
    counts = checked_counts(element_of(adata, layer), "tfidf")
    fitted = Tfidf(scale_factor).fit(counts)
    set_matrix(adata, fitted.transform(counts), layer)
    adata.var["idf"], adata.uns["tfidf"] = fitted.idf_, {"scale_factor": scale_factor}
    return adata if copy else None


@step(
    needs=["obsm/{obsm}"],
    makes=["uns/clr", f"obsm/{{key_added|{ANTIBODIES_KEY}}}", f"uns/{{key_added|{ANTIBODIES_KEY}}}"],
    choices={"by": AXES, "flavor": FLAVORS},
    takes=["counts"],
    gives=LogRatio.yields,
    spares_x=["obsm", "key_added"],
)
def clr(
    adata: AnnData,
    *,
    by: str = "cell",
    flavor: str = "standard",
    layer: str | None = None,
    obsm: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Normalise antibody counts to centred log ratios (CLR).

    By default each value becomes log(1 + x) minus the mean of that over the cell's antibodies.

    If X holds features of one type, the result replaces X. If the antibodies share X with genes, or are in `obsm`, the
    counts stay. The result then goes to `obsm["protein_clr"]`, and the antibodies' names to
    `uns["protein_clr"]["features"]`.

    Parameters
    ----------
    by
        "cell" takes the mean m over each cell's antibodies (Seurat's `margin=2`), which corrects for depth. "feature"
        takes it over each antibody's cells (Seurat's and muon's default).
    flavor
        "standard" gives log(1 + x) − m. "seurat" gives log(1 + x / exp(m)), as Seurat and muon do, and keeps zeros.
    layer, obsm
        Read this layer, or this entry of `obsm`, instead of X.
    key_added
        Write to this key of `obsm` and `uns`, wherever the antibodies are.
    copy
        Return a copy with the result.
    """
    adata = adata.copy() if copy else adata
    element = element_of(adata, layer) if obsm is None else obsm_element(adata, obsm, layer)
    antibodies = feature_types(element.var) == ANTIBODIES
    if mixed := obsm is None and antibodies.any() and not antibodies.all():
        element = element._replace(matrix=element.matrix.take(genes=antibodies), var=element.var[antibodies])
    elif obsm is None:
        require_one_modality(element.var, "clr")
    matrix = CenteredLogRatio(by, flavor).fit_transform(checked_counts(element, "clr"))
    record = {"by": by, "flavor": flavor}
    if obsm or key_added or mixed:
        key = key_added or ANTIBODIES_KEY
        set_obsm(adata, key, element._replace(matrix=matrix), like=_array_of(adata, layer, obsm))
        adata.uns[key] = record | {"features": element.var.index.to_numpy(object)}
        log.info(f"The log ratios of {counted(matrix.shape[1], 'antibody', 'antibodies')} are in obsm[{key!r}].")
    else:
        _replace_keeping_counts(adata, matrix, layer)
        adata.uns["clr"] = record
    return adata if copy else None
