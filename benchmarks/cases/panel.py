"""From counts on disk to a 300-gene panel within 2 GB, beside the same cells' run to 50 PCs."""

from harness import contender

from ._recipes import logged, scdimred_pcs

CELLS, TYPES = 1_000_000, 100
STAGE = "file to result"


def _labels(types):
    """Fewer types than TYPES are cut into that many parts, which is the hardest case: no genes tell those apart."""
    return (
        types
        if types.nunique() >= TYPES
        else types.cat.codes.rank(method="first").sub(1).astype(int) * TYPES // len(types)
    )


def _panel(data, clock, held_out):
    import scdimred as sd

    with clock(STAGE), sd.settings.override(memory="2GB"):
        adata = logged(sd, sd.read(data))
        sd.tl.select_features(adata, _labels(adata.obs["cell_type"]), n_features=300, held_out=held_out)
    record = adata.uns["select_features"]
    return {name: record[name] for name in ("held_out_score", "n_candidates") if name in record}


@contender("panel")
def panel(data, clock):
    return _panel(data, clock, held_out=False)


@contender("panel-with-held-out-score")
def scored_panel(data, clock):
    return _panel(data, clock, held_out=True)


@contender("pca")
def pca(data, clock):
    with clock(STAGE):
        scdimred_pcs(data)
