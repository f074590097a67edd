"""From a file to the F statistic of every gene."""

from harness import contender

STAGE = "file to scores"


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    with clock(STAGE):
        sd.tl.rank_features(adata := sd.read(data), "cell_type", "f_test")
    return {"largest F": adata.var["f_test"].max()}


@contender("scikit-learn")
def scikit_learn(data, clock):
    import anndata as ad
    import numpy as np
    from sklearn.feature_selection import f_classif

    with clock(STAGE):
        adata = ad.read_zarr(data) if data.is_dir() else ad.read_h5ad(data)
        scores, _ = f_classif(adata.X, adata.obs["cell_type"].cat.codes.to_numpy())
    return {"largest F": np.nanmax(scores)}
