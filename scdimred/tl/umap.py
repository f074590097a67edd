"""The UMAP layout of the cells."""

from typing import Any

import numpy as np
from anndata import AnnData

from ..adapter.annotations import column_of
from ..adapter.lazy.array import as_element
from ..adapter.records.graph import graph_of, graph_used
from ..adapter.steps.declaration import Arguments, Cost, Size
from ..adapter.steps.decorator import step
from ..adapter.values.matrices import embedding_of
from ..engine import budget
from ..errors import InputError, check_choice, check_numbers
from ..graph.build import Graph
from ..graph.layout import curve_parameters, layout_bytes, optimize_layout
from ..graph.spectral import spectral_start

SMALL_GRAPH = 10_000


def _peak_bytes(size: Size, arguments: Arguments) -> float:
    return size.held_after + layout_bytes(size.nodes, arguments["n_components"]) + 8 * size.edges


def _least_bytes(n_nodes: int, width: int, arguments: Arguments) -> float:
    return layout_bytes(n_nodes, arguments["n_components"])


@step(
    needs=[graph_used],
    makes=["obsm/{key_added|X_umap}", "uns/{key_added|umap}"],
    choices={"method": ("umap",)},
    computed=True,
    cost=Cost(_peak_bytes, growth=1.05, least_for_cells=_least_bytes),
)
def umap(
    adata: AnnData,
    *,
    min_dist: float = 0.5,
    spread: float = 1.0,
    n_components: int = 2,
    maxiter: int | None = None,
    alpha: float = 1.0,
    gamma: float = 1.0,
    negative_sample_rate: int = 5,
    init_pos: str | np.ndarray | None = "spectral",
    random_state: int = 0,
    a: float | None = None,
    b: float | None = None,
    method: str = "umap",
    key_added: str | None = None,
    neighbors_key: str | None = "neighbors",
    copy: bool = False,
) -> AnnData | None:
    """Compute a UMAP embedding from the neighbour graph.

    Writes `obsm["X_umap"]` and `uns["umap"]`. The same seed gives the same embedding with any number of workers. If the
    graph is of a subsample (`sketch_size`), the other cells are placed among their nearest cells in it, and
    `uns["umap"]["route"]` says so.

    Parameters
    ----------
    min_dist, spread
        How close cells may lie, and the scale on which their similarity falls off. They set `a` and `b`.
    n_components
        Dimensions of the layout.
    maxiter
        The number of epochs. Default: 500 up to 10,000 cells, and 200 above.
    alpha
        The initial learning rate, which falls to 0.
    gamma, negative_sample_rate
        The weight of negative samples, which push random cells apart, and their number for each edge.
    init_pos
        The initial positions: "spectral", "random", "paga" after `scanpy.pl.paga`, an array or a key of `obsm`.
    random_state
        Seed of the start and of the optimisation.
    a, b
        The similarity at distance d is 1 / (1 + a d²ᵇ). Give both or neither.
    method
        Only "umap".
    key_added
        Use this key in `obsm` and `uns` instead.
    neighbors_key
        The `key_added` of `pp.neighbors`.
    copy
        Return a copy with the results.
    """
    if (a is None) != (b is None):
        raise InputError("Give both a and b, or neither, to derive them from min_dist and spread.")
    check_numbers(1, whole=True, n_components=n_components)
    check_numbers(
        0, whole=True, maxiter=maxiter or 0, negative_sample_rate=negative_sample_rate, random_state=random_state
    )
    check_numbers(0, min_dist=min_dist, alpha=alpha, gamma=gamma)
    if a is None or b is None:
        check_numbers(1e-3, spread=spread)
        if min_dist > spread:
            raise InputError(f"min_dist={min_dist} must not exceed spread={spread}.")
        a, b = curve_parameters(spread, min_dist)
    else:
        check_numbers(1e-9, a=a, b=b)
    adata = adata.copy() if copy else adata
    graph = graph_of(adata, neighbors_key)
    n_nodes = graph.connectivities.n_nodes
    if not graph.connectivities.n_edges:
        raise InputError("The neighbour graph has no edges among these cells. Run pp.neighbors again.")
    budget.require(layout_bytes(n_nodes, n_components), f"A layout of {n_nodes:,} cells in {n_components} dimensions")
    layout = optimize_layout(
        graph.connectivities,
        _start(adata, graph, init_pos, n_components, random_state),
        a=a,
        b=b,
        n_epochs=(500 if n_nodes <= SMALL_GRAPH else 200) if maxiter is None else maxiter,
        alpha=alpha,
        gamma=gamma,
        negative_sample_rate=int(negative_sample_rate),
        seed=random_state,
    )
    adata.obsm[key_added or "X_umap"] = as_element(graph.extend_layout(layout))
    adata.uns[key_added or "umap"] = {"params": {"a": a, "b": b, "random_state": random_state}, "route": graph.route}
    return adata if copy else None


def _start(adata: AnnData, graph: Graph, init_pos: Any, n_dims: int, seed: int) -> np.ndarray:
    """Return a new float32 array of the nodes' initial positions."""
    if init_pos is None or isinstance(init_pos, str):
        check_choice("init_pos", init_pos or "spectral", ("spectral", "random", "paga", *adata.obsm))
        if init_pos == "paga":
            return _paga_start(adata, graph, n_dims, seed)
        if init_pos == "random":
            return np.random.default_rng(seed).random((graph.connectivities.n_nodes, n_dims), np.float32)
        if init_pos not in adata.obsm:
            return spectral_start(graph.connectivities, n_dims, seed)
        init_pos = embedding_of(adata, init_pos)
    if np.shape(init_pos) != (adata.n_obs, n_dims):
        raise InputError(f"init_pos has shape {np.shape(init_pos)}, but the layout needs {(adata.n_obs, n_dims)}.")
    given = graph.in_graph(init_pos if hasattr(init_pos, "dtype") else np.asarray(init_pos))
    return graph.connectivities.to_nodes(given[0 : graph.connectivities.n_nodes]).copy()


def _paga_start(adata: AnnData, graph: Graph, n_dims: int, seed: int) -> np.ndarray:
    """Return initial positions that put each cell near its group's position in the PAGA layout."""
    if "pos" not in (paga := adata.uns.get("paga", {})) or n_dims != 2:
        raise InputError("init_pos='paga' needs two components, and scanpy's tl.paga and pl.paga to have run.")
    codes = column_of(adata.obs, paga["groups"]).array.codes
    places = np.asarray(paga["pos"], "f4")[
        graph.connectivities.to_nodes(codes if graph.rows is None else codes[graph.rows])
    ]
    return places + np.float32(0.02 * np.ptp(paga["pos"])) * np.random.default_rng(seed).standard_normal(
        places.shape, "f4"
    )
