"""What a new user does next, after a recipe: reruns, exports, subclusters and typing errors."""

import json
import re
import shutil

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.io
from support import blood

import scdimred as sd
from scdimred.cli import _parser, _run_options, main


@pytest.fixture
def cells(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (adata := ad.concat([blood.donor(number, 100) for number in (1, 2, 3)])).write_h5ad("cells.h5ad")
    return adata


def logged(adata):
    sd.pp.normalize_total(adata, target_sum=1e4)
    sd.pp.log1p(adata)
    return adata


def test_an_output_folder_stands_for_its_result_whatever_else_it_holds(cells):
    for n_comps in (3, 4):
        steps = ["normalize_total", "log1p", {"pca": {"n_comps": n_comps}}]
        sd.run({"input": "cells.h5ad", "output": "out", "steps": steps})
    assert main(["export", "out", "out/first.h5ad"]) == 0  # beside earlier/1/result.zarr
    assert main(["verify", "out"]) == 0
    result = sd.read("out")
    result.obs["checked"] = True
    sd.save(result)
    sd.export("out", "second.h5ad")
    exported = ad.read_h5ad("second.h5ad")
    assert exported.obsm["X_pca"].shape == (300, 4) and exported.obs["checked"].all()
    assert (exported.layers["counts"] != cells.X).nnz == 0


def test_a_moved_input_is_explained_in_whole_sentences(cells, caplog):
    sd.run({"input": "cells.h5ad", "output": "out", "steps": ["normalize_total"]})
    shutil.move("cells.h5ad", "cells2.h5ad")
    assert main(["export", "out", "export.h5ad"]) == 2
    assert "Did you mean 'cells2.h5ad'? To attach them, name an unchanged copy with --input." in caplog.text


def test_neighbours_that_ignore_a_batch_correction_say_so(cells, caplog):
    sd.pp.pca(logged(cells), 5)
    sd.pp.neighbors(cells)
    sd.pp.harmony_integrate(cells, "donor")
    for chosen in ("X_pca", "X_pca_harmony"):
        sd.pp.neighbors(cells, use_rep=chosen)
    assert "without batch correction" not in caplog.text
    sd.pp.neighbors(cells[cells.obs["cell_type"] == "T cell"].copy())
    assert "without batch correction" in caplog.text


def test_a_type_whose_markers_are_all_missing_does_not_stop_the_naming(cells, caplog):
    sd.tl.name_clusters(logged(cells), "cell_type", markers={"pDC": ["LILRA4", "CLEC4C"], **blood.MARKERS})
    assert cells.obs["cluster_name"].tolist() == cells.obs["cell_type"].tolist()
    assert "No cluster can be named 'pDC'" in caplog.text
    with pytest.raises(sd.InputError, match="Did you mean 'CD3D'"):
        sd.tl.name_clusters(cells, "cell_type", markers={"T cell": ["Cd3d"], "B cell": ["Ms4a1"]})
    with pytest.raises(sd.InputError, match="which cluster gets each name"):
        sd.tl.name_clusters(cells, "cell_type", names=["T", "M", "B", "NK"])


def test_a_cluster_of_two_types_is_named_with_a_warning(cells, caplog):
    markers = {"T cell": ["CD3D", "CD3E"], "B cell": ["MS4A1", "CD79A"], "NK cell": ["GNLY", "NKG7"]}
    sd.tl.name_clusters(logged(cells), "cell_type", markers=markers)
    assert not caplog.text
    cells.obs["joined"] = cells.obs["cell_type"].astype(str).replace({"T cell": "both", "NK cell": "both"})
    sd.tl.name_clusters(cells, "joined", markers=markers)
    assert re.search(r"more than one type.*: both \((T cell and NK|NK cell and T) cell\)\.", caplog.text)


def test_a_job_is_given_every_option_of_its_submission():
    parser = _parser()
    names = vars(parser.parse_args(["run", "data"])).keys() - {"command", "config", "source", "paths_from"}
    words = [f"--{name.replace('_', '-')}" + "=2" * (name not in ("doublets", "overwrite")) for name in names]
    assert "--covariates=2" in words
    assert sorted(_run_options(parser.parse_args(["run", "data", *words]))) == sorted(words)


def test_commands_choose_a_feature_type(cells):
    cells.var["feature_types"] = ["Antibody Capture"] * 12 + ["Gene Expression"] * 588
    cells.write_h5ad("both.h5ad")
    assert main(["convert", "both.h5ad", "proteins.h5ad", "--feature-types", "Antibody Capture"]) == 0
    assert (cells.X[:, :12] != ad.read_h5ad("proteins.h5ad").X).nnz == 0


def test_info_takes_only_the_option_that_it_uses(cells, capsys):
    cells[:5, :3].to_df().set_axis(["x", "y", "z"], axis=1).set_axis(list("abcde")).to_csv("table.csv")
    assert main(["info", "table.csv", "--orientation", "genes_by_cells"]) == 0
    assert "× 5 genes" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["info", "cells.h5ad", "--layer", "raw"])


