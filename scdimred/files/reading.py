"""Opening data as an AnnData whose matrices stay on disk."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.lazy.origin import Origin, record_origin, table_paths
from ..adapter.lazy.provenance import remember_sources
from ..adapter.modalities import feature_types, listed, main_modality, of_types
from ..adapter.subsetting import keep
from ..adapter.values.held import DECLARABLE, held_in
from ..adapter.values.matrices import element_of
from ..engine.progress import log, progress_log
from ..errors import InputError, check_choice, option
from ..io.combine.concat import JOINS, SampleSheet, join
from ..io.combine.obs_table import with_labels
from ..io.dataset import Dataset, FormatOptions, names_fit
from ..io.discover.samples import locate
from ..io.formats.features import NoGenesError
from ..io.readers import read_samples
from ..io.write.atomic import PathLike
from .assembling import to_anndata, to_dataset, to_sample
from .counts_layer import declare, element_in, element_name, find_counts_layer, with_layer
from .results import is_result, reattach
from .saving import remember_stored, result_at

Layer = str | Mapping[str, str | None] | None


def read(
    source: PathLike | AnnData | Sequence[PathLike | AnnData] | Mapping[str, PathLike | AnnData],
    layer: Layer = None,
    obs: PathLike | pd.DataFrame | None = None,
    values: str | None = None,
    orientation: str | None = None,
    *,
    join: str = "inner",
    annotations: Sequence[str] | None = None,
    feature_types: str | Sequence[str] | None = None,
    genome: str | None = None,
    input: PathLike | Sequence[PathLike] | None = None,
) -> AnnData:
    """Open one or more files as one AnnData. The matrices stay on disk.

    Parameters
    ----------
    source
        An h5ad, zarr, 10x HDF5, loom, Matrix Market, CSV or TSV file, or a folder or archive of these. For many
        samples: a glob, a list, a dict from sample names to paths, or a sample sheet with a `path` column. An AnnData
        gives a copy that shares its matrices, and a list or dict of them is joined as files are.
    layer
        The layer to use as X, or "raw" for raw with its own genes. For many files, it may be a dict by sample.
    obs
        A table of cell annotations, as a file or a DataFrame. Its rows are matched by cell name and added to `obs`.
    values
        What X holds: "counts" (fractional ones too), "normalized", "log" or "continuous". Default: what the file
        records; failing that, whole numbers that are not negative are counts.
    orientation
        "cells_by_genes" or "genes_by_cells", for a table or Matrix Market file that does not show which it is.
    join
        Of many files, keep the genes that all have ("inner"), or that any has ("outer").
    annotations
        For a table: the columns or rows that hold numbers but are not expression, such as age. Those of text are
        recognised anyway. An empty list says that every column of numbers is expression.
    feature_types
        The feature types to keep, such as "Peaks" or "Antibody Capture", or "all". Default: "Gene Expression", without
        control probes and antibodies. An h5ad, zarr or loom file keeps all by default. There, peaks and antibodies are
        also recognised by their names.
    genome
        The one genome to keep of a 10x HDF5 file. By default all of them.
    input
        For the `result.zarr` of a run: where the run's input now is, if it has moved.

    Returns
    -------
    AnnData
        Its X, layers and raw are dask arrays, which read the files when their values are needed.
    """
    options = FormatOptions(orientation, annotations, feature_types, genome)
    is_as_stored = all(each is None for each in (layer, obs, values, feature_types))
    stored = result_at(source) if is_as_stored else None  # first, or a save meanwhile could be taken for read
    adata = _read(source, False, layer, obs, values, join, input, options)
    if stored:
        remember_stored(adata, *stored)
    return adata


def read_counts(
    source: Any, layer: Layer = None, obs: Any = None, values: str | None = None, join: str = "inner", **options: Any
) -> AnnData:
    """Like `read`, but X is whichever matrix holds counts, with the features of one type unless others are named.

    If no matrix holds counts, the user must give `values`.
    """
    read_with = partial(_read, source, values is None, layer, obs, values, join, options.pop("input", None))
    try:
        adata = read_with(FormatOptions(**options))
    except NoGenesError as error:
        if (modality := main_modality(error.args[1])) not in error.args[1]:
            raise
        adata = read_with(FormatOptions(**options | {"feature_types": modality}))
    if options.get("feature_types") is None:
        _keep_main_modality(adata)
    if values is not None and (held := held_in(element_of(adata))).kind != values:
        raise InputError(f"values={values!r} does not fit the data, since X holds {held}. Correct it, or leave it out.")
    return adata


def read_without_input(path: PathLike) -> AnnData:
    """Open one file or store with only what it holds itself. A result's input is not looked for."""
    datasets = read_samples(locate(path).unpacked().samples, FormatOptions())
    if len(datasets) != 1:
        raise InputError(f"{path} holds {len(datasets)} data sets. Name one file or store.")
    return to_anndata(datasets[0])


