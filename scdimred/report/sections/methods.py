"""A methods paragraph, written from the steps that ran and the parameters that they used."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from ...errors import counted
from ...selection.column_conditions import in_words
from ..finished_run import FinishedRun
from ..run_metrics import StepRecord

Parameters = Mapping[str, Any]

TESTS = {
    "wilcoxon": "the Wilcoxon rank-sum test",
    "t-test": "Welch's t-test",
    "t-test_overestim_var": "Welch's t-test with overestimated variance",
    "logreg": "logistic regression",
}
CORRECTIONS = {"benjamini-hochberg": "Benjamini-Hochberg", "bonferroni": "Bonferroni"}
SILENT = ("read", "calculate_qc_metrics", "write")  # they change no result


def _listed(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | np.ndarray) else str(value)


def _settings(values: Parameters) -> str:
    return "; ".join(f"{name} = {_listed(value)}" for name, value in values.items() if value not in (None, []))


def _within(p: Parameters) -> str:
    return f" within each {p['batch_key']}" if p["batch_key"] else ""


def _embedding(p: Parameters) -> str:
    key = p["use_rep"] or ("X" if p["n_pcs"] == 0 else "X_pca")
    names = {"X": "expression values", "X_pca": "principal components", "X_pca_harmony": "corrected components"}
    first = f"first {p['n_pcs']} " if p["n_pcs"] else ""
    return f"the {first}{names.get(key, f'columns of {key}')}"


def _folds(p: Parameters) -> str:
    scheme = f"{p['cv']}-fold " if isinstance(p["cv"], int) else "leave-one-out " if p["cv"] == "loo" else ""
    return f"{scheme}cross-validation" + (f" that held out each {p['groups']} whole" if p["groups"] else "")


class _Sentences:
    """Each method describes the step of the same name. `uns` holds the results of only the last step of a name."""

    def __init__(self, run: FinishedRun, step: StepRecord, before: StepRecord) -> None:
        self.run, self.step, self.p, self.features = run, step, step.get("parameters", {}), run.features
        self.dropped = {unit: before[f"n_{unit}"] - step[f"n_{unit}"] for unit in ("cells", "genes")}
        self.is_last = run.steps_named(step["name"])[-1] is step

    def _record(self, key: str) -> Mapping[str, Any]:
        return self.run.record(key) if self.is_last else {}

    def _limits(self, **units: str) -> str:
        ends = {"min": "at least", "max": "at most"}
        given = ((words, self.p[f"{end}_{name}"], unit) for name, unit in units.items() for end, words in ends.items())
        return " and ".join(f"{words} {limit:,.10g} {unit}" for words, limit, unit in given if limit is not None)

    def call_cells(self) -> str:
        if not self.dropped["cells"]:
            return ""
        return (
            f"Cells were distinguished from empty droplets{_within(self.p)} by the knee of the barcode ranks, and "
            f"below it by a test against the ambient RNA (false discovery rate {self.p['fdr']:g}), which removed "
            f"{self.dropped['cells']:,} barcodes."
        )

    def filter_cells(self) -> str:
        limits = self._limits(genes=f"detected {self.features}", counts="counts")
        return f"Cells with {limits} were kept ({self.dropped['cells']:,} removed)."

    def filter_genes(self) -> str:
        cells, counts = self._limits(cells="cells"), self._limits(counts="counts")
        limits = " and ".join(filter(None, [cells and f"detected in {cells}", counts and f"with {counts}"]))
        return f"{self.features.capitalize()} {limits} were kept ({self.dropped['genes']:,} removed)."

    def filter_damaged(self) -> str:
        if (record := self._record("filter_damaged")) and record["samples"]["pct_mt_limit"].isna().all():
            return ""
        return (
            f"Damaged cells were identified{_within(self.p)} as populations with a high mitochondrial share and under "
            f"half the usual non-mitochondrial counts ({self.dropped['cells']:,} cells removed)."
        )

    def doublets(self) -> str:
        rate = "0.8% per 1,000 cells" if self.p["expected_rate"] is None else f"{100 * self.p['expected_rate']:g}%"
        return (
            f"Doublets were called{_within(self.p)} by a classifier trained on simulated doublets, at an expected rate "
            f"of {rate}."
        )

    def scrublet(self) -> str:
        rate = 100 * self.p["expected_doublet_rate"]
        return f"Doublets were called{_within(self.p)} by the Scrublet method, at an expected rate of {rate:g}%."

    def subset(self) -> str:
        if self.p["obs"] in ({"predicted_doublet": {"not": [True]}}, {"predicted_doublet": False}) and not (
            self.p["var"] or self.p["genes"]
        ):
            return f"Doublets were removed ({counted(self.dropped['cells'], 'cell')})."
        conditions = (self.p["obs"] or {}) | (self.p["var"] or {})
        rules = [f"{column} ({in_words(rule)})" for column, rule in conditions.items()]
        rules += [f"a list of {len(self.p['genes']):,} {self.features}"] if self.p["genes"] else []
        within = f" within each {self.p['by']}" if self.p["by"] else ""
        removed = " and ".join(f"{count:,} {unit}" for unit, count in self.dropped.items() if count) or "nothing"
        return f"Filtering{within} on {', '.join(rules)} removed {removed}."

    def normalize_total(self) -> str:
        total = "the median total" if self.p["target_sum"] is None else f"a total of {self.p['target_sum']:,.10g}"
        without = f", not counting genes that exceed {self.p['max_fraction']:g} of any cell"
        return f"Each cell's counts were scaled to {total}{without * self.p['exclude_highly_expressed']}."

    def log1p(self) -> str:
        base = "the natural logarithm" if self.p["base"] is None else f"base {self.p['base']:g}"
        return f"Values were transformed to log(1 + x), with {base}."

    def tfidf(self) -> str:
        return f"Counts were normalised by TF-IDF, as log(1 + {self.p['scale_factor']:,.10g} × TF × IDF)."

    def clr(self) -> str:
        within = "cell" if self.p["by"] == "cell" else "antibody"
        formula = ", by Seurat's formula" * (self.p["flavor"] == "seurat")
        return f"Antibody counts were transformed to centred log ratios within each {within}{formula}."

    def ingest(self) -> str:
        mapped = f"Cells were mapped onto the principal components of a reference{_within(self.p)}."
        if not self.p["obs"]:
            return mapped
        limits = _settings({name: self.p[name] for name in ("min_confidence", "max_misfit")})
        return (
            f"{mapped} Each took its {_listed(self.p['obs'])} from a vote of its {self.p['k']} nearest reference "
            f"cells, and those unlike the reference were left unassigned ({limits})."
        )

    def highly_variable_genes(self) -> str:
        p, var = self.p, self.run.adata.var
        count = f"{var['highly_variable'].sum():,} " if self.is_last and "highly_variable" in var else ""
        by_cutoffs = p["n_top_genes"] is None and p["flavor"] in ("seurat", "cell_ranger")
        names = ("min_mean", "max_mean", "min_disp", "max_disp") if by_cutoffs else ("n_top_genes",) * (not count)
        settings = _settings({name: p[name] for name in ("flavor", *names)})
        return f"The {count}most variable {self.features} were selected{_within(p)} ({settings})."

    def scale(self) -> str:
        clipped = "" if self.p["max_value"] is None else f", and clipped at {self.p['max_value']:g}"
        centred = "centred and " * self.p["zero_center"]
        return f"{self.features.capitalize()} were {centred}scaled to unit variance{clipped}."

    def pca(self) -> str:
        p, record = self.p, self._record(self.p["key_added"] or "pca")
        method = "Principal component analysis" if p["zero_center"] else "A truncated SVD"
        genes = f" of {len(record['model']['genes']):,} {self.features}" if record else ""
        clipped = "" if p["max_value"] is None else f" and clipped at {p['max_value']:g}"
        scaled = f", scaled to unit variance{clipped}," if p["scale"] else ""
        count = f"{len(record['variance'])} components" if record else f"components (n_comps = {p['n_comps']})"
        depth = p["max_depth_correlation"]
        without = "" if depth is None else f", without those that correlate with depth above {depth:g}"
        return f"{method}{genes}{scaled} gave {count}{without}."

    def harmony_integrate(self) -> str:
        record = self._record("harmony")
        theta = ", ".join(f"{each:g}" for each in record["params"]["theta"]) if record else _listed(self.p["theta"])
        aligned = ", after the batches were aligned on the cell types that they share" * bool(record.get("aligned"))
        return f"Effects of {_listed(self.p['key'])} were corrected with the Harmony method (theta = {theta}){aligned}."

    def neighbors(self) -> str:
        is_sketch = self._record(self.p["key_added"] or "neighbors").get("route") == "sketch"
        return (
            f"A graph of the {self.p['n_neighbors']} nearest neighbours of each cell{' of a sketch' * is_sketch} was "
            f"built on {_embedding(self.p)} ({self.p['metric']} distance)."
        )

    def umap(self) -> str:
        given = "a" in self.step["arguments"]
        settings = _settings({name: self.p[name] for name in (("a", "b") if given else ("min_dist", "spread"))})
        return f"The graph was laid out in {self.p['n_components']} dimensions with UMAP ({settings})."

    def leiden(self) -> str:
        p, found = self.p, self.run.metrics["clusterings"].get(self.p["key_added"]) if self.is_last else None
        cells = f"The cells of {p['restrict_to'][0]} {_listed(p['restrict_to'][1])}" if p["restrict_to"] else "Cells"
        count = f", which gave {counted(found['n_clusters'], 'cluster')}" if found and not p["restrict_to"] else ""
        if p["resolution"] != "auto":
            return f"{cells} were clustered with the Leiden algorithm at resolution {_listed(p['resolution'])}{count}."
        return (
            f"{cells} were over-clustered with the Leiden algorithm. These clusters were merged into a tree, and the "
            f"splits likely to separate cell types were kept{count}."
        )

    def kmeans(self) -> str:
        return (
            f"Cells were grouped into {self.p['n_clusters']} clusters by k-means on {_embedding(self.p)} (best of "
            f"{self.p['n_init']} starts)."
        )

    def rank_genes_groups(self) -> str:
        p = self.p
        others = "all other cells" if p["reference"] == "rest" else f"group {p['reference']}"
        test = TESTS[p["method"] or "t-test"]
        if p["method"] == "wilcoxon":
            test += " with tie correction" * p["tie_correct"] + " on binned values" * (not p["exact"])
        adjusted = f", and p-values were adjusted by the {CORRECTIONS[p['corr_method']]} method"
        return (
            f"Markers of each {p['groupby']} group were ranked against {others} by {test}"
            f"{adjusted * (p['method'] != 'logreg')}."
        )

    def _by_donor(self, what: str, test: str) -> str:
        p = self.p
        covariates = f", adjusting for {_listed(p['covariates'])}" if p["covariates"] else ""
        return (
            f"{what} was compared between the levels of {p['condition']} (reference: {p['reference']}) {test}, with "
            f"each {p['donor']} as a replicate, paired where present in both{covariates}, at a false discovery rate "
            "of 5% (Benjamini-Hochberg)."
        )

    def differential_expression(self) -> str:
        what = f"Expression within each {self.p['groupby']} group" if self.p["groupby"] else "Expression"
        return self._by_donor(what, "by a negative binomial quasi-likelihood test on summed counts")

    def differential_abundance(self) -> str:
        what = f"The abundance of each {self.p['groupby']} group"
        return self._by_donor(what, "relative to the groups that do not change")

    def rank_features(self) -> str:
        return f"{self.features.capitalize()} were ranked against {self.p['labels']} (method = {self.p['method']})."

    def select_features(self) -> str:
        p, record = self.p, self._record("select_features")
        size = f"{len(record['genes']):,} {self.features}" if record else self.features
        aim = f"to separate the classes of {p['labels']}" if p["labels"] else "without labels"
        names = ("method", "keep", "exclude", "max_expression", "min_detection", "max_total_expression", "gene_loss")
        chosen = f"A panel of {size} was selected {aim} ({_settings({name: p[name] for name in names})})."
        if "held_out_score" not in record:
            return chosen
        return (
            f"{chosen} It was scored with {record['held_out_model']} by {_folds(p)}, with the selection repeated in "
            "each fold."
        )

    def cross_validate(self) -> str:
        p, record = self.p, self.run.record(self.p["key_added"])
        genes = f"{record['dimensions']:,} {self.features}" if record else self.features
        genes += ", selected again in each fold," * bool(record.get("reselected"))
        source = _embedding(p) if p["use_rep"] or p["n_pcs"] else genes
        model = f" with {record['model']}" if record else ""
        return f"The classes of {p['labels']} were predicted from {source}{model}, and scored by {_folds(p)}."

    def compare(self) -> str:
        methods = f" ({_listed(self.p['methods'])})" if self.p["methods"] else ""
        return (
            f"Reductions{methods} to {_listed(self.p['n_features'])} dimensions were compared by how well they "
            f"predicted {self.p['labels']} in {_folds(self.p)}."
        )


def _sentence(run: FinishedRun, step: StepRecord, before: StepRecord) -> str:
    describe: Callable[[], str] | None = getattr(_Sentences(run, step, before), step["name"], None)
    if describe and "parameters" in step:
        layer = step["arguments"].get("layer")
        return describe() + (f" This used the layer {layer}." if layer else "")
    settings = _settings(step.get("parameters") or step["arguments"])
    return f"The step {step['name']} was run" + (f" ({settings})." if settings else ".")


def paragraph(run: FinishedRun) -> str:
    metrics, features = run.metrics, run.features
    read = f"{metrics['n_cells_read']:,} {'barcodes' if run.record('call_cells') else run.rows}"
    sentences = [
        f"Data of {read} and {metrics['n_genes_read']:,} {features} were analysed with scdimred "
        f"{metrics['provenance']['versions']['scdimred']}."
    ]
    sentences += [_sentence(run, step, before) for before, step in pairwise(run.steps) if step["name"] not in SILENT]
    sentences.append(f"The result holds {metrics['n_cells']:,} {run.rows} and {metrics['n_genes']:,} {features}.")
    if seeds := sorted({str(step["seed"]) for step in run.steps if "seed" in step}):
        sentences.append(f"The random {'seeds were' if len(seeds) > 1 else 'seed was'} {_listed(seeds)}.")
    return " ".join(filter(None, sentences))
