"""Whole runs: their results, their output folder, and the commands around them."""

import json
import shutil
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as reference
from support import dense, logged, shared
from support.runs import PREPROCESSING, assert_same_bits, metrics_in, typed_cells, write_cells

import scdimred as sd
from scdimred.cli import main
from scdimred.pipeline.runs.output_folder import RunFolder

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def cells(tmp_path):
    return write_cells(tmp_path / "cells.h5ad")


@pytest.fixture
def config(cells, tmp_path):
    steps = [*PREPROCESSING, {"kmeans": 3}]
    return {"input": cells, "output": tmp_path / "out", "labels": "cell_type", "steps": steps}


def command(*words):
    return main(list(map(str, words)))


def steps_taken(folder):
    return [step["name"] for step in metrics_in(folder)["provenance"]["steps"] if not step.get("skipped")]


def test_the_default_run_prints_and_stores_scikit_learns_scores(tmp_path, capsys):
    data = shared("labelled/zheng_pbmc_sorted.h5ad")
    assert command("run", data, "--labels", "cell_type", "--out", tmp_path) == 0
    result, printed = ad.read_zarr(tmp_path / "result.zarr"), capsys.readouterr().out
    stored, pair = metrics_in(tmp_path)["clusterings"]["leiden"], (result.obs["cell_type"], result.obs["leiden"])
    for name, score in (
        ("rand_index", reference.rand_score),
        ("adjusted_rand_index", reference.adjusted_rand_score),
        ("normalized_mutual_info", reference.normalized_mutual_info_score),
    ):
        assert stored[name] == pytest.approx(score(*pair), abs=1e-12)
        assert f"{stored[name]:.4f}" in printed
    assert result.X is None
    assert {"X_pca", "X_umap"} <= set(result.obsm)
    assert set(result.uns["rank_genes_groups"]["names"].dtype.names) == set(result.obs["leiden"])


def test_a_run_equals_the_same_calls_and_attaches_x_again(config, cells):
    result, adata = sd.run(config), sd.read(cells)
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    sd.pp.highly_variable_genes(adata, n_top_genes=60)
    sd.pp.pca(adata, n_comps=8, scale=True)
    np.testing.assert_array_equal(result.obsm["X_pca"], adata.obsm["X_pca"])
    reopened = sd.read(config["output"] / "result.zarr")
    np.testing.assert_allclose(dense(reopened.X), logged(dense(typed_cells().X)), rtol=1e-5)


def test_provenance_holds_a_config_that_does_the_same_again(cells, tmp_path):
    result = sd.run({"input": cells, "output": tmp_path / "first", "labels": "cell_type", "seed": 5})
    provenance = metrics_in(tmp_path / "first")["provenance"]
    assert json.loads(result.uns["scdimred"]["run"])["provenance"] == provenance
    assert list(provenance["inputs"]) == [str(cells)]
    assert provenance["versions"]["numpy"] == np.__version__
    assert all(step["seconds"] >= 0 and step["peak_memory"] > 10**7 for step in provenance["steps"])
    assert {step["seed"] for step in provenance["steps"] if "seed" in step} == {5}
    (tmp_path / "again.json").write_text(json.dumps(provenance["config"]))
    assert command("run", tmp_path / "again.json", "--out", tmp_path / "second") == 0
    assert_same_bits(tmp_path / "first", tmp_path / "second")


def test_labels_do_not_change_the_default_clusters(cells, tmp_path):
    blind = sd.run({"input": cells, "output": tmp_path / "blind"})
    scored = sd.run({"input": cells, "output": tmp_path / "scored", "labels": "cell_type"})
    pd.testing.assert_series_equal(blind.obs["leiden"], scored.obs["leiden"])


def test_batch_turns_on_harmony(cells, tmp_path):
    assert command("run", cells, "--out", tmp_path / "out", "--batch", "sample") == 0
    result, mixing = ad.read_zarr(tmp_path / "out/result.zarr"), metrics_in(tmp_path / "out")["batch_mixing"]
    assert "highly_variable_nbatches" in result.var
    assert result.uns["neighbors"]["params"]["use_rep"] == "X_pca_harmony"
    assert mixing["X_pca_harmony"] > mixing["X_pca"] + 0.2


def test_counts_are_found_and_otherwise_asked_for(tmp_path, capsys):
    adata = typed_cells()
    counts, adata.X = adata.X, logged(dense(adata.X))
    adata.write_h5ad(tmp_path / "logs.h5ad")
    adata.layers["umis"] = counts
    adata.write_h5ad(tmp_path / "both.h5ad")
    assert command("run", tmp_path / "both.h5ad", "--out", tmp_path / "both") == 0
    assert any("umis" in notice for notice in metrics_in(tmp_path / "both")["notices"])
    assert command("run", tmp_path / "logs.h5ad", "--out", tmp_path / "logs") == 2
    assert "values" in capsys.readouterr().err
    assert not (tmp_path / "logs").exists()
    for values in ("log", "continuous"):
        assert command("run", tmp_path / "logs.h5ad", "--out", tmp_path / values, "--values", values) == 0
        assert {"pca", "leiden"} <= set(steps_taken(tmp_path / values))
        assert not {"normalize_total", "log1p"} & set(steps_taken(tmp_path / values))


