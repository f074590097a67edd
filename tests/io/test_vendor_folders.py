"""The output folder of each pipeline, with its real file names and headings, gives each cell once and only genes."""

import gzip
import io
import shutil

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from support import dense

import scdimred as sd
from scdimred.adapter.lazy.origin import origin_of
from scdimred.files.info import describe

GENES = ["ACTB", "CD3D", "LYZ"]
IDS = ["ENSG00000075624", "ENSG00000167286", "ENSG00000090382"]
BARCODES = ["AAACCCGGTT", "ACCCGGGTTA", "CCGGGTTTAA", "GGGTTTAACC", "TTTAACCGGA", "TTTTACCGGA"]
RAW = np.array([[5, 0, 2], [7, 3, 0], [4, 1, 9], [0, 6, 1], [1, 0, 0], [0, 0, 1]])
CELLS, OTHER = RAW[:4], RAW[:4, ::-1] + 1  # the called cells, and those of another sample with the same barcodes


def put(path, content=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def lines(rows, separator=","):
    return "".join((row if isinstance(row, str) else separator.join(map(str, row))) + "\n" for row in rows)


def mtx(path, values):
    scipy.io.mmwrite(buffer := io.BytesIO(), sp.coo_matrix(values), symmetry="general")
    return put(path, buffer.getvalue())


def features(others=()):
    return [*((*gene, "Gene Expression") for gene in zip(IDS, GENES, strict=True)), *((x, x, y) for x, y in others)]


def padded(values, n_columns):
    return np.c_[values, np.full((len(values), n_columns), 50)]


def mex(folder, values, cells=BARCODES, others=(), suffix=".gz"):
    mtx(folder / f"matrix.mtx{suffix}", padded(values, len(others)).T)
    put(folder / f"barcodes.tsv{suffix}", lines(cells[: len(values)]))
    put(folder / f"features.tsv{suffix}", lines(features(others), "\t"))
    return folder


def h5(path, values, cells=BARCODES, others=()):
    matrix = sp.csr_matrix(padded(values, len(others)))
    with h5py.File(put(path), "w") as file:
        for key in ("data", "indices", "indptr"):
            file[f"matrix/{key}"] = getattr(matrix, key)
        file["matrix/shape"], file["matrix/barcodes"] = matrix.shape[::-1], np.array(cells[: len(values)], "S")
        for key, column in zip(("id", "name", "feature_type"), zip(*features(others), strict=True), strict=True):
            file[f"matrix/features/{key}"] = np.array(column, "S")


def other_h5(path):
    with h5py.File(put(path), "w") as file:
        file["count"] = [1, 2]


def h5ad(path, values, cells=BARCODES):
    obs, var = pd.DataFrame(index=cells[: len(values)]), pd.DataFrame(index=GENES)
    ad.AnnData(sp.csr_matrix(values.astype("f4")), obs, var).write_h5ad(put(path))


def packed(path, folder, kind="zip"):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(shutil.make_archive(folder, kind, folder), path)
    shutil.rmtree(folder)


def stages(folder, values=CELLS, prefix="", kind="bc"):
    """The raw and filtered matrices of 10x, each in both formats, and the clusters."""
    for stage, each in (("raw", np.r_[values, RAW[4:]]), ("filtered", values)):
        h5(folder / f"{prefix}{stage}_feature_{kind}_matrix.h5", each)
        mex(folder / f"{prefix}{stage}_feature_{kind}_matrix", each)
    put(folder / "analysis/clustering/gene_expression_graphclust/clusters.csv", "Barcode,Cluster\nAAAC,1\n")


def check(source, values=CELLS, cells=BARCODES[:4], **arguments):
    adata = sd.read(source, **arguments)
    assert list(adata.var_names) == GENES
    assert dense(adata.X).tolist() == values.tolist()
    assert cells is None or list(adata.obs_names) == cells
    return adata


def count_run(folder, values=CELLS):
    stages(folder / "outs", values)
    other_h5(folder / "outs/molecule_info.h5")
    put(folder / "outs/metrics_summary.csv", "Estimated Number of Cells\n4\n")
    mex(folder / "SC_RNA_COUNTER_CS/fork0/files/matrix", RAW)


def test_cell_ranger_runs_that_share_barcodes_are_different_samples(tmp_path):
    count_run(tmp_path / "a")
    count_run(tmp_path / "b", OTHER)
    check(tmp_path / "a")
    assert list(check(tmp_path, np.r_[CELLS, OTHER], None).obs["sample"]) == list("aaaabbbb")


def test_cell_ranger_aggr(tmp_path):
    for name, values in (("a", CELLS), ("b", OTHER)):
        count_run(tmp_path / name, values)
    thinned, cells = np.r_[CELLS, OTHER] // 2, [f"{each}-{n}" for n in (1, 2) for each in BARCODES[:4]]
    h5(tmp_path / "both/outs/count/filtered_feature_bc_matrix.h5", thinned, cells)
    put(tmp_path / "both/outs/aggregation.csv", "sample_id,molecule_h5\na,a/outs/molecule_info.h5\n")
    check(tmp_path / "both", thinned, cells)
    with pytest.raises(sd.InputError, match=r"both/outs.*same cells"):
        sd.read(tmp_path)


@pytest.mark.parametrize("level", ["count", "."])
def test_cell_ranger_multi(level, tmp_path):
    h5(tmp_path / "outs/multi/count/raw_feature_bc_matrix.h5", RAW)
    put(tmp_path / "outs/config.csv", "[gene-expression]\n")
    stages(tmp_path / "outs/per_sample_outs/a" / level, CELLS, "sample_")
    stages(tmp_path / "outs/per_sample_outs/b" / level, OTHER, "sample_")
    assert list(check(tmp_path, np.r_[CELLS, OTHER], None).obs["sample"]) == list("aaaabbbb")


@pytest.mark.parametrize("prefix", ["", "V1_Lymph_Node_"])
def test_visium(prefix, tmp_path):
    stages(tmp_path, prefix=prefix)
    positions = "barcode,in_tissue,array_row,array_col,pxl_row_in_fullres,pxl_col_in_fullres\nAAAC,1,0,0,9,9\n"
    packed(tmp_path / f"{prefix}spatial.tar.gz", put(tmp_path / "s/tissue_positions.csv", positions).parent, "gztar")
    h5(tmp_path / f"{prefix}raw_probe_bc_matrix.h5", RAW)
    other_h5(tmp_path / f"{prefix}molecule_info.h5")
    check(tmp_path)


def test_visium_hd_asks_which_bins(tmp_path):
    for size in (2, 8, 16):
        stages(tmp_path / f"outs/binned_outputs/square_{size:03}um", CELLS * size)
    other_h5(tmp_path / "outs/feature_slice.h5")
    for folder in (tmp_path, tmp_path / "outs/binned_outputs"):
        with pytest.raises(sd.InputError, match=r"square_002um.*square_008um.*square_016um"):
            sd.read(folder)
    check(tmp_path / "outs/binned_outputs/square_008um", CELLS * 8)
    assert sd.read(sorted((tmp_path / "outs/binned_outputs").iterdir())).n_obs == 12
    stages(tmp_path / "outs/segmented_outputs", kind="cell")
    check(tmp_path / "outs/segmented_outputs")
    for size in (2, 16):
        shutil.rmtree(tmp_path / f"outs/binned_outputs/square_{size:03}um")
    with pytest.raises(sd.InputError, match=r"square_008um.*segmented_outputs"):
        sd.read(tmp_path)


def test_one_bin_size_of_two_slides(tmp_path):
    for name, values in (("a", CELLS), ("b", OTHER)):
        stages(tmp_path / name / "binned_outputs/square_008um", values)
    assert list(check(tmp_path, np.r_[CELLS, OTHER], None).obs["sample"]) == list("aaaabbbb")


@pytest.mark.parametrize("prefix", ["", "GSM1_lung_"])
def test_xenium(prefix, tmp_path):
    cells = ["aaaadpbp-1", "aaaaficg-1", "aaabbaka-1", "aaabbjoo-1"]
    others = [("NegControlProbe_00042", "Negative Control Probe"), ("UnassignedCodeword_0001", "Unassigned Codeword")]
    h5(tmp_path / f"{prefix}cell_feature_matrix.h5", CELLS, cells, others)
    packed(tmp_path / f"{prefix}cell_feature_matrix.tar.gz", mex(tmp_path / "m", CELLS, cells, others), "gztar")
    for name in ("cells", "transcripts", "analysis", "cell_feature_matrix"):
        packed(tmp_path / f"{prefix}{name}.zarr.zip", put(tmp_path / "z/.zgroup", '{"zarr_format": 2}').parent)
    table = lines(["cell_id,x_centroid,y_centroid,cell_area", *(f"{each},1.5,2.5,40.1" for each in cells)])
    summary = put(tmp_path / f"{prefix}cells.csv.gz", table)
    assert list(check(tmp_path, cells=cells, obs=summary).obs["x_centroid"]) == [1.5] * 4
    check(tmp_path / f"{prefix}cell_feature_matrix.tar.gz", cells=cells)
    with pytest.raises(sd.InputError, match="no matrix"):
        sd.read(summary)


WELLS = ["01_01_05", "01_02_77", "02_10_03", "02_11_40", "02_50_50", "02_96_96"]


def parse_run(folder, values, whole="all-sample", suffix=""):
    for sample, rows in ((whole, slice(4)), ("lung", slice(2)), ("liver", slice(2, 4))):
        for stage, times in (("DGE_filtered", 1), ("DGE_unfiltered", 2)):
            mtx(folder / sample / stage / "count_matrix.mtx", values[rows] * times)
            genes = ["gene_id,gene_name,genome", *zip(IDS, GENES, ["hg38"] * 3, strict=True)]
            put(folder / sample / stage / "all_genes.csv", lines(genes))
            cells = [(well + suffix, "lung" if well < "02" else "liver", "hg38", 3) for well in WELLS[rows]]
            put(folder / sample / stage / "cell_metadata.csv", lines(["bc_wells,sample,species,gene_count", *cells]))
        h5ad(folder / sample / "DGE_filtered/anndata.h5ad", np.log1p(values[rows]), WELLS[rows])
        put(folder / sample / "report/analysis_summary.csv", "statistic,value\nnumber_of_cells,4\n")
    put(folder / "process/tscp_assignment.csv.gz", "bc_wells,genome,gene\n")


@pytest.mark.parametrize("whole", ["all-sample", "all-well"])
def test_parse(whole, tmp_path):
    parse_run(tmp_path / "sub1", CELLS, whole)
    assert list(check(tmp_path / "sub1", cells=WELLS[:4]).obs["sample"]) == ["lung", "lung", "liver", "liver"]
    parse_run(tmp_path / "sub2", OTHER, whole)
    check(tmp_path, np.r_[CELLS, OTHER], None)
    parse_run(tmp_path / "together", CELLS, whole, "__s1")
    with pytest.raises(sd.InputError, match="same cells"):
        sd.read(tmp_path)


INDICES = ["731204", "18873", "402119", "9", "55", "100200"]
BD_HEAD = [
    "####################",
    "## BD Targeted Multiplex Rhapsody Analysis Pipeline Version 1.9",
    "####################",
]


def bd_table(path, values):
    rows = [(index, *row, 900) for index, row in zip(INDICES, values, strict=False)]
    return put(path, lines([*BD_HEAD, ("Cell_Index", *GENES, "CD4:SK3|CD4|AHS0032|pAbO"), *rows]))


@pytest.mark.parametrize("prefix", ["run", "Combined_run"])
def test_bd_rhapsody_tables(prefix, tmp_path):
    for name, values in (("RSEC_Mols", CELLS), ("RSEC_Reads", CELLS * 9), ("DBEC_Mols", CELLS // 2)):
        bd_table(tmp_path / f"{prefix}_{name}PerCell.csv", values)
        bd_table(tmp_path / f"run_{name}PerCell_Unfiltered.csv.gz", RAW)
    bd_table(tmp_path / "run_SampleTag01_hs/run_SampleTag01_hs_RSEC_MolsPerCell.csv", CELLS[:2])
    put(tmp_path / "run_Metrics_Summary.csv", lines([*BD_HEAD, "Total_Reads_in_FASTQ,Library", "10,run"]))
    calls = [*BD_HEAD, "Cell_Index,Sample_Tag,Sample_Name", *(f"{each},SampleTag01_hs,lung" for each in INDICES[:4])]
    adata = check(tmp_path, cells=INDICES[:4], obs=put(tmp_path / "run_Sample_Tag_Calls.csv", lines(calls)))
    assert list(adata.obs["Sample_Name"]) == ["lung"] * 4
    assert dense(sd.read(tmp_path, feature_types="Antibody Capture").X).tolist() == [[900]] * 4
    rows = [(INDICES[i], GENES[j], 9 * n, n + 1, n) for (i, j), n in np.ndenumerate(CELLS)]
    header = ("Cell_Index", "Gene", "RSEC_Reads", "Raw_Molecules", "RSEC_Adjusted_Molecules")
    check(put(tmp_path / "run_Expression_Data.st", lines([*BD_HEAD, header, *rows], "\t")), cells=INDICES[:4])


def test_bd_rhapsody_archives(tmp_path):
    for name, values in (
        ("RSEC_MolsPerCell_MEX", CELLS),
        ("DBEC_MolsPerCell_MEX", CELLS // 2),
        ("RSEC_MolsPerCell_Unfiltered_MEX", RAW),
        ("SampleTag01_hs", CELLS[:2]),
    ):
        packed(tmp_path / f"run_{name}.zip", mex(tmp_path / "m", values, INDICES, [("CD4|pAbO", "Antibody Capture")]))
    h5ad(tmp_path / "run.h5ad", CELLS, INDICES)
    put(tmp_path / "run_Seurat.rds")
    check(tmp_path, cells=INDICES[:4])


@pytest.mark.parametrize("controls", [("NegPrb1", "NegPrb23"), ("Negative1", "SystemControl107")])
def test_cosmx(controls, tmp_path):
    places = [(1, 1), (1, 2), (2, 1), (2, 2)]
    rows = [(*place, *row) for place, row in zip(places, padded(CELLS, 2), strict=True)]
    rows = [(1, 0, *[999] * 5), *rows[:2], (2, 0, *[999] * 5), *rows[2:]]
    put(tmp_path / "Lung5_exprMat_file.csv", lines([("fov", "cell_ID", *GENES, *controls), *rows]))
    put(tmp_path / "Lung5_fov_positions_file.csv", "fov,x_global_px,y_global_px\n1,0,0\n2,5472,0\n")
    put(tmp_path / "Lung5_tx_file.csv", "fov,cell_ID,x_global_px,y_global_px,z,target\n1,0,1.5,2.5,1,ACTB\n")
    about = ["fov,cell_ID,Area,CenterX_global_px", *((*place, 100 + n, 7.5) for n, place in enumerate(places))]
    about = put(tmp_path / "Lung5_metadata_file.csv", lines([about[0], *about[:0:-1]]))
    adata = check(tmp_path, cells=["1_1", "2_1", "1_2", "2_2"], obs=about)
    assert adata.obs[["fov", "Area"]].to_numpy().tolist() == [[1, 100], [1, 101], [2, 102], [2, 103]]
    assert sd.read(tmp_path, feature_types="all").n_vars == 5


@pytest.mark.parametrize("corner", ["cell", ""])
def test_merscope(corner, tmp_path):
    cells = [f"148604280001210000{n}" for n in range(4)] if corner else list("0123")
    for region, values in (("region_0", CELLS), ("region_1", OTHER)):
        rows = [(cell, *row) for cell, row in zip(cells, padded(values, 2).astype(float), strict=True)]
        put(tmp_path / region / "cell_by_gene.csv", lines([(corner, *GENES, "Blank-0", "Blank-12"), *rows]))
        put(tmp_path / region / "cell_metadata.csv", f"EntityID,fov,volume,center_x,center_y\n{cells[0]},0,5.5,1,2\n")
        put(tmp_path / region / "detected_transcripts.csv", ",barcode_id,global_x,global_y,gene\n0,1,2.5,3.5,ACTB\n")
        other_h5(tmp_path / region / "cell_boundaries/feature_data_0.hdf5")
        h5ad(tmp_path / region / f"run_{region}.h5ad", values, cells)
    check(tmp_path / "region_0", cells=cells)
    assert set(check(tmp_path, np.r_[CELLS, OTHER], None).obs["sample"]) == {"region_0", "region_1"}
    for method in ("cellpose", "watershed"):
        put(tmp_path / f"both/{method}_cell_by_gene.csv", (tmp_path / "region_0/cell_by_gene.csv").read_text())
    with pytest.raises(sd.InputError, match=r"cellpose.*watershed"):
        sd.read(tmp_path / "both")


@pytest.mark.parametrize("with_h5ad", [False, True])
@pytest.mark.parametrize("parts", [[""], [".total", ".mature", ".nascent", ".cell"], [".mature", ".nascent"]])
def test_kb(parts, with_h5ad, tmp_path):
    for stage, values in (("counts_unfiltered", RAW), ("counts_filtered", CELLS)):
        for part in parts:
            mtx(tmp_path / stage / f"cells_x_genes{part}.mtx", values if part in ("", ".total") else values // 2)
        for name, items in (("barcodes", BARCODES[: len(values)]), ("genes", IDS), ("genes.names", GENES)):
            put(tmp_path / stage / f"cells_x_genes.{name}.txt", lines(items))
        mex(tmp_path / stage / "cellranger", values)
        if with_h5ad:
            h5ad(tmp_path / stage / "adata.h5ad", values)
    put(tmp_path / "transcripts.txt", "ENST00000000001\n")
    if with_h5ad or parts[0] != ".mature":
        check(tmp_path)
    else:
        with pytest.raises(sd.InputError, match=r"mature.*nascent.*Name the one"):
            sd.read(tmp_path)


def alevin_run(folder, values, ids):
    mtx(folder / "af_quant/alevin/quants_mat.mtx", values.astype(float))
    put(folder / "af_quant/alevin/quants_mat_rows.txt", lines(BARCODES[: len(values)]))
    put(folder / "af_quant/alevin/quants_mat_cols.txt", lines(ids))
    put(folder / "af_quant/gene_id_to_name.tsv", lines(list(zip(IDS, GENES, strict=True))[::-1], "\t"))
    put(folder / "af_quant/featureDump.txt", "CB\tCorrectedReads\tMappedReads\nAAACCCGGTT\t9\t8\n")
    h5ad(folder / "af_quant/alevin/quants.h5ad", CELLS)


def test_alevin_fry(tmp_path):
    alevin_run(tmp_path, CELLS[:3], IDS)
    assert list(check(tmp_path, CELLS[:3], BARCODES[:3]).var["gene_ids"]) == IDS


def test_alevin_fry_in_usa_mode(tmp_path):
    parts = {"spliced": CELLS, "unspliced": OTHER, "ambiguous": CELLS // 3}
    for sample, times in (("a", 1), ("b", 2)):
        ids = [gene + part for part in ("", "-U", "-A") for gene in IDS]
        alevin_run(tmp_path / "runs" / sample, np.hstack(list(parts.values())) * times, ids)
    total = sum(parts.values())
    sd.write(check(tmp_path / "runs/a", total), tmp_path / "a.zarr")
    both = check(tmp_path / "runs", np.r_[total, 2 * total], None)
    assert list(both.obs["sample"]) == list("aaaabbbb")
    for name, values in parts.items():
        check(tmp_path / "a.zarr", values, layer=name)
        assert dense(both.layers[name]).tolist() == np.r_[values, 2 * values].tolist()
    assert "4 cells or samples × 3 genes" in describe(tmp_path / "runs/a")


def test_starsolo(tmp_path):
    for feature, times in (("Gene", 1), ("GeneFull", 2)):
        mex(tmp_path / "lung_Solo.out" / feature / "filtered", CELLS * times, suffix="")
        raw = mex(tmp_path / "lung_Solo.out" / feature / "raw", RAW * times, suffix="")
        mtx(raw / "UniqueAndMult-EM.mtx", RAW.T * 1.5)
    for part in ("spliced", "unspliced", "ambiguous"):
        mtx(tmp_path / f"lung_Solo.out/Velocyto/filtered/{part}.mtx", CELLS.T)
    put(tmp_path / "lung_SJ.out.tab", "chr1\t5\t9\n")
    check(tmp_path)
    check(raw, RAW * 2, BARCODES)


def cellbender_run(folder, name, values):
    h5(folder / f"{name}.h5", np.r_[values, RAW[4:] * 0])
    h5(folder / f"{name}_filtered.h5", values)
    other_h5(folder / f"{name}_posterior.h5")
    put(folder / f"{name}_cell_barcodes.csv", lines(BARCODES[:4]))
    put(folder / f"{name}_metrics.csv", "total_raw_counts,40\n")
    packed(folder / "ckpt.tar.gz", put(folder / "c/model.torch").parent, "gztar")


def test_cellbender(tmp_path):
    cellbender_run(tmp_path / "a/clean", "output", CELLS)
    h5(tmp_path / "a/clean/raw_feature_bc_matrix.h5", RAW + 1)
    check(tmp_path / "a")
    count_run(tmp_path / "a/counted", CELLS + 1)
    with pytest.raises(sd.InputError, match="same cells"):
        sd.read(tmp_path / "a")
    for name, values in (("x", CELLS), ("y", OTHER)):
        cellbender_run(tmp_path / "b", name, values)
    check(tmp_path / "b", np.r_[CELLS, OTHER], None)
    for rate, values in (("0.01", CELLS), ("0.05", CELLS // 2)):
        cellbender_run(tmp_path / "c", f"out_FPR_{rate}", values)
    with pytest.raises(sd.InputError, match=r"FPR_0\.01_filtered.*FPR_0\.05_filtered"):
        sd.read(tmp_path / "c")


@pytest.mark.parametrize("archived", [False, True])
def test_the_same_cells_under_any_names_are_refused_unless_listed(archived, tmp_path):
    h5(tmp_path / "data/lung.h5", CELLS)
    mex(tmp_path / "data/liver", OTHER)
    h5ad(tmp_path / "data/study.h5ad", np.r_[CELLS, OTHER], [f"{n}_{each}" for n in "xy" for each in BARCODES[:4]])
    with pytest.raises(sd.InputError, match=r"lung\.h5 and .*study\.h5ad hold the same cells"):
        sd.read(shutil.make_archive(tmp_path / "all", "tar", tmp_path / "data") if archived else tmp_path / "data")
    listed = sd.read([tmp_path / "data/lung.h5", tmp_path / "data/study.h5ad"])
    sheet = put(tmp_path / "sheet.csv", "path\ndata/lung.h5\ndata/study.h5ad\n")
    assert listed.n_obs == sd.read(sheet).n_obs == sd.read(origin_of(listed).source).n_obs == 12


@pytest.mark.parametrize("names", ["filtered_{}.h5 raw_{}.h5", "{}_filtered_counts.h5 {}_raw_counts.h5"])
def test_raw_and_filtered_anywhere_in_a_name(names, tmp_path):
    for sample, values in (("a", CELLS), ("b", OTHER)):
        for name, each in zip(names.split(), (values, np.r_[values, RAW[4:]]), strict=True):
            h5(tmp_path / name.format(sample), each)
    check(tmp_path, np.r_[CELLS, OTHER], None)


def test_counts_beside_their_normalised_copy(tmp_path):
    for name, values in (("counts", CELLS), ("tpm", CELLS / 7)):
        pd.DataFrame(values, ["a", "b", "c", "d"], GENES).T.to_csv(tmp_path / f"study_{name}.csv", index_label="gene")
    with pytest.raises(sd.InputError, match="same cells"):
        sd.read(tmp_path)
