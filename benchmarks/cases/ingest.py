"""From counts on disk to labels and places on the UMAP of a reference. Making the reference is not timed."""

from harness import SCANPY, contender

from ._recipes import CREST, crest_pcs, scanpy_pcs, scdimred_pcs

STAGE, REFERENCE_CELLS = "file to labels", 20_000


def prepare(data, work):
    """A link to the data, with the reference's counts beside it."""
    import scdimred as sd

    if not (link := work / f"{data.stem}-query{data.suffix}").exists():
        adata = sd.read(data)
        sd.write(adata[:: max(adata.n_obs // REFERENCE_CELLS, 1)], link.with_suffix(".reference.h5ad"), overwrite=True)
        link.symlink_to(data)
    return link


def accuracy(true, predicted):
    return {"accuracy": (true.to_numpy(object) == predicted.to_numpy(object)).mean()}


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    reference = scdimred_pcs(data.with_suffix(".reference.h5ad"))
    sd.pp.neighbors(reference)
    sd.tl.umap(reference)
    with clock(STAGE):
        sd.tl.ingest(adata := sd.read(data), reference, obs="cell_type")
    return accuracy(adata.obs["cell_type_original"], adata.obs["cell_type"])


@contender("scanpy", SCANPY)
def scanpy(data, clock):
    """Spared the UMAP, on which its ingest fails with the current umap-learn."""
    import scanpy as sc

    reference = scanpy_pcs(sc.read_h5ad(data.with_suffix(".reference.h5ad")))
    sc.pp.neighbors(reference)
    with clock(STAGE):
        adata = sc.read_h5ad(data)
        sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)
        adata, true = adata[:, reference.var_names].copy(), adata.obs["cell_type"]
        sc.pp.scale(adata, max_value=10)
        sc.tl.ingest(adata, reference, obs="cell_type", embedding_method="pca")
    return accuracy(true, adata.obs["cell_type"])


@contender("crest-sc", CREST)
def crest(data, clock):
    import crest

    crest.pp.neighbors(reference := crest_pcs(data.with_suffix(".reference.h5ad")))
    crest.tl.umap(reference)
    with clock(STAGE):
        crest.pp.normalize_total(frame := crest.read_h5ad(data), target_sum=1e4)
        crest.pp.log1p(frame)
        crest.tl.ingest(frame, reference, obs="cell_type")
