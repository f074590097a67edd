"""From a gzip-compressed h5ad to 50 PCs, with the contenders of `pca`."""

from . import pca  # noqa: F401  (registers them)


def prepare(data, work):
    import anndata as ad

    if not (path := work / f"{data.stem}-gzip.h5ad").exists():
        ad.read_h5ad(data).write_h5ad(partial := path.with_suffix(".partial"), compression="gzip")
        partial.rename(path)
    return path
