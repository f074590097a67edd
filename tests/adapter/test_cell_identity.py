"""With the names on disk, pandas and anndata give what they give with the names in memory, or they raise."""

import copy
import pickle
import tracemalloc
import warnings

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from support import dense
from support.runs import typed_cells, write_cells

import scdimred as sd
from scdimred.adapter.lazy import cell_index
from scdimred.adapter.lazy.names import columns_on_disk, frame_at, frame_without_names, names_on_disk, source_rows
from scdimred.adapter.lazy.opened import adopt
from scdimred.adapter.subsetting import keep

N = 150_000


def barcodes(numbers):
    return pd.Index([f"cell{number * 7919 % 1000003}" for number in numbers], dtype=object)


def cells(numbers):
    """`n` and the first gene say which cell each row is."""
    obs = pd.DataFrame({"n": numbers, "type": pd.Categorical(np.array(list("abc"))[numbers % 3])}, barcodes(numbers))
    values = np.column_stack([numbers, numbers % 5, numbers % 2 + 1]).astype("f4")
    return ad.AnnData(sp.csr_matrix(values), obs=obs)


def small(numbers, on_disk):
    adata = cells(numbers)
    if on_disk:
        names, columns = adata.obs_names.to_numpy(object), {key: each.array for key, each in adata.obs.items()}
        obs = frame_without_names(columns, len(names), lambda start, stop: names[start:stop], {})
        adata = adopt(ad.AnnData(adata.X, obs=obs))
    return adata


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    adata = cells(np.arange(N))
    adata.obs["note"] = "of " + adata.obs_names
    adata.obs_names.name = "barcode"
    adata.write_h5ad(path := tmp_path_factory.mktemp("atlas") / "atlas.h5ad")
    return path


@pytest.fixture
def p(atlas):
    with sd.settings.override(memory="380MB"):
        adata = sd.read(atlas)
        assert names_on_disk(adata.obs) and columns_on_disk(adata.obs) == ["note"]
        yield adata


def filtered(adata):
    sd.pp.filter_cells(adata := adata.copy(), min_genes=3)
    return adata


SUBSETS = {
    "mask": lambda p: p[p.obs["type"] == "b"].copy(),
    "view": lambda p: p[1000:][::7],
    "reordered": lambda p: p[np.random.default_rng(0).permutation(N)[:5000]].copy(),
    "reversed": lambda p: p[::-1].copy(),
    "filtered": lambda p: filtered(p[50:]),
    "pickled": lambda p: pickle.loads(pickle.dumps(p[5::2].copy())),
    "deep copy": lambda p: copy.deepcopy(p[5::2].copy()),
    "read again": lambda p: sd.read(p[9:]),
    "in memory": lambda p: p[9::4].to_memory(),
    "rebuilt": lambda p: ad.AnnData(obs=frame_at({"n": np.arange(3, N, 9)}, np.arange(3, N, 9), p.obs)),
}


@pytest.mark.parametrize("subset", SUBSETS.values(), ids=SUBSETS)
def test_labels_pass_between_a_subset_and_its_parent(p, subset):
    q = subset(p)
    assert list(source_rows(q.obs)) == q.obs["n"].tolist()
    p.obs["sub"] = q.obs["n"]
    expected = np.where(np.isin(np.arange(N), q.obs["n"]), np.arange(N), np.nan)
    np.testing.assert_array_equal(p.obs["sub"], expected)
    q = q.copy()
    q.obs["back"] = -p.obs["n"]
    np.testing.assert_array_equal(q.obs["back"], -q.obs["n"])


def test_a_series_by_barcode_lands_on_its_cells(p):
    some = np.array([149_999, 3, 70_000])
    p.obs["label"] = pd.Series(some, barcodes(some))
    assert p.obs["label"].dropna().tolist() == p.obs["n"][p.obs["label"].notna()].tolist() == sorted(some)
    assert dense(p[barcodes(some)].X)[:, 0].tolist() == some.tolist()
    p.obs = p.obs.join(pd.DataFrame({"joined": some}, barcodes(some)))
    assert p.obs["joined"].equals(p.obs["label"]) and columns_on_disk(p.obs) == ["note"]