@pytest.mark.parametrize(("n", "n_genes"), [(4, 120), (12, 8), (60, 3)])
def test_the_default_steps_suit_tiny_inputs(tmp_path, n, n_genes):
    result = sd.run({"input": write_cells(tmp_path / "tiny.h5ad", n, n_genes), "output": tmp_path / "out"})
    assert result.n_obs >= 0.8 * n
    assert result.obs["leiden"].notna().all()


def test_the_atlas_config_names_clusters_and_saves_pseudobulk(cells, tmp_path):
    sets = ["--set", f"input={cells}", "--out", tmp_path / "out", "--memory", "2GB"]
    assert command("run", CONFIGS / "atlas.yaml", *sets) == 0
    result, sums = sd.read(tmp_path / "out/result.zarr"), ad.read_h5ad(tmp_path / "out/aggregate.h5ad")
    assert "largest cluster" in set(result.obs["cluster_name"])
    assert dense(sums.layers["sum"]).sum() == typed_cells()[result.obs_names, result.var_names].X.sum()
    assert set(metrics_in(tmp_path / "out")["clusterings"]) == {
        "leiden",
        "leiden_coarse",
        "leiden_fine",
        "cluster_name",
    }


def test_what_supervised_steps_return_is_saved_and_their_effect_on_scores_is_told(config):
    more = ["cross_validate", {"select_features": {"n_features": 3}}, "neighbors", {"leiden": {"resolution": [0.5, 1]}}]
    sd.run(config | {"steps": [*config["steps"], *more]})
    metrics = metrics_in(config["output"])
    assert list(metrics["clusterings"]) == ["kmeans", "leiden_0.5", "leiden_1"]
    assert metrics["returned"]["cross_validate"]["mean"] > 0.9
    assert pd.read_csv(config["output"] / metrics["returned"]["cross_validate"]["confusion"]).shape == (3, 4)
    assert ["kmeans" in notice for notice in metrics["notices"] if "optimistic" in notice] == [False, False]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": "celltype"}, "Did you mean 'cell_type'"),
        ({"steps": ["log1p", {"highly_variable_genes": {"batch_key": "samples"}}]}, "Did you mean 'sample'"),
        ({"steps": ["log1p", "pca", "leiden", "neighbors"]}, "Move neighbors before it"),
        ({"steps": ["log1p", "neighbors"]}, "Add the step pca"),
        ({"steps": ["log1p", {"subset": {"obs": {"total_counts": {"min": 1}}}}]}, "Add the step calculate_qc_metrics"),
    ],
)
def test_slips_are_refused_before_the_matrix_is_read(config, changes, message):
    adata = typed_cells()
    adata.X.data[:] = np.nan  # which any pass would refuse
    adata.write_h5ad(config["input"])
    with pytest.raises(sd.InputError, match=message):
        sd.run(config | changes | {"values": "counts"})
    assert not config["output"].exists()


def test_outputs_that_are_not_ours_are_refused(config, cells, tmp_path):
    (foreign := tmp_path / "thesis").mkdir()
    (foreign / "metrics.json").write_text("mine")
    sd.convert(cells, store := tmp_path / "cells.zarr")
    (tmp_path / "link").symlink_to(store)
    for output in (foreign, cells, cells / "out", store, store / "inside", tmp_path / "link", tmp_path):
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(sd.InputError, match=r"[Cc]hoose an"):
            sd.run(config | {"input": store, "output": output, "overwrite": True})
        assert sorted(tmp_path.rglob("*")) == before


def test_an_earlier_result_is_kept_unless_overwritten(config, tmp_path):
    out, other = config["output"], write_cells(tmp_path / "other.h5ad", 200)
    sd.run(config)
    first = metrics_in(out)
    (out / "notes.txt").write_text("mine")
    sd.run(config | {"steps": [*PREPROCESSING, {"kmeans": 4}]})
    assert metrics_in(out / "earlier/1") == first
    assert sd.read(out / "earlier/1/result.zarr").obs["kmeans"].nunique() == 3
    with pytest.raises(sd.InputError, match="result of other data"):
        sd.run(config | {"input": other})
    assert sd.run(config | {"input": other, "overwrite": True}).n_obs == 200
    assert [each.name for each in (out / "earlier").iterdir()] == ["1"]
    assert (out / "notes.txt").read_text() == "mine"


