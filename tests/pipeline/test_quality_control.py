"""Quality control in the default run."""

import json

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from support.droplets import TYPES, cells, dying, empties, kept

import scdimred as sd
from scdimred.cli import main
from scdimred.matrix.source import CsrSource
from scdimred.pipeline.config.model import load_config

QUICK = dict.fromkeys(("highly_variable_genes", "pca", "neighbors", "umap", "leiden", "rank_genes_groups"), False)


def test_a_sheet_of_raw_and_filtered_samples_gives_healthy_single_cells(tmp_path):
    doublets = cells(15, 5000, "doublet", TYPES[:2].mean(axis=0))
    ad.concat([empties(), cells(), dying(), doublets]).write_h5ad(tmp_path / "raw.h5ad")
    ad.concat([cells(seed=1), dying()]).write_h5ad(tmp_path / "filtered.h5ad")
    (sheet := tmp_path / "samples.csv").write_text("sample,path\nraw,raw.h5ad\nfiltered,filtered.h5ad\n")
    options = ["--doublets", "--set", "doublets.expected_rate=0.05", "--set", "umap=false"]
    out = tmp_path / "out"
    assert main(["run", str(sheet), "--out", str(out), *options]) == 0
    found = kept(result := sd.read(out / "result.zarr"))
    assert found.pop("cell") >= 590 and found.pop("doublet", 0) <= 2 and not found
    assert result.var["n_cells_by_counts"].max() <= 675  # not of the empty droplets
    assert pd.read_csv(out / "droplets.csv")[["sample", "cells"]].values.tolist() == [["raw", 345]]
    assert pd.read_csv(out / "sample_quality.csv")["damaged"].tolist() == [30, 30]
    assert pd.read_csv(out / "doublets.csv")["doublets"].sum() == 615 - result.n_obs
    assert pd.read_csv(out / "ambient.csv", index_col="gene")["raw"].sum() == pytest.approx(1, abs=0.01)
    assert not pd.read_csv(out / "markers.csv").groupby("group").head(10)["likely_ambient"].any()
    sd.tl.rank_genes_groups(result, "leiden", key_added="again")  # the record of ambient RNA survives the store
    assert result.uns["again"]["ambient_share"].shape[0] == result.n_vars


@pytest.mark.parametrize("first_gene", [0, 5])
def test_filtered_input_is_read_no_more_often(tmp_path, monkeypatch, first_gene):
    ad.concat([cells(), dying()])[:, first_gene:].copy().write_h5ad(tmp_path / "cells.h5ad")
    reads, blocks, found = [], CsrSource.blocks, {}
    monkeypatch.setattr(CsrSource, "blocks", lambda *arguments: reads.append(1) or blocks(*arguments))
    for wanted in (True, False):
        steps = [{"defaults": QUICK | {"call_cells": wanted, "filter_damaged": wanted}}]
        result = sd.run({"input": tmp_path / "cells.h5ad", "output": tmp_path / str(wanted), "steps": steps})
        found[wanted] = len(reads), result.n_obs
        reads.clear()
    assert found[True] == (found[False][0], 330 if first_gene else 300) and found[False][1] == 330
    notices = json.loads((tmp_path / "True/metrics.json").read_text())["notices"]
    assert any("No mitochondrial gene" in notice for notice in notices) == bool(first_gene)


def test_the_doublet_filter_needs_the_default_steps():
    config = {"input": "cells.h5ad", "output": "out", "batch": "lane", "doublets": True}
    step = next(step for step in load_config(config).steps if step.name == "doublets")
    assert step.adapt(ad.AnnData(obs={"lane": ["a", "b"]})) == {"batch_key": "lane"}
    with pytest.raises(sd.InputError, match="default steps"):
        load_config(config | {"steps": ["pca"]})


@pytest.mark.parametrize("converted", [False, True])
def test_a_batch_of_several_captures_does_not_pool_them(tmp_path, converted):
    ad.concat([empties(), cells()]).write_h5ad(tmp_path / "raw.h5ad")
    cells(300, 80, "shallow", seed=1).write_h5ad(tmp_path / "shallow.h5ad")
    (source := tmp_path / "samples.csv").write_text("sample,path,kit\nraw,raw.h5ad,v2\nshallow,shallow.h5ad,v2\n")
    if converted:
        sd.convert(source, source := tmp_path / "joined.zarr")
    skipped = QUICK | {"filter_cells": False, "harmony_integrate": False}
    result = sd.run({"input": source, "output": tmp_path / "out", "batch": "kit", "steps": [{"defaults": skipped}]})
    assert kept(result) == {"cell": 300, "shallow": 300}


def test_spatial_data_has_no_droplets_to_drop(tmp_path):
    adata = ad.concat([empties(), cells()])
    adata.obsm["spatial"] = np.zeros((adata.n_obs, 2))
    adata.write_h5ad(tmp_path / "in.h5ad")
    result = sd.run({"input": tmp_path / "in.h5ad", "output": tmp_path / "out", "steps": [{"defaults": QUICK}]})
    assert "call_cells" not in result.uns and kept(result)["empty"]
