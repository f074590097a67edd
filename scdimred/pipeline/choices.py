"""The words that some arguments take, so that a slip in one is found with the config and not an hour into the run."""

from collections.abc import Collection
from typing import Any

from ..errors import check_choice
from ..get.aggregate import FUNCTIONS
from ..graph.points import METRICS
from ..pp.pca import SOLVERS
from ..pp.variable_genes import SMALLEST_BATCH
from ..selection import panels
from ..selection.comparison import COMPARABLE
from ..selection.conditions import RULES
from ..selection.ranking import RANKINGS
from ..tl.rank_genes_groups import CORRECTIONS, METHODS

CHOICES: dict[str, dict[str, Collection[Any]]] = {
    "aggregate": {"func": FUNCTIONS},
    "compare": {"methods": COMPARABLE},
    "highly_variable_genes": {"flavor": SMALLEST_BATCH},
    "neighbors": {"metric": METRICS},
    "pca": {"svd_solver": SOLVERS},
    "rank_features": {"method": RANKINGS},
    "rank_genes_groups": {"method": METHODS, "corr_method": CORRECTIONS},
    "scrublet": {"knn_dist_metric": METRICS},
    "select_features": {"method": panels.METHODS},
}


def check_choices(step: str, arguments: dict[str, Any]) -> None:
    for name, choices in CHOICES.get(step, {}).items():
        given = arguments.get(name)
        for word in given if isinstance(given, list) else [] if given is None else [given]:
            check_choice(f"{step}.{name}", word, choices)
    if step == "subset":
        for column, condition in {**(arguments.get("obs") or {}), **(arguments.get("var") or {})}.items():
            for rule in condition if isinstance(condition, dict) else ():
                check_choice(f"A rule for {column}: rule", rule, RULES)
