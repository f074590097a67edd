"""Inputs, commands and comparisons for the tests of whole runs."""

import json
import subprocess
import sys

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp

PREPROCESSING = [
    {"filter_cells": {"min_genes": 5}},
    {"normalize_total": {"target_sum": 1e4}},
    "log1p",
    {"highly_variable_genes": {"n_top_genes": 60}},
    {"pca": {"n_comps": 8, "scale": True}},
]


def typed_cells(n=400, n_genes=120, seed=0):
    """Counts of three distinct types in two batches."""
    rng = np.random.default_rng(seed)
    types, batches = np.arange(n) % 3, np.arange(n) // 3 % 2
    means = rng.gamma(1, 1, n_genes) * np.where(rng.random((3, n_genes)) < 0.2, 8, 1)
    shifts = np.exp(rng.normal(0, 0.3, (2, n_genes)))
    obs = {"cell_type": pd.Categorical.from_codes(types, ["a", "b", "c"])}
    obs["sample"] = pd.Categorical.from_codes(batches, ["s1", "s2"])
    return ad.AnnData(
        sp.csr_matrix(rng.poisson(means[types] * shifts[batches]).astype("f4")),
        obs=pd.DataFrame(obs, index=pd.Index([f"cell{number}" for number in range(n)], object)),
        var=pd.DataFrame(index=pd.Index([f"gene{number}" for number in range(n_genes)], object)),
    )


def write_cells(path, *arguments, **options):
    typed_cells(*arguments, **options).write_h5ad(path)
    return path


def metrics_in(folder):
    return json.loads((folder / "metrics.json").read_text())


def computed_steps(folder):
    """The steps of a finished run that no checkpoint supplied."""
    return [step["name"] for step in metrics_in(folder)["provenance"]["steps"] if not step.get("from_checkpoint")]


def start(*words):
    command = [sys.executable, "-m", "scdimred", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def assert_same_bits(first, second):
    """Of two output folders."""
    one, other = (ad.read_zarr(folder / "result.zarr") for folder in (first, second))
    pd.testing.assert_frame_equal(one.obs, other.obs, check_exact=True)
    pd.testing.assert_frame_equal(one.var, other.var, check_exact=True)
    for part in ("obsm", "varm", "obsp"):
        assert list(getattr(one, part)) == list(getattr(other, part))
        for key, array in getattr(one, part).items():
            assert (array != getattr(other, part)[key]).sum().sum() == 0, key
    assert metrics_in(first)["clusterings"] == metrics_in(second)["clusterings"]
