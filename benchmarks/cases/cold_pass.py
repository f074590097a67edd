"""One pass over an input that is not in the page cache, beside its reading alone and its computing alone."""

import os
from concurrent.futures import ThreadPoolExecutor

from harness import contender
from run import set_cache

CELLS, FORMAT = 2_500_000, "zarr"
PIECE_BYTES, READERS = 2**23, 8


def _read(piece):
    file, start = piece
    with file.open("rb", buffering=0) as opened:
        os.pread(opened.fileno(), PIECE_BYTES, start)


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    files = [file for file in (data, *(data / "X").rglob("*")) if file.is_file()]
    pieces = [(file, start) for file in files for start in range(0, file.stat().st_size, PIECE_BYTES)]
    set_cache(data, cold=True)
    with clock("reading alone"), ThreadPoolExecutor(READERS) as pool:
        list(pool.map(_read, pieces))
    for stage, cold in (("computing alone", False), ("both", True)):
        adata = sd.read(data)
        set_cache(data, cold)
        with clock(stage):
            sd.pp.calculate_qc_metrics(adata, percent_top=None)
    return {"ratio": clock.seconds["both"] / max(clock.seconds["reading alone"], clock.seconds["computing alone"])}
