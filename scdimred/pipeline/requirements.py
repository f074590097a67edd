"""Follows the steps on paper, so that a missing column or a wrong order is named before any step runs."""

from collections.abc import Iterator, Mapping
from typing import Any

from anndata import AnnData

from ..adapter.annotations import batches_of, column_of
from ..adapter.names import columns_on_disk
from ..errors import InputError, suggest
from ..metrics.labels import encode_labels
from .config import Config
from .steps import Step, step_parameters

CLUSTERING = ("leiden", "kmeans", "name_clusters")

# What a step adds, as the starts of names. `key_added` comes on top.
_MAKES = {
    "calculate_qc_metrics": ("n_", "total_", "pct_", "log1p_"),
    "filter_cells": ("n_genes", "n_counts"),
    "scrublet": ("doublet_score", "predicted_doublet"),
    "pca": ("X_pca",),
    "harmony_integrate": ("X_pca_harmony",),
    "neighbors": ("neighbors",),
    "umap": ("X_umap",),
    "leiden": ("leiden",),
    "ingest": ("",),  # whatever the reference holds
}
_NAMING = ("key_added", "score_name", "adjusted_basis")
_COLUMNS = ("labels", "batch_key", "groupby", "by", "key", "keys")
_NEEDS = {"harmony_integrate": "X_pca", "neighbors": "X_pca", "kmeans": "X_pca"}
_NEEDS |= {"leiden": "neighbors", "umap": "neighbors"}
_INSTEAD = ("use_rep", "basis", "neighbors_key", "obsp")
_CENTERING = ("scale", "regress_out")
_NEVER_AFTER = {
    "normalize_total": ("normalize_total", "log1p", *_CENTERING),
    "log1p": ("log1p", *_CENTERING),
    **dict.fromkeys(("calculate_qc_metrics", "filter_cells", "filter_genes", "highly_variable_genes"), _CENTERING),
    "regress_out": _CENTERING,
}
_SMALL_PANEL = 50  # genes, up to which X itself serves as the embedding


def check_order(config: Config) -> None:
    """What is wrong on any data."""
    done: set[tuple[str, Any]] = set()
    for step in config.steps:
        layer = step.arguments.get("layer")
        for earlier in _NEVER_AFTER.get(step.name, ()):
            if (earlier, layer) in done and not step.adapt and not step.arguments.get("use_raw"):
                remedy = "Keep one of them." if earlier == step.name else f"Move it before {earlier}."
                raise InputError(f"The step {step.name} cannot come after {earlier}. {remedy}")
        done.add((step.name, layer))
        if step.name == "restore_counts":
            done = {each for each in done if each[1] is not None}
        if step.name in CLUSTERING and config.labels == result_key(step.name, step.arguments):
            raise InputError(
                f"The step {step.name} would overwrite the labels in obs[{config.labels!r}]. "
                f"Give its clusters another name, as with --set {step.name}.key_added=clusters."
            )


def result_key(name: str, arguments: Mapping[str, Any]) -> str:
    parameter = step_parameters(name).get("key_added")
    return arguments.get("key_added") or (parameter and parameter.default) or name


def check_against(config: Config, adata: AnnData) -> None:
    """What is wrong on this input, from its annotations alone."""
    columns = [str(name) for name in adata.obs.columns]
    made: list[str] = []
    named = {config.labels, config.batch, config.donor}.union(*map(_columns_used, config.steps))
    for name in filter(named.__contains__, columns_on_disk(adata.obs)):
        column_of(adata.obs, name)  # says that it was too large to load
    for key in ("labels", "batch", "donor"):
        if (name := getattr(config, key)) is not None and name not in columns:
            raise InputError(f"{key}: the input has no column {name!r} in obs. {suggest(name, columns)}")
    if config.labels:
        encode_labels(adata.obs[config.labels])  # refuses a continuous column
    if config.batch:
        batches_of(adata, config.batch)  # and one with gaps
    present = {*adata.obsm, *(key for key in adata.uns if key != "neighbors" or "connectivities" in adata.obsp)}
    for number, step in enumerate(config.steps):
        later = config.steps[number + 1 :]
        for name in () if step.adapt else _columns_used(step):
            if name not in columns and not name.startswith(tuple(made)):
                remedy = _maker(name, later) or suggest(name, columns)
                raise InputError(f"The step {step.name} needs a column {name!r} in obs, and finds none. {remedy}")
        needed = _NEEDS.get(step.name) and next(
            (step.arguments[key] for key in _INSTEAD if step.arguments.get(key)), _NEEDS[step.name]
        )
        if needed and needed not in {*present, *adata.obsp, "X"} and not needed.startswith(tuple(made)):
            few_genes = adata.n_vars <= _SMALL_PANEL or any(map(_may_drop_genes, config.steps[:number]))
            on_x = step.name in ("neighbors", "kmeans") and (few_genes or step.arguments.get("n_pcs") == 0)
            if not (needed == "X_pca" and on_x and not any(each.name == "pca" for each in later)):
                remedy = _maker(needed, later) or suggest(needed, adata.obsm)
                raise InputError(f"The step {step.name} needs {needed!r}, which no earlier step makes. {remedy}")
        made += _makes(step)


def _may_drop_genes(step: Step) -> bool:
    chooses = step.name in ("variance_threshold", "drop_correlated") or step.supervised
    return chooses or any(step.arguments.get(key) for key in ("subset", "genes", "var"))


def _makes(step: Step) -> Iterator[str]:
    yield from _MAKES.get(step.name, ())
    for key, parameter in step_parameters(step.name).items():
        if key in _NAMING and isinstance(name := step.arguments.get(key, parameter.default), str):
            yield name


def _maker(name: str, later: tuple[Step, ...]) -> str | None:
    for step in later:
        if name.startswith(tuple(_makes(step))):
            return f"Move {step.name} before it."
    usual = {"kmeans": ("kmeans",)} | _MAKES
    makers = [maker for maker, starts in usual.items() if all(starts) and name.startswith(starts)]
    return f"Add the step {makers[-1]} before it." if makers else None


def _columns_used(step: Step) -> Iterator[str]:
    by_gene = step.arguments.get("axis") in (1, "var")
    keys = (*(() if by_gene else _COLUMNS), *(("groups",) if step.supervised else ()))
    for value in (step.arguments.get(key) for key in keys):
        yield from (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str))
    if step.name == "subset":
        yield from step.arguments.get("obs") or ()
