"""The default run on peaks, on antibodies, and on files that hold them beside genes."""

import json

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from support import dense, logged, shared

import scdimred as sd
from scdimred.pipeline.config.model import load_config
from scdimred.pipeline.config.requirements import check_order
from scdimred.pipeline.resume import snapshots
from scdimred.pipeline.runs.scores import summary

RNG = np.random.default_rng(0)
TYPES = np.arange(400) % 4
QUICK = [{"defaults": {"umap": False}}]


def simulated(n_features, level, depth_spread):
    means = level * np.where(RNG.random((4, n_features)) < 0.2, 8, 1)[TYPES]
    return RNG.poisson(means * RNG.lognormal(0, depth_spread, (400, 1))).astype("f4")


PARTS = {
    "Gene Expression": (simulated(150, 0.5, 0.3), [f"gene{n}" for n in range(150)]),
    "Peaks": (simulated(900, 0.05, 0.6), [f"chr1_{n}000_{n}500" for n in range(1, 901)]),
    "Antibody Capture": (simulated(25, 30, 0.4), [f"CD{n}" for n in range(25)]),
}


def joined(*types):
    values, names = np.hstack([PARTS[each][0] for each in types]), [name for each in types for name in PARTS[each][1]]
    var = pd.DataFrame({"feature_types": [each for each in types for _ in PARTS[each][1]]}, index=names)
    return ad.AnnData(sp.csr_matrix(values), var=var)


def as_tenx(adata, path):
    with h5py.File(path, "w") as file:
        matrix = {
            "data": adata.X.data,
            "indices": adata.X.indices,
            "indptr": adata.X.indptr,
            "shape": adata.shape[::-1],
        }
        texts = {"barcodes": adata.obs_names, "features/name": adata.var_names, "features/id": adata.var_names}
        texts["features/feature_type"] = adata.var["feature_types"]
        for key, values in (matrix | {key: np.array(list(each), "S") for key, each in texts.items()}).items():
            file[f"matrix/{key}"] = values
    return path


def as_h5ad(adata, path):
    adata.write_h5ad(path := path.with_suffix(".h5ad"))
    return path


def run(path, **config):
    config = {"input": path, "output": path.parent / "out", "steps": QUICK} | config
    sd.run(config)
    metrics = json.loads((config["output"] / "metrics.json").read_text())
    ran = [step["name"] for step in metrics["provenance"]["steps"] if not step.get("skipped")]
    return sd.read(config["output"] / "result.zarr"), ran, " ".join(metrics["notices"])


@pytest.mark.parametrize(
    ("types", "write", "chosen", "route"),
    [
        (["Peaks"], lambda adata, path: as_h5ad(ad.AnnData(adata.X, var=adata.var[[]]), path), None, "tfidf"),
        (["Peaks"], as_tenx, None, "tfidf"),
        (list(PARTS), as_h5ad, "Peaks", "tfidf"),
        (["Antibody Capture"], as_tenx, None, "clr"),
        (list(PARTS), as_h5ad, "Antibody Capture", "clr"),
    ],
)
def test_the_route_follows_the_features(types, write, chosen, route, tmp_path):
    result, ran, notices = run(write(joined(*types), tmp_path / "data.h5"), feature_types=chosen)
    assert {"tfidf", "clr", "normalize_total", "log1p", "highly_variable_genes"}.intersection(ran) == {route}
    assert {"tfidf": "TF-IDF", "clr": "log ratios"}[route] in notices
    assert "mitochondrial" not in notices
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert {"tfidf": "peaks kept", "clr": "antibodies kept"}[route] in summary(metrics)
    assert f"The step {route}" not in (tmp_path / "out/report.html").read_text()
    assert ("follows sequencing depth" in notices) == (route == "tfidf")
    assert sd.metrics.adjusted_rand_index(TYPES[result.obs_names.astype(int)], result.obs["leiden"]) > 0.9
    assert np.isfinite(pd.read_csv(tmp_path / "out/markers.csv")["logfoldchanges"]).all()
    assert {"tfidf": "Peaks kept", "clr": "Antibodies kept"}[route] in (tmp_path / "out/report.html").read_text()


def test_genes_are_normalised_without_the_other_features(tmp_path):
    path = as_h5ad(joined(*PARTS), tmp_path / "data")
    result, _, notices = run(path)
    assert "Left out 900 Peaks and 25 Antibody Capture features" in notices
    np.testing.assert_allclose(dense(result.X), logged(PARTS["Gene Expression"][0]), rtol=1e-5)
    with pytest.raises(sd.InputError, match=r"cannot normalise .* together"):
        run(path, feature_types="all")
    steps = [{"clr": {"key_added": "protein_clr"}}, {"subset": {"var": {"feature_types": "Gene Expression"}}}, *QUICK]
    with_antibodies, *_ = run(path, feature_types="all", steps=steps)
    np.testing.assert_array_equal(with_antibodies.obsm["X_pca"], result.obsm["X_pca"])
    ratios = np.log1p(PARTS["Antibody Capture"][0])
    np.testing.assert_allclose(with_antibodies.obsm["protein_clr"], ratios - ratios.mean(axis=1)[:, None], atol=1e-5)


@pytest.mark.parametrize("step", ["normalize_pearson_residuals", "tfidf", "clr"])
def test_a_run_continues_from_a_checkpoint_or_a_written_file(step, tmp_path, monkeypatch):
    for name in ("WORK_RATIO", "HIGH_WORK_RATIO", "MIN_WORK_SECONDS"):  # small inputs are not worth saving
        monkeypatch.setattr(snapshots, name, 0)
    path = as_h5ad(joined("Gene Expression"), tmp_path / "data")
    run(path, steps=[step, "write"])
    resumed, *_ = run(path, steps=[step, "write", {"pca": {"n_comps": 3}}])
    records = json.loads((tmp_path / "out/metrics.json").read_text())["provenance"]["steps"]
    assert records[1]["from_checkpoint"]
    reread, *_ = run(tmp_path / "out/data.zarr", output=tmp_path / "again", steps=[{"pca": {"n_comps": 3}}])
    np.testing.assert_allclose(resumed.obsm["X_pca"], reread.obsm["X_pca"], atol=1e-3)


def test_the_order_of_steps_is_checked_by_kind():
    def check(*steps):
        check_order(load_config({"input": "in.h5ad", "output": "out", "steps": list(steps)}))

    for first, second in [("tfidf", "log1p"), ("log1p", "clr"), ("normalize_pearson_residuals", "normalize_total")]:
        with pytest.raises(sd.InputError, match=f"{second} cannot come after {first}"):
            check(first, second)
    check({"defaults": {"normalize_total": False, "log1p": False}}, "normalize_total")
    check("normalize_total", {"clr": {"obsm": "protein"}}, "log1p")
    check("normalize_pearson_residuals", "highly_variable_genes", {"regress_out": "depth"})


def test_real_peaks(tmp_path):
    config = {"input": shared("studies/granja_marrow_atac.h5ad"), "output": tmp_path / "out"}
    result = sd.run(config | {"steps": [{"defaults": {"umap": False, "rank_genes_groups": False}}]})
    assert sd.metrics.adjusted_rand_index(result.obs["cell_type"], result.obs["leiden"]) >= 0.40
