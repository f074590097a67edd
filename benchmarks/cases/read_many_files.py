"""Opening many small h5ad files, with our reader of HDF5 strings and with h5py's."""

import sys

from harness import contender

from ._inputs import many_files

STAGE = "read"
prepare = many_files


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    with clock(STAGE):
        sd.read(data / "*.h5ad")


@contender("h5py")
def library(data, clock):
    from scdimred.io.storage import hdf5_strings

    hdf5_strings.FEWEST_STRINGS = sys.maxsize
    ours(data, clock)
