"""What holds for every step: it writes what it declares, and it changes everything or nothing."""

import linecache
import sys
from hashlib import sha256

import numpy as np
import pandas as pd
import pytest
from support import as_form, dense
from support.runs import typed_cells

import scdimred as sd
from scdimred.adapter.steps import rollback
from scdimred.adapter.steps.declaration import Key, declaration_of, entries_in, public_steps
from scdimred.engine.threads import in_task

EVERYTHING = [Key(part, "", prefix=True) for part in ("obs", "var", "obsm", "varm", "obsp", "uns")]
STEPS = {name.partition(".")[2]: function for name, function in public_steps().items()}

# In an order in which each can run, and changes something.
CALLS = {
    "calculate_qc_metrics": {"inplace": True},
    "filter_cells": {"min_counts": 230},
    "call_cells": {"lower": 235},
    "filter_damaged": {},
    "filter_genes": {"min_cells": 40},
    "doublets": {},
    "scrublet": {"n_prin_comps": 5},
    "subset": {"obs": {"total_counts": {"max_mads": 2}}},
    "normalize_total": {"key_added": "factor"},
    "log1p": {},
    "variance_threshold": {"threshold": 0.12},
    "drop_correlated": {"threshold": 0.7},
    "highly_variable_genes": {"n_top_genes": 40, "subset": True},
    "score_genes": {"gene_list": None, "n_bins": 3},
    "score_genes_cell_cycle": {"n_bins": 3},
    "regress_out": {"keys": ["total_counts"]},
    "scale": {"max_value": 3},
    "ingest": {"obs": "cell_type", "min_shared": 0.1},
    "pca": {"n_comps": 5},
    "harmony_integrate": {"key": "sample"},
    "neighbors": {},
    "umap": {"maxiter": 5},
    "leiden": {"resolution": "auto"},
    "cut_clusters": {"n_clusters": 2},
    "kmeans": {"n_clusters": 3},
    "rank_genes_groups": {"groupby": "leiden"},
    "differential_expression": {"condition": "sample", "donor": "litter", "groupby": "leiden"},
    "differential_abundance": {"condition": "sample", "donor": "litter", "groupby": "leiden"},
    "name_clusters": {"names": {0: "first"}},
    "rank_features": {"labels": "cell_type", "method": "f_test"},
    "cross_validate": {"labels": "cell_type", "probabilities": True},
    "compare": {"labels": "cell_type", "methods": ["fisher"], "n_features": 3},
    "select_features": {"labels": "cell_type", "method": "fisher", "n_features": 3},
    "restore_counts": {},
    "tfidf": {},
    "clr": {"layer": "counts", "key_added": "ratios"},
    "normalize_pearson_residuals": {"layer": "counts"},
}


@pytest.fixture(scope="module", params=["csr", "csr file"])
def before_each(request, tmp_path_factory):
    """For each step, the AnnData just before it, and its arguments."""
    cells, reference, found = typed_cells(200), typed_cells(200), {}
    adata = as_form(cells.X.toarray(), request.param, tmp_path_factory.mktemp("cells"), obs=cells.obs, var=cells.var)
    adata.obs["litter"] = np.arange(adata.n_obs) // 50
    adata.raw = adata.copy()
    for step in (sd.pp.normalize_total, sd.pp.log1p, sd.pp.pca):
        step(reference)
    for name, arguments in CALLS.items():
        more = {"score_genes": {"gene_list": list(adata.var_names[:2])}, "ingest": {"reference": reference}}
        more["score_genes_cell_cycle"] = {"s_genes": adata.var_names[:3], "g2m_genes": adata.var_names[3:6]}
        found[name] = adata.copy(), arguments | more.get(name, {})
        STEPS[name](adata, **found[name][1])
        if name == "restore_counts":
            adata.layers["counts"] = adata.X.copy()
        if name == "log1p":
            adata.layers["logged"] = adata.X.copy()
    return found


def plain(value):
    if isinstance(value, pd.DataFrame):
        return value.drop(columns="seconds", errors="ignore").to_csv()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items() if "seconds" not in str(key)}
    if isinstance(value, np.ndarray) and (value.dtype.hasobject or value.dtype.names):
        return repr(value.tolist())
    return (value.shape, sha256(dense(value).tobytes()).digest()) if getattr(value, "ndim", 0) else repr(value)


def content(adata):
    repr(adata)
    parts = {part: dict(getattr(adata, part)) for part in ("layers", "obsm", "varm", "obsp", "uns")}
    return plain(parts | {"X": adata.X, "raw": adata.raw.X, "obs": adata.obs, "var": adata.var})


def interrupted(call, moment, error):
    """Raise `error` at this line of those that the call runs in our code and anndata's. Returns how many it ran."""
    n_lines = 0

    def trace(frame, event, _):
        nonlocal n_lines
        if not frame.f_globals.get("__name__", "").startswith(("scdimred.", "anndata.")):
            return None
        # Python holds a signal back while it leaves a `with` block, but not an error from a tracer.
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        if event != "line" or line.lstrip().startswith("with "):
            return trace
        n_lines += 1
        if n_lines == moment:
            raise error
        return trace

    sys.settrace(trace)
    try:
        call()
    except error:
        pass
    finally:
        sys.settrace(None)
    return n_lines


def test_every_step_is_tried():
    assert set(CALLS) == set(STEPS) - {"aggregate", "reference"}  # these change nothing


@pytest.mark.parametrize("name", CALLS)
def test_a_step_writes_what_it_declares(name, before_each):
    adata, arguments = before_each[name]
    STEPS[name](after := adata.copy(), **arguments)
    new = set(entries_in(after, EVERYTHING)) - set(entries_in(adata, EVERYTHING)) - {Key("uns", "scdimred")}
    declared = declaration_of(STEPS[name]).made(arguments)
    assert [key for key in new if not key.among(declared)] == []


@pytest.mark.parametrize("name", CALLS)
def test_an_interrupted_step_leaves_the_old_state_or_the_new(name, before_each):
    adata, arguments = before_each[name]
    finished = adata.copy()
    n_lines = interrupted(lambda: STEPS[name](finished, **arguments), -1, KeyboardInterrupt)
    old, new, rng = content(adata), content(finished), np.random.default_rng(0)
    assert old != new
    # Steps store their results last, so half of the moments are drawn from there.
    for moment in [*rng.integers(1, n_lines, 10), *(n_lines - rng.integers(0, min(n_lines, 600), 10))]:
        error, stopped = (KeyboardInterrupt, MemoryError)[moment % 2], adata[:] if moment % 5 == 0 else adata.copy()
        interrupted(lambda: STEPS[name](stopped, **arguments), moment, error)  # noqa: B023
        assert content(stopped) in (old, new)
        assert not in_task()  # or every later pass would keep to this thread


def test_columns_too_large_to_hold_twice_are_put_back_from_scratch(monkeypatch):
    monkeypatch.setattr(rollback, "SMALL", 0)
    adata = typed_cells()
    adata.raw, adata.obs["depth"] = adata.copy(), np.arange(adata.n_obs)
    old = content(adata)

    def change():
        adata._inplace_subset_obs(np.arange(10))
        raise KeyboardInterrupt

    with sd.settings.override(memory="2MB"), pytest.raises(KeyboardInterrupt):
        rollback.all_or_nothing(adata, change, drops_cells=True)
    assert content(adata) == old
    adata.obs.loc["cell0", "depth"] = 7
    assert adata.obs["depth"].iloc[0] == 7
