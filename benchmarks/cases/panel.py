"""From counts on disk to a 50-gene panel with its held-out score, beside the same cells' run to 50 PCs."""

from harness import contender

from ._recipes import logged, scdimred_pcs

CELLS = 1_000_000
STAGE = "file to result"


def _panel(adata, **options):
    import scdimred as sd

    sd.tl.select_features(adata, "cell_type", n_features=50, **options)
    return {name: adata.uns["select_features"][name] for name in ("held_out_score", "n_candidates")}


@contender("panel-from-2000-variable-genes")
def from_variable_genes(data, clock):
    import scdimred as sd

    with clock(STAGE):
        sd.pp.highly_variable_genes(adata := logged(sd, sd.read(data)), n_top_genes=2000)
        return _panel(adata, candidates="highly_variable")


@contender("panel-from-2000-ranked-genes")
def from_ranked_genes(data, clock):
    import scdimred as sd

    with clock(STAGE):
        return _panel(logged(sd, sd.read(data)), max_candidates=2000)


@contender("pca")
def pca(data, clock):
    with clock(STAGE):
        scdimred_pcs(data)
