"""A whole script on a few thousand cells, imports and all. With an empty kernel cache too: the first call ever."""

import os
import tempfile

from harness import SCANPY, contender

from ._recipes import scanpy_pcs, scdimred_pcs

CELLS = 3000


@contender("scdimred", warm_up=False)
def ours(data, clock):
    scdimred_pcs(data)


@contender("scdimred-first-call", warm_up=False)
def ours_uncompiled(data, clock):
    with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:
        scdimred_pcs(data)


@contender("scanpy", SCANPY, warm_up=False)
def scanpy(data, clock):
    import scanpy as sc

    scanpy_pcs(sc.read_h5ad(data))
