"""Forward selection of 10 genes from 500 candidates on 5,000 cells, with the same model, folds and cores."""

from harness import contender

from ._recipes import CORES

CELLS, CANDIDATES, SIZE = 5000, 500, 10
STAGE = "select"


def prepare(data, work):
    import scdimred as sd

    path = work / f"{data.stem}-candidates.h5ad"
    if not path.exists():
        adata = sd.read(data)[:CELLS].copy()
        sd.pp.normalize_total(adata, target_sum=1e4)
        sd.pp.log1p(adata)
        sd.pp.highly_variable_genes(adata, n_top_genes=CANDIDATES, subset=True)
        sd.write(adata, path)
    return path


def _ours(data, clock, held_out):
    import anndata as ad

    import scdimred as sd

    adata = ad.read_h5ad(data)
    with clock(STAGE):
        sd.tl.select_features(adata, "cell_type", "forward", n_features=SIZE, held_out=held_out)
    return {"sum of gene positions": adata.var["selected"].to_numpy().nonzero()[0].sum()}


@contender("scdimred")
def ours(data, clock):
    return _ours(data, clock, held_out=True)


@contender("scdimred-without-held-out-score")
def ours_unscored(data, clock):
    return _ours(data, clock, held_out=False)


@contender("scikit-learn", warm_up=False)
def scikit_learn(data, clock):
    import anndata as ad
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.feature_selection import SequentialFeatureSelector
    from sklearn.model_selection import StratifiedKFold

    adata = ad.read_h5ad(data)
    values, labels = adata.X.toarray(), adata.obs["cell_type"].cat.codes.to_numpy()
    selector = SequentialFeatureSelector(
        LinearDiscriminantAnalysis(),
        n_features_to_select=SIZE,
        scoring="balanced_accuracy",
        cv=StratifiedKFold(5, shuffle=True, random_state=0),
        n_jobs=CORES,
    )
    with clock(STAGE):
        selector.fit(values, labels)
    return {"sum of gene positions": selector.get_support(indices=True).sum()}
