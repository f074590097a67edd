"""How often a run reads its input, and that reading ahead changes no result."""

import os
import re
import shutil

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from support.runs import assert_same_bits, metrics_in

import scdimred as sd
from scdimred.engine.read_meter import counting_reads
from scdimred.pipeline.config.model import load_config
from scdimred.pipeline.plan import plan
from scdimred.pipeline.runs import reading_ahead
from scdimred.report import picture

N_CELLS, N_GENES = 12_000, 900
# As for a large input, but with fewer genes and without the layout.
DEFAULTS = {
    "highly_variable_genes": {"n_top_genes": 100},
    "pca": {"n_comps": 8},
    "umap": False,
    "rank_genes_groups": {"exact": False},
}


@pytest.fixture(scope="module", autouse=True)
def report_of_a_sample():
    """The report of a large input draws only some of its cells."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(picture, "DRAWN_CELLS", 4000)
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Three types in two batches, with something for each of the default filters to drop."""
    rng, cells = np.random.default_rng(0), np.arange(N_CELLS)
    means = rng.gamma(0.5, 0.75, N_GENES) * np.where(rng.random((3, N_GENES)) < 0.03, 10, 1)
    rates = means[cells % 3] * np.where(cells % 97 == 0, 0.05, np.where(cells % 50 == 0, 0.25, 1))[:, None]
    rates[:, 0], rates[:, -40:] = np.where(cells % 50 == 0, 60, 10) * (cells % 97 > 0), 2 / N_CELLS
    obs = pd.DataFrame({"lane": pd.Categorical(np.where(cells % 2, "a", "b"))}, pd.Index(cells.astype(str), object))
    obs["kind"] = pd.Categorical(np.where(cells // 30 == 150, "rare", "common"))
    var = pd.DataFrame(index=pd.Index(["MT-CO1", *(f"gene{number}" for number in range(1, N_GENES))], object))
    path = tmp_path_factory.mktemp("passes") / "cells.h5ad"
    ad.AnnData(sp.csr_matrix(rng.poisson(rates).astype("f4")), obs, var).write_h5ad(path)
    return path


def config(data, out, **more):
    return {"input": data, "output": out, "steps": [{"defaults": DEFAULTS}], "checkpoints": False} | more


def whole_passes(folder):
    """Samples of a few hundred cells add a fraction to a step."""
    steps = metrics_in(folder)["provenance"]["steps"]
    return {step["name"]: int(step["passes"]) for step in steps if step["passes"] >= 1}


def passes_after_steps(folder):
    metrics = metrics_in(folder)
    return metrics["passes"] - sum(step["passes"] for step in metrics["provenance"]["steps"])


THREE = {"calculate_qc_metrics": 1, "highly_variable_genes": 1, "rank_genes_groups": 1}


@pytest.fixture(scope="module")
def finished(data):
    """A run's folder, and the bytes that the operating system was asked for."""
    sizes, preadv = [], os.preadv
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "preadv", lambda *arguments: sizes.append(n := preadv(*arguments)) or n)
        sd.run(config(data, data.parent / "out"))
    return data.parent / "out", sum(sizes)


def gene_values_in(folder):
    (found,) = re.findall(r'id="gene-data".*"levels".*', (folder / "report.html").read_text("utf-8"))
    return found


def assert_same_results(first, second):
    assert_same_bits(first, second)
    one, other = (ad.read_zarr(folder / "result.zarr").uns["rank_genes_groups"] for folder in (first, second))
    for field in ("names", "scores", "pvals_adj", "logfoldchanges", "pts"):
        np.testing.assert_array_equal(one[field], other[field])
    assert gene_values_in(first) == gene_values_in(second)


def test_the_default_run_reads_the_input_three_times(data, finished):
    folder, n_bytes = finished
    metrics = metrics_in(folder)
    assert (ad.read_zarr(folder / "result.zarr").uns["filters"]["failed"] > 0).tolist() == [True] * 3
    in_steps = sum(step["passes"] for step in metrics["provenance"]["steps"])
    assert whole_passes(folder) == THREE and 3 <= in_steps < 3.3
    assert metrics["passes"] == pytest.approx(in_steps, abs=0.03)  # the fingerprint and the report add none
    by_steps = sum(step["bytes_read"] for step in metrics["provenance"]["steps"])
    assert by_steps / data.stat().st_size == pytest.approx(3, abs=0.3)
    assert metrics["bytes_read"] == pytest.approx(n_bytes, rel=0.01)


def test_so_does_a_run_with_batches_and_exact_ranks(data, tmp_path):
    steps = [{"defaults": DEFAULTS | {"harmony_integrate": False, "rank_genes_groups": {}}}]
    sd.run(config(data, tmp_path, batch="lane", steps=steps))
    assert whole_passes(tmp_path) == THREE


def test_the_report_of_a_sample_of_the_cells_reads_only_those_of_rare_groups(data, tmp_path, monkeypatch):
    monkeypatch.setattr(picture, "DRAWN_CELLS", 200)  # some partitions have none of them
    sd.run(config(data, tmp_path / "ahead", labels="kind"))
    monkeypatch.setattr(reading_ahead, "PREPARATIONS", [])
    sd.run(config(data, tmp_path / "plain", labels="kind"))
    assert_same_results(tmp_path / "ahead", tmp_path / "plain")
    ahead, plain = (N_CELLS * passes_after_steps(tmp_path / name) for name in ("ahead", "plain"))
    assert plain - ahead == pytest.approx(200, abs=25)


@pytest.mark.parametrize("n_cells", [3000, N_CELLS])
def test_a_run_that_draws_all_its_cells_reads_them_twice(data, tmp_path, n_cells, monkeypatch):
    monkeypatch.setattr(picture, "DRAWN_CELLS", N_CELLS)
    ad.read_h5ad(data)[:n_cells].write_h5ad(tmp_path / "few.h5ad")
    sd.run(config(tmp_path / "few.h5ad", tmp_path / "out"))
    assert sum(whole_passes(tmp_path / "out").values()) == 2 and passes_after_steps(tmp_path / "out") < 0.03


def test_the_plan_states_the_passes(data, tmp_path):
    planned = plan(load_config(config(data, tmp_path)))
    assert {step["name"]: step["passes"] for step in planned["steps"] if step["passes"]} == THREE
    assert 0.02 < planned["scratch_disk"] / data.stat().st_size < 0.4


def test_reading_ahead_changes_no_bit(data, finished, tmp_path, monkeypatch):
    monkeypatch.setattr(reading_ahead, "PREPARATIONS", [])
    monkeypatch.setattr("scdimred.matrix.stats_cache.PER_CELL_SHARE", 0)
    sd.run(config(data, tmp_path, compute={"workers": 1}))
    assert sum(whole_passes(tmp_path).values()) >= 7
    assert_same_results(tmp_path, finished[0])


def test_a_wrong_guess_costs_one_pass(data, finished, tmp_path, monkeypatch):
    monkeypatch.setattr("scdimred.selection.likely_variable.MARGIN", 0)
    sd.run(config(data, tmp_path))
    assert whole_passes(tmp_path) == THREE | {"pca": 1}
    assert_same_results(tmp_path, finished[0])


def test_without_room_in_scratch_the_input_is_read(data, finished, tmp_path, monkeypatch):
    monkeypatch.setattr("scdimred.matrix.gene_copy.DISK_SHARE", 1000 / shutil.disk_usage(tmp_path).free)
    sd.run(config(data, tmp_path))
    assert whole_passes(tmp_path) == THREE | {"pca": 1, "leiden": 1}
    assert_same_results(tmp_path, finished[0])


def test_worker_processes_read_as_little_and_are_counted(data, finished, tmp_path):
    sd.run(config(data, tmp_path, compute={"cluster": "local", "workers": 1, "memory": "2GB"}))
    assert_same_results(tmp_path, finished[0])
    for ours, on_threads in zip(
        *(metrics_in(each)["provenance"]["steps"] for each in (tmp_path, finished[0])), strict=True
    ):
        assert (ours["passes"], ours["bytes_read"]) == (on_threads["passes"], on_threads["bytes_read"])
    assert passes_after_steps(tmp_path) == pytest.approx(0, abs=0.03)
    rewritten = tmp_path / "rewritten.h5ad"  # which only the fingerprint of the values can show to be the input
    ad.read_h5ad(data).write_h5ad(rewritten, compression="lzf")
    assert sd.read(tmp_path / "result.zarr", input=rewritten).X is not None


@pytest.mark.parametrize(("min_genes", "min_cells", "passes"), [(30, 3, 1), (200, 3, 1), (30, 500, 2), (180, 3, 2)])
def test_totals_after_filters_are_corrected_or_read_again(data, min_genes, min_cells, passes):
    values, adata = ad.read_h5ad(data).X, sd.read(data)
    with counting_reads() as reads:
        sd.pp.calculate_qc_metrics(adata, percent_top=None, inplace=True)
        sd.pp.filter_cells(adata, min_genes=min_genes)
        sd.pp.filter_genes(adata, min_cells=min_cells)
        sd.pp.filter_cells(adata, min_counts=0)
    values = values[values.getnnz(axis=1) >= min_genes]
    values = values[:, values.getnnz(axis=0) >= min_cells]
    assert values.shape[0] < N_CELLS and values.shape[1] < N_GENES and round(reads.passes) == passes
    np.testing.assert_array_equal(adata.var["n_cells"], values.getnnz(axis=0))
    np.testing.assert_array_equal(adata.obs["n_counts"], values.sum(axis=1).A1)
