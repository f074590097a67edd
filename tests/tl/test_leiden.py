import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from anndata import AnnData
from support import FORMS, as_form, counts, logged

import scdimred as sd


def simulate(sizes, n_genes=600):
    """Counts of types that each shift a tenth of the genes, and the type of each cell."""
    rng = np.random.default_rng(0)
    truth = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    shifts = (rng.random((len(sizes), n_genes)) < 0.1) * rng.normal(0, 1.8, (len(sizes), n_genes))
    rates = np.exp(rng.normal(0, 1.2, n_genes) + shifts)
    rates *= 1500 / rates.sum(axis=1, keepdims=True)
    return rng.poisson(rates[truth] * rng.lognormal(0, 0.3, (len(truth), 1))).astype("f4"), truth


def prepare(adata, **neighbors):
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    sd.pp.highly_variable_genes(adata, n_top_genes=400)
    sd.pp.pca(adata, 20, scale=True, max_value=10)
    sd.pp.neighbors(adata, **neighbors)
    return adata


@pytest.fixture(scope="module")
def prepared():
    values, truth = simulate([1000, 300, 180, 20])
    adata = AnnData(sp.csr_matrix(values), layers={"counts": values})
    adata.obs["type"] = pd.Categorical(truth.astype(str))
    return prepare(adata)


@pytest.fixture
def adata(prepared):
    return prepared.copy()


def test_result_has_scanpys_form_and_modularity(adata):
    before = adata.obsp["connectivities"].copy()
    sd.tl.leiden(adata, flavor="igraph", n_iterations=2, directed=False)
    sc.tl.leiden(reference := adata.copy(), flavor="igraph", n_iterations=2, directed=False)
    adata.obs["theirs"] = reference.obs["leiden"]
    sizes = adata.obs["leiden"].value_counts(sort=False)
    assert list(sizes.index) == [str(n) for n in range(len(sizes))] and sizes.is_monotonic_decreasing
    assert adata.uns["leiden"]["params"] == {"resolution": 1, "random_state": 0, "n_iterations": 2}
    assert (adata.obsp["connectivities"] != before).nnz == 0

    def modularity(key):
        members = pd.get_dummies(adata.obs[key]).to_numpy(float)
        shares = members.T @ (before @ members) / before.sum()
        return shares.trace() - np.square(shares.sum(axis=0)).sum()

    assert modularity("leiden") >= 0.995 * modularity("theirs")


def test_a_list_of_resolutions_equals_separate_calls(adata):
    sd.tl.leiden(adata, [0.1, 2])
    for key, resolution in {"leiden_0.1": 0.1, "leiden_2": 2}.items():
        sd.tl.leiden(adata, resolution)
        assert adata.obs[key].equals(adata.obs["leiden"]) and adata.uns[key]["params"]["resolution"] == resolution
    assert adata.obs["leiden_0.1"].nunique() < adata.obs["leiden_2"].nunique()


def test_every_way_to_name_the_graph(adata):
    sd.pp.neighbors(adata, 8, key_added="few")
    graph = adata.obsp["few_connectivities"]
    ways = [{"neighbors_key": "few"}, {"obsp": "few_connectivities"}, {"adjacency": graph.astype(float).tocoo()}]
    first, *others = (sd.tl.leiden(adata, copy=True, **way).obs["leiden"] for way in ways)
    assert "leiden" not in adata.obs and all(first.equals(other) for other in others)
    unweighted = sd.tl.leiden(adata, adjacency=graph, use_weights=False, copy=True).obs["leiden"]
    assert unweighted.equals(sd.tl.leiden(adata, adjacency=graph > 0, copy=True).obs["leiden"])


@pytest.mark.parametrize("resolution", [0.05, "auto"])
def test_restrict_to_relabels_only_those_groups(adata, resolution):
    adata.obs["group"] = adata.obs["type"].map({"0": "a", "1": "b", "2": "c", "3": None})
    sd.tl.leiden(adata, resolution, restrict_to=("group", ["b", "c"]))
    expected = adata.obs["type"].map({"0": "a", "1": "b-c,0", "2": "b-c,1", "3": "none"})
    assert list(adata.obs["leiden_R"].cat.categories) == ["a", "b-c,0", "b-c,1"]
    assert list(adata.obs["leiden_R"].astype(object).fillna("none")) == list(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"resolution": value}, "resolution=") for value in (-1, np.nan, "best", [], [1, "auto"], None)),
        ({"n_iterations": 0}, "n_iterations"),
        ({"directed": True}, "directed"),
        ({"flavor": "leidenalg"}, "flavor"),
        ({"restrict_to": "type"}, "a column and its groups"),
        ({"restrict_to": ("type", ["9"])}, "No cell has"),
        ({"neighbors_key": "other"}, "pp.neighbors"),
        ({"adjacency": np.eye(3)}, "shape"),
        ({"adjacency": np.eye(3), "obsp": "connectivities"}, "only one"),
    ],
)
def test_refusals(prepared, arguments, message):
    with pytest.raises(sd.InputError, match=message):
        sd.tl.leiden(prepared, **arguments)


