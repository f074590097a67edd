"""Giving clusters names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..adapter.annotations import column_of
from ..adapter.genes import find_gene_set
from ..adapter.steps.decorator import step
from ..adapter.values.expression import expression_of
from ..errors import InputError, suggest
from ..markers.gene_sets import cluster_scores
from ..metrics.labels import encode_labels
from ..stats.grouped import crossed
from ..stats.moments import Groups


@step(needs=["obs/{groupby}"], makes=["obs/{key_added}", "uns/{key_added}"], describes="obs/{groupby}", clusters=True)
def name_clusters(
    adata: AnnData,
    groupby: str = "leiden",
    *,
    names: Mapping[str | int, str] | None = None,
    markers: Mapping[str, Sequence[str]] | None = None,
    min_score: float = 0.25,
    key_added: str = "cluster_name",
    use_raw: bool | None = None,
    layer: str | None = None,
) -> None:
    """Give the clusters names, either directly or from lists of marker genes.

    Writes `obs[key_added]`. A cluster that gets no name keeps its own. `uns[key_added]` holds the table `names`, with a
    row for each cluster. With `markers`, it also holds each cluster's `scores` for each name.

    Parameters
    ----------
    groupby
        The column of `obs` that holds the clusters.
    names
        A name for some clusters, such as `{0: "T cell", 3: "T cell"}`. These win over `markers`.
    markers
        The genes that mark each name, by symbol or id, such as `{"B cell": ["MS4A1", "CD79A"]}`. A cluster takes the
        name whose genes score highest in it.
    min_score
        The score, from 0 to 1, that a cluster needs to take a name by markers.
    key_added
        The key in `obs` and `uns`.
    use_raw, layer
        The logged values to read. By default those of raw, or else of X.
    """
    if not names and not markers:
        raise InputError("Give names={cluster: name}, or markers={name: [genes]}, or both.")
    if key_added == groupby:
        raise InputError(f"key_added={key_added!r} would overwrite the clusters. Choose another key.")
    codes, categories = encode_labels(column_of(adata.obs, groupby), ignore_labels=None)
    groups, members = crossed([Groups(codes, len(categories))])
    clusters = pd.Index(categories[members[:, 0]].astype(str), dtype=object)
    table = pd.DataFrame({"name": clusters}, index=clusters, dtype=object)
    for cluster in names or {}:
        if str(cluster) not in clusters:
            raise InputError(f"There is no cluster {cluster!r} in obs[{groupby!r}]. {suggest(cluster, clusters)}")
    result: dict[str, Any] = {"params": {"groupby": groupby, "min_score": min_score}}
    if markers:
        found = expression_of(adata, "name_clusters", layer, use_raw, any_kind=True)
        matrix, var = found.matrix, found.var
        if (base := found.held.log_base) is None:
            raise InputError("Naming by markers needs logged values. Run pp.normalize_total and pp.log1p first.")
        gene_sets = [find_gene_set(var, genes, f"markers[{name!r}]") for name, genes in markers.items()]
        used = groups.codes >= 0
        scores = cluster_scores(matrix.take(used), Groups(groups.codes[used], groups.count), gene_sets, base)
        result["scores"] = scores = pd.DataFrame(scores, clusters, pd.Index(map(str, markers), dtype=object))
        table["score"] = scores.max(axis=1)
        table.loc[table["score"] >= min_score, "name"] = scores.idxmax(axis=1)
    for cluster, name in (names or {}).items():
        table.loc[str(cluster), "name"] = str(name)
    numbers, distinct = pd.factorize(table["name"])
    adata.obs[key_added] = pd.Categorical.from_codes(np.append(numbers, -1).astype(np.int32)[groups.codes], distinct)
    adata.uns[key_added] = result | {"names": table}
