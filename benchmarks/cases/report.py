"""The report and the tables of a default run, beside the rest of that run. The report should add at most 3%."""

import json
import tempfile
from pathlib import Path

from harness import contender

CELLS = 1_000_000


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd
    from scdimred.report.page import write_report
    from scdimred.report.tables import write_tables

    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        with clock("the whole run"):
            adata = sd.run({"input": data, "output": out, "labels": "cell_type"})
        metrics = json.loads((out / "metrics.json").read_text())
        with clock("of which report.html"):
            write_report(adata, metrics, out)
        with clock("of which CSV files"):
            write_tables(adata, metrics, out)
        return {"page, MB": (out / "report.html").stat().st_size / 1e6}
