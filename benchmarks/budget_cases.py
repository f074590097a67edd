"""Run the shapes that strain the budget most, at full size, and measure each peak as `budget_trials.py` does.

    python benchmarks/budget_cases.py [NAME...]

Each must finish within its budget, without a refusal. Linux only.
"""

import sys
from functools import partial

from budget_trials import LABELS, Trial, run_all

MB = 10**6
SECONDS = 1200

case = partial(Trial, arguments={}, labels=16, batches=2, columns=0, image=0)
shallow = partial(case, genes=20_000, depth=120)
wide = partial(case, cells=40_000, genes=250_000, depth=1500, memory=800 * MB)
rank = partial(shallow, "rank_features", arguments=LABELS, memory=1000 * MB)
PANEL = LABELS | {"n_features": 50}

CASES = {
    "labels-rank-million": rank(cells=1_000_000, labels=5000),
    "labels-rank": rank(cells=200_000, labels=1000),
    "labels-select": shallow("select_features", arguments=PANEL, cells=200_000, labels=300, memory=1000 * MB),
    "wide-correlated": wide("drop_correlated"),
    "wide-select": wide("select_features", arguments=PANEL),
    "wide-scrublet": wide("scrublet"),
    "wide-mutual-info": wide("rank_features", arguments=LABELS | {"method": "mutual_info"}),
    "wide-run": wide("run", memory=1000 * MB),
    "columns-run": shallow("run", cells=200_000, columns=256, memory=700 * MB),
    "columns-convert": shallow("convert", arguments={"suffix": ".zarr"}, cells=200_000, columns=256, memory=500 * MB),
    "columns-plan": shallow("plan", cells=200_000, columns=256, memory=700 * MB),
    "image-run": shallow("run", cells=300, labels=3, image=1450, memory=700 * MB),
    "million-run": shallow("run", cells=1_000_000, memory=600 * MB),
}

if __name__ == "__main__":
    sys.exit(run_all([(name, CASES[name]) for name in sys.argv[1:] or CASES], SECONDS).keys() != {"held"})
