"""Reading a CSV table of genes × cells. The libraries only parse it into a sparse matrix, which favours them."""

from harness import contender

STAGE = "read"
CELLS = 3000


def prepare(data, work):
    import anndata as ad
    import numpy as np

    if not (table := work / f"{data.stem}.csv").exists():
        adata = ad.read_h5ad(data, backed="r")[:CELLS].to_memory()
        counts = adata.X.T.tocsr().astype("i4")
        texts = np.arange(counts.max() + 1).astype(str).astype(object)
        with (partial := table.with_suffix(".partial")).open("w") as file:
            print("gene", *adata.obs_names, sep=",", file=file)
            for gene, row in zip(adata.var_names, counts, strict=True):
                print(gene, ",".join(texts[row.toarray()[0]]), sep=",", file=file)
        partial.rename(table)
    return table


def stacked(pieces):
    import scipy.sparse as sp

    return sp.vstack([sp.csr_matrix(piece) for piece in pieces]).T.tocsr()


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    with clock(STAGE):
        sd.read(data)


@contender("numpy")
def loadtxt(data, clock):
    import numpy as np

    with clock(STAGE), data.open() as file:
        options = {"delimiter": ",", "quotechar": '"', "usecols": range(1, file.readline().count(",") + 1)}
        stacked(np.loadtxt(lines, "f4", **options) for lines in iter(lambda: file.readlines(2**23), []))


@contender("pandas")
def read_csv(data, clock):
    import pandas as pd

    with clock(STAGE):
        stacked(chunk.to_numpy("f4") for chunk in pd.read_csv(data, index_col=0, chunksize=1500, na_filter=False))
