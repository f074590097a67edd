import json

import numpy as np
import pytest
import scipy.sparse as sp
from anndata import AnnData
from support import counts, shared

import scdimred as sd
from scdimred.pipeline.config.defaults import default_steps


def apply_defaults(adata, names):
    for step in default_steps(None):
        if step.name in names and (adapted := step.adapt(adata) if step.adapt else {}) is not None:
            inplace = {"inplace": True} if step.name == "calculate_qc_metrics" else {}
            getattr(sd.tl if step.name == "leiden" else sd.pp, step.name)(adata, **adapted | step.arguments | inplace)
    return adata


FILTERS = {"calculate_qc_metrics", "call_cells", "filter_genes", "filter_cells", "filter_damaged"}
TO_CLUSTERS = FILTERS | {"normalize_total", "log1p", "highly_variable_genes", "pca", "neighbors", "leiden"}


@pytest.mark.parametrize("n_genes", [33, 200])
@pytest.mark.parametrize("shallow_share", [0, 0.4, 1])
def test_filters_keep_panels_and_shallow_samples(n_genes, shallow_share):
    values = counts(1000)[:, -n_genes:].astype(int)
    shallow = slice(int(1000 * shallow_share))
    values[shallow] = np.random.default_rng(0).binomial(values[shallow], 0.04)
    assert apply_defaults(AnnData(sp.csr_matrix(values)), FILTERS).n_obs >= 940


def test_filters_drop_nearly_empty_droplets():
    values = counts(1000)
    values[:20, :-5] = 0
    assert list(apply_defaults(AnnData(values), FILTERS).obs_names) == [str(n) for n in range(20, 1000)]


def test_default_clusters_beat_scanpys_on_labelled_data():
    """A guard, not a score: these sets fitted the weights. benchmarks/quality.py leaves each study out."""
    gains = []
    for folder in map(shared, ("labelled", "studies")):
        for entry in json.loads((folder / "index.json").read_text()).values():
            adata, scores = apply_defaults(sd.read(folder / entry["file"]), TO_CLUSTERS - {"leiden"}), []
            assert adata.n_obs >= 0.9 * entry["cells"]
            for seed in range(3):
                sd.tl.leiden(adata, "auto", random_state=seed)
                scores.append(sd.metrics.adjusted_rand_index(adata.obs["cell_type"], adata.obs["leiden"], "Doublet"))
            gains.append(np.mean(scores) - entry["scanpy"]["ari"])
    assert len(gains) == 22 and np.mean(gains) >= 0.13 and min(gains) >= -0.1


def test_empty_droplets_are_dropped_by_default(tmp_path):
    rng = np.random.default_rng(0)
    profiles = rng.gamma(0.5, 2, (3, 1000))
    cells, ambient = rng.poisson(profiles[rng.integers(3, size=300)]), rng.poisson(0.02, (5000, 1000))
    AnnData(sp.csr_matrix(np.vstack([cells, ambient]), dtype="f4")).write_h5ad(tmp_path / "raw.h5ad")
    result = sd.run({"input": tmp_path / "raw.h5ad", "output": tmp_path / "out"})
    assert result.obs_names.tolist() == [str(cell) for cell in range(300)]
    assert result.obs["leiden"].nunique() == 3


def droplets(rates, depth, seed=0):
    """Counts of cells with these relative rates, at depths that vary as real ones do."""
    rng = np.random.default_rng(seed)
    depths = depth * rng.lognormal(0, 0.3, (len(rates), 1))
    return AnnData(sp.csr_matrix(rng.poisson(rates / rates.sum(axis=1, keepdims=True) * depths), dtype="f4"))


def type_rates(n_types, n_genes, seed=0):
    """Each type raises 3% of the genes by e² to e³."""
    rng, shape = np.random.default_rng(seed), (n_types, n_genes)
    return np.exp(rng.normal(0, 1.8, n_genes) + (rng.random(shape) < 0.03) * rng.uniform(2, 3, shape)).astype("f4")


