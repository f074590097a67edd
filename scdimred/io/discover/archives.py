"""Unpacks archives and compressed HDF5 files into scratch."""

import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ...engine.scratch import scratch_folder
from ...engine.settings import settings
from ...errors import InputError, option
from ..delimited import open_bytes
from ..storage.input_file import InputFile
from .folders import ARCHIVE_SUFFIXES, suffix_of


def unpacked(archive: Path) -> Path:
    """Return a folder with the archive's contents. It is kept until the process ends, as matrices are read from it."""
    return _unpack(archive, InputFile(archive).stamp)


@contextmanager
def _new_folder(archive: Path, n_bytes: int) -> Iterator[Path]:
    """Yield a folder in scratch with room for the archive's contents. It is removed if unpacking fails."""
    try:
        scratch = scratch_folder(n_bytes, _unpack)
    except InputError as error:
        raise InputError(f"{archive} cannot be unpacked. {error}") from error
    (folder := scratch / archive.name).mkdir()  # so that messages name the archive
    try:
        yield folder
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise


@cache
def _unpack(archive: Path, stamp: object) -> Path:
    """Measure the contents before writing any. Except for zip and plain tar, that decompresses them one more time."""
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                size = sum(each.file_size for each in zipped.infolist())
                with _new_folder(archive, size) as folder:
                    zipped.extractall(folder)
        elif suffix_of(archive) in ARCHIVE_SUFFIXES:
            with tarfile.open(archive) as tarred, _new_folder(archive, sum(each.size for each in tarred)) as folder:
                tarred.extractall(folder, filter="data")
        else:
            with open_bytes(archive) as packed, _new_folder(archive, packed.seek(0, os.SEEK_END)) as folder:
                packed.seek(0)
                with (folder / archive.stem).open("wb") as file:
                    shutil.copyfileobj(packed, file, 2**22)
    except (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile, tarfile.TarError) as error:
        raise InputError(
            f"{archive} cannot be unpacked into {settings.scratch}: {error}. If it was cut short, copy it again; if "
            f"the disk is full, choose a folder on another with {option('scratch')}."
        ) from error
    return folder