def test_two_runs_on_one_output_do_not_mix(config):
    with RunFolder.opened(config["output"], overwrite=False), pytest.raises(sd.InputError, match="Another run"):
        sd.run(config)
    assert sd.run(config).n_obs == 400


def test_a_write_step_replaces_only_its_own_file(config, tmp_path):
    path = tmp_path / "x.h5ad"
    config["steps"] = [*PREPROCESSING[:3], {"write": path}, *PREPROCESSING[3:]]
    sd.run(config)
    path.unlink()
    sd.run(config)
    sd.run(config | {"seed": 1, "steps": config["steps"][1:]})
    np.testing.assert_allclose(dense(ad.read_h5ad(path).X), logged(dense(typed_cells().X)), rtol=1e-5)
    path.write_text("mine")
    with pytest.raises(sd.InputError, match="exists"):
        sd.run(config)
    assert path.read_text() == "mine"


def _remove_obs(out):
    shutil.rmtree(out / "result.zarr/obs")


def _put_other_data(out):
    shutil.rmtree(out / "result.zarr")
    typed_cells(30).write_zarr(out / "result.zarr")


def _flip_a_bit(out):
    path = max((out / "result.zarr/obsm").rglob("*"), key=lambda each: each.is_file() and each.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def _edit_metrics(out):
    (out / "metrics.json").write_text(json.dumps(metrics_in(out) | {"n_cells": 1}))


def _files_in(folder):
    paths = (each for each in folder.rglob("*") if each.is_file() and ".scdimred" not in each.parts)
    return {each.relative_to(folder): each.read_bytes() for each in paths}


@pytest.mark.parametrize(
    ("alter", "name", "overwrite"),
    [
        (_remove_obs, "result.zarr", False),
        (_put_other_data, "result.zarr", True),
        (_flip_a_bit, "result.zarr", False),
        (_edit_metrics, "metrics.json", True),
        (lambda out: (out / "clusters.csv").write_text("my own names"), "clusters.csv", True),
    ],
)
def test_an_altered_product_is_written_again_and_kept(config, tmp_path, caplog, alter, name, overwrite):
    sd.run(config)
    shutil.copytree(out := config["output"], tmp_path / "copy")
    alter(out)
    altered = {path: content for path, content in _files_in(out).items() if path.parts[0] == name}
    sd.run(config | {"overwrite": overwrite})
    assert_same_bits(out, tmp_path / "copy")
    assert (out / "clusters.csv").read_text() == (tmp_path / "copy/clusters.csv").read_text()
    assert metrics_in(out)["n_cells"] == 400
    kept = _files_in(out / "earlier/1")
    assert kept == altered if overwrite else kept.items() > altered.items()
    assert f"{name} may have been changed" in caplog.text and "up to date" not in caplog.text
    sd.run(config | {"output": tmp_path / "copy"})
    assert "up to date" in caplog.text


def test_the_records_in_an_output_folder_cannot_get_other_files_deleted(config, tmp_path):
    sd.run(config)
    out, control = config["output"], config["output"] / ".scdimred"
    (other := tmp_path / "scdimred-run-of-another").mkdir()
    for path in (other / "data.txt", out / "notes.txt", tmp_path / "mine.h5ad"):
        path.write_text("mine")
    (out / "metrics.json").write_text(json.dumps(metrics_in(out) | {"files": ["notes.txt", "../mine.h5ad"]}))
    (control / "scratch.json").write_text(json.dumps(str(other)))
    (control / "budget.json.partial").symlink_to(other / "data.txt")
    shutil.rmtree(control / "checkpoints/arrays")
    (control / "checkpoints/arrays").symlink_to(other)
    sd.run(config | {"overwrite": True})
    for path in (other / "data.txt", out / "earlier/1/notes.txt", tmp_path / "mine.h5ad"):
        assert path.read_text() == "mine"


@pytest.mark.parametrize("junk", ["7", '["a"]', '{"provenance": 1, "files": [2]}'])
def test_records_that_make_no_sense_are_passed_over(config, junk):
    sd.run(config)
    control = config["output"] / ".scdimred"
    for path in (
        *control.glob("*.json"),
        control / "scratch.json",
        control / "written.json",
        control / "../metrics.json",
    ):
        path.write_text(junk)
    assert sd.run(config | {"steps": [*config["steps"], "write"]}).n_obs == 400


def test_a_file_put_where_a_stopped_run_was_writing_is_kept(config, tmp_path):
    config["steps"] = ["log1p", {"write": (path := tmp_path / "x.h5ad")}]
    sd.run(config | {"steps": ["log1p"]})
    (config["output"] / ".scdimred/written.json").write_text(json.dumps({str(path): ["under way", None]}))
    path.write_text("mine")
    sd.run(config)
    assert ad.read_h5ad(path).n_obs == 400 and (tmp_path / "x.earlier-1.h5ad").read_text() == "mine"


@pytest.mark.parametrize(
    "path",
    [
        *("out/result.zarr", "out/Result.zarr", "out/result.zarr/x.zarr", "out/a/../result.zarr", "link/result.zarr"),
        *("out", ".", "out/metrics.json", "out/report.html", "out/markers.csv/x.zarr", "out/aggregate.h5ad"),
        *("out/.scdimred/x.zarr", "out/earlier/1/result.zarr", "cells.h5ad", "reference.h5ad"),
        *("first.zarr", "first.zarr/x.h5ad"),
    ],
)
def test_a_write_that_collides_is_refused_before_the_run(config, tmp_path, path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    steps = [{"write": tmp_path / "first.zarr"}, {"aggregate": {"by": "sample", "func": "sum"}}]
    steps += [{"write": tmp_path / path}, {"ingest": write_cells(tmp_path / "reference.h5ad")}]
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(sd.InputError, match="would collide"):
        sd.run(config | {"steps": steps, "overwrite": True})
    assert sorted(tmp_path.rglob("*")) == before


def test_a_write_beside_the_products_stays(config):
    paths = [config["output"] / name for name in ("pca.h5ad", "data.zarr")]
    for seed in (0, 1):
        sd.run(config | {"steps": [*config["steps"], {"write": paths[0]}, "write"], "overwrite": True, "seed": seed})
    assert all(sd.read(path).X is not None for path in paths) and not (config["output"] / "earlier").exists()


def test_convert_info_and_verify(cells, tmp_path, capsys):
    store = tmp_path / "cells.zarr"
    assert command("convert", cells, store) == 0
    assert command("convert", cells, store) == 2
    assert command("info", store) == 0
    assert "cell_type" in capsys.readouterr().out
    assert command("verify", store) == 0
    shutil.rmtree(store / "X/data/c")
    assert command("verify", store) == 2
    assert "X/data" in capsys.readouterr().err


def test_a_config_can_start_again_from_the_counts(tmp_path):
    first = [*PREPROCESSING, "scale", {"subset": {"obs": {"cell_type": "a"}}}, "restore_counts"]
    config = {"input": str(write_cells(tmp_path / "in.h5ad")), "output": str(tmp_path / "zoomed")}
    zoomed = sd.run(config | {"steps": [*first, *PREPROCESSING]})
    direct = sd.run(config | {"output": str(tmp_path / "direct"), "steps": [first[-2], *PREPROCESSING]})
    np.testing.assert_allclose(zoomed.obsm["X_pca"], direct.obsm["X_pca"], atol=1e-4)


@pytest.mark.parametrize("last", [[], PREPROCESSING])
def test_a_run_ends_well_after_its_results_were_dropped(tmp_path, last):
    steps = ["defaults", {"select_features": {"n_features": 3}}, "restore_counts", *last]
    config = {"input": str(write_cells(tmp_path / "in.h5ad")), "output": str(tmp_path / "out"), "steps": steps}
    sd.run(config | {"batch": "sample", "labels": "cell_type"})
    assert not metrics_in(tmp_path / "out")["batch_mixing"] and (tmp_path / "out/report.html").exists()


def test_a_run_says_each_thing_once(tmp_path, caplog):
    cells = ad.read_h5ad(write_cells(tmp_path / "cells.h5ad"))
    cells.obs["cell_type"] = cells.obs["cell_type"].where(np.arange(400) >= 59)
    cells.write_h5ad(tmp_path / "cells.h5ad")
    with caplog.at_level("INFO", "scdimred"):
        sd.run({"input": tmp_path / "cells.h5ad", "output": tmp_path / "out", "labels": "cell_type"})
    assert caplog.text.count("whose label is missing") == 1


def test_a_run_that_maps_cells_writes_their_labels(tmp_path):
    sd.run({"input": write_cells(tmp_path / "old.h5ad"), "output": tmp_path / "reference"})
    steps = [{"ingest": {"reference": tmp_path / "reference", "obs": "leiden"}}]
    result = sd.run({"input": write_cells(tmp_path / "new.h5ad", 200), "output": tmp_path / "out", "steps": steps})
    table = pd.read_csv(tmp_path / "out/clusters.csv", dtype={"leiden": str})
    assert table["leiden"].tolist() == result.obs["leiden"].tolist()
    for column in ("leiden_confidence", "ingest_misfit"):
        np.testing.assert_allclose(table[column], result.obs[column], atol=1e-3)
    page = (tmp_path / "out/report.html").read_text()
    assert "15 nearest reference cells" in page
    assert "made no clusters" not in page
