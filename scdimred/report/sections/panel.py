"""The gene panel, other classifications of held-out cells, and the comparison of methods."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ...adapter.records.summaries import stored_confusion
from ...drawing.colors import FIRST, palette
from ..encoding import Chart, count_table, numbers, series
from ..finished_run import FinishedRun

MOST_GENES = 500
SCORE = "balanced_accuracy"


def _curve(record: Mapping[str, Any]) -> Chart:
    if (curve := record.get("curve")) is None:
        name = f"{record['criterion']}, while choosing"
        lines = [series("points", "", FIRST[0], record["sizes"], record["scores"])]
    else:
        name = f"held-out {curve['scoring'].iloc[0]}"
        lines = [
            series("points", "the panel's first genes", FIRST[0], curve["genes"], curve["panel"]),
            series("points", "plain markers", FIRST[1], curve["genes"], curve["markers"]),
        ]
    return {"x": {"name": "genes", "whole": True}, "y": {"name": name.replace("_", " ")}, "series": lines}


def _is_panels_test(validated: Mapping[str, Any], panel: Mapping[str, Any]) -> bool:
    """Whether a cross-validation only repeated the held-out test of the panel."""
    same_score = validated["mean"] == panel.get("held_out_score")
    return same_score and np.array_equal(validated["confusion"], panel["held_out_confusion"])


def _panel(record: Mapping[str, Any], repeats: list[Mapping[str, Any]]) -> dict[str, Any]:
    table = record.get("panel", pd.DataFrame({"gene": record["genes"]}))
    confusion = stored_confusion(record)
    pvalues = [record.get("held_out_pvalue"), *(each.get("pvalue") for each in repeats)]
    return {
        "record": record,
        "genes": table.head(MOST_GENES).to_dict("records"),
        "curve": _curve(record),
        "pvalue": next(filter(None, pvalues), None),
        "confusion": None if confusion is None else count_table(confusion),
    }


def _classification(record: Mapping[str, Any]) -> dict[str, Any]:
    classified = f"{record['dimensions']:,} " + (
        f"columns of {record['classified']}"
        if record["classified"] != "genes"
        else "genes" + ", chosen again in each fold" * bool(record["reselected"])
    )
    return {"record": record, "classified": classified, "confusion": count_table(stored_confusion(record))}


def _result_at(rows: pd.DataFrame) -> dict[str, Any]:
    """Return the best set of genes of one size, those within its spread, and the components and random genes."""
    genes = rows[~rows["method"].isin(["pca", "random"])].to_dict("records")
    best = genes[0] if genes else rows.iloc[0].to_dict()
    close = [row["method"] for row in genes[1:] if row[SCORE] >= best[SCORE] - best[f"{SCORE}_std"]]
    controls = rows[rows["method"].isin(["pca", "random"]) & (rows["method"] != best["method"])]
    unit = "components" if best["method"] == "pca" else "genes"
    return {"best": best, "unit": unit, "close": close, "controls": controls.to_dict("records")}


def _comparison(record: Mapping[str, Any]) -> dict[str, Any]:
    table = record["table"].sort_values(["dimensions", SCORE], ascending=[True, False], kind="stable")
    reduced, whole = table[table["method"] != "all"], table[table["method"] == "all"].to_dict("records")
    is_drawn = reduced.groupby("method")[SCORE].transform("max") >= reduced[SCORE].max() / 2  # or they squeeze the rest
    by_method = reduced[is_drawn].groupby("method", sort=False)
    lines = []
    for (method, rows), color in zip(by_method, palette(by_method.ngroups), strict=True):
        line = series("points", method.replace("_", " "), color, rows["dimensions"], rows[SCORE])
        lines.append(line | {"spread": numbers(rows[f"{SCORE}_std"])})
    sizes = sorted(set(reduced["dimensions"].tolist()))
    chart = {
        "x": {"name": "genes, or components", "log": True, "ticks": sizes if len(sizes) <= 8 else None},
        "y": {"name": "held-out balanced accuracy"},
        "series": lines,
        "rules": [{"y": row[SCORE], "name": f"all {row['dimensions']:,} genes"} for row in whole],
    }
    return {
        "results": [_result_at(rows) for _, rows in (reduced if lines else table).groupby("dimensions")],
        "rows": table.to_dict("records"),
        "chart": chart if lines else None,
        "undrawn": reduced["method"][~is_drawn].unique().tolist(),
        "n_folds": record["n_folds"],
    }


def content(run: FinishedRun) -> dict[str, Any] | None:
    panel, comparison = run.record("select_features"), run.record("compare")
    keys = dict.fromkeys(step["arguments"].get("key_added", step["name"]) for step in run.steps_named("cross_validate"))
    validated = list(filter(None, map(run.record, keys)))
    found = {
        "selection": panel and _panel(panel, [each for each in validated if _is_panels_test(each, panel)]),
        "classifications": [_classification(each) for each in validated if not _is_panels_test(each, panel)],
        "comparison": comparison and _comparison(comparison),
    }
    return found if any(found.values()) else None