# Each runs with p, its subset q, `other` from another file, and s, a Series by barcode. It leaves its answer in `out`.
PROGRAMS = [
    "p.obs['x'] = s; out = p.obs",
    "p.obs['x'] = s.astype(str).astype('category'); out = p.obs",
    "p.obs[['x', 'y']] = pd.DataFrame({'x': s, 'y': -s}); out = p.obs",
    "p.obs.loc[s.index, 'x'] = s; out = p.obs",
    "p.obs.loc[:, 'x'] = s; out = p.obs",
    "p.obs.loc[q.obs_names, 'x'] = q.obs['n']; out = p.obs",
    "p.obs.loc[p.obs['n'] > 20, 'x'] = q.obs['n']; out = p.obs",
    "p.obs.at[s.index[0], 'n'] = -1; out = p.obs",
    "p.obs.update(pd.DataFrame({'n': -s})); out = p.obs.astype({'n': float})",
    "p.obs['x'] = other.obs['n']; out = p.obs",
    "other.obs['x'] = q.obs['n']; out = other.obs",
    "r = p[[4, 4, 2]].copy(); r.obs['x'] = p.obs['n']; out = r.obs",
    "r = cells(np.arange(9, 30)); r.obs['x'] = q.obs['n']; out = r.obs",
    "out = p.obs.assign(x=s, y=q.obs['n'])",
    "out = p.obs.join(s.rename('x'))",
    "out = p.obs.join(q.obs, rsuffix='_q')",
    "out = p.obs.join(other.obs, rsuffix='_o', how='inner')",
    "out = p.obs[['n']].join(other.obs['type'], how='outer')",
    "out = q.obs[['n']].join(p.obs['type'][:20], how='outer')",
    "out = s.to_frame('x').join(p.obs)",
    "out = p.obs.merge(s.rename('x'), left_index=True, right_index=True, how='left')",
    "out = pd.DataFrame({'cell': s.index}).merge(p.obs, left_on='cell', right_index=True)",
    "out = p.obs.rename_axis('cell').reset_index().merge(pd.DataFrame({'cell': s.index}))",
    "out = pd.concat([p.obs, s.rename('x')], axis=1)",
    "out = pd.concat([q.obs['n'], p.obs['type']], axis=1)",
    "out = pd.concat([q.obs, other.obs])",
    "out = pd.DataFrame(); out['x'] = q.obs['n']",
    "out = p.obs.loc[s.index]",
    "out = p.obs.loc[s.index[1]]",
    "out = p.obs.drop(index=s.index)",
    "out = p.obs.sort_index()",
    "out = p.obs.sort_values('n', ascending=False)",
    "out = p.obs.groupby('type', observed=True)['n'].transform('sum')",
    "out = p.obs.groupby('type', observed=True)['n'].idxmax()",
    "out = p.obs[['n']].reset_index().to_numpy().tolist()",
    "out = (p.obs['n'] + q.obs['n']).sort_index()",
    "out = pd.crosstab(p.obs['type'], q.obs['n'] > 20)",
    "out = s.reindex(p.obs_names)",
    "out = p.obs['n'].reindex([*s.index, 'absent'])",
    "out = p.obs_names.map(s)",
    "out = p.obs_names.map(s.to_dict())",
    "out = p.obs_names.map(len)",
    "out = p.obs_names.to_series().map(s)",
    "out = p.obs_names.isin(s.index)",
    "out = p.obs_names.isin(set(s.index))",
    "out = p.obs_names.isin(q.obs_names)",
    "out = p.obs_names.isin(other.obs_names)",
    "out = s.index.isin(q.obs_names)",
    "out = p.obs_names.intersection(other.obs_names)",
    "out = p.obs_names.intersection(q.obs_names)",
    "out = p.obs_names.difference(q.obs_names)",
    "out = p.obs_names == s.index[0]",
    "out = p.obs_names == p.obs_names[::-1]",
    "out = [s.index[0] in p.obs_names, 'absent' in p.obs_names, p.obs_names[-1], *q.obs_names]",
    "out = p.obs_names.str.endswith('9')",
    "out = p.obs_names.str.split('l').str[-1]",
    "out = p.obs_names.str.replace('cell', 'c')",
    "out = p[[4, 4, 2]].obs_names.unique()",
    "out = p.obs.to_csv()",
    "p.obs_names = 'a_' + p.obs_names + '-1'; out = p.obs",
    "p.obs['cell'] = p.obs_names; out = p[::2].obs.astype({'cell': object})",
    "p.obsm['x'] = pd.DataFrame({'x': np.arange(40)}, barcodes(range(40))); out = p[5:].copy().obsm['x']",
    "r = p[[4, 4, 2]].copy(); r.obs_names_make_unique(); out = r.obs",
    "out = p[s.index]",
    "out = p[list(s.index)]",
    "out = p[s.index[0]]",
    "out = p[q.obs_names]",
    "out = p[other.obs_names[-5:]]",
    "out = p.T.T",
    "p.raw = p; out = p[3:].raw.to_adata()",
    "out = ad.concat([p[30:], p[:10]])",
    "out = ad.concat([q, other], label='file')",
    "out = ad.concat([q, cells(np.arange(50, 60))])",
    "out = ad.concat({'a': p, 'b': q}, index_unique='-')",
    "out = ad.concat([p[:, :1], other[:, 1:]], axis=1, merge='same')",
    "out = sc.get.obs_df(q, ['type', '1'])",
    "sc.pp.filter_cells(p, min_genes=3); sc.pp.calculate_qc_metrics(p, percent_top=None, inplace=True); out = p",
]


