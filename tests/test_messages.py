"""Messages as their reader meets them: the advice fits the call, and counts read well at their edges."""

import logging
import re
from inspect import signature

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import scdimred as sd
from scdimred.cli import main
from scdimred.errors import called_with, counted, option, out_of


def counts(n_cells=60, n_genes=300):
    return AnnData(np.random.default_rng(0).poisson(2, (n_cells, n_genes)).astype("f4"))


def refusal(call, *arguments, **keywords):
    with pytest.raises(sd.InputError) as caught:
        call(*arguments, **keywords)
    return str(caught.value)


def test_read_does_not_refuse_an_anndata_for_being_one(tmp_path):
    counts().write_h5ad(path := tmp_path / "a.h5ad")
    message = refusal(sd.read, [counts(), path])
    assert message == "Paths and AnnData objects cannot be joined directly. Open each path with sd.read first."
    assert sd.read([counts(), sd.read(path)]).n_obs == 120
    assert "a path or an AnnData, not DataFrame" in refusal(sd.read, counts().to_df())


@pytest.mark.parametrize(
    ("n_constant", "level", "message"),
    [
        (0, "INFO", "Chose all 1,194 genes as variable, since the data has fewer than the 2,000 asked for."),
        (4, "WARNING", "Chose 1,190 of 1,194 genes as variable, not the 2,000 asked for, since no other gene varies."),
    ],
)
def test_too_few_variable_genes_are_told_from_too_few_genes(caplog, n_constant, level, message):
    adata = counts(n_genes=1194)
    adata.X[:, :n_constant] = 0
    sd.pp.normalize_total(adata)
    sd.pp.log1p(adata)
    with caplog.at_level(logging.INFO, "scdimred"):
        sd.pp.highly_variable_genes(adata, n_top_genes=2000)
    assert [(each.levelname, each.getMessage()) for each in caplog.records] == [(level, message)]


def test_twelve_bulk_samples_are_not_called_cells(tmp_path, capsys, caplog):
    rng, genes = np.random.default_rng(0), [f"ENSG{number:011}" for number in range(3000)]
    table = pd.DataFrame(rng.poisson(rng.lognormal(8, 1, (3000, 1)), (3000, 12)), genes).add_prefix("S")
    table.to_csv(path := tmp_path / "bulk.csv")
    assert main(["info", str(path)]) == 0
    assert "12 cells or samples × 3,000 genes" in capsys.readouterr().out
    sd.run({"input": path, "output": tmp_path / "out"})
    page = (tmp_path / "out/report.html").read_text()
    assert "Samples kept" in page and "Data of 12 samples" in page and "12 cells" not in page
    assert "these are bulk samples" in caplog.text and "mitochondrial" not in caplog.text


def logged():
    adata = counts()
    adata.X = np.log1p(adata.X / adata.X.sum(axis=1, keepdims=True) * 1e4)
    return adata


def negative():
    adata = counts()
    adata.X[3, 4] = -0.5
    return adata


def scaled():
    adata = logged()
    sd.pp.scale(adata, max_value=0.5)
    return adata


@pytest.mark.parametrize("make", [logged, negative, scaled])
@pytest.mark.parametrize(
    ("step", "arguments"),
    [
        (sd.pp.call_cells, {}),
        (sd.pp.doublets, {}),
        (sd.pp.scrublet, {}),
        (sd.pp.filter_cells, {"min_counts": 1}),
        (sd.pp.filter_genes, {"min_counts": 1}),
        (sd.pp.normalize_total, {}),
        (sd.pp.restore_counts, {}),
        (sd.pp.tfidf, {}),
    ],
)
def test_a_step_advises_only_its_own_arguments_or_names_the_call_that_has_them(make, step, arguments):
    message = refusal(step, make(), **arguments)
    advised = re.findall(r"(\w+)=", re.sub(r"\w+\([^)]*\)", "", message))
    assert set(advised) <= set(signature(step).parameters), message


def test_a_step_that_takes_a_layer_says_so():
    assert "choose it with layer=." in refusal(sd.pp.normalize_total, logged())
    assert "choose others with sd.read(..., layer=...)" in refusal(sd.pp.doublets, negative())


def test_advice_is_spelled_for_python_a_config_or_the_command_and_works_there(tmp_path, capsys):
    (path := tmp_path / "table.csv").write_text("id,p,q,r\nu,1,5,2\nv,3,0,7\nw,4,2,1\n")
    config = {"input": path, "output": tmp_path / "out", "steps": ["normalize_total"]}
    convert = ["convert", str(path), str(tmp_path / "store.zarr")]
    assert "Use sd.read(..., orientation='cells_by_genes') if" in refusal(sd.read, path)
    assert "Use `orientation: cells_by_genes` in the config if" in refusal(sd.run, config)
    assert main(convert) == 2 and "Use --orientation cells_by_genes if" in capsys.readouterr().err
    assert main([*convert, "--orientation", "cells_by_genes"]) == 0
    assert sd.run(config | {"orientation": "cells_by_genes"}).obs_names.tolist() == ["u", "v", "w"]


def test_an_option_without_a_flag_is_advised_through_set_or_python():
    with called_with(flags={"layer", "set"}, config=True):
        assert option("annotations", ["x", "y"]) == """--set 'annotations=["x", "y"]'"""
        assert option("input") == "sd.read(..., input=...) in Python"
    with called_with(flags={"layer"}):
        assert option("feature_types", "all") == "sd.read(..., feature_types='all') in Python"
    with called_with(config=True):
        assert option("memory") == "`compute.memory: ...` in the config"
    assert (option("memory"), option("overwrite", True)) == ("sd.settings.memory", "overwrite=True")


def test_counts_read_well_at_their_edges():
    assert [counted(n, "class", "classes") for n in (0, 1, 1200)] == ["0 classes", "1 class", "1,200 classes"]
    assert [out_of(n, 12, "cells") for n in (1, 12)] == ["1 of 12 cells", "all 12 cells"]
    adata = counts()
    adata.obs["batch"] = [None, *"a" * 59]
    assert "is missing for 1 cell." in refusal(sd.pp.doublets, adata, "batch")
