"""A run's output folder: its lock, its records, and moving results into it without losing earlier ones."""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import file_digest, sha256
from itertools import count
from pathlib import Path
from typing import TypeVar, cast

from ...engine.progress import progress_log
from ...engine.saving.archive import replacing
from ...engine.settings import settings
from ...errors import InputError, option
from ...files.report_notice import NOTICE, REPORT
from ...files.saving import result_at
from ...io.discover.folders import METRICS, RESULT, RUNS
from ...io.moved_inputs import moved_with
from ...io.verification import verify
from ...io.write.atomic import check_output, locked, may_be_in_use, node_suffix, work_folder
from ...report.run_metrics import Metrics
from ..resume.fingerprints import digest

CONTROL = ".scdimred"  # marks the folder as ours, and holds its lock and checkpoints
EARLIER = "earlier"
FIRST_REVISION = "/first revision"  # a key in the record of hashes, which no file can be named

Record = TypeVar("Record")


def _is_ours(path: Path) -> bool:
    """Whether the folder is empty or holds a run of this user. Another user could have altered its checkpoints."""
    if (path / CONTROL).is_dir():
        return (path / CONTROL).stat().st_uid == os.getuid()
    if any(read_metrics(each) for each in (path, *(path / RUNS).glob("*"))):  # the control folder was deleted
        return path.stat().st_uid == os.getuid()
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
    """Create the output folder if need be, and return the private control folder inside it."""
    check_folder(path)
    try:
        (path / CONTROL).mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The output {path} cannot be written: {error.strerror}. Choose another.") from error
    return path / CONTROL


def read_metrics(folder: Path) -> Metrics | None:
    """Return the metrics of the finished run in `folder`, if there is one."""
    with suppress(OSError, ValueError):
        metrics = json.loads((folder / METRICS).read_text())
        match metrics:
            case {"provenance": {"fingerprint": str(), "inputs": dict()}, "files": list(files)}:
                return cast(Metrics, metrics) if all(isinstance(name, str) for name in files) else None
    return None


def file_names_in(folder: Path) -> list[str]:
    """Return the names of the files that the finished run in `folder` wrote. None of them leads out of the folder."""
    metrics = read_metrics(folder)
    names = [METRICS, *(Path(name).name for name in metrics["files"])] if metrics else []
    return [name for name in names if name not in ("", "..", CONTROL, EARLIER)]


def _content_hash(path: Path) -> str | None:
    """Hash a file, or the names and contents of a folder's files. Return None if it is missing or cannot be read."""
    with suppress(OSError):
        if path.is_dir():  # on a Mac, merely looking at a folder creates .DS_Store
            files = sorted(each for each in path.rglob("*") if each.is_file() and each.name != ".DS_Store")
            return digest([(each.relative_to(path), _content_hash(each)) for each in files])
        if path.name == REPORT:
            return sha256(path.read_bytes().replace(NOTICE, b"")).hexdigest()
        if path.is_file():
            with path.open("rb") as file:
                return file_digest(file, "sha256").hexdigest()
    return None


def _has_saves_only(result: Path, first: str) -> bool:
    """Whether a result was saved to, descends from the revision `first`, and passes its checksums."""
    with suppress(InputError):
        if (stored := result_at(result)) and stored[1]["first"] == first and stored[1]["saved"]:
            return not verify(result).n_unchecked
    return False