def _keep_main_modality(adata: AnnData) -> None:
    kept = (types := feature_types(adata.var)) == main_modality(types)
    if kept.any() and not kept.all():
        log.info(f"Left out {listed(types[~kept])}. To analyse another type, use {option('feature_types')}.")
        keep(adata, genes=kept)


def _read(
    source: Any,
    seek_counts: bool,
    layer: Layer,
    obs: Any,
    values: str | None,
    how: str,
    moved: Any,
    options: FormatOptions,
) -> AnnData:
    check_choice("join", how, JOINS)
    if values is not None:
        check_choice("values", values, DECLARABLE)
    sheet: SampleSheet  # empty where there is nothing to join
    if (objects := _named_objects(source)) or isinstance(source, AnnData):
        options.refuse_unused({"feature_types"}, "an AnnData")
        located, names, sheet = None, list(objects) or [""], {name: {} for name in objects}
        datasets = [to_sample(adata, name) for name, adata in objects.items()] or [to_dataset(source)]
    else:
        located = locate(source)
        samples = located.unpacked()
        if len(samples.samples) == 1 and str(found := located.samples[0].location) != located.source:
            log.info(f"Reading {found}.")
        names, datasets = [sample.name for sample in samples.samples], read_samples(samples.samples, options)
        sheet = {sample.name: sample.columns for sample in samples.samples if samples.named}
    detached = not seek_counts and layer is None and len(datasets) == 1 and is_result(datasets[0])
    datasets, layers = [reattach(dataset, read, moved) for dataset in datasets], _layers(layer, names)
    if seek_counts:
        layers = [find_counts_layer(dataset, each) for dataset, each in zip(datasets, layers, strict=True)]
    if not detached or datasets[0].X is not None:  # a result opens even without its input
        datasets = [with_layer(dataset, each, values) for dataset, each in zip(datasets, layers, strict=True)]
    dataset = datasets[0]
    if sheet:
        dataset = join(datasets, sheet, how, names_fit(sum(len(each.cells) for each in datasets)))
        _declare_jointly(dataset, datasets)
    if values is not None and dataset.X is not None:
        declare(dataset, values)
    if seek_counts:
        held, places = held_in(element_in(datasets[0])).kind, " or ".join(sorted(set(map(element_name, layers))))
        logger = progress_log if (held, places) == ("counts", "X") else log
        logger.info(f"Using the counts in {places}." if held == "counts" else f"Using the {held} values in {places}.")
    if obs is not None:
        dataset = with_labels(dataset, obs if isinstance(obs, pd.DataFrame) else Path(obs).expanduser())
    adata = to_anndata(dataset)
    if located:
        chosen = layers[0] if len(set(layers)) == 1 else dict(zip(names, layers, strict=True))
        given = asdict(options) | {"layer": chosen, "values": values, "join": how if how != "inner" else None}
        inputs = [*located.inputs(), *map(str, table_paths(obs))]
        arguments = {key: each for key, each in given.items() if each is not None}
        record_origin(adata, Origin(located.source, arguments, inputs))
        remember_sources(adata, dataset.cells)
    if options.feature_types not in (None, "all"):  # the readers of h5ad, zarr and loom keep every feature
        keep(adata, genes=of_types(adata.var, options.feature_types))
    return adata


def _named_objects(source: object) -> dict[str, AnnData]:
    """Return a list or mapping of AnnData objects by sample name, and nothing for any other source."""
    if isinstance(source, list | tuple):
        source = dict(enumerate(source))
    if isinstance(source, Mapping) and all(isinstance(each, AnnData) for each in source.values()):
        return {str(name): adata for name, adata in source.items()}
    return {}


def _layers(layer: Layer, samples: list[str]) -> list[str | None]:
    if not isinstance(layer, Mapping):
        return [layer] * len(samples)
    for name in layer:
        check_choice("layer: sample", name, samples)
    return [layer.get(name) for name in samples]


def _declare_jointly(joined: Dataset, datasets: list[Dataset]) -> None:
    """Record the kind of values that all the joined files hold. Refuse files that record different kinds."""
    if len(datasets) == 1 or not any(each.X.values or "log1p" in each.uns for each in datasets):
        return
    kinds = {}
    for dataset in datasets:
        held = held_in(element_in(dataset))
        kinds[held.kind + (f" (base {held.base:g})" if held.base not in (None, np.e) else "")] = dataset
    if len(kinds) > 1:
        (kind, one), (other_kind, other), *_ = kinds.items()
        raise InputError(
            f"{one.name} is recorded as {kind}, and {other.name} as {other_kind}, so they cannot be joined. Choose "
            f"matrices of one kind with {option('layer')}, or say what they all hold with {option('values')}."
        )
    if held.kind == "log":
        joined.uns["log1p"] = {"base": None if held.base == np.e else held.base}
    if held.known_by == "record":
        joined.X = replace(joined.X, values=held.kind)
        declare(joined, held.kind)
