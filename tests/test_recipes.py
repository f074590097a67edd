"""Each page of docs/recipes, followed from top to bottom on simulated blood cells."""

import os
import re
import subprocess
import sys
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from support import blood
from support.runs import assert_same_bits

import scdimred as sd
from scdimred.pipeline.config.model import load_config

RECIPES = Path(__file__).parents[1] / "docs/recipes"
BLOCK = re.compile(r"(?:`(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.S)  # with the name of the file to save it as, if any


def without_numbers(line):
    return " ".join(re.sub(r"(?<![\w.])-?\d[\d,.]*", "#", line).split())


@pytest.fixture
def follow(tmp_path, monkeypatch, capfd):
    """Run a page's blocks in an empty folder, and return its Python variables.

    Each line of an `output` block must have been printed. Its numbers may differ, so the tests check those that matter.
    """
    (programs := tmp_path / "bin").mkdir()
    (programs / "scdimred").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m scdimred "$@"\n')
    (programs / "scdimred").chmod(0o755)
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)

    def follow(page, but=None):
        names, printed = {}, ""
        for file, language, text in BLOCK.findall((RECIPES / page).read_text()):
            if language in ("csv", "yaml"):
                Path(file).write_text(text)
            elif language == "sh" and text.strip() != but:
                assert subprocess.run(["sh", "-ec", text]).returncode == 0, capfd.readouterr().err
            elif language == "python":
                exec(compile(text, page, "exec"), names)
            elif language == "output":
                printed += "".join(capfd.readouterr())
                lines = set(map(without_numbers, printed.splitlines()))
                assert not [line for line in text.splitlines() if without_numbers(line) not in lines], printed
        return names

    yield follow
    plt.close("all")


def write_cell_ranger_folders():
    for number in range(1, 7):
        blood.write_cell_ranger(Path(f"cellranger/d{number}"), blood.donor(number))


def pictures():
    return {path.name for path in Path().glob("*.png")}


def agreement(found, true):
    return (found.astype(str) == true.astype(str)[found.index]).mean()


def test_every_recipe_has_a_test():
    assert all(f"test_{page.stem}" in globals() for page in RECIPES.glob("*.md"))


def test_cell_ranger(follow):
    write_cell_ranger_folders()
    follow("cell_ranger.md")
    saved = sd.read("results/result.zarr").obs
    assert len(saved) > 1100 and saved["sample"].nunique() == 6 and saved["leiden"].nunique() == 4
    assert agreement(saved["cluster_name"], blood.study().obs["cell_type"]) > 0.99
    assert pictures() == {"markers.png", "umap.png"}


def test_cellxgene(follow):
    blood.write_cellxgene("blood.h5ad", blood.study())
    closer = follow("cellxgene.md")["adata"].obs
    assert pd.read_csv("results/scores.csv")["adjusted_rand_index"].min() > 0.99
    best = pd.read_csv("results/markers.csv").groupby("group")["symbol"].first()
    assert all(best.isin(genes).sum() == 1 for genes in blood.MARKERS.values())
    assert set(closer["cell_type"]) == {"T cell", "NK cell"}
    assert sd.metrics.adjusted_rand_index(closer["cell_type"], closer["leiden"]) > 0.99
    assert pictures() == {"lymphocytes.png"}


def test_conditions(follow):
    write_cell_ranger_folders()
    names = follow("conditions.md")
    for table in (names["genes"], pd.read_csv("results/differential_expression.csv")):
        found = table.query("padj < 0.05")
        assert sorted(found["gene"]) == sorted(blood.INTERFERON)
        np.testing.assert_allclose(found["log2fc"], 2, atol=0.5)
    assert len(names["types"]) == 4 and names["types"]["padj"].min() > 0.05
    assert pictures() == {"isg15.png", "composition.png"}


def test_gene_panel(follow):
    blood.study().write_h5ad("cells.h5ad")
    panel = follow("gene_panel.md")["panel"]
    assert len(panel["genes"]) == 10 and panel["genes"][0] == "CD3E"
    assert all(set(genes) & set(panel["genes"]) for genes in blood.MARKERS.values())
    assert panel["held_out_score"] > 0.99
    assert pictures() == {"curve.png", "panel.png"}


def test_scikit_learn(follow):
    blood.study().write_h5ad("cells.h5ad")
    blood.donor(7).write_h5ad("new_donor.h5ad")
    names = follow("scikit_learn.md")
    assert len(names["genes"]) == 10 and names["search"].best_score_ > 0.99
    assert agreement(names["new"].obs["predicted"], names["new"].obs["cell_type"]) > 0.98


def test_cluster(follow):
    for name in ("atlas.h5ad", "small.h5ad"):
        blood.study().write_h5ad(name)
    follow("cluster.md", but="scdimred submit atlas.yaml")  # test_workflows.py submits to a real Slurm
    compute = load_config("atlas.yaml").compute
    assert (compute.cluster, compute.workers, compute.threads) == ("slurm", 8, 4)
    sd.run({"input": "small.h5ad", "output": "threads", "batch": "donor", "compute": {"memory": "2GB"}})
    assert_same_bits(Path("trial"), Path("threads"))


def test_handing_over(follow):
    (cells := blood.study()).write_h5ad("cells.h5ad")
    blood.donor(7).write_h5ad("new_donor.h5ad")
    sd.run({"input": "cells.h5ad", "output": "results"})
    names = follow("handing_over.md")
    assert (names["atlas"].layers["counts"] != cells.X).nnz == 0 and "leiden" in names["atlas"].obs
    assert ad.read_h5ad("for_cellxgene.h5ad").uns["title"] == "Blood of six donors"
    assert names["still_needed"] and not re.search("title|assay", "".join(names["still_needed"]))
    assert agreement(names["new"].obs["cell_type"], blood.donor(7).obs["cell_type"]) > 0.98