def comparable(out):
    if isinstance(out, ad.AnnData):
        return comparable(out.obs), dense(out.X).tolist()
    if isinstance(out, pd.DataFrame | pd.Series):
        return list(out.index), out.to_csv()
    return repr(np.asarray(out, object).tolist())


@pytest.mark.parametrize("program", PROGRAMS)
def test_as_with_names_in_memory(program, monkeypatch):
    monkeypatch.setattr(cell_index, "_PIECE_ROWS", 16)
    answers = []
    for on_disk in (False, True):
        p, some = small(np.arange(40), on_disk), np.array([33, 2, 17])
        names = {"p": p, "q": p[np.arange(38, 0, -3)].copy(), "other": small(np.arange(49, 9, -1), on_disk)}
        names["s"] = pd.Series(some, barcodes(some))
        with warnings.catch_warnings(action="ignore"):
            exec(program, globals() | {"sc": sc}, names)
        answers.append(comparable(names["out"]))
    assert answers[0] == answers[1]


@pytest.mark.parametrize("length", [40, 10])
@pytest.mark.parametrize(
    "program",
    [
        "p.obs['x'] = s",
        "p.obs[['x']] = s.to_frame()",
        "p.obs.loc[:, 'x'] = s",
        "p.obs.assign(x=s)",
        "p.obs.join(s)",
        "p.obs.join(s, how='inner')",
        "pd.concat([p.obs, s], axis=1)",
        "p.obs['n'] + s",
        "frame = s.to_frame(); frame['n'] = p.obs['n']",
    ],
)
def test_values_indexed_by_numbers_are_refused(program, length):
    names = {"p": small(np.arange(50), True)[10:].copy(), "s": pd.Series(np.arange(length), name="x")}
    with pytest.raises((sd.InputError, TypeError)) as raised:  # pandas may raise its own error from ours
        exec(program, globals(), names)
    assert "indexed by numbers" in str(raised.value.__cause__ or raised.value)


