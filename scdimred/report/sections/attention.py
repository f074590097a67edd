"""What needs a reader's attention, and what the run did and did not look for."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...adapter.subsetting import EMPTY_DROPLETS
from ...errors import counted
from ...metrics.mixing import POORLY_MIXED
from ...qc.measures import DOUBLET_SCORE, GENES, MITOCHONDRIAL
from ...stats.grouped import cross_table
from ..finished_run import FinishedRun
from .quality import Quality, QualityByGroup

MANY_DROPPED = 0.1
# Rules of thumb for a doubtful cluster. They drop nothing.
HIGH_MITOCHONDRIAL, HIGH_DOUBLET_SCORE = 10, 0.3  # its medians, which must also be twice the usual
FEWER_GENES, FEW_GENES = 3 / 4, 1 / 3  # its median over the usual one
MANY_DOUBLETS, ONE_SAMPLE = 0.3, 0.9  # shares of its cells
MAJOR_SAMPLE = 0.6  # of all cells; any cluster may be mostly of such a sample
MOST_NAMED = 10
DOUBTS = {
    "damaged?": "have over twice the usual mitochondrial share, and fewer genes. They may be damaged cells",
    "few genes": "have under a third of the usual genes. They may be debris, or a small type such as platelets",
    "doublets?": "are rich in likely doublets. Check whether they have the markers of two types",
    "one sample": "come almost wholly from one sample, and batches were not corrected. They may be a batch effect",
}


class Check(NamedTuple):
    topic: str
    done: bool
    text: str


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + (f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else "")


def _usual(medians: np.ndarray, cells: np.ndarray) -> float:
    """Return the median of the clusters' medians, each weighted by its cells."""
    return float(np.quantile(np.nan_to_num(medians), 0.5, weights=cells, method="inverted_cdf"))


def _doubts_of_quality(found: QualityByGroup) -> Iterator[tuple[str, np.ndarray]]:
    cells = found.grouping.cells
    genes, mitochondrial, scores = map(found.medians, (GENES, MITOCHONDRIAL, DOUBLET_SCORE))
    if genes is not None:
        if mitochondrial is not None:
            high = mitochondrial > max(HIGH_MITOCHONDRIAL, 2 * _usual(mitochondrial, cells))
            yield "damaged?", high & (genes < FEWER_GENES * _usual(genes, cells))
        yield "few genes", genes < FEW_GENES * _usual(genes, cells)
    if scores is not None and found.doublet_shares is not None:
        high = scores > max(HIGH_DOUBLET_SCORE, 2 * _usual(scores, cells))
        yield "doublets?", high | (found.doublet_shares >= MANY_DOUBLETS)


def _doubts(run: FinishedRun, quality: Quality) -> dict[str, list[str]]:
    """Return the names of the clusters that each of the `DOUBTS` applies to."""
    if (clusters := run.clusters) is None:
        return {}
    masks = dict(_doubts_of_quality(quality.by_cluster)) if quality.by_cluster else {}
    if run.samples and run.samples.count > 1 and not run.metrics["batch"] and not run.metrics["batch_mixing"]:
        minor = run.samples.cells <= MAJOR_SAMPLE * run.adata.n_obs
        masks["one sample"] = (cross_table(clusters, run.samples) * minor).max(axis=1) >= ONE_SAMPLE * clusters.cells
    return {doubt: [clusters.names[at] for at in np.flatnonzero(mask)] for doubt, mask in masks.items() if mask.any()}


def _findings(run: FinishedRun, quality: Quality, doubts: dict[str, list[str]]) -> Iterator[str]:
    metrics = run.metrics
    if lost := [row for row in quality.samples if row["lost"] and row["cells"]]:
        named = _listed([f"{row['name']} ({row['kept']:,} of {row['cells']:,} kept)" for row in lost])
        yield f"The filters dropped most cells of these samples: {named}."
    yield from metrics.get("warnings", ())
    harmony = run.record("harmony")
    if harmony and "tried" not in harmony:  # with theta="auto", the step has warned
        after = metrics["batch_mixing"].get(harmony["params"]["adjusted_basis"])
        if after is not None and after < POORLY_MIXED:
            yield (
                f"The batches still lie apart after Harmony: their mixing is {after:.2f} (0 is apart, 1 fully mixed). "
                "Give harmony_integrate theta: auto."
            )
    for doubt, names in doubts.items():
        yield f"The cells of cluster{'s' * (len(names) > 1)} {_listed(names)} {DOUBTS[doubt]}."
    n_cells = metrics["n_cells_read"] - quality.dropped_by(EMPTY_DROPLETS)
    if (dropped := 1 - metrics["n_cells"] / n_cells) > MANY_DROPPED:
        yield f"{dropped:.0%} of the cells were dropped. The table of filters says why."
    if run.record("neighbors").get("route") == "sketch":
        yield "Only a subsample (sketch) of the cells was clustered and laid out. The other cells were mapped onto it."
    if left_out := max((each.get("n_left_out", 0) for each in metrics["clusterings"].values()), default=0):
        yield f"The scores leave out {counted(left_out, 'cell')} with no label."
    if (panel := run.record("select_features")).get("held_out_note") and panel["labels"]:
        yield f"The gene panel has no held-out score. {panel['held_out_note']}"


