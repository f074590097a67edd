"""Writing report.html, a single file that opens offline."""

from pathlib import Path

import numpy as np
import yaml
from anndata import AnnData
from jinja2 import Environment, PackageLoader

from ..engine.budget import format_size
from ..engine.progress import format_duration
from . import sections
from .run_metrics import Metrics
from .views import embedding_views


def write_report(adata: AnnData, metrics: Metrics, folder: Path) -> None:
    environment = Environment(loader=PackageLoader(__package__, "assets"), autoescape=True, trim_blocks=True)
    environment.filters |= {"size": format_size, "duration": format_duration, "count": "{:,}".format}
    environment.filters |= {"score": "{:.3f}".format, "percent": "{:.1%}".format}
    provenance = metrics["provenance"]
    inputs = [Path(path).name for path in np.ravel(provenance["config"]["input"])]
    keys = [*list(metrics["clusterings"])[:4], metrics["labels"], metrics["batch"]]
    page = environment.get_template("page.html").render(
        title=inputs[0] + (f" and {len(inputs) - 1} more" if len(inputs) > 1 else ""),
        metrics=metrics,
        features=sections.features_word(adata),
        provenance=provenance,
        config=yaml.safe_dump(provenance["config"], sort_keys=False, allow_unicode=True, default_flow_style=None),
        notices=sections.notices(adata, metrics),
        views=embedding_views(adata, [key for key in dict.fromkeys(keys) if key and key in adata.obs]),
        clusterings=sections.clusterings(adata, metrics),
        compression=sections.compression(adata, metrics),
        quality=sections.quality(adata),
        variable_genes=sections.variable_genes(adata),
        components=sections.components(adata),
        markers=sections.markers(adata),
        conditions=sections.conditions(adata),
        panel=sections.panel(adata),
        classification=sections.classification(adata),
        comparison=sections.comparison(adata),
    )
    (folder / "report.html").write_text(page, encoding="utf-8")
