"""Finds and checks the files that an HDF5 file refers to by external links, virtual datasets or external storage.

HDF5 itself silently reads zeros from a virtual dataset whose source is gone, or from truncated external storage.
"""

from functools import lru_cache
from pathlib import Path

import h5py

from ...errors import InputError, import_extra
from .input_file import InputFile


def open_hdf5(path: Path) -> h5py.File:
    try:
        return h5py.File(path, "r", locking=False)  # locks can fail on NFS and Lustre
    except OSError:
        pass
    try:
        return h5py.File(path, "r")  # HDF5 refuses other flags than those of a handle that this process holds
    except OSError as error:
        raise InputError(f"{path} cannot be opened as HDF5: {error}. If it was cut short, copy it again.") from error


def name_in_its_file(node: h5py.HLObject) -> str:
    """Return a node's path in the file that holds it. `node.name` may be a soft link in another file."""
    file = node.file
    return str(node.name if file.get(node.name) == node else file[node.ref].name)


def filters_of(layout: h5py.h5p.PropDCID) -> list[int]:
    """Return the numbers of a dataset's filters, in the order in which they were applied."""
    return [layout.get_filter(number)[0] for number in range(layout.get_nfilters())]


class _Links:
    """The files and filters that an HDF5 file depends on. A link that leads nowhere is an error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: dict[Path, None] = {}  # in the order found
        self.working_folders: set[Path] = set()  # HDF5 seeks external storage from the working directory
        self.filters: set[int] = set()  # the compression filters of all the datasets
        self._seen: set[tuple[str, str]] = set()
        with open_hdf5(path) as file:
            try:
                self._follow(file)
            except (OSError, KeyError, RuntimeError) as error:
                raise InputError(f"{path} cannot be read: {error}. If it was cut short, copy it again.") from error

    def _broken(self, key: str, target: object) -> InputError:
        return InputError(
            f"{self.path} takes {key} from {target}, which is missing or cut short. Put that back, or write the data "
            "into one file."
        )

    def _follow(self, node: h5py.HLObject) -> None:
        holder = Path(node.file.filename).absolute()
        if (place := (str(holder.resolve()), name_in_its_file(node))) in self._seen:
            return
        self._seen.add(place)
        if holder != self.path:
            self.files[holder] = None
        if isinstance(node, h5py.Dataset):
            self._follow_storage(node, holder)
        if not isinstance(node, h5py.Group):
            return
        links: list[tuple[bytes, int]] = []
        node.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
        for name, kind in sorted(links, key=lambda link: link[1] == h5py.h5l.TYPE_SOFT):  # soft links last
            if kind != h5py.h5l.TYPE_HARD:
                if (target := node.get(name)) is None:
                    link = node.get(name, getlink=True)
                    raise self._broken(name.decode(), f"{link.path} in {getattr(link, 'filename', holder.name)}")
                self._follow(target)
            elif isinstance(found := h5py.h5o.open(node.id, name), h5py.h5d.DatasetID):
                self.filters.update(filters_of(layout := found.get_create_plist()))
                if layout.get_layout() == h5py.h5d.VIRTUAL or layout.get_external_count():
                    self._follow_storage(node[name], holder)

    def _follow_storage(self, dataset: h5py.Dataset, holder: Path) -> None:
        self.filters.update(filters_of(dataset.id.get_create_plist()))
        sources = dataset.virtual_sources() if dataset.is_virtual else ()
        for name, key in dict.fromkeys((each.file_name, each.dset_name) for each in sources):
            # Where HDF5 looks, in its order.
            places = [holder] if name == "." else [holder.parent / name, Path(name), holder.parent / Path(name).name]
            if (path := next(filter(Path.is_file, places), None)) is None:
                raise self._broken(dataset.name, name)
            with open_hdf5(path.absolute()) as file:
                if (source := file.get(key)) is None:
                    raise self._broken(dataset.name, f"{key} in {name}")
                self._follow(source)
        left = dataset.nbytes if dataset.external else 0
        for name, offset, size in dataset.external or ():
            path, used = holder.parent / name, min(size, left)
            if used and (not path.is_file() or path.stat().st_size < offset + used):
                raise self._broken(dataset.name, path)
            if used:
                self.files[path], left = None, left - used
            if not Path(name).is_absolute():
                self.working_folders.add(holder.parent.resolve())


@lru_cache(maxsize=2**14)
def _links(path: Path, stamp: object) -> _Links:
    return _Links(path)


class Hdf5File(InputFile):
    """An HDF5 input file, together with the files that it refers to."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        links = _links(self.path, self.stamp)
        if links.files:  # they may have changed, though this one has not
            links = _Links(self.path)
        self.linked, self._working_folders = list(map(InputFile, links.files)), sorted(links.working_folders)
        self._filters = links.filters

    def open_root(self) -> h5py.File:
        """Open the file with h5py, in whichever process reads it. hdf5plugin adds zstd, Blosc and other filters."""
        self.check_unchanged()
        if not all(map(h5py.h5z.filter_avail, self._filters)):
            import_extra("hdf5plugin", "filters")
        if unknown := [number for number in self._filters if not h5py.h5z.filter_avail(number)]:
            raise InputError(
                f"{self.path} is compressed with HDF5 filter {unknown[0]}, which hdf5plugin lacks. Point "
                "HDF5_PLUGIN_PATH at that filter, or write the file again with gzip."
            )
        return open_hdf5(self.path)

    def check_unchanged(self) -> None:
        super().check_unchanged()
        for file in self.linked:
            file.check_unchanged()
        for folder in self._working_folders:
            if folder != Path.cwd():
                raise InputError(
                    f"{self.path} keeps values in other files, which HDF5 finds only from {folder}. Make that the "
                    "working directory, or write the data into one file."
                )
