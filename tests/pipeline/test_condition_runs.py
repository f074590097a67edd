"""`--condition`, from the command line to the two tables."""

import pandas as pd
import pytest
from support.donors import CHANGED, study
from support.runs import metrics_in

import scdimred as sd
from scdimred.cli import main
from scdimred.pipeline.config.model import load_config

BASE = {"input": "cells.h5ad", "output": "results"}
NAMED = BASE | {"condition": "disease", "donor": "donor"}


@pytest.fixture
def cells(tmp_path):
    adata = study(5, 5, log2fc=2, types="ab", cells=12)
    adata.X[adata.obs["cell_type"] == "b", 300:] *= 10
    adata.obs["run"] = adata.obs["disease"].cat.rename_categories(["first", "second"])
    adata.obs["sex"] = adata.obs["donor"].isin(["d0", "d3", "d6", "d7"])
    adata.write_h5ad(tmp_path / "cells.h5ad")
    return tmp_path / "cells.h5ad"


def run(cells, *words):
    columns = ["--donor", "donor", "--condition", "disease"]
    return main(["run", str(cells), "--out", str(cells.parent / "results"), *columns, *words])


def test_a_run_leaves_both_tables_and_names_the_reference(cells):
    """The batch is confounded with the condition here, and is no covariate."""
    by_type = ["--set", "differential_expression.groupby=cell_type", "--set", "umap=false"]
    assert run(cells, "--batch", "run", "--reference", "flu", "--covariates", "sex", *by_type) == 0
    folder = cells.parent / "results"
    genes, groups = (pd.read_csv(folder / f"differential_{name}.csv") for name in ("expression", "abundance"))
    found = genes[genes["padj"] <= 0.01]
    assert set(found["group"]) == {"a"} and len(set(found["gene"][found["log2fc"] < -1]) & set(CHANGED)) > 25
    assert set(genes["reference"]) == set(groups["reference"]) == {"flu"}
    assert len(groups) == metrics_in(folder)["clusterings"]["leiden"]["n_clusters"]
    page = (folder / "report.html").read_text()
    assert "more than in <b>flu</b>" in page and "differential_abundance.csv" in page
    stored = sd.read(folder / "result.zarr").uns["differential_expression"]
    assert list(stored["params"]["covariates"]) == ["sex"]
    assert stored["top"]["gene"][0] == found["gene"].iloc[0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--covariates", "sex, run"], "confounded with the covariate 'run'"),
        (["--covariates", "sec"], "Did you mean 'sex'"),
        (["--reference", "Helthy"], "Did you mean 'healthy'"),
        (["--donor", "run"], "has 1 donor"),
        (["--condition", "diseased"], "Did you mean 'disease'"),
    ],
)
def test_what_cannot_be_tested_is_refused_before_any_step(cells, capsys, words, message):
    assert run(cells, *words, "--set", "pca.layer=missing") != 0  # pca would fail with another message
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (BASE | {"condition": "disease"}, "--donor"),
        (BASE | {"covariates": ["sex"]}, "--condition"),
        (NAMED | {"steps": ["log1p"]}, "Add differential_expression"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(config, message):
    with pytest.raises(sd.InputError, match=message):
        load_config(config)


def test_only_the_tests_see_the_condition():
    plain, named = (load_config(config).steps for config in (BASE, NAMED))
    assert [step.arguments for step in named[:-2]] == [step.arguments for step in plain]
    assert named[-1].arguments == {"condition": "disease", "donor": "donor", "groupby": "leiden"}
    (listed,) = load_config(NAMED | {"reference": 0, "steps": ["differential_expression"]}).steps
    assert listed.arguments == {"condition": "disease", "donor": "donor", "reference": "0"}
