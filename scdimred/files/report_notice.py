"""The notice that a save puts on the report of a result."""

import re
import shutil
from pathlib import Path

from ..engine.saving.archive import replacing
from ..io.discover.folders import RESULT

REPORT = "report.html"
NOTICE = (
    b'<p role="alert" style="margin:0;padding:12px 16px;background:#fff3cd;color:#533f03"><b>Out of date.</b> '
    b"result.zarr has been changed with sd.save. This report and the tables beside it show the run as it ended.</p>"
)


def mark_report(result: Path) -> None:
    """Mark the report beside a run's result as out of date, if there is one and it is not marked yet."""
    report = result.resolve().with_name(REPORT)
    if result.resolve().name == RESULT and report.is_file() and NOTICE not in (page := report.read_bytes()):
        with replacing(report) as partial:
            partial.write_bytes(re.sub(rb"<body[^>]*>", lambda tag: tag[0] + NOTICE, page, count=1))
            shutil.copymode(report, partial)
