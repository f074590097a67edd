"""Checksums of whole files and folders, which are the same for a copy."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from isal import isal_zlib

PIECE = 2**20  # bytes


def checksum(pieces: Iterable[Any]) -> str:
    crc, adler, length = 0, 1, 0
    for piece in pieces:
        crc, adler, length = isal_zlib.crc32(piece, crc), isal_zlib.adler32(piece, adler), length + len(piece)
    return f"{crc:08x}{adler:08x}-{length}"


def pieces_of(path: Path) -> Iterator[bytes]:
    """The content of a file, or the names and contents of the files in a folder."""
    if path.is_dir():
        for each in sorted(path.rglob("*")):
            if each.is_file() and each.name != ".DS_Store":  # which merely looking at the folder makes, on a Mac
                yield bytes(each.relative_to(path))
                yield from pieces_of(each)
    elif path.is_file():
        with path.open("rb") as file:
            yield from iter(lambda: file.read(PIECE), b"")


def checksum_of(path: Path) -> str | None:
    """None for a file or folder that is missing or cannot be read."""
    try:
        return checksum(pieces_of(path)) if path.exists() else None
    except OSError:
        return None
