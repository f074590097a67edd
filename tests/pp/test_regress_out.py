import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata import AnnData
from support import FORMS, as_form, counts, dense, logged

import scdimred as sd

VALUES = logged(counts()).astype("f4")
VALUES[:, 0], VALUES[:, 1] = 0, 0.3
RNG = np.random.default_rng(0)
OBS = pd.DataFrame(
    {"depth": counts().sum(axis=1), "score": RNG.normal(size=300), "one": 0.1, "plate": RNG.choice([*"abc"], 300)},
    index=np.arange(300).astype(str),
).astype({"plate": "category"})
OBS["twice"] = 2 * OBS["score"] + 1


def least_squares(*columns):
    design = np.column_stack([np.ones(300), *columns]).astype(float)
    return VALUES - design @ np.linalg.lstsq(design, VALUES.astype(float))[0]


@pytest.mark.parametrize("form", FORMS)
def test_residuals_scale_and_components_are_scanpys(form, tmp_path):
    ours, theirs = as_form(VALUES[:, 2:], form, tmp_path, obs=OBS), AnnData(VALUES[:, 2:].astype(float), OBS)
    for tool, adata in ((sd, ours), (sc, theirs)):
        tool.pp.regress_out(adata, ["depth", "score"])
    np.testing.assert_allclose(dense(ours.X), theirs.X, atol=1e-5)
    for tool, adata in ((sd, ours), (sc, theirs)):
        tool.pp.scale(adata, max_value=3)
        tool.pp.pca(adata, n_comps=5, svd_solver="covariance_eigh")
    np.testing.assert_allclose(dense(ours.X), theirs.X, atol=1e-4)
    np.testing.assert_allclose(ours.uns["pca"]["variance"], theirs.uns["pca"]["variance"], rtol=1e-4)


@pytest.mark.parametrize(
    ("keys", "columns"),
    [
        ("plate", [pd.get_dummies(OBS["plate"])]),
        (["score", "plate"], [OBS["score"], pd.get_dummies(OBS["plate"])]),
        (["score", "twice", "one"], [OBS["score"]]),
        ("one", []),
    ],
)
def test_groups_and_redundant_columns(keys, columns, tmp_path):
    sd.pp.regress_out(adata := as_form(VALUES, "csr file", tmp_path, obs=OBS), keys)
    np.testing.assert_allclose(dense(adata.X), least_squares(*columns), atol=1e-5)
    np.testing.assert_allclose(dense(adata[::-3, 5:9].X), least_squares(*columns)[::-3, 5:9], atol=1e-5)
    sd.pp.scale(adata)
    assert np.abs(dense(adata.X)[:, :2]).max() < 1e-6  # constant genes are not blown up from rounding


def test_many_blocks_a_result_and_markers_from_before(tmp_path):
    wide = np.tile(counts(), (1, 20))
    AnnData(wide, OBS).write_h5ad(tmp_path / "in.h5ad")
    steps = ["normalize_total", "log1p", {"regress_out": ["depth"]}, "pca", {"rank_genes_groups": "plate"}]
    sd.run({"input": str(tmp_path / "in.h5ad"), "output": str(tmp_path / "out"), "steps": steps})
    result, plain = sd.read(tmp_path / "out/result.zarr"), AnnData(wide, OBS)
    sd.pp.normalize_total(plain)
    sd.pp.log1p(plain)
    sd.tl.rank_genes_groups(plain, "plate")
    found, expected = (each.uns["rank_genes_groups"]["scores"]["a"] for each in (result, plain))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    sc.pp.regress_out(plain, "depth")
    sd.write(result, tmp_path / "copy.h5ad")
    np.testing.assert_allclose(sc.read_h5ad(tmp_path / "copy.h5ad").X, plain.X, atol=1e-4)
    with pytest.raises(sd.InputError, match="PCs were fitted after regress_out"):
        sd.tl.ingest(AnnData(wide), result)


def test_refusals():
    adata = AnnData(VALUES, OBS.assign(gaps=np.nan, other=OBS["plate"]))
    for keys, message in {"gaps": "missing", "dept": "depth", (): "must name", ("plate", "other"): "at most"}.items():
        with pytest.raises(sd.InputError, match=message):
            sd.pp.regress_out(adata, keys)
    sd.pp.regress_out(adata, "depth")
    with pytest.raises(sd.InputError, match="once"):
        sd.pp.regress_out(adata, "score")
    sd.pp.scale(adata)
    with pytest.raises(sd.InputError, match="raw = adata"):
        sd.tl.rank_genes_groups(adata, "plate")


def test_a_run_says_when_the_labels_were_regressed_out(tmp_path):
    AnnData(counts(), OBS).write_h5ad(tmp_path / "in.h5ad")
    steps = ["normalize_total", "log1p", {"regress_out": ["plate"]}, "pca", {"kmeans": 3}]
    sd.run({"input": str(tmp_path / "in.h5ad"), "output": str(tmp_path / "out"), "labels": "plate", "steps": steps})
    assert "regress_out saw the labels" in (tmp_path / "out/metrics.json").read_text()
