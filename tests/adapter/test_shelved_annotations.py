"""Columns of obs and arrays of uns that do not fit the budget are kept in scratch, and behave as any others."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from support import counts

import scdimred as sd
from scdimred.adapter.memory import held_by
from scdimred.engine.saving import archive
from scdimred.engine.shelves import is_shelved, release_shelves, shelved_copy
from scdimred.io.formats import anndata_layout
from scdimred.pipeline.resume.array_files import ArrayFiles


@pytest.fixture(params=["h5ad", "zarr"])
def pair(request, tmp_path, monkeypatch):
    """An AnnData, and the same as it is read with room for only a few of its columns."""
    rng, values = np.random.default_rng(0), counts()
    n, kinds = len(values), ("f8", "f4", "i8", "u1", "?")
    obs = {f"c{number}": (9 * rng.random(n)).astype(kinds[number % 5]) for number in range(20)}
    obs = pd.DataFrame(obs | {"kind": pd.Categorical(rng.choice(["a", "b"], n))}, index=[f"cell{i}" for i in range(n)])
    image = rng.integers(255, size=(1500, 1000, 3), dtype=np.uint8)
    whole = ad.AnnData(values, obs, uns={"spatial": {"slide": {"image": image, "scale": 2.0}}})
    sd.write(whole, path := tmp_path / f"input.{request.param}")
    with monkeypatch.context() as patch:
        for name, value in {"IN_MEMORY_SHARE": 0, "ALWAYS_LOADED": 12 * n, "SMALLEST_SHELVED": 0}.items():
            patch.setattr(anndata_layout, name, value)
        return whole, sd.read(path)


def image_of(adata):
    return adata.uns["spatial"]["slide"]["image"]


def test_they_are_read_whole_and_not_counted(pair):
    whole, read = pair
    assert [is_shelved(read.obs[f"c{number}"].to_numpy()) for number in range(20)] == [False] * 2 + [True] * 18
    pd.testing.assert_frame_equal(read.obs, whole.obs, check_index_type=False, check_categorical=False)
    assert np.array_equal(image_of(read), image_of(whole))
    assert held_by(read)["uns"] < 10_000 < held_by(whole)["uns"]


def test_they_keep_edits_and_follow_filters_into_a_file(pair, tmp_path):
    for adata in pair:
        adata.obs.loc["cell3", "c5"] = 4.5
        image_of(adata)[7] = 1
        release_shelves()
        sd.pp.subset(adata, obs={"c5": {"min": 4}})
    whole, read = pair
    assert is_shelved(read.obs["c6"].to_numpy())
    sd.write(read, tmp_path / "output.h5ad")
    written = ad.read_h5ad(tmp_path / "output.h5ad")
    assert written.obs.loc["cell3", "c5"] == 4.5
    pd.testing.assert_frame_equal(written.obs, whole.obs, check_index_type=False, check_categorical=False)
    assert np.array_equal(image_of(written), image_of(whole))


def test_a_checkpoint_puts_them_back_on_a_shelf(tmp_path):
    values = np.random.default_rng(0).random((3000, 400))
    archive.save(tmp_path / "state", [shelved_copy(values)], ArrayFiles(tmp_path).kinds())
    (loaded,) = archive.load(tmp_path / "state", ArrayFiles(tmp_path).kinds())
    assert is_shelved(loaded)
    assert np.array_equal(loaded, values)
