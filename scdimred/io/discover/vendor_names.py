"""The file names that pipelines use: which file holds the matrix, and which to ignore."""

import re

# Where pipelines keep their matrix, filtered ones first. If a folder has one of these, the rest of it is ignored.
PREFERRED = (
    # Cell Ranger, Space Ranger and Xenium
    *("outs", "per_sample_outs", "count", "Solo.out"),
    *("filtered_feature_bc_matrix.h5", "filtered_feature_bc_matrix"),
    *("sample_filtered_feature_bc_matrix.h5", "sample_filtered_feature_bc_matrix"),
    *("filtered_gene_bc_matrices_h5.h5", "filtered_gene_bc_matrices"),
    *("filtered_feature_cell_matrix.h5", "filtered_feature_cell_matrix"),
    *("cell_feature_matrix.h5", "cell_feature_matrix"),
    # STARsolo
    *("Gene", "GeneFull", "GeneFull_Ex50pAS", "GeneFull_ExonOverIntron", "filtered"),
    # Parse, whose all-sample (once all-well) holds the cells of every sample
    *("all-sample", "all-well", "DGE_filtered"),
    # kb, alevin-fry and MERSCOPE
    *("counts_filtered", "counts_unfiltered", "cells_x_genes.total.mtx", "quants_mat.mtx"),
    *("cell_by_gene.csv", "cell_by_gene.csv.gz"),
)

# Endings that a pipeline gives to every sample's output.
GENERIC = re.compile(
    r"(?:^|[-_.])(?:(?:sample_)?(?:filtered|raw)_(?:feature|gene)_(?:bc|cell)_matri(?:x|ces)(?:_h5)?"
    r"|(?:cell_feature_|count_)?matrix|cells_x_genes(?:\.total)?|counts_(?:un)?filtered|solo\.out|quants_mat"
    r"|cell_by_gene|exprMat_file|[RD][SB]EC_(?:Mols|Reads)PerCell(?:_Unfiltered)?(?:_MEX)?)$"
    r"|^(?:outs|count|filtered|raw|gene|genefull\w*|adata|dge_(?:un)?filtered|dge|all-sample|all-well|alevin|af_quant)$",
    re.IGNORECASE,
)
STAGE = re.compile(r"(?:^|[-_.])(?:raw|(?:un)?filtered)(?![^-_.])", re.IGNORECASE)

# The tables of MERSCOPE, CosMx and BD Rhapsody that hold the matrix. Many other tables lie beside them.
MATRIX_TABLE = re.compile(r"cell_by_gene|exprMat_file|(?:Mols|Reads)PerCell", re.IGNORECASE)
NOT_DATA = re.compile(r"molecule_?info|_posterior\.h5|feature_slice\.h5|^ckpt\.tar|^readme|^filelist", re.IGNORECASE)
PART_OF_COUNTS = re.compile(r"(?:^|[-_.])(?:(?:un)?spliced|ambiguous|nascent|mature|nucleus|cell)\.mtx|^UniqueAndMult")

# A run's main file, and its side files. Both may start with the run's name.
SIDE_FILES = [
    (re.compile(main), re.compile(side))
    for main, side in (
        (r"cell_feature_matrix\.h5", r"(?:cells|transcripts|analysis|cell_feature_matrix)\.(?:zarr|tar)|aux_outputs"),
        (
            r"(?:filtered|raw)_feature_bc_matrix|binned_outputs",
            r"(?:spatial|analysis)\.(?:tar|zip)|raw_probe_bc_matrix",
        ),
        (r"cells_x_genes|adata\.|spliced\.mtx", r"cellranger(?:_(?:(?:un)?spliced|ambiguous|nascent|mature))?$"),
        (r"count_matrix\.mtx|DGE\.mtx", r"anndata\.h5ad"),
        (r"cell_by_gene", r"cell_boundaries|\.h5ad"),
        (r"[RD][SB]EC_MolsPerCell", r"SampleTag\d|Multiplet_and_Undetermined|ATAC_Cell_by|\.h5ad"),
    )
]
CELLBENDER_MARKS = ("_cell_barcodes.csv", "_posterior.h5")  # suffixes of the files beside its output

# Words that distinguish variants of one sample, among which the user must choose: bin sizes, segmentation
# methods, and CellBender's false positive rates.
ALTERNATIVE = re.compile(
    r"(?<![^-_./])(?:(?:square_)?0*(?:2|8|16)um|square_\d+um|bin_?\d+|(?:binned|segmented)(?:_outputs)?|cellpose|watershed"
    r"|FPR_\d+(?:\.\d+)?)(?![^-_./])"
)
# Words that mark a matrix as made from others, or as another count of the same reads.
DERIVED = re.compile(
    r"(?<![a-z])(?:combined|merged|aggr(?:egated?)?|integrated|cellbender|soupx|decontx|denoised|corrected"
    r"|normali[sz]ed|lognorm|scaled|imputed|[tc]pm|[fr]pkm|processed|annotated|genefull|(?:un)?spliced)(?![a-z])"
)
