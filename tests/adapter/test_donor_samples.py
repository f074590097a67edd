"""Conditions, donors and covariates as people type them."""

import numpy as np
import pandas as pd
import pytest
from support.donors import CHANGED, study

import scdimred as sd
from scdimred.cli import main


def expression(adata, **arguments):
    return sd.tl.differential_expression(adata, "disease", donor="donor", **arguments)


def with_value(adata, column, value):
    adata.obs[column] = [value, *adata.obs[column].astype(str)[1:]]
    return adata


@pytest.mark.parametrize("column", ["disease", "donor"])
@pytest.mark.parametrize("blank", ["", " ", "NA", "n/a"])
def test_a_blank_is_a_missing_value(column, blank):
    found = expression(with_value(study(4, 4), column, blank), reference="healthy")
    pd.testing.assert_frame_equal(found, expression(study(4, 4)[1:].copy()))


@pytest.mark.parametrize(("column", "value"), [("disease", "Healthy"), ("disease", "healthy "), ("donor", "D1")])
def test_two_spellings_of_one_name_are_refused(column, value):
    with pytest.raises(sd.InputError, match="Spell them alike"):
        expression(with_value(study(4, 4), column, value))


@pytest.mark.parametrize(("values", "typed"), [([1.0, 0.0], 1), ([True, False], "TRUE"), (["ill", "Well"], "ILL")])
def test_the_reference_is_found_as_typed(values, typed):
    adata = study(4, 4)
    expected = expression(adata)["log2fc"]
    adata.obs["disease"] = np.repeat(values, 4)
    np.testing.assert_allclose(expression(adata, reference=typed)["log2fc"], expected)


def test_a_word_among_numbers_is_named():
    adata = study(4, 4)
    adata.obs["age"] = [">89", *map(str, range(40, 47))]
    with pytest.raises(sd.InputError, match="holds numbers, but also '>89'"):
        expression(adata, covariates="age")


def test_a_list_of_columns_is_refused():
    with pytest.raises(sd.InputError, match="one column"):
        expression(study(4, 4), groupby=["cell_type"])


def test_genes_that_a_sample_did_not_measure_are_not_tested(tmp_path):
    adata = study(4, 4)
    adata[:4].copy().write_h5ad(tmp_path / "a.h5ad")
    adata[4:, len(CHANGED) :].copy().write_h5ad(tmp_path / "b.h5ad")
    found = expression(sd.read([tmp_path / "a.h5ad", tmp_path / "b.h5ad"], join="outer"))
    assert len(found) > 500 and not found["gene"].isin(CHANGED).any()


def test_a_run_that_drops_doublets_checks_the_design_first(tmp_path, capsys, caplog):
    study(4, 4).write_h5ad(tmp_path / "in.h5ad")  # too few cells for the doublets, if it got that far
    options = ["--doublets", "--donor", "donor", "--condition", "disease", "--reference", "helthy"]
    assert main(["run", str(tmp_path / "in.h5ad"), "--out", str(tmp_path / "out"), *options]) == 2
    assert "no condition 'helthy'" in capsys.readouterr().err + caplog.text
