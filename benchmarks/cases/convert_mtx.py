"""From a gzipped 10x Matrix Market folder to a zarr store."""

import gzip
import tempfile

from harness import SCANPY, contender

STAGE = "convert"
CELLS = 100_000


def prepare(data, work):
    """As Cell Ranger writes it: genes × cells, cell by cell."""
    import io

    import anndata as ad
    import scipy.io

    if not (folder := work / f"{data.stem}-mtx").exists():
        (partial := folder.with_suffix(".partial")).mkdir(exist_ok=True)
        adata = ad.read_h5ad(data)
        with gzip.open(partial / "barcodes.tsv.gz", "wt") as file:
            file.writelines(f"{name}\n" for name in adata.obs_names)
        with gzip.open(partial / "features.tsv.gz", "wt") as file:
            file.writelines(f"ID{j}\t{name}\tGene Expression\n" for j, name in enumerate(adata.var_names))
        with gzip.open(partial / "matrix.mtx.gz", "wb", compresslevel=4) as file:
            file.write(b"%%MatrixMarket matrix coordinate integer general\n")
            file.write(f"{adata.n_vars} {adata.n_obs} {adata.X.nnz}\n".encode())
            for start in range(0, adata.n_obs, 5000):
                part = adata.X[start : start + 5000].astype("i4").tocoo()
                entries = type(part)((part.data, (part.col, part.row + start)), adata.shape[::-1])
                scipy.io.mmwrite(text := io.BytesIO(), entries, symmetry="general")
                file.write(text.getvalue().split(b"\n", 3)[3])  # without its own header
        partial.rename(folder)
    return folder


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    with tempfile.TemporaryDirectory(dir=data.parent) as out, clock(STAGE):
        sd.convert(data, f"{out}/store.zarr")


@contender("scanpy", SCANPY)
def scanpy(data, clock):
    import scanpy as sc

    with tempfile.TemporaryDirectory(dir=data.parent) as out, clock(STAGE):
        sc.read_10x_mtx(data).write_zarr(f"{out}/store.zarr")
