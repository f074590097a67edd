"""The check that no `write` step collides with anything else that its run writes, replaces or reads."""

import re
from collections.abc import Iterable
from inspect import signature
from pathlib import Path

from anndata import AnnData

from ...adapter.steps.outdating import OUTDATED
from ...errors import InputError
from ...io.storage.locations import is_url
from ..config.model import Config
from ..config.steps import catalogue
from ..resume.fingerprints import files_read_by
from .output_folder import CONTROL, EARLIER, METRICS, RESULT, read_metrics


def _spellings(path: Path) -> set[Path]:
    """Where it lies and where it leads, in lower case, which some file systems do not tell from upper."""
    return {Path(str(each).lower()) for each in (path.resolve(), path.parent.resolve() / path.name)}


def _within(inner: Path, outer: Path) -> bool:
    return any(one.is_relative_to(other) for one in _spellings(inner) for other in _spellings(outer))


def _is_product(config: Config, name: str) -> bool:
    """Whether the run may write a file of this lower-case name in its output folder."""
    makers = {step.name for step in config.steps if signature(catalogue()[step.name]).return_annotation is AnnData}
    is_returned = any(re.fullmatch(rf"{maker}(_{OUTDATED})?(_\d+)?\.h5ad", name) for maker in makers)
    return is_returned or name.endswith((".csv", ".html"))


def check_write_paths(config: Config, inputs: Iterable[str]) -> None:
    paths = [step.arguments["path"] for step in config.steps if step.name == "write"]
    if not paths:
        return
    last = read_metrics(config.output) or {"files": []}
    names = {CONTROL, EARLIER, METRICS, RESULT, *(Path(name).name for name in last["files"])} - {"", ".."}
    for path in paths:
        names |= {part for each in _spellings(path) for part in each.parts if _is_product(config, part)}
    taken = {config.output / name: "which the run itself writes or replaces" for name in sorted(names)}
    taken |= {Path(each): "which the run reads" for each in inputs if not is_url(each)}
    taken |= {each: f"which {step.name} reads" for step in config.steps for each in files_read_by(step)}
    for path in paths:
        clashes = [f"{each}, {why}" for each, why in taken.items() if _within(path, each) or _within(each, path)]
        if config.compute.scratch and _within(config.compute.scratch, path):
            clashes.append(f"the scratch folder {config.compute.scratch}")
        if clashes:
            raise InputError(f"write: {path} would collide with {clashes[0]}. Choose another path.")
        taken[path] = "which an earlier step writes"
