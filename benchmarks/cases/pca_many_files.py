"""From 200 small h5ad files to 50 PCs."""

from harness import SCANPY, contender

from ._inputs import many_files
from ._recipes import BRISC, brisc_pcs, scanpy_pcs, scdimred_pcs

STAGE = "files to PCs"
prepare = many_files


@contender("scdimred")
def ours(data, clock):
    with clock(STAGE):
        scdimred_pcs(data / "*.h5ad")


@contender("brisc", BRISC)
def brisc(data, clock):
    from brisc import SingleCell, concat_obs

    with clock(STAGE):
        brisc_pcs(concat_obs([SingleCell(path) for path in sorted(data.glob("*.h5ad"))], flexible=True))


@contender("scanpy", SCANPY)
def scanpy(data, clock):
    import anndata as ad

    with clock(STAGE):
        scanpy_pcs(ad.concat([ad.read_h5ad(path) for path in sorted(data.glob("*.h5ad"))], label="sample"))