def test_a_name_that_two_cells_have_is_refused_until_made_unique():
    adata = small(np.array([1, 2, 3, 2]), True)
    assert adata[barcodes([3])].obs["n"].tolist() == [3]
    with pytest.raises(sd.InputError, match="Several cells are named"):
        adata[barcodes([2])]
    adata.obs_names_make_unique()
    assert list(adata.obs_names) == [*barcodes([1, 2, 3]), barcodes([2])[0] + "-1"]
    (unique := small(np.arange(9), True)).obs_names_make_unique()
    assert names_on_disk(unique.obs)


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize(("view", "by_function"), [(False, False), (True, False), (False, True)])
def test_anndata_writes_the_names_and_the_text(p, tmp_path, monkeypatch, suffix, view, by_function):
    monkeypatch.setattr(cell_index, "_PIECE_ROWS", 20_000)
    p.obsm["frame"] = p.obs[["n"]]
    q = p[np.arange(N)[::-3]] if view else p[p.obs["type"] == "b"].copy()
    path = tmp_path / f"q.{suffix}"
    if by_function:
        getattr(ad.io, f"write_{suffix}")(path, q)
    else:
        getattr(q, f"write_{suffix}")(path)
    back, names = getattr(ad, f"read_{suffix}")(path), barcodes(q.obs["n"])
    assert list(back.obs_names) == list(back.obsm["frame"].index) == list(names) and back.obs_names.name == "barcode"
    assert list(back.obs["note"]) == list("of " + names)
    np.testing.assert_array_equal(dense(back.X)[:, 0], q.obs["n"])
    assert names_on_disk(q.obs) and "note" not in q.obs


def test_the_text_on_disk_outlasts_new_names(p, tmp_path):
    q = p[7:20].copy()
    q.obs_names = "a_" + q.obs_names
    sd.write(q, tmp_path / "q.h5ad")
    assert list(ad.read_h5ad(tmp_path / "q.h5ad").obs["note"]) == list("of " + barcodes(range(7, 20)))


def test_names_that_do_not_fit_are_refused_and_not_loaded(p):
    with sd.settings.override(memory="310MB"):
        with pytest.raises(sd.InputError, match="names of 150,000 cells"):
            p.obs_names.to_numpy()
        assert p[barcodes([7, 5])].obs["n"].tolist() == [7, 5]


def test_slices_copies_and_filters_read_no_name_and_build_no_hash_table():
    n = 4_000_000
    obs = frame_without_names({"x": np.zeros(n, "i1")}, n, lambda start, stop: pytest.fail("a name was read"), {})
    mask = np.arange(n) % 4 > 0
    tracemalloc.start()
    adata = adopt(ad.AnnData(obs=obs))
    keep(adata, cells=mask)
    subset = adata[::-1].copy()
    assert subset.obs_names.is_unique and not hasattr(subset.obs["x"], "absent")
    peak = tracemalloc.get_traced_memory()[1]
    adata.obs["y"] = subset.obs["x"]
    tracemalloc.stop()
    assert peak < 14 * n  # a hash table of integers alone takes over 16 bytes an entry
    np.testing.assert_array_equal(source_rows(subset.obs), np.flatnonzero(mask)[::-1])


def test_a_default_run_never_loads_all_the_names(tmp_path, monkeypatch):
    write_cells(tmp_path / "in.h5ad")
    monkeypatch.setattr("scdimred.files.assembling.names_fit", lambda n_cells: False)
    monkeypatch.setattr(cell_index.NamesArray, "__array__", lambda *args, **kwargs: pytest.fail("they were loaded"))
    result = sd.run({"input": tmp_path / "in.h5ad", "output": tmp_path / "out"})
    saved = ad.read_zarr(tmp_path / "out" / "result.zarr")
    assert names_on_disk(result.obs) and "leiden" in saved.obs
    assert list(saved.obs_names) == list(typed_cells().obs_names[source_rows(result.obs)])


def test_a_column_of_names_is_loaded_before_it_is_changed():
    adata = small(np.arange(9), True)
    adata.obs["cell"] = adata.obs_names
    with pytest.raises(sd.InputError, match=r"astype\(str\)"):
        adata.obs.loc[adata.obs["n"] > 0, "cell"] = "x"
    adata.obs["cell"] = adata.obs["cell"].astype(str)
    adata.obs.loc[adata.obs["n"] > 0, "cell"] = "x"
    assert adata.obs["cell"].tolist() == ["cell0", *"x" * 8]