def test_info_gives_no_density_for_counts_in_three_parts(cells, tmp_path, capsys):
    (folder := tmp_path / "alevin").mkdir()
    scipy.io.mmwrite(folder / "quants_mat.mtx", cells.X[:4, -6:])
    (folder / "quants_mat_rows.txt").write_text("\n".join(cells.obs_names[:4]))
    (folder / "quants_mat_cols.txt").write_text("A\nB\nA-U\nB-U\nA-A\nB-A")
    assert main(["info", "alevin"]) == 0
    assert "× 2 genes" in (printed := capsys.readouterr().out) and "density" not in printed


def test_a_panel_run_prints_its_score(cells, tmp_path, capsys):
    steps = ["normalize_total", "log1p", {"select_features": {"n_features": 2}}]
    config = {"input": "cells.h5ad", "output": "out", "labels": "cell_type", "steps": steps}
    (tmp_path / "panel.json").write_text(json.dumps(config))
    assert main(["run", "panel.json"]) == 0
    score = sd.read("out").uns["select_features"]["held_out_score"]
    assert f"Panel: 2 genes; held-out balanced accuracy {score:.4f}, 95% interval" in capsys.readouterr().out
    assert "selected" not in pd.read_csv("out/selected_genes.csv")


def test_the_advice_for_a_file_from_scanpys_tutorial_works(cells, capsys):
    cells.raw = logged(cells).copy()
    values = cells.X.toarray()
    tutorial = ad.AnnData((values - values.mean(0)) / values.std(0), cells.obs, cells.var, raw=cells.raw)
    tutorial.write_h5ad("tutorial.h5ad")
    assert main(["run", "tutorial.h5ad", "--out", "out"]) == 2
    assert "use --layer raw and --values log." in capsys.readouterr().err
    assert main(["run", "tutorial.h5ad", "--out", "out", "--layer", "raw", "--values", "log"]) == 0


def test_tpm_that_is_declared_logged_gets_a_way_out(cells, capsys):
    per_length = cells.X.toarray() / np.random.default_rng(0).uniform(0.5, 5, cells.n_vars)
    ad.AnnData(1e6 * per_length[:, :300] / per_length.sum(1, keepdims=True)).write_h5ad("tpm.h5ad")
    assert main(["run", "tpm.h5ad", "--out", "out", "--values", "log"]) == 2
    assert "too large to be logarithms. For TPM or FPKM, use --values normalized." in capsys.readouterr().err


def test_a_name_in_the_wrong_place_is_sent_to_the_right_one(cells, capsys):
    for module, name in ((sd.pl, "violin"), (sd.tl, "paga"), (sd.pp, "combat"), (sd.get, "obs_df")):
        with pytest.raises(AttributeError, match=rf"call sc\.\w+\.{name} on the same AnnData"):
            getattr(module, name)
    with pytest.raises(AttributeError, match=r"sd\.read opens every format"):
        sd.read_h5ad("cells.h5ad")
    with pytest.raises(sd.InputError, match="is data, not a config"):
        sd.run("cells.h5ad")
    cells.obsm["X_umap"] = np.zeros((cells.n_obs, 2))
    with pytest.raises(sd.InputError, match=r"no gene or column 'celltype'\. Did you mean 'cell_type'"):
        sd.pl.umap(cells, color="celltype")
    assert main(["run", "cells.h5ad", "--out", "out", "--set", "resolution=0.5"]) == 2
    assert "Name the step too: leiden.resolution" in capsys.readouterr().err


def test_a_figure_is_saved_into_a_new_folder(cells, tmp_path):
    sd.pl.composition(cells, "donor", "cell_type", save="figures/make_up.png")
    assert (tmp_path / "figures/make_up.png").read_bytes().startswith(b"\x89PNG")
