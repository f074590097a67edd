"""The account of what an AnnData holds, which every step's request for memory adds to."""

import re
import tracemalloc

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from support import as_form, counts

import scdimred as sd
from scdimred.adapter.memory import size_of
from scdimred.adapter.values.matrices import matrix_of
from scdimred.engine import budget
from scdimred.matrix.source import PARTITION_ROWS
from scdimred.stats.bands import partials_held
from scdimred.stats.moments import Groups, moments

N = 50_000
VALUES = {
    "numbers": lambda: pd.DataFrame({"a": np.zeros(N), "b": np.zeros(N, np.int8)}),
    "text": lambda: pd.DataFrame({"a": pd.Series([f"barcode-{i:020}" for i in range(N)], dtype=object)}),
    "categories": lambda: pd.DataFrame({"a": pd.Categorical.from_codes(np.arange(10 * N) % 3, ["a", "b", "c"])}),
    "graph": lambda: sp.random(N, N, 1e-4, "csr", rng=0),
    "nested": lambda: {"spatial": {"slide": {"image": np.zeros((500, 500, 3), np.uint8)}}},
}


@pytest.mark.parametrize("kind", VALUES)
def test_sizes_are_those_that_python_allocates(kind):
    VALUES[kind]()  # imports and caches come first
    tracemalloc.start()
    value = VALUES[kind]()
    allocated, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size_of(value) == pytest.approx(allocated, rel=0.05)


def test_lazy_arrays_take_none(tmp_path):
    assert size_of(as_form(counts(), "csr file", tmp_path).X) == 0


def test_a_step_is_refused_beside_large_annotations_and_runs_at_the_amount_named():
    adata = ad.AnnData(counts(), uns={"image": np.empty(400 * 10**6, np.uint8)})
    with sd.settings.override(memory="600MB"):
        with pytest.raises(sd.InputError, match=r"That includes uns \(400 MB\)") as refusal:
            sd.pp.filter_genes(adata, min_cells=3)
        assert budget.held() == 0
        sd.pp.filter_genes(ad.AnnData(counts()), min_cells=3)
    with sd.settings.override(memory=re.search(r"at least (.*?B)", str(refusal.value))[1]):
        sd.pp.filter_genes(adata, min_cells=3)
    assert "n_cells" in adata.var


def test_a_rare_group_does_not_keep_the_sums_of_its_whole_partition():
    matrix = matrix_of(ad.AnnData(sp.csr_matrix((32 * PARTITION_ROWS, 500), dtype=np.float32)))
    codes = np.arange(matrix.shape[0]) % 200
    codes[::PARTITION_ROWS] = np.arange(200, 232)
    with sd.settings.override(workers=1):
        moments(matrix, groups := Groups(codes, 232))  # loads the kernel
        tracemalloc.start()
        moments(matrix, groups)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < partials_held(matrix) * 16 * groups.count * matrix.shape[1]