def test_same_clusters_from_every_form_and_worker_count(tmp_path):
    found = []
    for number, form in enumerate(FORMS):
        with sd.settings.override(workers=1 + number % 2):
            adata = as_form(logged(counts()), form, tmp_path)
            sd.pp.pca(adata, 10)
            sd.pp.neighbors(adata)
            sd.tl.leiden(adata)
            sd.tl.leiden(adata, "auto", key_added="auto")
        found.append(adata.obs[["leiden", "auto"]].to_numpy())
    assert all(np.array_equal(found[0], other) for other in found[1:])


def test_auto_keeps_the_large_type_whole_and_the_rare_one_apart(adata):
    sd.tl.leiden(adata, key_added="fixed")
    sd.tl.leiden(adata, "auto")
    assert sd.metrics.adjusted_rand_index(adata.obs["type"], adata.obs["fixed"]) < 0.8
    assert sd.metrics.rand_index(adata.obs["type"], adata.obs["leiden"]) == 1


@pytest.mark.parametrize("sizes", [[1200], [2500, 15], [100, 100, 100]])
def test_auto_finds_the_number_of_types(sizes):
    adata = prepare(AnnData(simulate(sizes)[0]))
    sd.tl.leiden(adata, "auto")
    assert adata.obs["leiden"].value_counts().tolist() == sizes


def test_auto_joins_donors_that_shift_many_genes_a_little():
    """Each type switches on genes of its own. A donor shifts the others: enough to part the graph."""
    rng = np.random.default_rng(0)
    types, donors = np.repeat([0, 1, 2, 3], [500, 500, 500, 24]), np.arange(1524) % 2 * (np.arange(1524) < 1500)
    rates = np.exp(rng.normal(1, 0.5, 600) + rng.normal(0, 0.2, (2, 600)))[donors]
    rates[:, :120] = np.where(np.arange(120) // 30 == types[:, None], 4, 0.02)
    adata = prepare(AnnData(rng.poisson(rates).astype("f4")))
    sd.tl.leiden(adata, key_added="fixed")
    sd.tl.leiden(adata, "auto")
    assert adata.obs["fixed"].nunique() == 7
    assert sd.metrics.rand_index(types, adata.obs["leiden"]) == 1


@pytest.mark.parametrize(
    "state", ["counts", "scaled", "scaled by scanpy", "clipped by scanpy", "scaled with raw", "absent"]
)
@pytest.mark.filterwarnings("ignore:zero-centering")
def test_auto_finds_the_expression(adata, state):
    if state == "counts":
        adata = AnnData(adata.layers["counts"], adata.obs, obsm=adata.obsm, obsp=adata.obsp, uns={"neighbors": {}})
    elif state == "absent":
        adata.X = None
    else:
        adata.raw = adata.copy() if "raw" in state else None
        (sc if "scanpy" in state else sd).pp.scale(adata, max_value=10 if "clipped" in state else None)
    sd.tl.leiden(adata, "auto")
    assert adata.uns["leiden"]["evidence"] == ("embedding" if state == "absent" else "markers")
    assert sd.metrics.rand_index(adata.obs["type"], adata.obs["leiden"]) == 1


@pytest.mark.parametrize("n_dims", [2, 20])
def test_auto_leaves_one_normal_cloud_whole(n_dims):
    adata = AnnData(np.random.default_rng(0).normal(size=(2000, n_dims)).astype("f4"))
    sd.pp.neighbors(adata)
    sd.tl.leiden(adata, "auto")
    assert adata.obs["leiden"].nunique() == 1


def test_auto_on_a_sketch_labels_every_cell():
    values, truth = simulate([4000, 1500, 20], 400)
    adata = prepare(AnnData(values), sketch_size=2000)
    sd.tl.leiden(adata, "auto")
    assert adata.uns["leiden"]["route"] == "sketch"
    assert sd.metrics.rand_index(truth, adata.obs["leiden"]) == 1
    with pytest.raises(sd.InputError, match="whole graph"):
        sd.tl.leiden(adata, restrict_to=("leiden", ["0"]))


@pytest.mark.parametrize("resolution", [1.0, "auto"])
def test_duplicates_and_graphs_in_pieces(resolution):
    copies = np.repeat(np.arange(3), 20)
    adata = AnnData(counts(3)[copies, -40:])
    sd.pp.neighbors(adata)
    sd.tl.leiden(adata, resolution)
    assert sd.metrics.rand_index(copies, adata.obs["leiden"]) == 1
    lone = AnnData(counts(1500)[:, -5:])
    sd.tl.leiden(lone, resolution, adjacency=sp.csr_matrix((1500, 1500)))
    assert lone.obs["leiden"].nunique() == 1500
