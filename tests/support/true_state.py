"""An AnnData beside a plain NumPy model of what each of its matrices really holds."""

import logging
from dataclasses import dataclass, replace
from io import StringIO

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp

import scdimred as sd
from scdimred.adapter.values.depth import earlier_totals
from scdimred.adapter.values.matrices import element_of
from support import dense

LIBRARIES = {"sd": sd, "sc": sc}
N_CELLS, N_GENES = 120, 60


@dataclass(frozen=True)
class Truth:
    values: pd.DataFrame
    kind: str
    base: float | None = None
    before: "Truth | None" = None

    def take(self, cells, genes=slice(None)):
        return replace(
            self, values=self.values.loc[cells, genes], before=self.before and self.before.take(cells, genes)
        )

    @property
    def unscaled(self):
        return self.before or self


def made_up_counts(seed, fractional):
    rng, groups = np.random.default_rng(seed), np.arange(N_CELLS) % 2
    means = np.geomspace(0.4, 12, N_GENES) * rng.lognormal(0, 0.4, (2, N_GENES))[groups]
    values = rng.poisson(means * rng.lognormal(0, 0.3, (N_CELLS, 1)) * (1 + groups[:, None])).astype("f4")
    values *= rng.uniform(0.6, 1.4, values.shape).astype("f4") if fractional else 1
    cells, genes = (
        pd.Index([f"{stem}{n}" for n in range(size)], object) for stem, size in zip("cg", values.shape, strict=True)
    )
    obs = pd.DataFrame({"group": pd.Categorical.from_codes(groups, ["a", "b"]), "age": rng.normal(size=N_CELLS)}, cells)
    return pd.DataFrame(values, cells, genes), obs


