"""Writing report.html, a single file that opens offline."""

from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from ..engine.budget import format_size, give_back
from ..engine.progress import format_duration
from .finished_run import FinishedRun
from .gene_values import gene_data, read_gene_values
from .picture import Picture
from .run_metrics import Metrics
from .sections import attention, clusters, conditions, details, methods, panel, quality

if TYPE_CHECKING:
    from jinja2 import Environment

MOST_BYTES = 4_900_000
STYLES = ("layout", "tables", "charts", "explorer", "print")
SCRIPTS = ("elements", "charts", "dots", "tree", "genes", "explorer", "integration", "page")


def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader  # sweeps and plans write no report

    loader = PackageLoader(__package__, "assets/templates")
    environment = Environment(loader=loader, autoescape=True, lstrip_blocks=True)
    environment.filters |= {"size": format_size, "duration": format_duration, "count": "{:,.0f}".format}
    environment.filters |= {"score": "{:.3f}".format, "percent": "{:.0%}".format, "signed": "{:+.1f}".format}
    environment.filters["words"] = lambda name: name.replace("_", " ")
    return environment


def _joined(folder: str, names: tuple[str, ...], suffix: str) -> str:
    return "\n".join((files(__package__) / "assets" / folder / f"{name}{suffix}").read_text("utf-8") for name in names)


def write_report(adata: AnnData, metrics: Metrics, folder: Path) -> None:
    run, environment = FinishedRun(adata, metrics), _environment()
    environment.filters["symbol"] = run.symbols.__getitem__
    inputs = [Path(path).name for path in np.ravel(run.config["input"])]
    title = inputs[0] + (f" and {len(inputs) - 1} more" if len(inputs) > 1 else "")
    picture = Picture(run)
    drawn = picture.data()  # before the genes are read, so that the two never take memory together
    give_back(collect=False)
    values = read_gene_values(run, picture.cells)
    give_back(collect=False)
    checked = quality.content(run)
    give_back(collect=False)
    body = environment.get_template("overview.html").render(
        title=title,
        run=run,
        metrics=metrics,
        provenance=metrics["provenance"],
        picture=drawn,
        quality=checked,
        attention=attention.content(run, checked),
        clusters=clusters.content(run, values),
        conditions=conditions.content(run, picture.cells),
        panel=panel.content(run),
        methods=methods.paragraph(run),
        details=details.content(run),
    )
    styles, scripts = _joined("styles", STYLES, ".css"), _joined("scripts", SCRIPTS, ".js")
    room = MOST_BYTES - len(f"{body}{styles}{scripts}".encode())  # the genes take what the rest leaves
    genes = gene_data(run, values, room) if values and drawn else None
    parts = {"title": title, "styles": styles, "body": body, "genes": genes, "scripts": scripts}
    (folder / "report.html").write_text(environment.get_template("page.html").render(parts), encoding="utf-8")
