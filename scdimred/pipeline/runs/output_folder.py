"""A run's output folder: whose it is, who is using it, and how results enter it without destroying earlier ones."""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from ...engine.archive import replacing
from ...engine.progress import progress_log
from ...engine.settings import settings
from ...errors import InputError
from ...io.write.atomic import check_output, locked
from ..resume.checksums import checksum_of
from ..resume.fingerprints import digest

CONTROL = ".scdimred"  # marks the folder as ours, and holds its lock and checkpoints
METRICS = "metrics.json"
RESULT = "result.zarr"
EARLIER = "earlier"


def _is_ours(path: Path) -> bool:
    """Another user's run is not: they could have put any values in its checkpoints."""
    if (path / CONTROL).is_dir():
        return (path / CONTROL).stat().st_uid == os.getuid()
    return path.is_dir() and all(each.name.startswith(".") for each in path.iterdir())


def check_folder(path: Path, inputs: Iterable[str | Path] = ()) -> None:
    """Refuse an output that is not ours, cannot be written, or overlaps an input. Creates nothing."""
    existing = next(each for each in (Path(path), *Path(path).parents) if os.path.exists(each))  # noqa: PTH110
    if existing.is_dir() and not os.access(existing, os.R_OK | os.W_OK | os.X_OK):
        raise InputError(f"The output {path} cannot be written: no permission for {existing}. Choose another.")
    check_output(path, overwrite=True, inputs=inputs, is_ours=_is_ours)
    if not existing.is_dir():
        raise InputError(f"The output {path} cannot be a folder, since {existing} is a file. Choose another.")


def claim(path: Path) -> Path:
    """Make the folder ours, and return the private folder inside it."""
    check_folder(path)
    try:
        (path / CONTROL).mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The output {path} cannot be written: {error.strerror}. Choose another.") from error
    return path / CONTROL


def read_metrics(folder: Path) -> dict[str, Any] | None:
    """Those of the finished run in `folder`, if there is one."""
    with suppress(OSError, ValueError):
        metrics = json.loads((folder / METRICS).read_text())
        match metrics:
            case {"provenance": {"fingerprint": str(), "inputs": dict()}, "files": list(files)}:
                return metrics if all(isinstance(name, str) for name in files) else None
    return None


class RunFolder:
    """Made by `opened`."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.control, self._overwrite = path, path / CONTROL, overwrite
        self._earlier: Path | None = None

    @classmethod
    @contextmanager
    def opened(cls, path: Path, overwrite: bool) -> Iterator["RunFolder"]:
        """Locked until the block ends or the process does. A run that saved nothing leaves nothing."""
        was_there, control = path.exists(), claim(path)
        try:
            with locked(control / "run"):
                yield cls(path, overwrite)
        except InputError:
            in_use = any(control.rglob("*.state")) or any(control.glob("*.lock"))
            if not was_there and not in_use and list(path.iterdir()) == [control]:
                shutil.rmtree(path, ignore_errors=True)
            raise

    def recall(self, name: str) -> Any:
        with suppress(OSError, ValueError):
            return json.loads((self.control / f"{name}.json").read_text())

    def recall_mapping(self, name: str) -> dict[str, Any]:
        return found if isinstance(found := self.recall(name), dict) else {}

    def remember(self, name: str, value: Any) -> None:
        with replacing(self.control / f"{name}.json") as partial:
            partial.write_text(json.dumps(value))

    @contextmanager
    def own_scratch(self) -> Iterator[None]:
        """Puts the run's scratch files in one folder, which the next run removes if this one is killed."""
        prefix = f"scdimred-run-{digest(self.control.resolve())[:12]}-"  # so that no other run's can be named here
        if isinstance(left := self.recall("scratch"), str) and Path(left).name.startswith(prefix):
            shutil.rmtree(left, ignore_errors=True)
        try:
            settings.scratch.mkdir(parents=True, exist_ok=True)
            scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=settings.scratch))
        except OSError as error:
            raise InputError(
                f"The scratch folder {settings.scratch} cannot be written: {error.strerror}. Set compute.scratch."
            ) from error
        self.remember("scratch", str(scratch))
        try:
            with settings.on_this_thread(scratch=scratch):
                yield
        finally:
            try:
                scratch.rmdir()
            except OSError:  # the result that is handed back still uses it
                atexit.register(shutil.rmtree, scratch, ignore_errors=True)
            (self.control / "scratch.json").unlink(missing_ok=True)

    def refuse_other_data(self, folder: Path, inputs: Collection[str]) -> None:
        if not self._overwrite and (metrics := read_metrics(folder)):
            earlier = list(metrics["provenance"]["inputs"])
            if not set(map(os.path.realpath, earlier)) & set(map(os.path.realpath, inputs)):
                raise InputError(
                    f"{folder} holds the finished result of other data ({', '.join(earlier[:1])}). "
                    "Choose another output, or replace it with --overwrite."
                )

    def _record_of(self, folder: Path) -> str:
        """The name under which the checksums of the files that were published in `folder` are remembered."""
        return f"products-{digest(folder.relative_to(self.path))}"

    def is_intact(self, folder: Path) -> bool:
        """Whether `folder` holds a finished run, with every file just as it was written."""
        written = self.recall_mapping(self._record_of(folder))
        return METRICS in written and all(checksum_of(folder / name) == each for name, each in written.items())

    @contextmanager
    def publishing(self, folder: Path) -> Iterator[Path]:
        """A folder to write in. Its files then enter `folder`, with metrics.json last, in place of the last run's."""
        shutil.rmtree(staging := self.control / "staging", ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            names = sorted((each.name for each in staging.iterdir()), key=lambda name: name == METRICS)
            last, written = read_metrics(folder), self.recall_mapping(self._record_of(folder))
            stale = [METRICS, *(Path(name).name for name in last["files"])] if last else []
            folder.mkdir(parents=True, exist_ok=True)
            for name in dict.fromkeys([*stale, *names]):
                if name not in ("", "..", CONTROL, EARLIER) and os.path.lexists(folder / name):
                    self._retire(folder / name, written.get(name))
            if names:
                self.remember(self._record_of(folder), {name: checksum_of(staging / name) for name in names})
            for name in names:
                (staging / name).rename(folder / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _retire(self, path: Path, as_written: str | None) -> None:
        """Move it out of the way. Only what is just as a run wrote it is ever deleted."""
        unchanged = as_written is not None and checksum_of(path) == as_written
        if self._overwrite and unchanged:
            path.rename(self.control / "staging" / f".discarded {path.name}")  # deleted once the new is in place
            return
        if self._earlier is None:
            numbered = (self.path / EARLIER / str(number) for number in count(1))
            self._earlier = next(each for each in numbered if not each.exists())
            if not self._overwrite:
                progress_log.info(f"The earlier result is kept in {self._earlier}. --overwrite would delete it.")
        (target := self._earlier / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
        if not unchanged and (as_written or self._overwrite):
            progress_log.warning(f"{path} may have been changed since a run wrote it, so it is kept as {target}.")
