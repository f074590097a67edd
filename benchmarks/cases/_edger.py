"""Runs edgeR, which must be installed for Rscript (Debian's r-bioc-edger)."""

import subprocess
import tempfile
from pathlib import Path


def edger(tables, jobs):
    """Return edgeR's results and CPU seconds. `tables` maps names to samples × genes; `jobs` is as in _edger.R."""
    import numpy as np
    import pandas as pd

    with tempfile.TemporaryDirectory() as folder:
        for name, counts in tables.items():
            np.savetxt(Path(folder, name), counts.T, "%d", ",")
        jobs.astype({"treated": int, "paired": int, "robust": int}).to_csv(Path(folder, "jobs.csv"), index=False)
        seconds = subprocess.check_output(["Rscript", Path(__file__).with_suffix(".R"), folder])
        return pd.read_csv(Path(folder, "results.csv")), float(seconds)