class RunFolder:
    """An output folder that this process has locked. Get one from `RunFolder.opened`."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.control, self._overwrite = path, path / CONTROL, overwrite
        self._earlier: Path | None = None

    @classmethod
    @contextmanager
    def opened(cls, path: Path, overwrite: bool) -> Iterator["RunFolder"]:
        """Lock the folder for the block. If bad input stops a run that has saved nothing, remove a new folder."""
        was_there, control = path.exists(), claim(path)
        try:
            with locked(control / "run"):
                yield cls(path, overwrite)
        except InputError:
            in_use = any(control.rglob("*.state")) or any(control.glob("*.lock"))
            if not was_there and not in_use and list(path.iterdir()) == [control]:
                shutil.rmtree(path, ignore_errors=True)
            raise

    def read_record(self, name: str, default: Record) -> Record:
        """Return a JSON record of the control folder, or `default` if it is missing or of another type."""
        with suppress(OSError, ValueError):
            if isinstance(found := json.loads((self.control / f"{name}.json").read_text()), type(default)):
                return found
        return default

    def write_record(self, name: str, value: object) -> None:
        with replacing(self.control / f"{name}.json") as partial:
            partial.write_text(json.dumps(value))

    @contextmanager
    def own_scratch(self) -> Iterator[None]:
        """Put the run's scratch files in one folder, which the next run removes if this one is killed."""
        prefix = f"scdimred-run-{digest(self.control.resolve())[:12]}-"  # an edited record cannot name another's
        for record in self.control.glob("scratch*.json"):
            if (left := Path(self.read_record(record.stem, ""))).name.startswith(prefix) and not may_be_in_use(left):
                shutil.rmtree(left, ignore_errors=True)
                record.unlink(missing_ok=True)
        try:
            settings.scratch.mkdir(parents=True, exist_ok=True)
            scratch = Path(tempfile.mkdtemp(node_suffix(), prefix, settings.scratch))
        except OSError as error:
            raise InputError(
                f"The scratch folder {settings.scratch} cannot be written: {error.strerror}. "
                f"Choose another with {option('scratch')}."
            ) from error
        with suppress(OSError):  # on a full disk, go on until the checkpoints can give way
            self.write_record(f"scratch{node_suffix()}", str(scratch))
        try:
            with settings.on_this_thread(scratch=scratch):
                yield
        finally:
            try:
                scratch.rmdir()
            except OSError:  # the result that is handed back still uses it
                atexit.register(shutil.rmtree, scratch, ignore_errors=True)
            (self.control / f"scratch{node_suffix()}.json").unlink(missing_ok=True)

    def refuse_other_data(self, folder: Path, inputs: Collection[str]) -> None:
        if not self._overwrite and (metrics := read_metrics(folder)):
            earlier = list(metrics["provenance"]["inputs"])
            gone = [place for place in earlier if not Path(place).exists()]
            moved = [place for each in moved_with(folder / RESULT, gone) for place in each.values()]
            if not set(map(os.path.realpath, earlier + moved)) & set(map(os.path.realpath, inputs)):
                raise InputError(
                    f"{folder} holds the finished result of other data ({', '.join(earlier[:1])}). "
                    f"Choose another output, or replace it with {option('overwrite', True)}."
                )

    def _hashes_record(self, folder: Path) -> str:
        """Return the name of the record that holds the hash of each file that was published in `folder`."""
        return f"products-{digest(folder.relative_to(self.path))}"

    def is_intact(self, folder: Path) -> bool:
        """Whether `folder` holds a finished run, with every file as it was written, apart from what `sd.save` did."""
        written = self.read_record(self._hashes_record(folder), dict[str, str]())
        if (first := written.pop(FIRST_REVISION, None)) and _has_saves_only(folder / RESULT, first):
            written.pop(RESULT, None)
        return METRICS in written and all(_content_hash(folder / name) == each for name, each in written.items())

    @contextmanager
    def publishing(self, folder: Path) -> Iterator[Path]:
        """Yield a staging folder. Its files then replace those of the last run in `folder`, with metrics.json last."""
        with work_folder(self.control / "staging") as staging:
            yield staging
            names = sorted((each.name for each in staging.iterdir()), key=lambda name: name == METRICS)
            hashes = {name: _content_hash(staging / name) for name in names}
            if stored := result_at(staging / RESULT):
                hashes[FIRST_REVISION] = stored[1]["first"]
            written = self.read_record(self._hashes_record(folder), dict[str, str]())
            folder.mkdir(parents=True, exist_ok=True)
            with locked(folder / RESULT, wait=True):  # a save that is under way ends first
                for name in dict.fromkeys([*file_names_in(folder), *names]):
                    if os.path.lexists(folder / name):
                        self._set_aside(folder / name, written.get(name), staging)
                if names:
                    self.write_record(self._hashes_record(folder), hashes)
                for name in names:
                    (staging / name).rename(folder / name)

    def _set_aside(self, path: Path, as_written: str | None, staging: Path) -> None:
        """Move an old file to `earlier/`. With `overwrite`, delete it if it still has the hash `as_written`."""
        unchanged = as_written is not None and _content_hash(path) == as_written
        if self._overwrite and unchanged:
            path.rename(staging / f".discarded {path.name}")  # deleted once the new is in place
            return
        if self._earlier is None:
            numbered = (self.path / EARLIER / str(number) for number in count(1))
            self._earlier = next(each for each in numbered if not each.exists())
            if not self._overwrite:
                progress_log.info(
                    f"The earlier result is kept in {self._earlier}. {option('overwrite', True)} would delete it."
                )
        (target := self._earlier / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
        if not unchanged and (as_written or self._overwrite):
            progress_log.warning(f"{path} may have been changed since a run wrote it, so it is kept as {target}.")
