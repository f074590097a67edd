"""The default run as a command, imports and outputs included, beside a script that gets as far with brisc."""

import json
import tempfile
from pathlib import Path

from harness import contender

from ._commands import scdimred
from ._recipes import BRISC, brisc_pcs

STAGE = "scdimred run"


@contender("scdimred", warm_up=False)
def ours(data, clock):
    with tempfile.TemporaryDirectory() as folder:
        with clock(STAGE):
            scdimred("run", data, "--labels", "cell_type", "--out", folder)
        metrics = json.loads(Path(folder, "metrics.json").read_text())
    return {"passes": metrics["passes"], "GB read": metrics["bytes_read"] / 1e9}


@contender("brisc", BRISC, warm_up=False)
def brisc(data, clock):
    """It tries one resolution, ranks markers by detection rates, and writes no report."""
    with tempfile.TemporaryDirectory() as folder, clock(STAGE):
        cells = brisc_pcs(data).neighbors(num_neighbors=14).shared_neighbors().cluster().umap(hogwild=True)
        cells.find_markers("cluster")
        cells.drop_X().save(Path(folder, "result.h5ad"), empty_X=True)
