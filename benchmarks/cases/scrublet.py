"""From counts on disk to doublet scores, batch by batch."""

from harness import SCANPY, contender

from ._recipes import CREST

STAGE = "file to doublets"


@contender("scdimred")
def ours(data, clock):
    import scdimred as sd

    with clock(STAGE):
        sd.pp.scrublet(sd.read(data), batch_key="batch")


@contender("scanpy", SCANPY)
def scanpy(data, clock):
    import scanpy as sc

    with clock(STAGE):
        sc.pp.scrublet(sc.read_h5ad(data), batch_key="batch")


@contender("crest-sc", (*CREST, "scipy"))
def crest(data, clock):
    import crest

    with clock(STAGE):
        crest.pp.scrublet(crest.read_h5ad(data), batch_key="batch")