@pytest.mark.parametrize("depth", [700, 2000])
@pytest.mark.parametrize("sizes", [[1500, 800, 300, 300, 100, 20], [2500, 20], [2500], [60]])
def test_clean_types_are_found_exactly_at_every_level(sizes, depth):
    truth = np.repeat(np.arange(len(sizes)), sizes)
    obs = apply_defaults(droplets(type_rates(len(sizes), 3000)[truth], depth), TO_CLUSTERS).obs
    for level in ("leiden_coarse", "leiden", "leiden_fine"):
        assert sd.metrics.rand_index(truth[obs.index.astype(int)], obs[level]) == 1


def test_pure_noise_is_one_cluster():
    obs = apply_defaults(droplets(np.ones((2000, 2500), "f4"), 1000), TO_CLUSTERS).obs
    assert obs["leiden_leaf"].nunique() > 10 and obs["leiden_fine"].nunique() == 1


def test_one_count_of_a_rare_gene_makes_no_type():
    adata = droplets(np.tile(type_rates(1, 300), (2000, 1)), 700)
    carriers = np.arange(2000)[:, None] // 40 == np.arange(5)
    adata = apply_defaults(AnnData(sp.hstack([adata.X, carriers], "csr", "f4")), TO_CLUSTERS)
    groups = carriers[adata.obs_names.astype(int)]
    adata.obsm["islands"] = np.hstack([adata.obsm["X_pca"], 20 * groups], dtype="f4")  # as in a large sample's PCs
    sd.pp.neighbors(adata, use_rep="islands")
    sd.tl.leiden(adata, "auto")
    assert all(adata.obs["leiden_leaf"][each].nunique() == 1 for each in groups.T)
    assert adata.obs["leiden_fine"].nunique() == 1


def test_differences_spread_over_many_sparse_features_are_kept():
    """As with peaks: no feature is seen in more than a few cells of a type."""
    rng, truth = np.random.default_rng(0), np.arange(3000) % 3
    obs = apply_defaults(droplets(np.exp(rng.normal(0, 0.8, (3, 2000)))[truth], 100), TO_CLUSTERS).obs
    assert sd.metrics.adjusted_rand_index(truth[obs.index.astype(int)], obs["leiden"]) > 0.95


def test_lineages_are_coarse_and_their_types_fine():
    rng, truth = np.random.default_rng(0), np.arange(3000) % 6
    lineages = np.where(np.arange(2000) // 100 == np.arange(3)[:, None], 30, 1) * rng.lognormal(0, 0.7, 2000)
    types = np.where(np.arange(2000)[::-1] // 25 == np.arange(6)[:, None], 5, 1) * lineages.repeat(2, axis=0)
    obs = apply_defaults(droplets(types[truth], 2500), TO_CLUSTERS).obs
    assert sd.metrics.rand_index(truth // 2, obs["leiden_coarse"]) == 1
    assert sd.metrics.adjusted_rand_index(truth, obs["leiden_fine"]) > 0.99


def test_a_cell_cycle_does_not_split_the_types():
    rng, truth = np.random.default_rng(0), np.arange(3000) % 4
    rates, phases = type_rates(4, 2000)[truth], rng.uniform(0, 2 * np.pi, (3000, 1))
    rates[:, :100] *= np.exp(np.cos(phases - rng.uniform(0, 2 * np.pi, 100)))
    obs = apply_defaults(droplets(rates, 3000), TO_CLUSTERS).obs
    assert obs["leiden_leaf"].nunique() > 8 and sd.metrics.rand_index(truth, obs["leiden"]) == 1


@pytest.mark.parametrize(("n_genes", "depth"), [(30, 300), (100, 100)])
def test_chance_dropouts_in_a_panel_make_no_type(n_genes, depth):
    adata = droplets(np.tile(type_rates(1, n_genes, seed=2), (3000, 1)), depth, seed=2)
    assert apply_defaults(adata, TO_CLUSTERS).obs["leiden_fine"].nunique() == 1
