"""3 gene counts × 3 PC counts × 4 resolutions: one sweep, and 36 separate runs. Each is the whole command."""

import itertools
import tempfile
from pathlib import Path

from harness import contender

from ._commands import scdimred

CONFIG = Path(__file__).parents[2] / "configs" / "sweep.yaml"
GRID = {
    "highly_variable_genes.n_top_genes": [1000, 2000, 3000],
    "pca.n_comps": [20, 30, 50],
    "leiden.resolution": [0.1, 0.25, 0.5, 1],
}


def _run(data, *sets):
    with tempfile.TemporaryDirectory() as out:
        scdimred("run", CONFIG, "--out", out, *(f"--set={each}" for each in (f"input={data}", *sets)))


@contender("scdimred-sweep", warm_up=False)
def sweep(data, clock):
    with clock("36 clusterings"):
        _run(data, f"sweep={GRID}")


@contender("scdimred-36-runs", warm_up=False)
def separate(data, clock):
    with clock("36 clusterings"):
        for values in itertools.product(*GRID.values()):
            _run(data, "sweep=null", *map("{}={}".format, GRID, values))