def _droplet_checks(run: FinishedRun, quality: Quality) -> Iterator[Check]:
    if quality.n_unfiltered:
        yield Check("Empty droplets", True, f"Dropped {counted(quality.dropped_by(EMPTY_DROPLETS), 'barcode')}.")
        yield Check("Ambient RNA", True, "Markers that it could explain are marked. The counts were not corrected.")
        return
    looked = bool(run.steps_named("call_cells"))
    yield Check(
        "Empty droplets", looked, "None: the input was filtered." if looked else "The step call_cells looks for them."
    )
    yield Check("Ambient RNA", False, "It is measured in empty droplets, so it needs the unfiltered matrix.")


def _cell_checks(run: FinishedRun, quality: Quality) -> Iterator[Check]:
    damage = run.record("filter_damaged")
    if damage and damage["samples"]["pct_mt_limit"].notna().any():
        n_damaged = quality.dropped_by("damaged cells")
        yield Check(
            "Damaged cells", True, f"Dropped {counted(n_damaged, 'cell')}." if n_damaged else "None were found."
        )
    elif any(row["column"] in MITOCHONDRIAL.columns for row in quality.filters):
        n_dropped = quality.dropped_by(MITOCHONDRIAL.columns[0])
        yield Check("Damaged cells", True, f"Dropped {counted(n_dropped, 'cell')} with a high mitochondrial share.")
    elif damage:
        reason = (
            "The samples are too small, or bulk." if damage["mitochondrial"] else "The data has no mitochondrial genes."
        )
        yield Check("Damaged cells", False, reason)
    else:
        yield Check("Damaged cells", False, "The step filter_damaged looks for them, in counts.")
    if run.steps_named("doublets", "scrublet") and "predicted_doublet" in run.adata.obs:
        dropped, kept = quality.dropped_by("predicted_doublet"), run.adata.obs["predicted_doublet"].sum()
        yield Check(
            "Doublets",
            True,
            f"Found {counted(kept, 'doublet')}, and dropped none."
            if kept
            else f"Dropped {counted(dropped, 'doublet')}.",
        )
    else:
        yield Check("Doublets", False, "Add --doublets, or doublets: true in a config, to find and drop them.")


def _sample_checks(run: FinishedRun, quality: Quality) -> Iterator[Check]:
    if quality.n_samples >= 3 and run.record("filter_damaged"):
        worse = [row["name"] for row in quality.samples if row["outlier"]]
        yield Check(
            "Bad samples", True, f"Much worse than the others: {_listed(worse)}." if worse else "None stands out."
        )
    else:
        yield Check("Bad samples", False, "It takes three samples, and the step filter_damaged, to tell.")
    if run.metrics["batch_mixing"]:
        yield Check("Batch effects", True, "Corrected with Harmony.")
    elif run.metrics["cluster_mixing"]:
        yield Check("Batch effects", True, "Measured in each cluster, and not corrected.")
    else:
        yield Check(
            "Batch effects",
            False,
            "If the cells come from several batches, name their column with --batch, or batch: in a config.",
        )


def content(run: FinishedRun, quality: Quality) -> dict[str, Any]:
    doubts, checks = _doubts(run, quality), []
    if run.clusterings or quality.histograms:  # otherwise the rows may not be cells
        checks = [*_droplet_checks(run, quality), *_cell_checks(run, quality), *_sample_checks(run, quality)]
    flags: dict[str, list[str]] = {}
    for doubt, names in doubts.items():
        for name in names:
            flags.setdefault(name, []).append(doubt)
    findings = list(dict.fromkeys(_findings(run, quality, doubts)))
    notes = [notice for notice in run.metrics["notices"] if notice not in findings]
    return {
        "findings": findings,
        "checks": checks,
        "checked": any(each.done for each in checks),
        "flags": flags,
        "notes": notes,
    }
