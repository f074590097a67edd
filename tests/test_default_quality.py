import json

import numpy as np
import pytest
import scipy.sparse as sp
from anndata import AnnData
from support import LABELLED, counts, shared

import scdimred as sd
from scdimred.pipeline.defaults import default_steps


def apply_defaults(adata, names):
    for step in default_steps(None):
        if step.name in names and (adapted := step.adapt(adata) if step.adapt else {}) is not None:
            inplace = {"inplace": True} if step.name == "calculate_qc_metrics" else {}
            getattr(sd.tl if step.name == "leiden" else sd.pp, step.name)(adata, **adapted | step.arguments | inplace)
    return adata


FILTERS = {"calculate_qc_metrics", "filter_genes", "filter_cells"}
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
    index, gains = json.loads(shared("labelled/index.json").read_text()), []
    for name in LABELLED:
        obs = apply_defaults(sd.read(shared(f"labelled/{name}.h5ad")), TO_CLUSTERS).obs
        assert len(obs) >= 0.9 * index[name]["cells"]
        gains.append(sd.metrics.adjusted_rand_index(obs["cell_type"], obs["leiden"]) - index[name]["scanpy"]["ari"])
    assert np.mean(gains) >= 0.1 and min(gains) >= -0.05


def test_empty_droplets_are_dropped_by_default(tmp_path):
    rng = np.random.default_rng(0)
    profiles = rng.gamma(0.5, 2, (3, 1000))
    cells, ambient = rng.poisson(profiles[rng.integers(3, size=300)]), rng.poisson(0.02, (5000, 1000))
    AnnData(sp.csr_matrix(np.vstack([cells, ambient]), dtype="f4")).write_h5ad(tmp_path / "raw.h5ad")
    result = sd.run({"input": tmp_path / "raw.h5ad", "output": tmp_path / "out"})
    assert result.obs_names.tolist() == [str(cell) for cell in range(300)]
    assert result.obs["leiden"].nunique() == 3