class TrueState:
    """Each move changes the AnnData through a library, and the model through NumPy."""

    def __init__(self, folder, form, seed=0, fractional=False):
        counts, self.obs = made_up_counts(seed, fractional)
        self.folder, self.fractional, self.counts = folder, fractional, counts.astype(float)
        self.x, self.layers, self.raw = Truth(self.counts, "counts"), {}, None
        values = counts.to_numpy(copy=True) if form == "dense" else sp.csr_matrix(counts)
        self.adata = ad.AnnData(values, self.obs.copy(), pd.DataFrame(index=counts.columns))
        if form == "lazy":
            self.adata.write_h5ad(path := self._new_path())
        if form == "lazy" or fractional:
            self.adata = sd.read(path if form == "lazy" else self.adata, values="counts" if fractional else None)

    def _new_path(self):
        return self.folder / f"{len(list(self.folder.iterdir()))}.h5ad"

    @property
    def is_lazy(self):
        return hasattr(self.adata.X, "compute")

    def _call(self, library, name, must_refuse=False, **options):
        """Whether the step ran. Ours may refuse fractional counts whose declaration was lost, and nothing else."""
        function = getattr(LIBRARIES[library].pp, name)
        if library == "sd" and must_refuse:
            with pytest.raises(sd.InputError):
                function(self.adata, **options)
            return False
        try:
            function(self.adata, **options)
        except sd.InputError:
            assert self.fractional
            return False
        return True

    def _follow_subset(self):
        cells, genes = list(self.adata.obs_names), list(self.adata.var_names)
        self.x, self.raw = self.x.take(cells, genes), self.raw and self.raw.take(cells)
        self.layers = {name: each.take(cells, genes) for name, each in self.layers.items()}

    def _true_counts(self):
        return self.counts.loc[self.x.values.index, self.x.values.columns]

    def _counts_are_kept(self):
        kinds = [each.kind for each in (self.x, self.layers.get("counts")) if each]
        return not self.fractional and "counts" in kinds

    def _totals_are_kept(self):
        return self._counts_are_kept() and (self.x.kind == "counts" or self.adata.n_vars == N_GENES)

    def _kept_totals(self):
        """Those that restore_counts has left for X. They are of more genes than X has, or NaN."""
        try:
            kept = earlier_totals(self.adata, element_of(self.adata))
        except sd.InputError:
            return self.x.values.sum(axis=1) * np.nan
        if kept is None:
            return None
        return self.counts.loc[self.x.values.index, kept[1]].sum(axis=1)

    # Moves

    def normalize(self, library, target):
        if library == "sc" and self.x.kind not in ("counts", "normalized"):
            return
        totals = self.x.values.sum(axis=1)
        if library == "sd" and self.x.kind == "counts" and (kept := self._kept_totals()) is not None:
            totals = kept
        if (totals == 0).any():
            return
        wrong = self.x.kind != "counts" or totals.isna().any()
        if self._call(library, "normalize_total", wrong, target_sum=target):
            self.x = Truth(self.x.values.div(totals, axis=0) * (target or totals.median()), "normalized")

    def log(self, library, base, layer=None):
        old = self.layers.get(layer) if layer else self.x
        if old is None or (library == "sc" and old.kind in ("scaled", "logged twice")):
            return
        if library == "sc" and old.kind == "log" and self.fractional:  # this leaves no trace that anyone could find
            return
        if self._call(library, "log1p", old.kind not in ("counts", "normalized"), base=base, layer=layer):
            kind = "logged twice" if old.kind == "log" else "log"
            new = Truth(np.log1p(old.values) / np.log(base or np.e), kind, base or np.e)
            self.x, self.layers = (self.x, self.layers | {layer: new}) if layer else (new, self.layers)

    def scale(self, library, zero_center, limit):
        values = self.x.values
        if self.x.kind == "scaled" or (values.std() < 1e-6).any() or (library == "sc" and self.is_lazy):
            return
        self._call(library, "scale", zero_center=zero_center, max_value=limit)
        values = (values - values.mean() * zero_center) / values.std()
        self.x = Truth(values.clip(-limit, limit) if limit else values, "scaled", before=self.x)

    def regress(self, library):
        if self.x.kind == "scaled" or (self.x.values.std() < 1e-6).any() or (library == "sc" and self.is_lazy):
            return
        self._call(library, "regress_out", keys=["age"])
        design = np.c_[np.ones(len(self.x.values)), self.obs.loc[self.x.values.index, "age"]]
        fitted = design @ np.linalg.lstsq(design, self.x.values)[0]
        self.x = Truth(self.x.values - fitted, "scaled", before=self.x)

    def filter_cells(self, library):
        totals = self._true_counts().sum(axis=1)
        limit = float(np.floor(totals.quantile(0.1))) + 0.4375
        if len(totals) < 40 or (library == "sc" and self.x.kind != "counts"):
            return
        try:
            LIBRARIES[library].pp.filter_cells(self.adata, min_counts=limit)
        except sd.InputError:
            assert not self._totals_are_kept()
            return
        assert list(self.adata.obs_names) == list(totals.index[totals >= limit])
        self._follow_subset()

    def filter_genes(self, library):
        detected = (self._true_counts() > 0).sum()
        limit = int(detected.quantile(0.1))
        if len(detected) < 24 or (library == "sc" and self.x.kind == "scaled"):
            return
        try:
            LIBRARIES[library].pp.filter_genes(self.adata, min_cells=limit)
        except sd.InputError:
            assert self.x.kind == "scaled"
            return
        assert list(self.adata.var_names) == list(detected.index[detected >= limit])
        self._follow_subset()

    def keep_variable_genes(self, library):
        if self.adata.n_vars < 30 or (library == "sc" and (self.x.kind != "log" or self.is_lazy)):
            return
        options = {"n_top_genes": 2 * self.adata.n_vars // 3, "n_bins": 3, "subset": True}
        if self._call(library, "highly_variable_genes", self.x.kind != "log", **options):
            self._follow_subset()

    def restore_counts(self):
        try:
            sd.pp.restore_counts(self.adata)
        except sd.InputError:
            assert not self._counts_are_kept()
            return
        self.x = Truth(self._true_counts(), "counts")

    def keep_layer(self, name):
        self.adata.layers[name], self.layers[name] = self.adata.X.copy(), self.x

    def assign_layer(self, name):
        if name in self.layers:
            self.adata.X, self.x = self.adata.layers[name].copy(), self.layers[name]

    def set_raw(self):
        self.adata.raw, self.raw = self.adata.copy(), self.x

    def back_to_raw(self):
        if self.raw:
            self.adata, self.x, self.layers, self.raw = self.adata.raw.to_adata(), self.raw, {}, None

    def slice(self, axis, seed):
        if (size := self.adata.shape[axis]) >= (40, 24)[axis]:
            kept = np.random.default_rng(seed).permutation(size)[: 2 * size // 3]
            kept = np.sort(kept) if seed % 2 else kept
            self.adata = (self.adata[:, kept] if axis else self.adata[kept]).copy()
            self._follow_subset()

    def concat(self, uns_merge):
        half = self.adata.n_obs // 2
        self.adata = ad.concat([self.adata[half:], self.adata[:half]], uns_merge=uns_merge)
        self._follow_subset()

    def load(self):
        self.adata = self.adata.to_memory()

    def save_and_open(self, writer, reader):
        path = self._new_path()
        sd.write(self.adata, path) if writer == "sd" else self.adata.write_h5ad(path)
        self.adata = sd.read(path) if reader == "sd" else ad.read_h5ad(path)

    # Questions. Each returns whether it was answered, and fails on a wrong answer or a needless refusal.

    def _answer(self, function, *arguments, needed=False, **options):
        try:
            return function(self.adata, *arguments, **options) or True
        except sd.InputError:
            assert not needed
            return False

    def _expressions(self):
        """The values that may stand for expression, and whether some are sure to be at hand."""
        if not self.fractional:
            for each in (self.raw, self.x):
                if each and each.kind == "log":
                    return [each, *([self.raw.unscaled] if self.raw else [])], True
        everything = [each.unscaled for each in (self.x, self.raw, *self.layers.values()) if each]
        return [each for each in everything if each.kind in ("log", "normalized")], False

    def markers(self):
        allowed, needed = self._expressions()
        logging.getLogger("scdimred").addHandler(handler := logging.StreamHandler(warnings := StringIO()))
        answered = self._answer(sd.tl.rank_genes_groups, "group", needed=needed)
        logging.getLogger("scdimred").removeHandler(handler)
        if not answered:
            return False
        found = sc.get.rank_genes_groups_df(self.adata, "a").set_index("names")

        def agrees(truth):
            if set(truth.values.columns) != set(found.index):
                return False
            sides = truth.values[found.index].groupby(self.obs["group"], observed=True)
            (own, rest), variances = sides.mean().to_numpy(), sides.var().div(sides.size(), axis=0).sum().to_numpy()
            scores = np.nan_to_num((own - rest) / np.sqrt(variances))
            own, rest = (np.expm1(each * np.log(truth.base)) if truth.base else each for each in (own, rest))
            expected = np.c_[scores, np.log2((own + 1e-9) / (rest + 1e-9))]
            return np.allclose(found[["scores", "logfoldchanges"]], expected, rtol=1e-3, atol=1e-3)

        if any(map(agrees, allowed)):
            return True
        # Logarithms of fractional counts, cut to some genes and parted from `uns`, show no base. The step must warn.
        assert self.fractional and "log1p" not in self.adata.uns and "natural logarithms" in warnings.getvalue()
        assert any(agrees(replace(each, base=np.e)) for each in allowed if each.base)
        return "in a guessed base"

    def gene_scores(self):
        allowed, needed = self._expressions()
        genes, pool = list(self.x.values.columns[:3]), list(self.x.values.columns[:10])
        if not self._answer(sd.tl.score_genes, genes, gene_pool=pool, n_bins=2, needed=needed):
            return False

        def agrees(truth):
            top = truth.values[pool].mean().idxmax()  # it has the second bin to itself
            controls = [gene for gene in pool[3:] if gene != top]
            expected = truth.values[genes].mean(axis=1) - truth.values[controls].mean(axis=1)
            return np.allclose(self.adata.obs["score"], expected, atol=1e-4 * expected.abs().max())

        assert any(map(agrees, allowed))
        return True

    def sums(self):
        if (found := self._answer(sd.get.aggregate, "group", "sum", needed=self._counts_are_kept())) is False:
            return False
        expected = self._true_counts().groupby(self.obs["group"], observed=True).sum()
        np.testing.assert_allclose(found.layers["sum"], expected, rtol=1e-5)
        return True

    def quality(self):
        if not (found := self._answer(sd.pp.calculate_qc_metrics, needed=self._totals_are_kept())):
            return False
        np.testing.assert_allclose(found[0]["total_counts"], self._true_counts().sum(axis=1), rtol=1e-5)
        np.testing.assert_array_equal(found[1]["n_cells_by_counts"], (self._true_counts() > 0).sum())
        return True

    def pca(self):
        np.testing.assert_allclose(dense(self.adata.X), self.x.values, atol=1e-4 * self.x.values.abs().max(axis=None))
        sd.pp.pca(self.adata, 3, mask_var=None)
        expected = np.linalg.eigvalsh(np.cov(self.x.values.T))[::-1][:3]
        np.testing.assert_allclose(self.adata.uns["pca"]["variance"], expected, rtol=1e-3)
        return True
