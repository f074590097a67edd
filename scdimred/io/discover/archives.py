"""Unpacks archives and compressed HDF5 files into scratch."""

import shutil
import tarfile
import zipfile
import zlib
from functools import cache
from pathlib import Path

from ...engine.scratch import scratch_folder
from ...errors import InputError
from ..delimited import open_bytes
from ..storage.input_file import InputFile
from .folders import ARCHIVE_SUFFIXES, suffix_of


def unpacked(archive: Path) -> Path:
    """Return a folder with the archive's contents. It is kept until the process ends, as matrices are read from it."""
    return _unpack(archive, InputFile(archive).stamp)


@cache
def _unpack(archive: Path, stamp: object) -> Path:
    scratch = scratch_folder(archive.stat().st_size, _unpack)
    (folder := scratch / archive.name).mkdir()  # so that messages name the archive
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                if (size := sum(each.file_size for each in zipped.infolist())) > shutil.disk_usage(folder).free:
                    raise OSError(f"its {size:,} bytes do not fit")
                zipped.extractall(folder)
        elif suffix_of(archive) in ARCHIVE_SUFFIXES:
            with tarfile.open(archive) as tarred:
                tarred.extractall(folder, filter="data")
        else:
            with open_bytes(archive) as packed, (folder / archive.stem).open("wb") as file:
                shutil.copyfileobj(packed, file, 2**22)
    except (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile, tarfile.TarError) as error:
        shutil.rmtree(scratch, ignore_errors=True)
        raise InputError(
            f"{archive} cannot be unpacked into {scratch.parent}: {error}. If it was cut short, copy it again; "
            "if the disk is full, point sd.settings.scratch at another."
        ) from error
    return folder
