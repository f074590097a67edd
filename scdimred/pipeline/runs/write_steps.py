"""Guards for `write` steps, so that they replace nothing but the files that they wrote themselves."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from inspect import signature
from itertools import count
from pathlib import Path

from anndata import AnnData

from ...adapter.steps.outdating import OUTDATED
from ...engine.progress import progress_log
from ...errors import InputError, option
from ...files.writing import replaceable
from ...io.discover.folders import METRICS, RESULT
from ...io.storage.locations import is_url
from ..config.model import Config
from ..config.steps import catalogue
from ..resume.fingerprints import files_read_by, stamp_of
from .output_folder import CONTROL, EARLIER, RunFolder, file_names_in

UNDER_WAY = "under way"


def _spellings(path: Path) -> set[Path]:
    """Return the path with and without its last link resolved, in lower case, as some file systems ignore case."""
    return {Path(str(each).lower()) for each in (path.resolve(), path.parent.resolve() / path.name)}


def _may_be_inside(inner: Path, outer: Path) -> bool:
    return any(one.is_relative_to(other) for one in _spellings(inner) for other in _spellings(outer))


def _is_output_name(config: Config, name: str) -> bool:
    """Whether the run may write a file of this lower-case name in its output folder."""
    makers = {step.name for step in config.steps if signature(catalogue()[step.name]).return_annotation is AnnData}
    is_returned = any(re.fullmatch(rf"{maker}(_{OUTDATED})?(_\d+)?\.h5ad", name) for maker in makers)
    return is_returned or name.endswith((".csv", ".html"))


def check_write_paths(config: Config, inputs: Iterable[str]) -> None:
    """Refuse a `write` step whose path overlaps anything else that the run writes, replaces or reads."""
    paths = [step.arguments["path"] for step in config.steps if step.name == "write"]
    if not paths:
        return
    names = {CONTROL, EARLIER, METRICS, RESULT, *file_names_in(config.output)}
    for path in paths:
        replaceable(path)  # refuses a format that cannot be written
        names |= {part for each in _spellings(path) for part in each.parts if _is_output_name(config, part)}
    taken = {config.output / name: "which the run itself writes or replaces" for name in sorted(names)}
    taken |= {Path(each): "which the run reads" for each in inputs if not is_url(each)}
    taken |= {each: f"which {step.name} reads" for step in config.steps for each in files_read_by(step)}
    for path in paths:
        overlapping = [each for each in taken if _may_be_inside(path, each) or _may_be_inside(each, path)]
        clashes = [f"{each}, {taken[each]}" for each in overlapping]
        if config.compute.scratch and _may_be_inside(config.compute.scratch, path):
            clashes.append(f"the scratch folder {config.compute.scratch}")
        if clashes:
            raise InputError(f"write: {path} would collide with {clashes[0]}. Choose another path.")
        taken[path] = "which an earlier step writes"


class WrittenFiles:
    """The record of the files that `write` steps have written from one output folder.

    For each path it holds the step's fingerprint, or UNDER_WAY during the write, and then the file's stamp.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._record = folder, folder.read_record("written", dict[str, object]())

    def _entry(self, path: Path) -> list[object]:
        return entry if isinstance(entry := self._record.get(str(path)), list) else []

    def _is_own(self, path: Path) -> bool:
        """Whether the file is just as a `write` step left it."""
        return self._entry(path)[1:] == [stamp_of(path)]

    def first_unwritten(self, config: Config, keys: list[str]) -> int:
        """Return the position of the first `write` step that has to run again, or else the number of steps."""
        for number, step in enumerate(config.steps):
            path = step.arguments.get("path", Path())
            if step.name == "write" and self._entry(path) != [keys[number + 1], stamp_of(path)]:
                return number
        return len(config.steps)

    def refuse_existing(self, config: Config) -> None:
        for step in config.steps:
            if step.name != "write" or step.arguments.get("overwrite", config.overwrite):
                continue
            path = step.arguments["path"]
            if (path.is_file() or any(path.glob("*"))) and not (self._is_own(path) or UNDER_WAY in self._entry(path)):
                raise InputError(
                    f"write: {path} exists already. "
                    f"Choose another path, or replace it with {option('overwrite', True)}."
                )

    @contextmanager
    def writing(self, path: Path, key: str, overwrite: bool) -> Iterator[bool]:
        """Record the write that the block makes. Yield whether it may replace what is at `path`."""
        if UNDER_WAY in self._entry(path) and path.exists() and not (overwrite or self._is_own(path)):
            # A run was stopped while writing. This may be its file, or one that the user has put there since.
            names = (path.with_name(f"{path.stem}.earlier-{number}{path.suffix}") for number in count(1))
            path.rename(aside := next(each for each in names if not each.exists()))
            progress_log.warning(f"A run was stopped while it wrote {path}. What was there is kept as {aside.name}.")
        if (own := self._is_own(path)) or not path.exists():
            self._folder.write_record("written", self._record | {str(path): [UNDER_WAY, stamp_of(path)]})
        try:
            yield own or overwrite
            self._record[str(path)] = [key, stamp_of(path)]
        finally:
            if self._is_own(path) or not path.exists():  # written, or left as it was
                self._folder.write_record("written", self._record)
