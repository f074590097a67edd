"""From counts on disk to 50 PCs, on worker processes against as many threads. The cluster's start and end count."""

import tempfile
from hashlib import sha256
from pathlib import Path

from harness import contender

from ._recipes import CORES, scdimred_pcs

CELLS = 1_000_000


def timed(cluster, data, clock):
    import numpy as np

    from scdimred.pipeline.config.compute import Compute

    with (
        tempfile.TemporaryDirectory() as folder,
        clock("file to PCs"),
        Compute(cluster=cluster, workers=CORES).apply(Path(folder)),
    ):
        adata = scdimred_pcs(data)
    return {"digest": int(sha256(np.asarray(adata.obsm["X_pca"]).tobytes()).hexdigest()[:3], 16)}


# No warm-up, since workers cannot have one: both pay for their imports. Run once before, to compile the kernels.
@contender("threads", warm_up=False)
def threads(data, clock):
    return timed("threads", data, clock)


@contender("processes", warm_up=False)
def processes(data, clock):
    return timed("local", data, clock)
